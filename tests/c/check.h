/* What the C tests share. Each test file is a program that exits with 0 or names the failure. */
#ifndef CHECK_H
#define CHECK_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "secagg.h"

#define CHECK(condition)                                                            \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                                \
        }                                                                           \
    } while (0)
#define OK(call) CHECK((call) == SECAGG_OK)
#define REFUSED(call) CHECK((call) == SECAGG_BAD_ARGUMENT)
#define SAME(a, b, size) CHECK(memcmp(a, b, size) == 0)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Both kernels, with fewer and with more threads than there are tasks. */
static const secagg_options all_options[] = {{1, 0}, {1, 1}, {2, 0}, {3, 1}, {64, 0}};
#define EACH(options)                                                                             \
    for (const secagg_options *options = all_options; options < all_options + COUNT(all_options); \
         options++)

/* SplitMix64: the same inputs on every run. */
static inline uint64_t next_random(void) {
    static uint64_t state;
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static inline void fill(void *buffer, size_t size) {
    for (size_t at = 0; at < size; at += 8) {
        memcpy((uint8_t *)buffer + at, &(uint64_t){next_random()}, size - at < 8 ? size - at : 8);
    }
}

/* Random bytes at an odd address, with nothing after them for a stray access to land in. */
static inline uint8_t *buffer(size_t size) {
    uint8_t *block = malloc(size + 1);
    CHECK(block);
    fill(block + 1, size);
    return block + 1;
}

static inline void release(uint8_t *bytes) { free(bytes - 1); }

static inline bool all_zero(const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (((const uint8_t *)bytes)[i]) return false;
    }
    return true;
}

static inline void from_hex(uint8_t *bytes, const char *hex) {
    for (; *hex; hex += 2) CHECK(sscanf(hex, "%2hhx", bytes++) == 1);
}

static inline secagg_mask random_mask(int subtract) {
    secagg_mask mask = {.subtract = subtract};
    fill(mask.seed, sizeof mask.seed);
    return mask;
}

#endif
