/* The loops over changes, eight values at a time. Each leaves its last few to the portable one. */
#include "changes.h"

#ifdef __x86_64__
#include <float.h>
#include <math.h>

#include "avx2.h"
#include "formats.h"

#define PORTABLE secagg_portable_changes

/* How far ahead a tensor is fetched: these loops outrun the CPU's own prefetcher. */
enum { PREFETCH_BYTES = 2048 };

typedef struct {
    __m256d half[2];
} eight_doubles;

/* A tensor being read. One that is NULL reads the same zeros at every step. */
typedef struct {
    const uint8_t *at;
    size_t step;
} reader;

SPECIALISED reader read_from(const uint8_t *array, size_t first, secagg_dtype dtype) {
    static const uint8_t zeros[8 * FLOATS_PER_STEP];
    const size_t bytes = format_of(dtype).bytes;
    return array ? (reader){array + first * bytes, FLOATS_PER_STEP * bytes} : (reader){zeros, 0};
}

static inline const uint8_t *advance(reader *from) {
    __builtin_prefetch((const void *)((uintptr_t)from->at + PREFETCH_BYTES));
    from->at += from->step;
    return from->at - from->step;
}

static inline __m128i load_half(const uint8_t *from) { return _mm_loadu_si128((const void *)from); }

static inline __m256d load_doubles(const uint8_t *from) { return _mm256_castsi256_pd(load(from)); }

static inline __m256d magnitude(__m256d value) {
    return _mm256_andnot_pd(_mm256_set1_pd(-0.0), value);
}

static inline __m256d sign_of(__m256d value) { return _mm256_and_pd(value, _mm256_set1_pd(-0.0)); }

static inline __m256d is_below(__m256d value, double limit) {
    return _mm256_cmp_pd(magnitude(value), _mm256_set1_pd(limit), _CMP_LT_OQ);
}

/* As float16_as_float32. */
static inline __m256i widen_float16(__m256i bits) {
    const __m256i size = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fff));
    const __m256i rebias = _mm256_set1_epi32((127 - 15) << 23);
    const __m256i not_finite = _mm256_cmpgt_epi32(size, _mm256_set1_epi32(0x7bff));
    const __m256i normal = _mm256_add_epi32(_mm256_add_epi32(_mm256_slli_epi32(size, 13), rebias),
                                            _mm256_and_si256(not_finite, rebias));
    const __m256 small = _mm256_mul_ps(_mm256_cvtepi32_ps(size), _mm256_set1_ps(0x1p-24f));
    const __m256i is_normal = _mm256_cmpgt_epi32(size, _mm256_set1_epi32(0x3ff));
    return _mm256_or_si256(_mm256_blendv_epi8(_mm256_castps_si256(small), normal, is_normal),
                           _mm256_slli_epi32(_mm256_xor_si256(bits, size), 16));
}

/* Eight values of 2 or 4 bytes, as they are stored. */
SPECIALISED __m256i load_stored(const uint8_t *from, secagg_dtype dtype) {
    return dtype == SECAGG_FLOAT32 ? load(from) : _mm256_cvtepu16_epi32(load_half(from));
}

SPECIALISED eight_doubles as_doubles(__m256i stored, secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT16) stored = widen_float16(stored);
    if (dtype == SECAGG_BFLOAT16) stored = _mm256_slli_epi32(stored, 16);
    const __m256 floats = _mm256_castsi256_ps(stored);
    return (eight_doubles){{_mm256_cvtps_pd(_mm256_castps256_ps128(floats)),
                            _mm256_cvtps_pd(_mm256_extractf128_ps(floats, 1))}};
}

/* Eight values of any float dtype. Converting float32 straight from memory saves a shuffle. */
SPECIALISED eight_doubles load_as_doubles(const uint8_t *from, secagg_dtype dtype) {
    if (dtype == SECAGG_FLOAT64) {
        return (eight_doubles){{load_doubles(from), load_doubles(from + LANE_BYTES)}};
    }
    if (dtype != SECAGG_FLOAT32) return as_doubles(load_stored(from, dtype), dtype);
    return (eight_doubles){{_mm256_cvtps_pd(_mm_castsi128_ps(load_half(from))),
                            _mm256_cvtps_pd(_mm_castsi128_ps(load_half(from + 16)))}};
}

