#include "encode.h"

#include <math.h>

#include "exact.h"
#include "formats.h"

bool secagg_tensor_is_valid(const secagg_tensor *tensor) {
    size_t count = tensor->encoding.run.count;
    if (!encoding_is_valid(&tensor->encoding) || (count && !tensor->values)) return false;
    if (!tensor->summands || !(tensor->clip >= 0)) return false;
    if (tensor->dimensions == 0) return true;
    if (tensor->dimensions > SECAGG_MAX_DIMENSIONS || !tensor->shape || !tensor->strides) {
        return false;
    }
    size_t product = 1;
    for (size_t axis = 0; axis < tensor->dimensions; axis++) {
        if (__builtin_mul_overflow(product, tensor->shape[axis], &product)) return false;
    }
    return product == count;
}

#define COPY_STRIDED(bits)                                             \
    for (size_t i = 0; i < count; i++) {                               \
        store##bits(to + i * bits / 8, load##bits(from + (ptrdiff_t)i * stride)); \
    }

static void copy_row(uint8_t *to, const uint8_t *from, size_t count, ptrdiff_t stride,
                     unsigned value_bytes) {
    switch (value_bytes) {
    case 1: COPY_STRIDED(8) break;
    case 2: COPY_STRIDED(16) break;
    case 4: COPY_STRIDED(32) break;
    default: COPY_STRIDED(64)
    }
}

static void gather(uint8_t *to, const secagg_tensor *tensor, size_t first, size_t count,
                   unsigned value_bytes) {
    const size_t *shape = tensor->shape, last = tensor->dimensions - 1;
    const ptrdiff_t *strides = tensor->strides;
    size_t index[SECAGG_MAX_DIMENSIONS];
    ptrdiff_t offset = 0;
    for (size_t axis = last + 1; axis--; first /= shape[axis]) {
        index[axis] = first % shape[axis];
        offset += (ptrdiff_t)index[axis] * strides[axis];
    }
    while (count) {
        size_t row = smaller(count, shape[last] - index[last]);
        copy_row(to, (const uint8_t *)tensor->values + offset, row, strides[last], value_bytes);
        to += row * value_bytes, count -= row;
        index[last] += row, offset += (ptrdiff_t)row * strides[last];
        for (size_t axis = last; axis && index[axis] == shape[axis]; axis--) {
            offset += strides[axis - 1] - (ptrdiff_t)shape[axis] * strides[axis];
            index[axis] = 0, index[axis - 1]++;
        }
    }
}

/* For floats and integers alike, a greater magnitude is a greater value. */
typedef struct {
    uint64_t magnitude;
    bool negative;
} signed_value;

static inline signed_value read_value(const uint8_t *at, dtype_format format, bool is_bool) {
    uint64_t bits = load_bits(at, format.bytes);
    if (is_bool) return (signed_value){(bits + 255) >> 8, false};
    if (!format.is_signed) return (signed_value){bits, false};
    const unsigned sign_bit = 8 * format.bytes - 1;
    const uint64_t below_sign = ((uint64_t)1 << sign_bit) - 1;
    bool negative = bits >> sign_bit;
    if (format.mantissa_bits) return (signed_value){bits & below_sign, negative};
    return (signed_value){((bits ^ mask_if(negative)) & below_sign) + negative, negative};
}

/* The magnitude of a word before rounding: product * 2^shift. */
typedef struct {
    uint128 product; /* under 2^117 for floats; integers have a shift of 0 */
    int64_t shift;
} exact_word;

static inline exact_word weigh(uint64_t magnitude, dtype_format format,
                               const secagg_tensor *tensor) {
    if (!format.mantissa_bits) return (exact_word){(uint128)magnitude * tensor->weight, 0};
    float_parts parts = split_float(magnitude, format.mantissa_bits);
    int offset = (int)tensor->encoding.fraction_bits - format.bias - (int)format.mantissa_bits;
    return (exact_word){(uint128)parts.mantissa * tensor->weight, parts.exponent + offset};
}

