/* What pads are made from: random keys, and bases from the hash H. */
#include <openssl/evp.h>

#include "jl_ring.h"

/* Hashing 128 bits more than N^2 has leaves the remainder within 2^-128 of uniform. */
enum { EXTRA_LIMBS = 2 };

static const char hash_label[] = "secagg jl hash v1";

secagg_status secagg_jl_draw_keys(uint8_t *keys, size_t count, size_t key_bytes, size_t key_bits) {
    if (!key_bits || divide_up(key_bits, 8) > key_bytes || count > SIZE_MAX / key_bytes ||
        (count && !keys)) {
        return SECAGG_BAD_ARGUMENT;
    }
    secagg_status status = secagg_random(keys, count * key_bytes);
    if (status != SECAGG_OK) {
        secagg_wipe(keys, count * key_bytes);
        return status;
    }
    for (size_t i = 0; i < count; i++) {
        uint8_t *key = keys + i * key_bytes, kept = (uint8_t)((1 << key_bits % 8) - 1);
        for (size_t at = key_bits / 8; at < key_bytes; at++, kept = 0) key[at] &= kept;
    }
    return SECAGG_OK;
}

static bool hash_to_ring(EVP_MD_CTX *shake, uint8_t *base, const jl_ring *ring, uint64_t block,
                         uint64_t attempt, const uint8_t *context, size_t context_size) {
    mp_limb_t wide[2 * JL_MAX_LIMBS + EXTRA_LIMBS];
    mp_size_t wide_n = 2 * ring->n + EXTRA_LIMBS;
    uint64_t numbers[] = {block, attempt, ring->half_bytes};
    if (!EVP_DigestInit_ex(shake, EVP_shake256(), NULL) ||
        !EVP_DigestUpdate(shake, hash_label, sizeof hash_label - 1) ||
        !EVP_DigestUpdate(shake, numbers, sizeof numbers) ||
        !EVP_DigestUpdate(shake, ring->modulus, ring->half_bytes) ||
        !EVP_DigestUpdate(shake, context, context_size) ||
        !EVP_DigestFinalXOF(shake, (uint8_t *)wide, (size_t)wide_n * sizeof *wide)) {
        return false;
    }
    jl_whole remainder = {0}, unused;
    mpn_tdiv_qr(unused, remainder, 0, wide, wide_n, ring->square, ring->square_n);
    memcpy(base, remainder, ring->whole_bytes);
    return true;
}

secagg_status secagg_jl_hash(uint8_t *bases, size_t count, const secagg_jl_modulus *modulus,
                             const uint8_t *context, size_t context_size) {
    jl_ring ring;
    if (!secagg_jl_ring_init(&ring, modulus) || ring.bits < SECAGG_JL_MIN_MODULUS_BITS ||
        (count && !bases) || (context_size && !context)) {
        return SECAGG_BAD_ARGUMENT;
    }
    EVP_MD_CTX *shake = EVP_MD_CTX_new();
    if (!shake) return SECAGG_NO_MEMORY;
    bool hashed = true;
    for (size_t block = 0; hashed && block < count; block++) {
        uint8_t *base = bases + block * ring.whole_bytes;
        uint64_t attempt = 0; /* a second attempt means that the first has factored N */
        do {
            hashed = hash_to_ring(shake, base, &ring, block, attempt++, context, context_size);
        } while (hashed && !secagg_jl_ring_all_units(&ring, base, 1));
    }
    EVP_MD_CTX_free(shake);
    return hashed ? SECAGG_OK : SECAGG_SYSTEM_FAILURE;
}
