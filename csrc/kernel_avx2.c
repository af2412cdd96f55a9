/* Each loop leaves its last few elements to the portable kernel. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

enum { LANE_BYTES = 32, FLOATS_PER_STEP = 8 };

static inline __m256i load(const uint8_t *from) { return _mm256_loadu_si256((const void *)from); }

static inline void store(uint8_t *to, __m256i value) { _mm256_storeu_si256((void *)to, value); }

/* round(mantissa * weight * 2^(left - right)) in four lanes, as round_shift64 does it.
 * Shifts of 64 and more give 0 here, so they need no clamp. */
static inline __m256i scale_lanes(__m256i mantissa, __m256i weight, __m256i left, __m256i right) {
    const __m256i one = _mm256_set1_epi64x(1);
    __m256i product = _mm256_sllv_epi64(_mm256_mul_epu32(mantissa, weight), left);
    __m256i even = _mm256_andnot_si256(_mm256_srlv_epi64(product, right), one);
    __m256i half = _mm256_sub_epi64(_mm256_sllv_epi64(one, right), even);
    __m256i doubled = _mm256_add_epi64(product, product);
    return _mm256_srli_epi64(_mm256_srlv_epi64(_mm256_add_epi64(doubled, half), right), 1);
}

static inline __m256i with_sign(__m256i magnitude, __m256i sign) {
    return _mm256_sub_epi64(_mm256_xor_si256(magnitude, sign), sign);
}

static uint32_t quantize(uint8_t *words, size_t word_bytes, const uint8_t *floats, size_t count,
                         const float_scale *scale) {
    const __m256i zero = _mm256_setzero_si256(), one = _mm256_set1_epi32(1);
    const __m256i mantissa_bits = _mm256_set1_epi32((int)scale->mantissa_bits);
    const __m256i offset = _mm256_set1_epi32(scale->exponent_offset + 1);
    const __m256i weight = _mm256_set1_epi64x(scale->weight);
    __m256i peaks = zero;
    size_t i = 0;
    for (; i + FLOATS_PER_STEP <= count; i += FLOATS_PER_STEP) {
        __m256i bits = load(floats + 4 * i);
        /* Unpacking works within each half, so this order makes 64-bit words come out in line. */
        if (word_bytes == 8) bits = _mm256_permute4x64_epi64(bits, _MM_SHUFFLE(3, 1, 2, 0));
        __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(INT32_MAX));
        peaks = _mm256_max_epu32(peaks, magnitude);

        __m256i stored = _mm256_srlv_epi32(magnitude, mantissa_bits);
        __m256i above_least = _mm256_subs_epu16(stored, one);
        __m256i mantissa = _mm256_sub_epi32(magnitude, _mm256_sllv_epi32(above_least, mantissa_bits));
        __m256i shift = _mm256_add_epi32(above_least, offset);
        __m256i left = _mm256_max_epi32(shift, zero), right = _mm256_sub_epi32(left, shift);

        __m256i low = scale_lanes(_mm256_unpacklo_epi32(mantissa, zero), weight,
                                  _mm256_unpacklo_epi32(left, zero),
                                  _mm256_unpacklo_epi32(right, zero));
        __m256i high = scale_lanes(_mm256_unpackhi_epi32(mantissa, zero), weight,
                                   _mm256_unpackhi_epi32(left, zero),
                                   _mm256_unpackhi_epi32(right, zero));
        if (word_bytes == 4) {
            __m256 packed = _mm256_shuffle_ps(_mm256_castsi256_ps(low), _mm256_castsi256_ps(high),
                                              _MM_SHUFFLE(2, 0, 2, 0));
            store(words + 4 * i, _mm256_sign_epi32(_mm256_castps_si256(packed), bits));
        } else {
            __m256i sign = _mm256_srai_epi32(bits, 31);
            store(words + 8 * i, with_sign(low, _mm256_unpacklo_epi32(sign, sign)));
            store(words + 8 * i + LANE_BYTES, with_sign(high, _mm256_unpackhi_epi32(sign, sign)));
        }
    }
    uint32_t rest = secagg_portable_kernel.quantize(words + word_bytes * i, word_bytes,
                                                    floats + 4 * i, count - i, scale);
    __m128i peak = _mm_max_epu32(_mm256_castsi256_si128(peaks), _mm256_extracti128_si256(peaks, 1));
    peak = _mm_max_epu32(peak, _mm_cvtsi32_si128((int)rest));
    peak = _mm_max_epu32(peak, _mm_srli_si128(peak, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(peak, _mm_srli_si128(peak, 4)));
}

#define COMBINE_LANES(operation)                                               \
    _Pragma("GCC unroll 4") for (; at + LANE_BYTES <= size; at += LANE_BYTES) { \
        store(result + at, operation(load(left + at), load(right + at)));      \
    }

static void add(uint8_t *result, const uint8_t *left, const uint8_t *right, secagg_run run,
                bool subtract) {
    const size_t size = run.word_bytes * run.count;
    size_t at = 0;
    if (run.word_bytes == 4 && subtract) COMBINE_LANES(_mm256_sub_epi32)
    if (run.word_bytes == 4 && !subtract) COMBINE_LANES(_mm256_add_epi32)
    if (run.word_bytes == 8 && subtract) COMBINE_LANES(_mm256_sub_epi64)
    if (run.word_bytes == 8 && !subtract) COMBINE_LANES(_mm256_add_epi64)
    if (at == size) return;
    run.count -= at / run.word_bytes;
    secagg_portable_kernel.add(result + at, left + at, right + at, run, subtract);
}

/* The products of each nibble are looked up within a register, so no address is secret. */
static void multiply_add(uint8_t *total, const uint8_t *bytes, size_t size, uint8_t factor) {
    uint64_t first = gf_multiply(0x0706050403020100, factor);
    uint64_t second = gf_multiply(0x0f0e0d0c0b0a0908, factor);
    const __m256i low_table = _mm256_broadcastsi128_si256(
        _mm_set_epi64x((long long)second, (long long)first));
    const __m256i high_table = _mm256_broadcastsi128_si256(
        _mm_set_epi64x((long long)gf_multiply(second, 16), (long long)gf_multiply(first, 16)));
    const __m256i nibble = _mm256_set1_epi8(15);
    size_t at = 0;
    for (; at + LANE_BYTES <= size; at += LANE_BYTES) {
        __m256i value = load(bytes + at);
        __m256i low = _mm256_shuffle_epi8(low_table, _mm256_and_si256(value, nibble));
        __m256i high = _mm256_shuffle_epi8(high_table,
                                           _mm256_and_si256(_mm256_srli_epi16(value, 4), nibble));
        store(total + at, _mm256_xor_si256(load(total + at), _mm256_xor_si256(low, high)));
    }
    secagg_portable_kernel.multiply_add(total + at, bytes + at, size - at, factor);
}

const kernel secagg_avx2_kernel = {"avx2", quantize, add, multiply_add};
#endif