static inline uint128 round_word(exact_word word) {
    uint128 raised = shift_left128(word.product, clamp_shift(word.shift, 127));
    return round_shift128(raised, clamp_shift(-word.shift, 126));
}

/* The bit pattern of the greatest finite float that the clip admits. The clip is public. */
static uint64_t greatest_bits(dtype_format format, double clip) {
    if (clip == 0 || ilogb(clip) > format.bias) return infinity_bits(format) - 1;
    int exponent = ilogb(clip) > -format.bias ? ilogb(clip) : 1 - format.bias;
    return ((uint64_t)(exponent + format.bias - 1) << format.mantissa_bits) +
           (uint64_t)ldexp(clip, (int)format.mantissa_bits - exponent);
}

/* Encoding is monotonic, so the greatest magnitude of a block decides for all of it. */
static bool peak_in_range(uint64_t peak, dtype_format format, const secagg_tensor *tensor) {
    const uint128 word_max = ((uint128)1 << (8 * tensor->encoding.run.word_bytes - 1)) - 1;
    const uint128 limit = word_max / tensor->summands;
    exact_word word = weigh(peak, format, tensor);
    uint128 room = shift_right128(((uint128)1 << 127) - 1, clamp_shift(word.shift, 127));
    uint64_t bad = opaque(exceeds128(word.product, room)) | exceeds128(round_word(word), limit);
    if (format.mantissa_bits) bad |= opaque(peak > greatest_bits(format, tensor->clip));
    DECLASSIFY(&bad, sizeof bad);
    return !bad;
}

static uint64_t quantize_any(uint8_t *words, const uint8_t *values, size_t count,
                             dtype_format format, const secagg_tensor *tensor) {
    const size_t word_bytes = tensor->encoding.run.word_bytes;
    const bool is_bool = tensor->encoding.dtype == SECAGG_BOOL;
    uint64_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        signed_value value = read_value(values + i * format.bytes, format, is_bool);
        peak = larger64(peak, value.magnitude);
        exact_word exact = weigh(value.magnitude, format, tensor);
        uint128 sign = join128(mask_if(value.negative), mask_if(value.negative));
        uint128 word = ((format.mantissa_bits ? round_word(exact) : exact.product) ^ sign) - sign;
        switch (word_bytes) {
        case 4: store32(words + 4 * i, (uint32_t)word); break;
        case 8: store64(words + 8 * i, (uint64_t)word); break;
        default: store128(words + 16 * i, word);
        }
    }
    return peak;
}

static const uint8_t *as_float32(uint8_t *restrict widened, const uint8_t *values, size_t count,
                                 secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT32) return values;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = load16(values + 2 * i);
        store32(widened + 4 * i, dtype == SECAGG_FLOAT16 ? float16_as_float32(bits) : bits << 16);
    }
    return widened;
}

bool secagg_encode_block(const kernel *loops, uint8_t *words, encode_scratch *scratch,
                         const secagg_tensor *tensor, size_t first, size_t count) {
    const dtype_format format = format_of(tensor->encoding.dtype);
    const uint8_t *values = scratch->gathered;
    if (tensor->dimensions) {
        gather(scratch->gathered, tensor, first, count, format.bytes);
    } else {
        values = (const uint8_t *)tensor->values + first * format.bytes;
    }
    const secagg_encoding *encoding = &tensor->encoding;
    if (!format.mantissa_bits || format.bytes > 4 || encoding->run.word_bytes > 8 ||
        encoding->fraction_bits > QUICK_FRACTION_BITS ||
        opaque(tensor->weight >> QUICK_WEIGHT_BITS)) {
        return peak_in_range(quantize_any(words, values, count, format, tensor), format, tensor);
    }
    uint32_t peak = loops->quantize(words, (secagg_run){encoding->run.word_bytes, count},
                                    as_float32(scratch->widened, values, count, encoding->dtype),
                                    (uint32_t)tensor->weight, encoding->fraction_bits);
    return peak_in_range(peak, format_of(SECAGG_FLOAT32), tensor);
}
