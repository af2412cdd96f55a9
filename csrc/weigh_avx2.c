/* The inner loop of the sum tags' hash, four words at a time. */
#include "kernel.h"

#ifdef __x86_64__
#include "avx2.h"

enum { WORDS_PER_STEP = 4, MAX_PIECES = 3 };

/* Puts the digit of each of four words in the low half of a lane. */
SPECIALISED __m256i load_digits(const uint8_t *words, size_t word_bytes, size_t digit_at) {
    switch (word_bytes) {
    case 1: return _mm256_cvtepi8_epi64(_mm_cvtsi32_si128((int)load32(words)));
    case 2: return _mm256_cvtepi16_epi64(_mm_loadl_epi64((const void *)words));
    case 4: return _mm256_cvtepi32_epi64(_mm_loadu_si128((const void *)words));
    default: return digit_at ? _mm256_srli_epi64(load(words), 32) : load(words);
    }
}

static int64_t sum_of_lanes(__m256i lanes) {
    return _mm256_extract_epi64(lanes, 0) + _mm256_extract_epi64(lanes, 1) +
           _mm256_extract_epi64(lanes, 2) + _mm256_extract_epi64(lanes, 3);
}

/* A factor is cut into pieces, so that a block's sum for each piece fits in 63 bits: 2^10 products
 * of a 16-bit digit and a 30-bit piece, or of a 32-bit digit and a 20-bit piece. */
SPECIALISED int128 weigh_steps(const uint8_t *words, size_t word_bytes, size_t count,
                               size_t digit_at, const uint64_t *factors) {
    const int pieces = word_bytes <= 2 ? 2 : MAX_PIECES, piece_bits = HASH_FACTOR_BITS / pieces;
    const bool is_signed = digit_at + HASH_DIGIT_BYTES >= word_bytes;
    const __m256i piece_mask = _mm256_set1_epi64x((1 << piece_bits) - 1);
    __m256i sums[MAX_PIECES] = {{0}};
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i += WORDS_PER_STEP) {
        const __m256i digits = load_digits(words + i * word_bytes, word_bytes, digit_at);
        __m256i rest = load((const uint8_t *)(factors + i));
        for (int j = 0; j < pieces; j++) {
            const __m256i piece = j + 1 < pieces ? _mm256_and_si256(rest, piece_mask) : rest;
            const __m256i products =
                is_signed ? _mm256_mul_epi32(digits, piece) : _mm256_mul_epu32(digits, piece);
            sums[j] = _mm256_add_epi64(sums[j], products);
            rest = _mm256_srli_epi64(rest, piece_bits);
        }
    }
    int128 sum = 0;
    for (int j = pieces - 1; j >= 0; j--) sum = sum * (1 << piece_bits) + sum_of_lanes(sums[j]);
    return sum;
}

/* Words of more than 8 bytes, and the last few of any width, are left to the portable loop. */
int128 secagg_avx2_weigh(const uint8_t *words, secagg_run run, size_t digit_at,
                         const uint64_t *factors) {
    const size_t width = run.word_bytes;
    const size_t done = width <= 8 ? run.count / WORDS_PER_STEP * WORDS_PER_STEP : 0;
    int128 sum = 0;
    if (width == 1) sum = weigh_steps(words, 1, done, 0, factors);
    if (width == 2) sum = weigh_steps(words, 2, done, 0, factors);
    if (width == 4) sum = weigh_steps(words, 4, done, 0, factors);
    if (width == 8 && digit_at == 0) sum = weigh_steps(words, 8, done, 0, factors);
    if (width == 8 && digit_at != 0) sum = weigh_steps(words, 8, done, HASH_DIGIT_BYTES, factors);
    run.count -= done;
    return sum + secagg_portable_weigh(words + width * done, run, digit_at, factors + done);
}
#endif
