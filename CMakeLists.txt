cmake_minimum_required(VERSION 3.26)
project(secagg VERSION 0.1.0 LANGUAGES C)

option(SECAGG_WERROR "Treat compiler warnings as errors" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
find_path(GMP_INCLUDE_DIR gmp.h REQUIRED)
find_library(GMP_LIBRARY gmp REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.c)
file(GLOB avx2_sources CONFIGURE_DEPENDS csrc/*_avx2.c)
add_library(secagg ${sources})
set_target_properties(secagg PROPERTIES
  C_STANDARD 11 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF
  C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_compile_options(secagg PRIVATE -Wall -Wextra -ffp-contract=off
  $<$<BOOL:${SECAGG_WERROR}>:-Werror>)
target_compile_definitions(secagg PRIVATE _GNU_SOURCE)
target_include_directories(secagg
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc> PRIVATE ${GMP_INCLUDE_DIR})
target_link_libraries(secagg PRIVATE OpenSSL::Crypto Threads::Threads ${GMP_LIBRARY} m)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mbmi2;-mfma")
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  add_custom_command(OUTPUT _libsecagg.c
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/bindings/generate.py
            ${PROJECT_SOURCE_DIR}/csrc/secagg.h _libsecagg.c
    DEPENDS bindings/generate.py csrc/secagg.h VERBATIM)
  if(SKBUILD_SABI_COMPONENT)
    set(stable_abi USE_SABI 3.10)
  endif()
  python_add_library(_libsecagg MODULE ${stable_abi} WITH_SOABI ${PROJECT_BINARY_DIR}/_libsecagg.c)
  target_link_libraries(_libsecagg PRIVATE secagg)
  install(TARGETS _libsecagg DESTINATION secagg)
endif()
