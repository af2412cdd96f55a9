/* The dtypes, and the checks that every call makes on runs and encodings. */
#ifndef SECAGG_FORMATS_H
#define SECAGG_FORMATS_H

#include "common.h"

typedef struct {
    unsigned bytes;
    bool is_signed;
    unsigned mantissa_bits; /* stored bits; 0 for integers */
    int bias;
} dtype_format;

static inline dtype_format format_of(secagg_dtype dtype) {
    static const dtype_format formats[] = {
        [SECAGG_FLOAT16] = {2, true, 10, 15},  [SECAGG_BFLOAT16] = {2, true, 7, 127},
        [SECAGG_FLOAT32] = {4, true, 23, 127}, [SECAGG_FLOAT64] = {8, true, 52, 1023},
        [SECAGG_BOOL] = {1, false, 0, 0},      [SECAGG_INT8] = {1, true, 0, 0},
        [SECAGG_INT16] = {2, true, 0, 0},      [SECAGG_INT32] = {4, true, 0, 0},
        [SECAGG_INT64] = {8, true, 0, 0},      [SECAGG_UINT8] = {1, false, 0, 0},
        [SECAGG_UINT16] = {2, false, 0, 0},    [SECAGG_UINT32] = {4, false, 0, 0},
        [SECAGG_UINT64] = {8, false, 0, 0},
    };
    return formats[dtype];
}

static inline uint64_t infinity_bits(dtype_format format) {
    return (uint64_t)(2 * format.bias + 1) << format.mantissa_bits;
}

/* Far beyond any memory, and small enough that sums of sizes cannot wrap. */
#define MAX_VECTOR_BYTES ((size_t)1 << 56)

static inline bool run_is_valid(secagg_run run) {
    size_t width = run.word_bytes;
    return (width == 4 || (width && width % 8 == 0 && width <= SECAGG_MAX_WORD_BYTES)) &&
           run.count <= MAX_VECTOR_BYTES / width;
}

static inline bool encoding_is_valid(const secagg_encoding *encoding) {
    if (!run_is_valid(encoding->run) || encoding->run.word_bytes > 16) return false;
    if ((unsigned)encoding->dtype > SECAGG_UINT64) return false;
    bool is_float = format_of(encoding->dtype).mantissa_bits;
    return encoding->fraction_bits <= (is_float ? SECAGG_MAX_FRACTION_BITS : 0);
}

#endif
