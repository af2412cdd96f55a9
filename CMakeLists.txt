cmake_minimum_required(VERSION 3.18...3.31)
file(STRINGS csrc/secagg.h version_line REGEX "^#define SECAGG_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/secagg.h)
project(secagg VERSION ${version} LANGUAGES C)
if(SKBUILD)
  cmake_minimum_required(VERSION 3.26...3.31) # for the stable ABI
  set(BUILD_SHARED_LIBS OFF) # the module carries the library inside it
endif()

option(SECAGG_WERROR "Treat compiler warnings as errors" OFF)
option(SECAGG_TESTS "Build the C tests" OFF)
option(SECAGG_VALGRIND "Tell Valgrind what is public, and add the constant-time test" OFF)
option(SECAGG_FUZZER "Build the libFuzzer target" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
include(cmake/secagg-gmp.cmake)
if(NOT TARGET secagg::gmp)
  message(FATAL_ERROR "${secagg_gmp_missing}")
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.c)
file(GLOB avx2_sources CONFIGURE_DEPENDS csrc/*_avx2.c)
add_library(secagg ${sources})
add_library(secagg::secagg ALIAS secagg)
set_target_properties(secagg PROPERTIES
  C_STANDARD 11 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF
  C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON
  PUBLIC_HEADER csrc/secagg.h DEFINE_SYMBOL SECAGG_BUILDING_SHARED
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set(warnings -Wall -Wextra $<$<BOOL:${SECAGG_WERROR}>:-Werror>)
target_compile_options(secagg PRIVATE ${warnings} -ffp-contract=off)
target_compile_definitions(secagg PRIVATE _GNU_SOURCE $<$<BOOL:${SECAGG_VALGRIND}>:SECAGG_VALGRIND>)
target_include_directories(secagg PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc>)
target_link_libraries(secagg PRIVATE OpenSSL::Crypto Threads::Threads secagg::gmp m)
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
  set_target_properties(_libsecagg PROPERTIES C_VISIBILITY_PRESET hidden)
  if(NOT APPLE)
    # Or a static libcrypto or GMP would be exported too.
    target_link_options(_libsecagg PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS _libsecagg DESTINATION secagg)
else()
  include(cmake/install.cmake)
endif()

if(SECAGG_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
if(SECAGG_FUZZER)
  add_executable(fuzz_native tests/fuzz/native.c)
  target_compile_options(fuzz_native PRIVATE ${warnings})
  target_link_libraries(fuzz_native PRIVATE secagg -fsanitize=fuzzer)
endif()
