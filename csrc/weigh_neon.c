/* The inner loop of the sum tags' hash, sixteen words at a time. */
#include "kernel.h"

#ifdef __aarch64__
#include "neon.h"

enum { WORDS_PER_STEP = 16, MAX_PIECES = 3 };

_Static_assert(HASH_FACTOR_BITS == 60, "cut_factors spells its shifts out");

/* Cuts each of four factors into two pieces of 30 bits or three of 20, the lowest first. */
SPECIALISED void cut_factors(uint32x4_t *pieces, int piece_count, const uint64_t *factors) {
    const uint8_t *from = (const uint8_t *)factors;
    const uint64x2_t first = load_64s(from), second = load_64s(from + VECTOR_BYTES);
    const uint32x4_t mask = vdupq_n_u32((1 << HASH_FACTOR_BITS / piece_count) - 1);
    pieces[0] = vandq_u32(low_halves(first, second), mask);
    if (piece_count == 2) {
        pieces[1] = vshrn_high_n_u64(vshrn_n_u64(first, 30), second, 30);
    } else {
        pieces[1] = vandq_u32(vshrn_high_n_u64(vshrn_n_u64(first, 20), second, 20), mask);
        pieces[2] = vshrq_n_u32(high_halves(first, second), 40 - 32);
    }
}

/* A factor is cut into pieces, so that a block's sum for each piece fits in 63 bits: 2^10 products
 * of a 16-bit word and a 30-bit piece, or of a 32-bit word and a 20-bit piece. */
SPECIALISED int128 weigh_steps(const uint8_t *words, size_t width, size_t steps,
                               const uint64_t *factors) {
    const int piece_count = width <= 2 ? 2 : MAX_PIECES;
    int64x2_t sums[MAX_PIECES] = {{0}};
    for (size_t step = 0; step < steps; step++) {
        UNROLLED for (size_t i = 0; i < WORDS_PER_STEP; i += 4) {
            const int32x4_t four = load_signed(words + i * width, width);
            uint32x4_t pieces[MAX_PIECES];
            cut_factors(pieces, piece_count, factors + i);
            UNROLLED for (int j = 0; j < piece_count; j++) {
                const int32x4_t piece = vreinterpretq_s32_u32(pieces[j]);
                sums[j] = vmlal_s32(sums[j], vget_low_s32(four), vget_low_s32(piece));
                sums[j] = vmlal_high_s32(sums[j], four, piece);
            }
        }
        words += WORDS_PER_STEP * width;
        factors += WORDS_PER_STEP;
    }
    int128 sum = 0;
    for (int j = piece_count - 1; j >= 0; j--) {
        sum = sum * (1 << HASH_FACTOR_BITS / piece_count) + vaddvq_s64(sums[j]);
    }
    return sum;
}

/* Words of several digits, and the last few of any width, are left to the portable loop. */
int128 secagg_neon_weigh(const uint8_t *words, secagg_run run, size_t digit_at,
                         const uint64_t *factors) {
    const size_t width = run.word_bytes;
    const size_t steps = width <= HASH_DIGIT_BYTES ? run.count / WORDS_PER_STEP : 0;
    int128 sum = 0;
    if (width == 1) sum = weigh_steps(words, 1, steps, factors);
    if (width == 2) sum = weigh_steps(words, 2, steps, factors);
    if (width == 4) sum = weigh_steps(words, 4, steps, factors);
    const size_t done = steps * WORDS_PER_STEP;
    run.count -= done;
    return sum + secagg_portable_weigh(words + width * done, run, digit_at, factors + done);
}
#endif
