/* The inner loop of the sum tags' hash. */
#include "formats.h"
#include "kernel.h"

SPECIALISED int128 weigh_digits(const uint8_t *digits, size_t digit_bytes, bool is_signed,
                                secagg_run run, const uint64_t *factors) {
    const unsigned spare_bits = 64 - 8 * (unsigned)digit_bytes;
    int128 sum = 0;
    for (size_t i = 0; i < run.count; i++) {
        const uint64_t bits = load_bits(digits + i * run.word_bytes, digit_bytes);
        const int64_t digit =
            is_signed ? (int64_t)(bits << spare_bits) >> spare_bits : (int64_t)bits;
        sum += (int128)digit * (int64_t)factors[i];
    }
    return sum;
}

int128 secagg_portable_weigh(const uint8_t *words, secagg_run run, size_t digit_at,
                             const uint64_t *factors) {
    if (run.word_bytes == 1) return weigh_digits(words, 1, true, run, factors);
    if (run.word_bytes == 2) return weigh_digits(words, 2, true, run, factors);
    const bool is_top = digit_at + HASH_DIGIT_BYTES == run.word_bytes;
    if (is_top && run.word_bytes != HASH_UNSIGNED_WORD_BYTES) {
        return weigh_digits(words + digit_at, HASH_DIGIT_BYTES, true, run, factors);
    }
    return weigh_digits(words + digit_at, HASH_DIGIT_BYTES, false, run, factors);
}
