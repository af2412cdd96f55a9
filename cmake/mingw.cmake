# The toolchain for a cross build for Windows, with the libraries that bindings/windows-kit.sh fetches.
get_filename_component(kit ${CMAKE_CURRENT_LIST_DIR}/../build/windows/kit ABSOLUTE)

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

set(OPENSSL_ROOT_DIR ${kit}/python/Library)
set(GMP_INCLUDE_DIR ${kit}/gmp/gmpy2)
set(GMP_LIBRARY ${kit}/gmp/gmpy2.libs/gmp.lib)
set(Python_INCLUDE_DIR ${kit}/python/include)
set(Python_LIBRARY ${kit}/python/libs/python312.lib)
set(Python_SABI_LIBRARY ${kit}/python/libs/python3.lib)