/* As next_changes, but quicker: an infinity or a NaN that stayed as it was gives NaN, not 0. */
SPECIALISED eight_doubles next_differences(reader *values, reader *origins, secagg_dtype dtype) {
    const eight_doubles to = load_as_doubles(advance(values), dtype);
    const eight_doubles from = load_as_doubles(advance(origins), dtype);
    return (eight_doubles){
        {_mm256_sub_pd(to.half[0], from.half[0]), _mm256_sub_pd(to.half[1], from.half[1])}};
}

SPECIALISED eight_doubles next_changes(reader *values, reader *origins, secagg_dtype dtype) {
    const uint8_t *value = advance(values), *origin = advance(origins);
    eight_doubles d;
    if (dtype == SECAGG_FLOAT64) {
        for (size_t h = 0; h < 2; h++, value += LANE_BYTES, origin += LANE_BYTES) {
            const __m256i same = _mm256_cmpeq_epi64(load(value), load(origin));
            d.half[h] = _mm256_andnot_pd(_mm256_castsi256_pd(same),
                                         _mm256_sub_pd(load_doubles(value), load_doubles(origin)));
        }
        return d;
    }
    const __m256i left = load_stored(value, dtype), right = load_stored(origin, dtype);
    const __m256i same = _mm256_cmpeq_epi32(left, right);
    const eight_doubles to = as_doubles(_mm256_andnot_si256(same, left), dtype);
    const eight_doubles from = as_doubles(_mm256_andnot_si256(same, right), dtype);
    for (size_t h = 0; h < 2; h++) d.half[h] = _mm256_sub_pd(to.half[h], from.half[h]);
    return d;
}

static inline uint64_t greatest_lane(__m256d lanes, uint64_t peak) {
    for (size_t i = 0; i < 4; i++) peak = larger64(peak, bits_of(lanes[i]));
    return peak;
}

SPECIALISED uint64_t largest_as(const secagg_change *change, size_t first, size_t count,
                                secagg_dtype dtype) {
    reader values = read_from(change->values, first, dtype);
    reader origins = read_from(change->origin, first, dtype);
    __m256d peaks = _mm256_setzero_pd(), nans = peaks;
    size_t i = 0;
    for (; i + FLOATS_PER_STEP <= count; i += FLOATS_PER_STEP) {
        const eight_doubles d = next_changes(&values, &origins, dtype);
        peaks = _mm256_max_pd(_mm256_max_pd(magnitude(d.half[0]), magnitude(d.half[1])), peaks);
        nans = _mm256_or_pd(nans, _mm256_cmp_pd(d.half[0], d.half[1], _CMP_UNORD_Q));
    }
    return greatest_lane(magnitude(_mm256_or_pd(peaks, nans)),
                         PORTABLE.largest(change, first + i, count - i));
}

/* max_pd gives its second operand beside a NaN, which is right for a value that stayed as it was.
 * The NaNs that count are looked for among the floats. */
static uint64_t largest_float32(const secagg_change *change, size_t first, size_t count) {
    reader values = read_from(change->values, first, SECAGG_FLOAT32);
    reader origins = read_from(change->origin, first, SECAGG_FLOAT32);
    __m256d peaks[2] = {_mm256_setzero_pd(), _mm256_setzero_pd()};
    __m256i nans = _mm256_setzero_si256();
    size_t i = 0;
    for (; i + FLOATS_PER_STEP <= count; i += FLOATS_PER_STEP) {
        const __m256i value = load(values.at), origin = load(origins.at);
        const __m256 is_nan =
            _mm256_cmp_ps(_mm256_castsi256_ps(value), _mm256_castsi256_ps(origin), _CMP_UNORD_Q);
        nans = _mm256_or_si256(nans, _mm256_andnot_si256(_mm256_cmpeq_epi32(value, origin),
                                                         _mm256_castps_si256(is_nan)));
        const eight_doubles d = next_differences(&values, &origins, SECAGG_FLOAT32);
        for (size_t h = 0; h < 2; h++) peaks[h] = _mm256_max_pd(magnitude(d.half[h]), peaks[h]);
    }
    const uint64_t rest = PORTABLE.largest(change, first + i, count - i);
    const uint64_t any_nan = mask_if(_mm256_movemask_epi8(nans)) & INT64_MAX;
    return greatest_lane(_mm256_max_pd(peaks[0], peaks[1]), rest | any_nan);
}

