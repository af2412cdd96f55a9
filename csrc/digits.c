/* Narrow signed words as balanced digits, so that a negative word borrows from its neighbour and
 * a sum of 32-bit numbers carries nothing from one word into the next. */
#include "common.h"

static bool is_valid(const uint8_t *words, size_t size, size_t word_bytes) {
    return (words || !size) && size % 4 == 0 &&
           (word_bytes == 1 || word_bytes == 2 || word_bytes == 4);
}

/* Flipping its sign bit adds half its range to a word, which makes it an ordinary digit. */
static uint32_t sign_bits(size_t word_bytes) { return word_bytes == 1 ? 0x80808080 : 0x80008000; }

secagg_status secagg_fold_digits(uint8_t *words, size_t size, size_t word_bytes) {
    if (!is_valid(words, size, word_bytes)) return SECAGG_BAD_ARGUMENT;
    if (word_bytes == 4) return SECAGG_OK;
    const uint32_t signs = sign_bits(word_bytes);
    for (size_t at = 0; at < size; at += 4) {
        store32(words + at, (load32(words + at) ^ signs) - signs);
    }
    return SECAGG_OK;
}

secagg_status secagg_unfold_digits(uint8_t *words, size_t size, size_t word_bytes) {
    if (!is_valid(words, size, word_bytes)) return SECAGG_BAD_ARGUMENT;
    if (word_bytes == 4) return SECAGG_OK;
    const uint32_t signs = sign_bits(word_bytes);
    for (size_t at = 0; at < size; at += 4) {
        store32(words + at, (load32(words + at) + signs) ^ signs);
    }
    return SECAGG_OK;
}
