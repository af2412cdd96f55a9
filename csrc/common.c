#include "common.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <sys/mman.h>
#include <sys/random.h>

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

secagg_status secagg_random(void *buffer, size_t size) {
    for (uint8_t *at = buffer; size;) {
#ifdef __linux__
        ssize_t got = getrandom(at, size, 0);
#else
        ssize_t got = (ssize_t)smaller(size, GETENTROPY_LIMIT);
        if (getentropy(at, (size_t)got) != 0) got = -1;
#endif
        if (got < 0 && errno != EINTR) return SECAGG_SYSTEM_FAILURE;
        if (got > 0) at += got, size -= (size_t)got;
    }
    return SECAGG_OK;
}
