/* The loops over changes in float16, bfloat16 and float32, four values at a time. Each leaves its
 * last few values, and all other dtypes, to the portable one. */
#include "changes.h"

#ifdef __aarch64__
#include <float.h>
#include <math.h>

#include "formats.h"
#include "neon.h"

#define PORTABLE secagg_portable_changes

enum { STEP = 4 };

/* With this bit of its control register set, the CPU converts to and from a variant of float16
 * that has no infinities. glibc's default modes leave the bit as the caller had it. */
static bool float16_is_ieee(void) {
    const uint64_t alternative_half_precision = 1 << 26;
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return !(control & alternative_half_precision);
}

/* Runs `statement` with DTYPE standing for the dtype, as a constant, if it has loops here. */
#define IF_NEON_DTYPE(dtype, statement)                        \
    if (dtype == SECAGG_FLOAT32) {                             \
        const secagg_dtype DTYPE = SECAGG_FLOAT32;             \
        statement;                                             \
    } else if (dtype == SECAGG_BFLOAT16) {                     \
        const secagg_dtype DTYPE = SECAGG_BFLOAT16;            \
        statement;                                             \
    } else if (dtype == SECAGG_FLOAT16 && float16_is_ieee()) { \
        const secagg_dtype DTYPE = SECAGG_FLOAT16;             \
        statement;                                             \
    }

/* A tensor being read. One that is NULL reads the same zeros at every step. */
typedef struct {
    const uint8_t *at;
    size_t step;
} reader;

SPECIALISED reader read_from(const uint8_t *array, size_t first, secagg_dtype dtype) {
    static const uint8_t zeros[VECTOR_BYTES];
    const size_t bytes = format_of(dtype).bytes;
    return array ? (reader){array + first * bytes, STEP * bytes} : (reader){zeros, 0};
}

/* The bits of the next four values, each in the low end of its lane. */
SPECIALISED uint32x4_t next_stored(reader *from, secagg_dtype dtype) {
    const uint8_t *at = from->at;
    from->at += from->step;
    return dtype == SECAGG_FLOAT32 ? load_32s(at) : vmovl_u16(vreinterpret_u16_u8(vld1_u8(at)));
}

SPECIALISED float32x4_t as_floats(uint32x4_t stored, secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT16) return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(stored)));
    return vreinterpretq_f32_u32(dtype == SECAGG_BFLOAT16 ? vshlq_n_u32(stored, 16) : stored);
}

/* Half 0 or 1 of four numbers, widened with their signs. So a mask stays a mask. */
SPECIALISED int64x2_t half_as_wide(int32x4_t numbers, size_t half) {
    return half ? vmovl_high_s32(numbers) : vmovl_s32(vget_low_s32(numbers));
}

/* Stores the low 1, 2 or 4 bytes of each of four numbers. */
SPECIALISED void store_low(uint8_t *to, uint32x4_t numbers, size_t width) {
    if (width == 4) {
        store_32s(to, numbers);
        return;
    }
    const uint8x8_t pairs = vreinterpret_u8_u16(vmovn_u32(numbers));
    if (width == 2) {
        vst1_u8(to, pairs);
    } else {
        store32(to, vget_lane_u32(vreinterpret_u32_u8(vuzp1_u8(pairs, pairs)), 0));
    }
}

static inline float64x2_t zero_unless(uint64x2_t mask, float64x2_t value) {
    return vreinterpretq_f64_u64(vandq_u64(mask, vreinterpretq_u64_f64(value)));
}

static inline float64x2_t zero_if(uint64x2_t mask, float64x2_t value) {
    return vreinterpretq_f64_u64(vbicq_u64(vreinterpretq_u64_f64(value), mask));
}

/* Whether |value| < limit. That is false for a NaN. */
static inline uint64x2_t is_below(float64x2_t value, double limit) {
    return vcaltq_f64(value, vdupq_n_f64(limit));
}

typedef struct {
    float64x2_t d[2];
    uint32x4_t stored;    /* the values' own bits */
    uint32x4_t unchanged; /* all ones where those are the origin's too */
} four_changes;