static uint64_t largest(const secagg_change *change, size_t first, size_t count) {
    if (change->dtype == SECAGG_FLOAT32) return largest_float32(change, first, count);
    if (!is_float(change->dtype)) return PORTABLE.largest(change, first, count);
    WITH_FLOAT_DTYPE(change->dtype, return largest_as(change, first, count, DTYPE))
}

SPECIALISED void add_squares_as(double sums[SQUARE_LANES], const secagg_change *change,
                                size_t first, size_t count, secagg_dtype dtype) {
    reader values = read_from(change->values, first, dtype);
    reader origins = read_from(change->origin, first, dtype);
    const __m256d factor = _mm256_set1_pd(change->factor);
    __m256d lanes[SQUARE_LANES / 4];
    memcpy(lanes, sums, sizeof lanes);
    size_t i = 0;
    for (; i + SQUARE_LANES <= count; i += SQUARE_LANES) {
        for (size_t lane = 0; lane < SQUARE_LANES / 4; lane += 2) {
            const eight_doubles d = next_changes(&values, &origins, dtype);
            for (size_t h = 0; h < 2; h++) {
                __m256d term = _mm256_mul_pd(factor, d.half[h]);
                term = _mm256_andnot_pd(is_below(term, LEAST_SQUARED), term);
                lanes[lane + h] = _mm256_add_pd(lanes[lane + h], _mm256_mul_pd(term, term));
            }
        }
    }
    memcpy(sums, lanes, sizeof lanes);
    PORTABLE.add_squares(sums, change, first + i, count - i);
}

static void add_squares(double sums[SQUARE_LANES], const secagg_change *change, size_t first,
                        size_t count) {
    WITH_FLOAT_DTYPE(change->dtype, add_squares_as(sums, change, first, count, DTYPE))
}

/* floor(x * 2^32) + fraction, for |x| < 2^18. No step rounds. Only the low 51 bits are right: the
 * others are those of the shifter, which to_integers would take off. */
static inline __m256i add_fraction_low(__m256d x, __m256i fractions) {
    const __m256d whole = _mm256_floor_pd(_mm256_mul_pd(x, _mm256_set1_pd(0x1p32)));
    const __m256d shifted = _mm256_add_pd(whole, _mm256_set1_pd(0x1.8p52));
    return _mm256_add_epi64(_mm256_castpd_si256(shifted), fractions);
}

/* The same, with every bit right. */
static inline __m256i add_fraction(__m256d x, __m256i fractions) {
    return _mm256_sub_epi64(add_fraction_low(x, fractions),
                            _mm256_castpd_si256(_mm256_set1_pd(0x1.8p52)));
}

/* The high 32 bits of eight numbers. */
static inline __m256i high_halves(const __m256i numbers[2]) {
    const __m256 picked = _mm256_shuffle_ps(_mm256_castsi256_ps(numbers[0]),
                                            _mm256_castsi256_ps(numbers[1]), 0xdd);
    return _mm256_permute4x64_epi64(_mm256_castps_si256(picked), 0xd8);
}

/* Stores the low 1, 2 or 4 bytes of each of eight numbers. */
SPECIALISED void store_low(uint8_t *to, __m256i numbers, size_t width) {
    if (width == 4) {
        store(to, numbers);
        return;
    }
    numbers = _mm256_and_si256(numbers, _mm256_set1_epi32((1 << 8 * width) - 1));
    const __m128i pairs =
        _mm_packus_epi32(_mm256_castsi256_si128(numbers), _mm256_extracti128_si256(numbers, 1));
    if (width == 2) _mm_storeu_si128((void *)to, pairs);
    if (width == 1) store64(to, (uint64_t)_mm_cvtsi128_si64(_mm_packus_epi16(pairs, pairs)));
}

