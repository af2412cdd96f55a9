/* The dtypes, and the checks that every call makes on runs and encodings. */
#ifndef SECAGG_FORMATS_H
#define SECAGG_FORMATS_H

#include "exact.h"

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

static inline bool is_float(secagg_dtype dtype) { return (unsigned)dtype <= SECAGG_FLOAT64; }

static inline uint32_t float16_as_float32(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7fff, rebias = (127 - 15) << 23;
    const uint32_t subnormal = 0 - ((magnitude - 0x400) >> 31);
    const uint32_t not_finite = 0 - ((0x7bff - magnitude) >> 31);
    const uint32_t normal = (magnitude << 13) + rebias + (not_finite & rebias);
    const float small = (float)(int32_t)magnitude * 0x1p-24f;
    return (bits & 0x8000) << 16 | (load32(&small) & subnormal) | (normal & ~subnormal);
}

/* The bits of one value of 1, 2, 4 or 8 bytes. */
static inline uint64_t load_bits(const uint8_t *at, size_t bytes) {
    return bytes == 8 ? load64(at) : bytes == 4 ? load32(at) : bytes == 2 ? load16(at) : load8(at);
}

static inline void store_bits(uint8_t *at, uint64_t bits, size_t bytes) {
    switch (bytes) {
    case 1: store8(at, (uint8_t)bits); break;
    case 2: store16(at, (uint16_t)bits); break;
    case 4: store32(at, (uint32_t)bits); break;
    default: store64(at, bits);
    }
}

static inline double float_as_double(uint64_t bits, secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT64) return double_of(bits);
    uint32_t single = dtype == SECAGG_FLOAT16    ? float16_as_float32((uint32_t)bits)
                      : dtype == SECAGG_BFLOAT16 ? (uint32_t)bits << 16
                                                 : (uint32_t)bits;
    float value;
    store32(&value, single);
    return value;
}

/* One rounding, straight from the double: a detour through float would round twice. */
static inline uint16_t to_half(double value, dtype_format format) {
    const dtype_format wide = format_of(SECAGG_FLOAT64);
    float_parts parts = split_float(bits_of(value) & INT64_MAX, wide.mantissa_bits);
    int64_t exponent = parts.exponent - wide.bias + format.bias;
    int64_t stored = exponent < 1 ? 1 : exponent;
    int64_t shift = wide.mantissa_bits - format.mantissa_bits + stored - exponent;
    uint64_t bits = ((uint64_t)(stored - 1) << format.mantissa_bits) +
                    round_shift64(parts.mantissa, shift > 62 ? 62 : (unsigned)shift);
    return (uint16_t)(smaller(bits, infinity_bits(format)) | bits_of(value) >> 63 << 15);
}

/* Far beyond any memory, and small enough that sums of sizes cannot wrap. */
#define MAX_VECTOR_BYTES ((size_t)1 << 56)

static inline bool run_is_valid(secagg_run run) {
    size_t width = run.word_bytes;
    return width && (4 % width == 0 || (width % 8 == 0 && width <= SECAGG_MAX_WORD_BYTES)) &&
           run.count <= MAX_VECTOR_BYTES / width;
}

static inline bool encoding_is_valid(const secagg_encoding *encoding) {
    const size_t width = encoding->run.word_bytes;
    if (!run_is_valid(encoding->run) || width < 4 || width > 16) return false;
    if ((unsigned)encoding->dtype > SECAGG_UINT64) return false;
    return encoding->fraction_bits <= (is_float(encoding->dtype) ? SECAGG_MAX_FRACTION_BITS : 0);
}

#endif