SPECIALISED four_changes next_changes(reader *values, reader *origins, secagg_dtype dtype) {
    const uint32x4_t value = next_stored(values, dtype), origin = next_stored(origins, dtype);
    four_changes next = {.stored = value, .unchanged = vceqq_u32(value, origin)};
    /* An unchanged value becomes 0 on both sides, or else an infinity would give a NaN. */
    const float32x4_t to = as_floats(vbicq_u32(value, next.unchanged), dtype);
    const float32x4_t from = as_floats(vbicq_u32(origin, next.unchanged), dtype);
    UNROLLED for (size_t h = 0; h < 2; h++) {
        next.d[h] = vsubq_f64(half_as_doubles(to, h), half_as_doubles(from, h));
    }
    return next;
}

/* NEON's maximum keeps a NaN, whose bits are greater than any number's. */
SPECIALISED uint64_t largest_as(const secagg_change *change, size_t first, size_t count,
                                secagg_dtype dtype) {
    reader values = read_from(change->values, first, dtype);
    reader origins = read_from(change->origin, first, dtype);
    float64x2_t peaks = vdupq_n_f64(0);
    size_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        const four_changes next = next_changes(&values, &origins, dtype);
        peaks = vmaxq_f64(peaks, vmaxq_f64(vabsq_f64(next.d[0]), vabsq_f64(next.d[1])));
    }
    return larger64(bits_of(vmaxvq_f64(peaks)), PORTABLE.largest(change, first + i, count - i));
}

static uint64_t largest(const secagg_change *change, size_t first, size_t count) {
    IF_NEON_DTYPE(change->dtype, return largest_as(change, first, count, DTYPE))
    return PORTABLE.largest(change, first, count);
}

/* Returns how many values it took. */
SPECIALISED size_t add_squares_as(double sums[SQUARE_LANES], secagg_change change, size_t first,
                                  size_t count, secagg_dtype dtype) {
    reader values = read_from(change.values, first, dtype);
    reader origins = read_from(change.origin, first, dtype);
    size_t i = 0;
    for (; i + SQUARE_LANES <= count; i += SQUARE_LANES) {
        UNROLLED for (size_t lane = 0; lane < SQUARE_LANES; lane += STEP) {
            const four_changes next = next_changes(&values, &origins, dtype);
            UNROLLED for (size_t h = 0; h < 2; h++) {
                float64x2_t term = vmulq_n_f64(next.d[h], change.factor);
                term = zero_if(is_below(term, LEAST_SQUARED), term);
                double *two_sums = sums + lane + 2 * h;
                vst1q_f64(two_sums, vaddq_f64(vld1q_f64(two_sums), vmulq_f64(term, term)));
            }
        }
    }
    return i;
}

static void add_squares(double sums[SQUARE_LANES], const secagg_change *change, size_t first,
                        size_t count) {
    size_t done = 0;
    IF_NEON_DTYPE(change->dtype, done = add_squares_as(sums, *change, first, count, DTYPE))
    PORTABLE.add_squares(sums, change, first + done, count - done);
}

/* factor * d, or 0 unless its magnitude is below `limit`. */
static inline float64x2_t scaled(float64x2_t d, double factor, double limit) {
    const float64x2_t x = vmulq_n_f64(d, factor);
    return zero_unless(is_below(x, limit), x);
}

/* As half_gap, but gives the doubles' exponent fields. */
SPECIALISED int32x4_t half_gap_exponents(uint32x4_t stored, dtype_format format) {
    const int mantissa_bits = (int)format.mantissa_bits;
    const int32x4_t one = vdupq_n_s32(1);
    const int32x4_t size = vandq_s32(vreinterpretq_s32_u32(stored), vdupq_n_s32(0x7fff));
    const int32x4_t exponent =
        vmaxq_s32(vshlq_s32(vsubq_s32(size, one), vdupq_n_s32(-mantissa_bits)), one);
    const uint32x4_t finite = vcltq_s32(size, vdupq_n_s32((int)infinity_bits(format)));
    const int32x4_t rebias = vdupq_n_s32(1022 - format.bias - mantissa_bits);
    return vandq_s32(vreinterpretq_s32_u32(finite), vaddq_s32(exponent, rebias));
}

/* The greatest whole double below |bound|, or 0. The subtraction from its bits stops at 0. */
static inline float64x2_t whole_below(float64x2_t bound) {
    const uint64x2_t below = vqsubq_u64(vreinterpretq_u64_f64(vabsq_f64(bound)), vdupq_n_u64(1));
    return vrndq_f64(vreinterpretq_f64_u64(below));
}