SPECIALISED void round_narrow(uint8_t *words, const uint8_t *draws, eight_doubles x, __m256i random,
                              size_t width) {
    __m256i sums[2];
    for (size_t h = 0; h < 2; h++) {
        const __m256i fractions = _mm256_cvtepu32_epi64(load_half(draws + 16 * h));
        if (width < 4) {
            sums[h] = add_fraction_low(x.half[h], fractions);
        } else {
            const __m256d whole = nearest(x.half[h]);
            sums[h] = _mm256_add_epi64(add_fraction(_mm256_sub_pd(x.half[h], whole), fractions),
                                       _mm256_slli_epi64(to_integers(whole), 32));
        }
    }
    store_low(words, _mm256_blendv_epi8(high_halves(sums), load(draws), random), width);
}

static inline void round_wide(uint8_t *words, const uint8_t *draws, __m256d x, __m256i random) {
    const __m256d whole = nearest(x);
    const __m256i fractions = _mm256_and_si256(load(draws), _mm256_set1_epi64x(UINT32_MAX));
    const __m256i sum = add_fraction(_mm256_sub_pd(x, whole), fractions);
    /* Its high half is -1, 0 or 1, to be widened with its sign. */
    const __m256i carry =
        _mm256_blend_epi32(_mm256_srli_epi64(sum, 32), _mm256_srai_epi32(sum, 31), 0xaa);
    const __m256i rounded = _mm256_add_epi64(to_wide_words(whole), carry);
    store(words, _mm256_blendv_epi8(rounded, load(draws), random));
}

/* The least magnitude that is too large for words of `width` bytes. */
static inline double word_limit(size_t width) { return double_of((1022 + 8 * width) << 52); }

/* factor * d, or 0 where that is too large for its word. */
static inline __m256d scaled(__m256d d, double factor, size_t width) {
    const __m256d x = _mm256_mul_pd(_mm256_set1_pd(factor), d);
    return _mm256_and_pd(is_below(x, word_limit(width)), x);
}

SPECIALISED void scale_as(eight_doubles *x, secagg_change change, size_t first, size_t steps,
                          secagg_dtype dtype) {
    reader values = read_from(change.values, first, dtype);
    reader origins = read_from(change.origin, first, dtype);
    for (size_t step = 0; step < steps; step++) {
        const eight_doubles d = next_differences(&values, &origins, dtype);
        for (size_t h = 0; h < 2; h++) {
            x[step].half[h] = scaled(d.half[h], change.factor, change.run.word_bytes);
        }
    }
}

static inline __m128i half_of(__m256i numbers, size_t h) {
    return h ? _mm256_extracti128_si256(numbers, 1) : _mm256_castsi256_si128(numbers);
}

/* As half_gap, but gives the doubles' exponent fields. */
SPECIALISED __m256i half_gap_exponents(__m256i stored, dtype_format format) {
    const int mantissa_bits = (int)format.mantissa_bits;
    const __m256i one = _mm256_set1_epi32(1);
    const __m256i size = _mm256_and_si256(stored, _mm256_set1_epi32(0x7fff));
    const __m256i exponent =
        _mm256_max_epi32(_mm256_srai_epi32(_mm256_sub_epi32(size, one), mantissa_bits), one);
    const __m256i finite = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)infinity_bits(format)), size);
    const __m256i rebias = _mm256_set1_epi32(1022 - format.bias - mantissa_bits);
    return _mm256_and_si256(finite, _mm256_add_epi32(exponent, rebias));
}

/* The greatest whole double below |bound|, or 0. Adding a true comparison takes 1 off the bits. */
static inline __m256d whole_below(__m256d bound) {
    const __m256i bits = _mm256_castpd_si256(magnitude(bound));
    const __m256i below = _mm256_add_epi64(bits, _mm256_cmpgt_epi64(bits, _mm256_setzero_si256()));
    return _mm256_floor_pd(_mm256_castsi256_pd(below));
}

