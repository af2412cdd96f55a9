/* Each loop leaves its last few elements to the portable kernel. */
#include "kernel.h"

#ifdef __x86_64__
#include <math.h>

#include "avx2.h"
#include "noise_level.h"

static uint32_t quantize(uint8_t *words, secagg_run run, const uint8_t *floats, uint32_t weight,
                         unsigned fraction_bits) {
    const __m256d scale = _mm256_set1_pd(weight * ldexp(1, (int)fraction_bits));
    __m256i peaks = _mm256_setzero_si256();
    size_t i = 0;
    for (; i + FLOATS_PER_STEP <= run.count; i += FLOATS_PER_STEP) {
        const uint8_t *from = floats + 4 * i;
        peaks = _mm256_max_epu32(peaks, _mm256_and_si256(load(from), _mm256_set1_epi32(INT32_MAX)));
        for (size_t half = 0; half < 2; half++) {
            __m128 values = _mm_castsi128_ps(_mm_loadu_si128((const void *)(from + 16 * half)));
            __m256d exact = _mm256_mul_pd(_mm256_cvtps_pd(values), scale);
            uint8_t *to = words + run.word_bytes * (i + 4 * half);
            if (run.word_bytes == 4) {
                _mm_storeu_si128((void *)to, _mm256_cvttpd_epi32(nearest(exact)));
            } else {
                store(to, to_wide_words(exact));
            }
        }
    }
    run.count -= i;
    uint32_t rest = secagg_portable_kernel.quantize(words + run.word_bytes * i, run, floats + 4 * i,
                                                    weight, fraction_bits);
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
    if (run.word_bytes == 1 && subtract) COMBINE_LANES(_mm256_sub_epi8)
    if (run.word_bytes == 1 && !subtract) COMBINE_LANES(_mm256_add_epi8)
    if (run.word_bytes == 2 && subtract) COMBINE_LANES(_mm256_sub_epi16)
    if (run.word_bytes == 2 && !subtract) COMBINE_LANES(_mm256_add_epi16)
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

const kernel secagg_avx2_kernel = {"avx2", quantize, add, multiply_add,
                                   add_noise_level, secagg_avx2_weigh, &secagg_avx2_changes};
#endif
