/* The loops over changes, a value at a time. Secret doubles are compared by their bits. */
#include <float.h>
#include <math.h>

#include "changes.h"
#include "formats.h"

SPECIALISED uint64_t bits_at(const void *array, size_t index, size_t bytes) {
    return array ? load_bits((const uint8_t *)array + index * bytes, bytes) : 0;
}

static inline double zero_unless(bool condition, double value) {
    return double_of(bits_of(value) & mask_if(condition));
}

static inline uint64_t magnitude_bits(double value) { return bits_of(value) & INT64_MAX; }

SPECIALISED double float_change(const secagg_change *change, size_t index, secagg_dtype dtype) {
    const uint64_t value = bits_at(change->values, index, format_of(dtype).bytes);
    const uint64_t origin = bits_at(change->origin, index, format_of(dtype).bytes);
    return zero_unless(value != origin,
                       float_as_double(value, dtype) - float_as_double(origin, dtype));
}

static double largest_integer(const secagg_change *change, size_t first, size_t count) {
    const dtype_format format = format_of(change->dtype);
    const uint64_t to_unsigned = (uint64_t)format.is_signed << (8 * format.bytes - 1);
    uint64_t peak = 0;
    for (size_t i = first; i < first + count; i++) {
        const uint64_t value = bits_at(change->values, i, format.bytes) ^ to_unsigned;
        const uint64_t origin = bits_at(change->origin, i, format.bytes) ^ to_unsigned;
        peak = larger64(peak, select64(value > origin, value - origin, origin - value));
    }
    /* In halves: converting all 64 bits at once branches on the highest. */
    return (double)(int64_t)opaque(peak >> 32) * 0x1p32 + (double)(int64_t)opaque((uint32_t)peak);
}

static uint64_t largest(const secagg_change *change, size_t first, size_t count) {
    if (!is_float(change->dtype)) return bits_of(largest_integer(change, first, count));
    uint64_t peak = 0;
    WITH_FLOAT_DTYPE(change->dtype, for (size_t i = first; i < first + count; i++) {
        peak = larger64(peak, magnitude_bits(float_change(change, i, DTYPE)));
    })
    return peak;
}

static void add_squares(double sums[SQUARE_LANES], const secagg_change *change, size_t first,
                        size_t count) {
    WITH_FLOAT_DTYPE(change->dtype, for (size_t i = 0; i < count; i++) {
        double term = change->factor * float_change(change, first + i, DTYPE);
        term = zero_unless(magnitude_bits(term) >= bits_of(LEAST_SQUARED), term);
        sums[i % SQUARE_LANES] += term * term;
    })
}

/* floor(x + fraction / 2^32), for |x| < 2^63. No step rounds. */
static inline uint64_t add_and_floor(double x, uint32_t fraction) {
    const int64_t whole = (int64_t)x;
    const double rest = (x - (double)whole) * 0x1p32;
    const int64_t cut = (int64_t)rest;
    const int64_t floored = cut - (int64_t)opaque(rest < (double)cut);
    return (uint64_t)whole + (uint64_t)((floored + fraction) >> 32);
}

/* factor * d, or 0 unless its magnitude's bits are below `limit`. */
static inline double scaled(double d, double factor, uint64_t limit) {
    const double x = factor * d;
    return zero_unless(magnitude_bits(x) < limit, x);
}

/* The greatest whole double below |bound|, or 0. No word needs one beyond 2^63. */
static inline double whole_below(double bound) {
    const uint64_t bits = lesser64(magnitude_bits(bound), bits_of(0x1p63));
    return (double)(int64_t)double_of(larger64(bits, 1) - 1);
}

SPECIALISED double scaled_with_dither(const secagg_change *change, size_t index, int32_t draw,
                                      double cap, uint64_t limit, secagg_dtype dtype) {
    const uint64_t value = bits_at(change->values, index, 2);
    const double a = double_of(lesser64(bits_of(half_gap(value, format_of(dtype))), bits_of(cap)));
    const double r = (draw + 0.5) * 0x1p-31;
    const double x = scaled(float_change(change, index, dtype) + a * r, change->factor, limit);
    const double most = whole_below(a * change->factor * DITHER_MARGIN);
    const double cut = copysign(double_of(lesser64(magnitude_bits(x), bits_of(most))), x);
    return double_of(select64(value == bits_at(change->origin, index, 2), bits_of(cut), bits_of(x)));
}

SPECIALISED void round_as(uint8_t *words, const uint8_t *draws, dither added, secagg_change change,
                          size_t first, size_t count, secagg_dtype dtype) {
    const size_t width = change.run.word_bytes, draw_size = draw_bytes(width);
    const uint64_t limit = bits_of(ldexp(1, 8 * (int)width - 1));
    for (size_t i = 0; i < count; i++) {
        double x;
        if (format_of(dtype).bytes == 2 && added.draws) {
            const int32_t dither_draw = (int32_t)load32(added.draws + i * DITHER_DRAW_BYTES);
            x = scaled_with_dither(&change, first + i, dither_draw, added.cap, limit, dtype);
        } else {
            x = scaled(float_change(&change, first + i, dtype), change.factor, limit);
        }
        const uint64_t draw = load_bits(draws + i * draw_size, draw_size);
        const uint64_t word = add_and_floor(x, (uint32_t)draw);
        store_bits(words + i * width, select64(change.random, draw, word), width);
    }
}

static void round_words(uint8_t *words, const uint8_t *draws, dither added,
                        const secagg_change *change, size_t first, size_t count) {
    WITH_FLOAT_DTYPE(change->dtype, round_as(words, draws, added, *change, first, count, DTYPE))
}

static inline double word_as_double(const uint8_t *at, size_t width) {
    switch (width) {
    case 1: return (int8_t)load8(at);
    case 2: return (int16_t)load16(at);
    case 4: return (int32_t)load32(at);
    case 8: return (double)(int64_t)load64(at);
    default: return (double)(int128)load128(at);
    }
}

static inline double within(double value, double most) {
    return value > most ? most : value < -most ? -most : value;
}

SPECIALISED uint64_t double_as_float(double value, secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT64) return bits_of(value);
    if (dtype == SECAGG_FLOAT32) return load32(&(float){(float)value});
    return to_half(value, format_of(dtype));
}

SPECIALISED double restore_as(uint8_t *values, const uint8_t *words, secagg_change change,
                              size_t first, size_t count, secagg_dtype dtype) {
    const size_t width = change.run.word_bytes, bytes = format_of(dtype).bytes;
    const double most = float_as_double(infinity_bits(format_of(dtype)) - 1, dtype);
    double peak = 0;
    for (size_t i = first; i < first + count; i++) {
        uint64_t bits = bits_at(change.origin, i, bytes);
        const double origin = float_as_double(bits, dtype);
        if (isfinite(origin)) {
            const double word = word_as_double(words + i * width, width);
            const double value = within(origin + word * change.factor, DBL_MAX);
            peak = fabs(value) > peak ? fabs(value) : peak;
            bits = select64(word != 0, double_as_float(within(value, most), dtype), bits);
        }
        store_bits(values + i * bytes, bits, bytes);
    }
    return peak;
}

static double restore(uint8_t *values, const uint8_t *words, const secagg_change *change,
                      size_t first, size_t count) {
    WITH_FLOAT_DTYPE(change->dtype, return restore_as(values, words, *change, first, count, DTYPE))
}

const change_kernel secagg_portable_changes = {largest, add_squares, round_words, restore};