/* As scaled_with_dither in the portable loops. */
SPECIALISED void scale_with_dither(eight_doubles *x, dither added, secagg_change change,
                                   size_t first, size_t steps, secagg_dtype dtype) {
    reader values = read_from(change.values, first, dtype);
    reader origins = read_from(change.origin, first, dtype);
    const __m256d cap = _mm256_set1_pd(added.cap), factor = _mm256_set1_pd(change.factor);
    for (size_t step = 0; step < steps; step++) {
        const __m256i value = load_stored(values.at, dtype);
        const __m256i same = _mm256_cmpeq_epi32(value, load_stored(origins.at, dtype));
        const __m256i exponents = half_gap_exponents(value, format_of(dtype));
        const __m256i draws = load(added.draws + step * LANE_BYTES);
        const eight_doubles d = next_differences(&values, &origins, dtype);
#pragma GCC unroll 2
        for (size_t h = 0; h < 2; h++) {
            const __m256i gap = _mm256_slli_epi64(_mm256_cvtepu32_epi64(half_of(exponents, h)), 52);
            const __m256d a = _mm256_min_pd(_mm256_castsi256_pd(gap), cap);
            const __m256d r = _mm256_fmadd_pd(_mm256_cvtepi32_pd(half_of(draws, h)),
                                              _mm256_set1_pd(0x1p-31), _mm256_set1_pd(0x1p-32));
            const __m256d uncut = scaled(_mm256_add_pd(d.half[h], _mm256_mul_pd(a, r)),
                                         change.factor, change.run.word_bytes);
            const __m256d most =
                whole_below(_mm256_mul_pd(_mm256_mul_pd(a, factor), _mm256_set1_pd(DITHER_MARGIN)));
            const __m256d cut = _mm256_or_pd(_mm256_min_pd(most, magnitude(uncut)), sign_of(uncut));
            const __m256i unchanged = _mm256_cvtepi32_epi64(half_of(same, h));
            x[step].half[h] = _mm256_blendv_pd(uncut, cut, _mm256_castsi256_pd(unchanged));
        }
    }
}

SPECIALISED void round_to(uint8_t *words, const uint8_t *draws, const eight_doubles *x,
                          size_t steps, __m256i random, size_t width) {
    for (size_t step = 0; step < steps; step++) {
        if (width < 8) round_narrow(words, draws, x[step], random, width);
        for (size_t h = 0; width == 8 && h < 2; h++) {
            round_wide(words + LANE_BYTES * h, draws + LANE_BYTES * h, x[step].half[h], random);
        }
        words += FLOATS_PER_STEP * width, draws += FLOATS_PER_STEP * draw_bytes(width);
    }
}

/* Two short loops keep more values in flight than one long one. */
static void round_words(uint8_t *words, const uint8_t *draws, dither added,
                        const secagg_change *change, size_t first, size_t count) {
    const size_t width = change->run.word_bytes;
    const __m256i random = _mm256_set1_epi64x((long long)mask_if(change->random));
    eight_doubles x[8];
    while (count >= FLOATS_PER_STEP) {
        const size_t steps = smaller(count / FLOATS_PER_STEP, sizeof x / sizeof *x);
        if (!added.draws) {
            WITH_FLOAT_DTYPE(change->dtype, scale_as(x, *change, first, steps, DTYPE))
        } else if (change->dtype == SECAGG_FLOAT16) {
            scale_with_dither(x, added, *change, first, steps, SECAGG_FLOAT16);
        } else {
            scale_with_dither(x, added, *change, first, steps, SECAGG_BFLOAT16);
        }
        switch (width) {
        case 1: round_to(words, draws, x, steps, random, 1); break;
        case 2: round_to(words, draws, x, steps, random, 2); break;
        case 4: round_to(words, draws, x, steps, random, 4); break;
        default: round_to(words, draws, x, steps, random, 8);
        }
        const size_t done = steps * FLOATS_PER_STEP;
        words += done * width, draws += done * draw_bytes(width), first += done, count -= done;
        if (added.draws) added.draws += done * DITHER_DRAW_BYTES;
    }
    secagg_wipe(x, sizeof x);
    PORTABLE.round(words, draws, added, change, first, count);
}

