/* One draw from a table for each sample of a batch. Each kernel compiles this for itself.
 *
 * A draw's magnitude is the number of entries above a random 112-bit u. The batch is bit-sliced:
 * a plane holds one bit of every sample, so one logical operation serves them all. Every u meets
 * every entry, and only the public table chooses addresses. */
#ifndef SECAGG_NOISE_LEVEL_H
#define SECAGG_NOISE_LEVEL_H

#include "common.h"

/* Sample s is bit s / 32 of byte s % 32. */
typedef uint64_t plane __attribute__((vector_size(32), aligned(32)));

enum {
    LEVEL_BITS = 2,
    BATCH_SAMPLES = 8 * sizeof(plane),
    ENTRY_BITS = 8 * SECAGG_NOISE_ENTRY_BYTES,
    ENTRY_DIGITS = ENTRY_BITS / 4,
    MAGNITUDE_BITS = 8,
    SIDE_BY_SIDE = 4, /* entries compared at once, as each comparison is one long chain */
};

/* A table's entries in hexadecimal digits, the least first. */
typedef struct noise_table {
    size_t count; /* under 2^MAGNITUDE_BITS, and a multiple of SIDE_BY_SIDE; the rest are 0 */
    uint8_t lengths[SECAGG_NOISE_ENTRIES];               /* without leading zeros */
    uint16_t digits[SECAGG_NOISE_ENTRIES][ENTRY_DIGITS]; /* each as its place() */
} noise_table;

/* All secret, so its owner wipes it. */
typedef struct noise_scratch {
    plane random[ENTRY_BITS + 1];  /* u from its least bit up, then the sign */
    plane below[ENTRY_DIGITS][17]; /* [d][v]: whether digit d of u is below v */
    plane fits[ENTRY_DIGITS + 1];  /* [n]: whether u has at most n digits */
    plane magnitude[MAGNITUDE_BITS];
    uint64_t samples[BATCH_SAMPLES];
} noise_scratch;

/* How many bytes into `below` its [digit][value] lies. Stored, it spares the inner loop. */
static inline uint16_t place(size_t digit, size_t value) {
    return (uint16_t)((17 * digit + value) * sizeof(plane));
}

/* Whether the number in two planes is below 0, 1, 2, 3 and 4. */
#define BELOW_EACH(low, high) {{0}, ~(high | low), ~high, ~(high & low), ~(plane){0}}

static inline void compare_digits(noise_scratch *batch) {
    batch->fits[ENTRY_DIGITS] = ~(plane){0};
    for (size_t digit = ENTRY_DIGITS; digit--;) {
        const plane *bits = batch->random + 4 * digit;
        const plane low[] = BELOW_EACH(bits[0], bits[1]), high[] = BELOW_EACH(bits[2], bits[3]);
#pragma GCC unroll 16
        for (size_t v = 0; v < 16; v++) {
            batch->below[digit][v] = high[v / 4] | (high[v / 4 + 1] & low[v % 4]);
        }
        batch->below[digit][16] = high[4];
        batch->fits[digit] = batch->fits[digit + 1] & batch->below[digit][1];
    }
}

static inline void count_entries_above(noise_scratch *batch, const noise_table *table) {
    memset(batch->magnitude, 0, sizeof batch->magnitude);
    for (size_t first = 0; first < table->count; first += SIDE_BY_SIDE) {
        plane above[SIDE_BY_SIDE] = {{0}};
        const size_t length = table->lengths[first]; /* entries fall, so it is the longest */
        for (size_t digit = 0; digit < length; digit++) {
#pragma GCC unroll 4
            for (size_t i = 0; i < SIDE_BY_SIDE; i++) {
                /* u's digit is less, or it is equal and the lower digits decide. */
                const plane *below =
                    (const plane *)((const uint8_t *)batch->below + table->digits[first + i][digit]);
                above[i] = below[0] | (below[1] & above[i]);
            }
        }
        /* Those above u come first, so bit b of their count flips at every 2^b-th of them. */
#pragma GCC unroll 4
        for (size_t i = 0; i < SIDE_BY_SIDE; i++) {
            for (size_t bit = 0; (first + i + 1) % ((size_t)1 << bit) == 0; bit++) {
                batch->magnitude[bit] ^= above[i] & batch->fits[length];
            }
        }
    }
}

static inline void add_noise_level(noise_scratch *batch, const noise_table *table) {
    const uint64_t each_byte = 0x0101010101010101;
    compare_digits(batch);
    count_entries_above(batch, table);
    for (size_t row = 0; row < 8; row++) {
        plane magnitudes = {0}, signs = batch->random[ENTRY_BITS] >> row & each_byte;
        for (size_t bit = 0; bit < MAGNITUDE_BITS; bit++) {
            magnitudes |= (batch->magnitude[bit] >> row & each_byte) << bit;
        }
        uint64_t *samples = batch->samples + row * sizeof(plane);
        for (size_t i = 0; i < sizeof(plane); i++) {
            const int sign = ((const uint8_t *)&signs)[i];
            const int16_t draw = (int16_t)((((const uint8_t *)&magnitudes)[i] ^ -sign) + sign);
            samples[i] = (samples[i] << LEVEL_BITS) + (uint64_t)draw;
        }
    }
}

#endif
