/* Three nodes' weighted mean, under LOM masks and under Joye-Libert.
 *
 * One process plays every party, and deals the seeds and keys. In a real system each pair of
 * nodes agrees on a seed of its own, afresh for every vector. */
#include <secagg.h>
#include <stdio.h>
#include <stdlib.h>

enum { NODES = 3, VALUES = 4, WORD_BYTES = 8, VECTOR_BYTES = VALUES * WORD_BYTES };

static const float updates[NODES][VALUES] = {{1, 2, 3, 4}, {3, 2, 1, 0}, {5, -2, 0.5f, 8}};
static const uint64_t weights[NODES] = {10, 10, 20}, total_weight = 40;
static const secagg_encoding encoding = {{WORD_BYTES, VALUES}, SECAGG_FLOAT32, 31};

/* The RSA-2048 challenge number, least significant word first. */
static const uint64_t rsa_2048[] = {
    0x399d48c6361cc7e5, 0x33a5eb6817f7bc16, 0xcc30f95054c824e7, 0x31f55615172866bc,
    0x721f24a3fc0f1b31, 0xe56b16a4d9d373d8, 0x4c61dc5b3c3b7923, 0xbc729592642920f2,
    0x872c909525bdad32, 0x609f10ac6a95ad65, 0xcb1813addc80cd05, 0xf6135809f85334b5,
    0xeb955f3ea37d5159, 0x3f442709439de66c, 0x02c479af89d64d37, 0xf7e8daefd26c66fc,
    0xbe35f592bdef524a, 0x8eb991c2c4d730bb, 0x781be4d1673164ba, 0xb4f14a04b51f7bfd,
    0xd40ea33c80039f35, 0x46eb09c7cf5e8592, 0x44b4b6ffc93384b6, 0xa31f5b0b7765ff8b,
    0xa04107f0648c2813, 0x721aeeacc2acde32, 0xc72f93d1650011bd, 0x7ff0db8e1ea1189e,
    0xa8726f463550bb5b, 0x73911081c790f5f1, 0x4490201a7aa613cd, 0xc7970ceedcc3b075,
};

static void check(secagg_status status) {
    if (status == SECAGG_OK) return;
    fprintf(stderr, "secagg: %s\n", secagg_status_text(status));
    exit(1);
}

static void encode(uint8_t *words, int node, const secagg_mask *masks, size_t mask_count) {
    const secagg_tensor tensor = {
        .encoding = encoding, .values = updates[node], .weight = weights[node], .summands = NODES};
    check(secagg_encode(NULL, words, NULL, NULL, &tensor, 1, masks, mask_count));
}

static void print_mean(const char *scheme, const uint8_t *sum) {
    float mean[VALUES];
    check(secagg_decode(NULL, mean, NULL, sum, &encoding, total_weight));
    printf("%s: %g %g %g %g\n", scheme, mean[0], mean[1], mean[2], mean[3]);
}

static void lom(void) {
    /* Of each pair, the earlier node adds their stream and the later one subtracts it. */
    secagg_mask masks[NODES][NODES - 1];
    for (int later = 1; later < NODES; later++) {
        for (int earlier = 0; earlier < later; earlier++) {
            secagg_mask *added = &masks[earlier][later - 1], *subtracted = &masks[later][earlier];
            /* A key of 256 bits is a seed too, and this call draws one on every system. */
            check(secagg_jl_draw_keys(added->seed, 1, SECAGG_KEY_BYTES, 8 * SECAGG_KEY_BYTES));
            *subtracted = *added;
            added->subtract = 0, subtracted->subtract = 1;
        }
    }
    uint8_t upload[VECTOR_BYTES], sum[VECTOR_BYTES] = {0};
    for (int node = 0; node < NODES; node++) {
        encode(upload, node, masks[node], NODES - 1);
        check(secagg_add(NULL, sum, upload, &encoding.run, 1));
    }
    secagg_wipe(masks, sizeof masks);
    print_mean("lom", sum);
}

static void joye_libert(void) {
    /* A key's word has room above the key for the sum of all keys. One ciphertext holds 31 words.
     */
    enum { N_BYTES = sizeof rsa_2048, KEY_BITS = 2 * 2048 + 128, KEY_BYTES = KEY_BITS / 8 + 8 };
    const secagg_jl_modulus modulus = {(const uint8_t *)rsa_2048, N_BYTES};
    const uint8_t context[] = "round 1"; /* never twice under one key */
    uint8_t base[2 * N_BYTES], pad[2 * N_BYTES], product[2 * N_BYTES] = {1};
    uint8_t key[KEY_BYTES], key_sum[KEY_BYTES] = {0}, plaintext[N_BYTES], words[VECTOR_BYTES];
    check(secagg_jl_hash(base, 1, &modulus, context, sizeof context));

    for (int node = 0; node < NODES; node++) {
        check(secagg_jl_draw_keys(key, 1, KEY_BYTES, KEY_BITS));
        check(secagg_add(NULL, key_sum, key, &(secagg_run){KEY_BYTES, 1}, 1));

        const secagg_jl_keys own = {key, 1, KEY_BYTES, KEY_BITS, .negate = 0};
        encode(words, node, NULL, 0);
        check(secagg_jl_pack(plaintext, 1, &modulus, words, &encoding.run));
        check(secagg_jl_pads(NULL, pad, 1, 0, &modulus, base, 1, &own));
        check(secagg_jl_encrypt(NULL, pad, &modulus, plaintext, 1)); /* now the upload */

        check(secagg_jl_multiply(NULL, product, &modulus, pad, 1));
    }
    secagg_wipe(key, sizeof key);

    const secagg_jl_keys all = {key_sum, 1, KEY_BYTES, 8 * KEY_BYTES, .negate = 1};
    check(secagg_jl_pads(NULL, pad, 1, 0, &modulus, base, 1, &all));
    check(secagg_jl_decrypt(NULL, plaintext, &modulus, pad, product, 1));
    check(secagg_jl_unpack(words, &encoding.run, &modulus, plaintext, 1));
    print_mean("jl", words);
}

int main(void) {
    lom();
    joye_libert();
    return 0;
}