/* Four signed words of up to 8 bytes. The widest are joined from halves, with one rounding. */
static inline __m256d words_as_doubles(const uint8_t *from, size_t width) {
    if (width == 1) {
        return _mm256_cvtepi32_pd(_mm_cvtepi8_epi32(_mm_cvtsi32_si128((int)load32(from))));
    }
    if (width == 2) {
        return _mm256_cvtepi32_pd(_mm_cvtepi16_epi32(_mm_cvtsi64_si128((long long)load64(from))));
    }
    if (width == 4) return _mm256_cvtepi32_pd(load_half(from));
    const __m256i words = load(from), shifter = _mm256_castpd_si256(_mm256_set1_pd(0x1p52));
    const __m256i highs = high_halves((__m256i[]){words, words});
    const __m256d high = _mm256_cvtepi32_pd(_mm256_castsi256_si128(highs));
    const __m256d low = _mm256_castsi256_pd(_mm256_blend_epi32(words, shifter, 0xaa));
    return _mm256_fmadd_pd(high, _mm256_set1_pd(0x1p32), _mm256_sub_pd(low, _mm256_set1_pd(0x1p52)));
}

/* Rounds magnitudes to a 2-byte dtype, by adding a power of two whose last place is theirs. The
 * conversion to float that follows is then exact. */
SPECIALISED __m256d round_to_half(__m256d size, secagg_dtype dtype) {
    const dtype_format format = format_of(dtype);
    const __m256d power = _mm256_max_pd(_mm256_and_pd(size, _mm256_set1_pd(INFINITY)),
                                        _mm256_set1_pd(ldexp(1, 1 - format.bias)));
    const __m256d shifter =
        _mm256_mul_pd(power, _mm256_set1_pd(ldexp(1, 52 - (int)format.mantissa_bits)));
    return _mm256_sub_pd(_mm256_add_pd(size, shifter), shifter);
}

/* The stored bits of eight doubles, given as their sizes, which fit the dtype, and their signs. */
SPECIALISED __m256i as_stored(eight_doubles sizes, const __m256i signs[2], secagg_dtype dtype) {
    __m128 floats[2];
    for (size_t h = 0; h < 2; h++) {
        __m256d size = dtype == SECAGG_FLOAT32 ? sizes.half[h] : round_to_half(sizes.half[h], dtype);
        if (dtype == SECAGG_FLOAT16) size = _mm256_mul_pd(size, _mm256_set1_pd(0x1p-112));
        floats[h] = _mm256_cvtpd_ps(size);
    }
    __m256i bits = _mm256_castps_si256(_mm256_set_m128(floats[1], floats[0]));
    if (dtype == SECAGG_FLOAT16) bits = _mm256_slli_epi32(bits, 3);
    bits = _mm256_or_si256(bits, high_halves(signs));
    return dtype == SECAGG_FLOAT32 ? bits : _mm256_srli_epi32(bits, 16);
}

