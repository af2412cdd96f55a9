/* Wine 8 lacks this DLL, from which libraries in Rust, such as cryptography, take randomness. */
#include <windows.h> /* first, as the next one needs it */

#include <bcrypt.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T size) {
    const ULONG from_the_system = BCRYPT_USE_SYSTEM_PREFERRED_RNG;
    return size <= MAXDWORD && BCryptGenRandom(NULL, buffer, (ULONG)size, from_the_system) == 0;
}
