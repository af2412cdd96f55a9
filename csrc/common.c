#include "common.h"

#include <errno.h>
#include <openssl/crypto.h>
#ifdef _WIN32
#include <windows.h> /* first, as the next one needs it */

#include <bcrypt.h>
#else
#include <sys/mman.h>
#include <sys/random.h>
#endif

enum { HUGE_PAGE_BYTES = 2 << 20, GETENTROPY_LIMIT = 256 };

const char *secagg_version(void) { return SECAGG_VERSION; }

const char *secagg_status_text(secagg_status status) {
    switch (status) {
    case SECAGG_OK: return "success";
    case SECAGG_BAD_ARGUMENT: return "an argument breaks the call's contract";
    case SECAGG_OUT_OF_RANGE: return "a value is NaN, infinite or too large";
    case SECAGG_NOT_AUTHENTIC: return "the message is not authentic";
    case SECAGG_NO_MEMORY: return "out of memory";
    case SECAGG_SYSTEM_FAILURE: return "libcrypto or the system's randomness failed";
    }
    return "unknown status";
}

void secagg_wipe(void *buffer, size_t size) {
    if (size) OPENSSL_cleanse(buffer, size);
}

void secagg_advise_large(void *buffer, size_t size) {
#ifdef MADV_HUGEPAGE
    size_t skip = (0 - (uintptr_t)buffer) % HUGE_PAGE_BYTES;
    if (size < skip + HUGE_PAGE_BYTES) return;
    size_t whole_pages = (size - skip) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    (void)madvise((uint8_t *)buffer + skip, whole_pages, MADV_HUGEPAGE);
#else
    (void)buffer, (void)size;
#endif
}

/* Fills the start of `buffer`. Returns the number of bytes, which may be 0, or -1 on failure. */
static ptrdiff_t draw_some(uint8_t *buffer, size_t size) {
#if defined(_WIN32)
    const ULONG count = (ULONG)smaller(size, MAXDWORD);
    const NTSTATUS status = BCryptGenRandom(NULL, buffer, count, BCRYPT_USE_SYSTEM_PREFERRED_RNG);
    return BCRYPT_SUCCESS(status) ? (ptrdiff_t)count : -1;
#elif defined(__linux__)
    const ptrdiff_t count = getrandom(buffer, size, 0);
    return count < 0 && errno == EINTR ? 0 : count;
#else
    const size_t count = smaller(size, GETENTROPY_LIMIT);
    return getentropy(buffer, count) == 0 ? (ptrdiff_t)count : -1;
#endif
}

secagg_status secagg_random(void *buffer, size_t size) {
    for (size_t filled = 0; filled < size;) {
        const ptrdiff_t count = draw_some((uint8_t *)buffer + filled, size - filled);
        if (count < 0) return SECAGG_SYSTEM_FAILURE;
        filled += (size_t)count;
    }
    return SECAGG_OK;
}
