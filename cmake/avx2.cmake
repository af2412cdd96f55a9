# Gives AVX2's flags to the files that hold its loops, and to no others.
file(GLOB avx2_sources CONFIGURE_DEPENDS csrc/*_avx2.c)
set(avx2_flags -mavx2 -mbmi2 -mfma)

if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  # A universal build compiles a file for both CPUs in one command, whatever CPU it runs on.
  if(x86_64 IN_LIST CMAKE_OSX_ARCHITECTURES)
    list(TRANSFORM avx2_flags PREPEND "-Xarch_x86_64;")
  else()
    set(avx2_flags "")
  endif()
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags "")
elseif(WIN32 AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  # On Windows GCC spills 32-byte vectors to a stack that it has aligned to 16 (GCC's bug 54412).
  list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
endif()
set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