SPECIALISED double restore_as(uint8_t *values, const uint8_t *words, const secagg_change *change,
                              size_t first, size_t count, secagg_dtype dtype) {
    const size_t width = change->run.word_bytes, bytes = format_of(dtype).bytes, end = first + count;
    const __m256d factor = _mm256_set1_pd(change->factor), zero = _mm256_setzero_pd();
    const __m256d most = _mm256_set1_pd(float_as_double(infinity_bits(format_of(dtype)) - 1, dtype));
    reader origins = read_from(change->origin, first, dtype);
    __m256d peaks = zero;
    size_t i = first;
    for (; width <= 8 && i + FLOATS_PER_STEP <= end; i += FLOATS_PER_STEP) {
        const uint8_t *from = advance(&origins);
        const eight_doubles origin = load_as_doubles(from, dtype);
        eight_doubles sizes;
        __m256i signs[2], moved[2];
#pragma GCC unroll 2
        for (size_t h = 0; h < 2; h++) {
            const __m256d word = words_as_doubles(words + (i + 4 * h) * width, width);
            const __m256d value = _mm256_add_pd(origin.half[h], _mm256_mul_pd(word, factor));
            const __m256d finite = is_below(origin.half[h], INFINITY);
            const __m256d size = _mm256_and_pd(finite, magnitude(value));
            const __m256d sign = sign_of(value);
            const __m256d moves = _mm256_and_pd(finite, _mm256_cmp_pd(word, zero, _CMP_NEQ_OQ));
            peaks = _mm256_max_pd(peaks, size);
            sizes.half[h] = _mm256_min_pd(size, most);
            signs[h] = _mm256_castpd_si256(sign), moved[h] = _mm256_castpd_si256(moves);
            if (bytes < 8) continue;
            const __m256d result = _mm256_or_pd(sizes.half[h], sign);
            store(values + (i + 4 * h) * 8,
                  _mm256_castpd_si256(_mm256_blendv_pd(origin.half[h], result, moves)));
        }
        if (bytes == 8) continue;
        const __m256i bits = _mm256_blendv_epi8(load_stored(from, dtype),
                                                as_stored(sizes, signs, dtype), high_halves(moved));
        store_low(values + i * bytes, bits, bytes);
    }
    const double rest = PORTABLE.restore(values, words, change, i, end - i);
    return fmin(double_of(greatest_lane(peaks, bits_of(rest))), DBL_MAX);
}

/* The usual case, for a factor that is not 0. It clamps nothing, so it leaves the rest to the
 * general loop at the first result that is not finite. */
SPECIALISED double restore_float32(uint8_t *values, const uint8_t *words,
                                   const secagg_change *change, size_t first, size_t count,
                                   size_t width) {
    const __m256d factor = _mm256_set1_pd(change->factor), zero = _mm256_setzero_pd();
    const __m256i exponent = _mm256_set1_epi32(0x7f800000);
    reader origins = read_from(change->origin, first, SECAGG_FLOAT32);
    __m256d peaks = zero;
    size_t i = first;
    for (; i + FLOATS_PER_STEP <= first + count; i += FLOATS_PER_STEP) {
        const eight_doubles origin = load_as_doubles(advance(&origins), SECAGG_FLOAT32);
        __m256d sums[2];
        for (size_t h = 0; h < 2; h++) {
            const __m256d word = words_as_doubles(words + (i + 4 * h) * width, width);
            /* 0 - word * factor is +0 for a word of 0, and subtracting that keeps even a -0. */
            sums[h] = _mm256_sub_pd(origin.half[h], _mm256_fnmadd_pd(word, factor, zero));
        }
        const __m256i bits =
            _mm256_castps_si256(_mm256_set_m128(_mm256_cvtpd_ps(sums[1]), _mm256_cvtpd_ps(sums[0])));
        const __m256i not_finite = _mm256_cmpeq_epi32(_mm256_and_si256(bits, exponent), exponent);
        if (_mm256_movemask_epi8(not_finite)) break;
        peaks = _mm256_max_pd(peaks, _mm256_max_pd(magnitude(sums[0]), magnitude(sums[1])));
        store(values + 4 * i, bits);
    }
    const double rest = restore_as(values, words, change, i, first + count - i, SECAGG_FLOAT32);
    return double_of(greatest_lane(peaks, bits_of(rest)));
}

static double restore(uint8_t *values, const uint8_t *words, const secagg_change *change,
                      size_t first, size_t count) {
    if (change->dtype == SECAGG_FLOAT32 && change->factor != 0) {
        const size_t width = change->run.word_bytes;
        if (width == 1) return restore_float32(values, words, change, first, count, 1);
        if (width == 2) return restore_float32(values, words, change, first, count, 2);
    }
    WITH_FLOAT_DTYPE(change->dtype, return restore_as(values, words, change, first, count, DTYPE))
}

const change_kernel secagg_avx2_changes = {largest, add_squares, round_words, restore};
#endif
