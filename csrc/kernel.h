/* The inner loops. Each instruction set has one table of them, in a file of its own. */
#ifndef SECAGG_KERNEL_H
#define SECAGG_KERNEL_H

#include "common.h"

/* Within these, weight * value * 2^fraction_bits is exact in a double (24 + 29 bits), and a
 * subnormal value gives 0, so a CPU that is set to flush subnormals gets the same words. */
enum { QUICK_WEIGHT_BITS = 29, QUICK_FRACTION_BITS = 64 };

enum { SQUARE_LANES = 16 };

enum { DITHER_DRAW_BYTES = 4 };

/* The dither of some float16 or bfloat16 values. */
typedef struct {
    const uint8_t *draws; /* one for each value, or NULL for no dither */
    double cap;           /* secret; from 0 to infinity */
} dither;

/* The loops over changes. Each takes values `first` to `first + count - 1` of its tensor. */
typedef struct {
    /* Returns the greatest bit pattern among the doubles |d|. */
    uint64_t (*largest)(const secagg_change *change, size_t first, size_t count);
    /* Adds the i-th (factor * d)^2 to sums[i % SQUARE_LANES], in order. */
    void (*add_squares)(double sums[SQUARE_LANES], const secagg_change *change, size_t first,
                        size_t count);
    /* Writes the words, each from its draw, as secagg_encode_dithered_changes describes them. */
    void (*round)(uint8_t *words, const uint8_t *draws, dither added, const secagg_change *change,
                  size_t first, size_t count);
    /* Does the work of secagg_decode_change, with the change's origin and factor, and returns the
     * peak. `values` and `words` are those of the whole tensor. */
    double (*restore)(uint8_t *values, const uint8_t *words, const secagg_change *change,
                      size_t first, size_t count);
} change_kernel;

extern const change_kernel secagg_portable_changes, secagg_avx2_changes, secagg_neon_changes;

/* The sum tags' hash has a factor of this many bits for each block, and for each place in one. */
enum { HASH_BLOCK_WORDS = 1024, HASH_FACTOR_BITS = 60 };

/* It takes longer words a digit at a time. The top digit has the sign, if the word has one. */
enum { HASH_DIGIT_BYTES = 4, HASH_UNSIGNED_WORD_BYTES = 64 };

/* Returns the sum of factors[i] times the digit at byte `digit_at` of word i, over at most
 * HASH_BLOCK_WORDS words. A word of 1 or 2 bytes is its own digit. */
typedef int128 weigh_loop(const uint8_t *words, secagg_run run, size_t digit_at,
                          const uint64_t *factors);

weigh_loop secagg_portable_weigh, secagg_avx2_weigh, secagg_neon_weigh;

struct noise_table;
struct noise_scratch;

typedef struct {
    const char *name;
    /* Writes float32 values as words of 4 or 8 bytes, and returns the greatest bit pattern without
     * its sign. The words mean nothing unless that greatest value is in range. */
    uint32_t (*quantize)(uint8_t *words, secagg_run run, const uint8_t *floats, uint32_t weight,
                         unsigned fraction_bits);
    /* Sets `result` (may be `left`) to left + right or left - right, word by word. */
    void (*add)(uint8_t *result, const uint8_t *left, const uint8_t *right, secagg_run run,
                bool subtract);
    /* total ^= factor * bytes in GF(2^8). The factor is public. */
    void (*multiply_add)(uint8_t *total, const uint8_t *bytes, size_t size, uint8_t factor);
    /* Multiplies a batch of noise by 4, and adds a draw from `table` to each sample. */
    void (*add_noise_level)(struct noise_scratch *batch, const struct noise_table *table);
    weigh_loop *weigh;
    const change_kernel *changes;
} kernel;

extern const kernel secagg_portable_kernel, secagg_avx2_kernel, secagg_neon_kernel;

const kernel *secagg_select_kernel(const secagg_options *options);

/* Multiplies each byte by x, modulo x^8 + x^4 + x^3 + x + 1. */
static inline uint64_t gf_double(uint64_t bytes) {
    uint64_t carries = bytes >> 7 & 0x0101010101010101;
    return (bytes & 0x7f7f7f7f7f7f7f7f) << 1 ^ carries * 0x1b;
}

/* Multiplies each byte by `factor`. Timing depends on the factor alone. */
static inline uint64_t gf_multiply(uint64_t bytes, uint8_t factor) {
    uint64_t product = 0;
    for (; factor; factor >>= 1, bytes = gf_double(bytes)) {
        product ^= bytes & (0 - (uint64_t)(factor & 1));
    }
    return product;
}

#endif