/* As scaled_with_dither in the portable loops. */
SPECIALISED void scale_with_dither(float64x2_t x[2], four_changes next, int32x4_t draws, double cap,
                                   double factor, double limit, secagg_dtype dtype) {
    const int32x4_t exponents = half_gap_exponents(next.stored, format_of(dtype));
    UNROLLED for (size_t h = 0; h < 2; h++) {
        const float64x2_t gap = vreinterpretq_f64_s64(vshlq_n_s64(half_as_wide(exponents, h), 52));
        const float64x2_t a = vminq_f64(gap, vdupq_n_f64(cap));
        const float64x2_t draw = vcvtq_f64_s64(half_as_wide(draws, h));
        const float64x2_t r = vmulq_n_f64(vaddq_f64(draw, vdupq_n_f64(0.5)), 0x1p-31);
        const float64x2_t uncut = scaled(vaddq_f64(next.d[h], vmulq_f64(a, r)), factor, limit);

        /* `most` is a NaN only if the factor is not finite, and then `uncut` is 0 and stays. */
        const float64x2_t most = whole_below(vmulq_n_f64(vmulq_n_f64(a, factor), DITHER_MARGIN));
        const int64x2_t unchanged = half_as_wide(vreinterpretq_s32_u32(next.unchanged), h);
        const uint64x2_t cut = vandq_u64(vreinterpretq_u64_s64(unchanged), vcagtq_f64(uncut, most));
        x[h] = vbslq_f64(vshrq_n_u64(cut, 1), most, uncut); /* the shift spares the sign */
    }
}

/* floor(x * 2^32) + fractions, for |x| < 2^31. No step rounds. */
static inline uint64x2_t add_fractions(float64x2_t x, uint32x2_t fractions) {
    return vaddw_u32(vreinterpretq_u64_s64(vcvtmq_s64_f64(vmulq_n_f64(x, 0x1p32))), fractions);
}

/* Writes four words of 1, 2 or 4 bytes. `random` is all ones or all zeros. */
SPECIALISED void round_narrow(uint8_t *words, const uint8_t *draws, const float64x2_t x[2],
                              uint64x2_t random, size_t width) {
    const uint32x4_t drawn = load_32s(draws);
    const uint32x4_t rounded = high_halves(add_fractions(x[0], vget_low_u32(drawn)),
                                           add_fractions(x[1], vget_high_u32(drawn)));
    store_low(words, vbslq_u32(vreinterpretq_u32_u64(random), drawn, rounded), width);
}

/* Writes two words of 8 bytes. The draw carries -1, 0 or 1 into the whole part of x. */
static inline void round_wide(uint8_t *words, const uint8_t *draws, float64x2_t x,
                              uint64x2_t random) {
    const uint64x2_t drawn = load_64s(draws);
    const uint64x2_t rest = add_fractions(vsubq_f64(x, vrndq_f64(x)), vmovn_u64(drawn));
    const int64x2_t rounded = vsraq_n_s64(vcvtq_s64_f64(x), vreinterpretq_s64_u64(rest), 32);
    store_64s(words, vbslq_u64(random, drawn, vreinterpretq_u64_s64(rounded)));
}

/* Returns how many values it took. */
SPECIALISED size_t round_as(uint8_t *words, const uint8_t *draws, dither added,
                            secagg_change change, size_t first, size_t count, secagg_dtype dtype) {
    const size_t width = change.run.word_bytes;
    const double limit = ldexp(1, 8 * (int)width - 1);
    const uint64x2_t random = vdupq_n_u64(mask_if(change.random));
    reader values = read_from(change.values, first, dtype);
    reader origins = read_from(change.origin, first, dtype);
    size_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        const four_changes next = next_changes(&values, &origins, dtype);
        float64x2_t x[2];
        if (format_of(dtype).bytes == 2 && added.draws) {
            const int32x4_t dither_draws = load_signed(added.draws + i * DITHER_DRAW_BYTES, 4);
            scale_with_dither(x, next, dither_draws, added.cap, change.factor, limit, dtype);
        } else {
            UNROLLED for (size_t h = 0; h < 2; h++) x[h] = scaled(next.d[h], change.factor, limit);
        }
        if (width < 8) {
            round_narrow(words + i * width, draws + 4 * i, x, random, width);
        } else {
            round_wide(words + 8 * i, draws + 8 * i, x[0], random);
            round_wide(words + 8 * (i + 2), draws + 8 * (i + 2), x[1], random);
        }
    }
    return i;
}

