/* What the AVX2 loops share. */
#ifndef SECAGG_AVX2_H
#define SECAGG_AVX2_H

#include <immintrin.h>
#include <stdint.h>

enum { LANE_BYTES = 32, FLOATS_PER_STEP = 8 };

static inline __m256i load(const uint8_t *from) { return _mm256_loadu_si256((const void *)from); }

static inline void store(uint8_t *to, __m256i value) { _mm256_storeu_si256((void *)to, value); }

/* Ties go to even, whatever rounding mode the caller has set. */
static inline __m256d nearest(__m256d value) {
    return _mm256_round_pd(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

/* Adding 1.5 * 2^52 to a small whole number leaves it in the low bits. */
static inline __m256i to_integers(__m256d whole) {
    const __m256d shifter = _mm256_set1_pd(0x1.8p52);
    return _mm256_sub_epi64(_mm256_castpd_si256(_mm256_add_pd(whole, shifter)),
                            _mm256_castpd_si256(shifter));
}

/* AVX2 has no conversion to 64 bits, so the word is put together from two halves. */
static inline __m256i to_wide_words(__m256d exact) {
    __m256d high = nearest(_mm256_mul_pd(exact, _mm256_set1_pd(0x1p-32)));
    __m256d low = nearest(_mm256_fnmadd_pd(high, _mm256_set1_pd(0x1p32), exact));
    return _mm256_add_epi64(_mm256_slli_epi64(to_integers(high), 32), to_integers(low));
}

#endif
