/* What every file of the library needs: byte access, randomness and the handling of secrets. */
#ifndef SECAGG_COMMON_H
#define SECAGG_COMMON_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "secagg.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are stored as the CPU holds them");
_Static_assert(sizeof(size_t) == 8, "libsecagg needs a 64-bit target");

typedef unsigned __int128 uint128;
typedef __int128 int128;

/* Marks something derived from secrets as public, for the constant-time check under Valgrind. */
#ifdef SECAGG_VALGRIND
#include <valgrind/memcheck.h>
#define DECLASSIFY(pointer, size) ((void)VALGRIND_MAKE_MEM_DEFINED(pointer, size))
#else
#define DECLASSIFY(pointer, size) ((void)0)
#endif

/* Hides a value from the optimiser, which could otherwise turn a mask back into a branch. */
static inline uint64_t opaque(uint64_t value) {
    __asm__("" : "+r"(value));
    return value;
}

/* All ones if `condition` holds, else zero. */
static inline uint64_t mask_if(bool condition) { return 0 - opaque(condition); }

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t divide_up(size_t a, size_t b) { return a / b + (a % b != 0); }

#define UNALIGNED_ACCESS(bits, type)                   \
    static inline type load##bits(const void *from) {  \
        type value;                                    \
        memcpy(&value, from, sizeof value);            \
        return value;                                  \
    }                                                  \
    static inline void store##bits(void *to, type value) { memcpy(to, &value, sizeof value); }
UNALIGNED_ACCESS(8, uint8_t)
UNALIGNED_ACCESS(16, uint16_t)
UNALIGNED_ACCESS(32, uint32_t)
UNALIGNED_ACCESS(64, uint64_t)
UNALIGNED_ACCESS(128, uint128)

static inline uint64_t bits_of(double value) { return load64(&value); }

static inline double double_of(uint64_t bits) {
    double value;
    store64(&value, bits);
    return value;
}

/* For a function whose callers pass constants, so that each gets a loop of its own. */
#define SPECIALISED static inline __attribute__((always_inline))

/* Windows has no aligned_alloc, and its own aligned blocks must not go to `free`. */
#ifdef _WIN32
#include <malloc.h>
static inline void *allocate_aligned(size_t to, size_t size) { return _aligned_malloc(size, to); }
static inline void free_aligned(void *block) { _aligned_free(block); }
#else
static inline void *allocate_aligned(size_t to, size_t size) { return aligned_alloc(to, size); }
static inline void free_aligned(void *block) { free(block); }
#endif

/* Fills `buffer` from the operating system. */
secagg_status secagg_random(void *buffer, size_t size);

#endif
