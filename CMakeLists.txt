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

if(MSVC)
  message(FATAL_ERROR "secagg needs 128-bit integers, which Microsoft's compiler lacks. "
    "Install a wheel, or build with mingw-w64's GCC or Clang.")
endif()

# Homebrew's prefix depends on the CPU and the user, and its OpenSSL may lie outside it.
find_program(HOMEBREW brew)
if(APPLE AND HOMEBREW)
  execute_process(COMMAND ${HOMEBREW} --prefix OUTPUT_VARIABLE brew OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND CMAKE_SYSTEM_PREFIX_PATH ${brew}/opt/openssl@3 ${brew}/opt/gmp)
endif()

find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
include(cmake/secagg-gmp.cmake)
if(NOT TARGET secagg::gmp)
  message(FATAL_ERROR "${secagg_gmp_missing}")
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.c)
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
if(WIN32)
  target_link_libraries(secagg PRIVATE bcrypt)
  # With the compiler's own libraries inside, a DLL needs only those of OpenSSL and GMP beside it.
  add_link_options(-static) # for the targets below: the Python module and the tests
  target_link_options(secagg PRIVATE -static)
endif()
include(cmake/avx2.cmake)

if(SKBUILD)
  # The Python that runs the build writes the module's source. In a cross build it is not the
  # Python that the module is for, so only that one's headers and library are looked up.
  set(generator ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/bindings/generate.py)
  find_package(Python REQUIRED COMPONENTS Development.Module ${SKBUILD_SABI_COMPONENT})
  add_custom_command(OUTPUT _libsecagg.c
    COMMAND ${generator} ${PROJECT_SOURCE_DIR}/csrc/secagg.h _libsecagg.c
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
  if(SECAGG_LICENCES) # a folder with the licences of the libraries that the wheel will carry
    install(DIRECTORY ${SECAGG_LICENCES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
  endif()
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
