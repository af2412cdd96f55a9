/* Signed words as balanced digits of a plaintext.
 *
 * Let B have the sign bit of each word set. XOR with B adds half its range to each word, which
 * makes it an ordinary digit. So the plaintext is (words XOR B) - B, with no carry to follow. */
#include "jl_ring.h"

/* Returns the bytes of words in a full plaintext, or 0 if the arguments do not fit together. */
static size_t packed_bytes(jl_ring *ring, const secagg_jl_modulus *modulus, const secagg_run *run,
                           size_t count) {
    if (!secagg_jl_ring_init(ring, modulus) || !run) return 0;
    if (run->word_bytes != 4 && run->word_bytes != 8 && run->word_bytes != 16) return 0;
    size_t slots = (ring->bits - 2) / (8 * run->word_bytes);
    return slots && divide_up(run->count, slots) == count ? slots * run->word_bytes : 0;
}

static void sign_bits(const jl_ring *ring, mp_limb_t *bias, size_t size, size_t word_bytes) {
    mpn_zero(bias, ring->n);
    for (size_t end = word_bytes; end <= size; end += word_bytes) ((uint8_t *)bias)[end - 1] = 0x80;
}

secagg_status secagg_jl_pack(uint8_t *plaintexts, size_t count, const secagg_jl_modulus *modulus,
                             const uint8_t *words, const secagg_run *run) {
    jl_ring ring;
    size_t step = packed_bytes(&ring, modulus, run, count);
    if (!step || (count && (!plaintexts || !words))) return SECAGG_BAD_ARGUMENT;
    jl_half x, bias;
    for (size_t i = 0; i < count; i++) {
        size_t size = smaller(step, run->count * run->word_bytes - i * step);
        sign_bits(&ring, bias, size, run->word_bytes);
        mpn_zero(x, ring.n);
        memcpy(x, words + i * step, size);
        mpn_xor_n(x, x, bias, ring.n);
        mpn_cnd_add_n(mpn_sub_n(x, x, bias, ring.n), x, x, ring.modulus, ring.n);
        memcpy(plaintexts + i * ring.half_bytes, x, ring.half_bytes);
    }
    secagg_wipe(x, sizeof x);
    return SECAGG_OK;
}

secagg_status secagg_jl_unpack(uint8_t *words, const secagg_run *run,
                               const secagg_jl_modulus *modulus, const uint8_t *plaintexts,
                               size_t count) {
    jl_ring ring;
    size_t step = packed_bytes(&ring, modulus, run, count);
    if (!step || (count && (!plaintexts || !words))) return SECAGG_BAD_ARGUMENT;
    jl_half x, bias;
    uint8_t excess = 0;
    for (size_t i = 0; i < count; i++) {
        size_t size = smaller(step, run->count * run->word_bytes - i * step);
        sign_bits(&ring, bias, size, run->word_bytes);
        memcpy(x, plaintexts + i * ring.half_bytes, ring.half_bytes);
        /* The centred lift: x + B modulo N. */
        mp_limb_t carry = mpn_add_n(x, x, bias, ring.n);
        mp_limb_t borrow = mpn_sub_n(x, x, ring.modulus, ring.n);
        mpn_cnd_add_n(borrow & ~carry, x, x, ring.modulus, ring.n);
        mpn_xor_n(x, x, bias, ring.n);
        memcpy(words + i * step, x, size);
        for (size_t at = size; at < ring.half_bytes; at++) excess |= ((uint8_t *)x)[at];
    }
    secagg_wipe(x, sizeof x);
    uint64_t failed = mask_if(excess != 0);
    DECLASSIFY(&failed, sizeof failed);
    if (!failed) return SECAGG_OK;
    secagg_wipe(words, run->count * run->word_bytes);
    return SECAGG_OUT_OF_RANGE;
}