static void round_words(uint8_t *words, const uint8_t *draws, dither added,
                        const secagg_change *change, size_t first, size_t count) {
    const size_t width = change->run.word_bytes;
    size_t done = 0;
    IF_NEON_DTYPE(change->dtype, done = round_as(words, draws, added, *change, first, count, DTYPE))
    if (added.draws) added.draws += done * DITHER_DRAW_BYTES;
    PORTABLE.round(words + done * width, draws + done * draw_bytes(width), added, change,
                   first + done, count - done);
}

/* Four signed words of up to 8 bytes. */
SPECIALISED void load_words(int64x2_t words[2], const uint8_t *from, size_t width) {
    if (width == 8) {
        words[0] = vreinterpretq_s64_u64(load_64s(from));
        words[1] = vreinterpretq_s64_u64(load_64s(from + VECTOR_BYTES));
    } else {
        const int32x4_t narrow = load_signed(from, width);
        words[0] = half_as_wide(narrow, 0);
        words[1] = half_as_wide(narrow, 1);
    }
}

/* The stored bits of four doubles that are within the dtype's range, each rounded once. The way to
 * 16 bits leads through float32, where they are rounded to odd: the last bit then shows whether any
 * was lost, so the second rounding sees a tie only where the double was one. */
SPECIALISED uint32x4_t as_stored(const float64x2_t x[2], secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT32) {
        return vreinterpretq_u32_f32(vcvt_high_f32_f64(vcvt_f32_f64(x[0]), x[1]));
    }
    const float32x4_t odd = vcvtx_high_f32_f64(vcvtx_f32_f64(x[0]), x[1]);
    if (dtype == SECAGG_FLOAT16) return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(odd)));
    /* A bfloat16 is the high half. A tie carries into it only if it is odd. */
    const uint32x4_t bits = vreinterpretq_u32_f32(odd);
    const uint32x4_t is_odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    return vshrq_n_u32(vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), is_odd), 16);
}

SPECIALISED double restore_as(uint8_t *values, const uint8_t *words, secagg_change change,
                              size_t first, size_t count, secagg_dtype dtype) {
    const size_t width = change.run.word_bytes, bytes = format_of(dtype).bytes, end = first + count;
    const double most = float_as_double(infinity_bits(format_of(dtype)) - 1, dtype);
    reader origins = read_from(change.origin, first, dtype);
    float64x2_t peaks = vdupq_n_f64(0);
    size_t i = first;
    for (; i + STEP <= end; i += STEP) {
        const uint32x4_t stored = next_stored(&origins, dtype);
        int64x2_t word[2];
        load_words(word, words + i * width, width);
        float64x2_t results[2];
        uint64x2_t moves[2];
        UNROLLED for (size_t h = 0; h < 2; h++) {
            const float64x2_t origin = half_as_doubles(as_floats(stored, dtype), h);
            const uint64x2_t finite = is_below(origin, INFINITY);
            const float64x2_t value =
                vaddq_f64(origin, vmulq_n_f64(vcvtq_f64_s64(word[h]), change.factor));
            peaks = vmaxq_f64(peaks, zero_unless(finite, vabsq_f64(value)));
            results[h] = vmaxq_f64(vminq_f64(value, vdupq_n_f64(most)), vdupq_n_f64(-most));
            moves[h] = vandq_u64(finite, vtstq_s64(word[h], word[h]));
        }
        const uint32x4_t moved = low_halves(moves[0], moves[1]);
        store_low(values + i * bytes, vbslq_u32(moved, as_stored(results, dtype), stored), bytes);
    }
    const double rest = PORTABLE.restore(values, words, &change, i, end - i);
    return fmax(fmin(vmaxvq_f64(peaks), DBL_MAX), rest);
}

static double restore(uint8_t *values, const uint8_t *words, const secagg_change *change,
                      size_t first, size_t count) {
    if (change->run.word_bytes <= 8) {
        IF_NEON_DTYPE(change->dtype, return restore_as(values, words, *change, first, count, DTYPE))
    }
    return PORTABLE.restore(values, words, change, first, count);
}

const change_kernel secagg_neon_changes = {largest, add_squares, round_words, restore};
#endif
