/* Joye-Libert, against the paper's formula in GMP's plain integers. */
#include <gmp.h>

#include "check.h"

static void load(mpz_t number, const uint8_t *bytes, size_t size) {
    mpz_import(number, size, -1, 1, 0, 0, bytes);
}

static uint8_t *random_modulus(size_t size, uint8_t top) {
    uint8_t *bytes = buffer(size);
    bytes[0] |= 1, bytes[size - 1] = top;
    return bytes;
}

/* Powers of 2 are in the group of any odd modulus. */
static void make_base(uint8_t *base, size_t size) {
    size_t bit = next_random() % (8 * size - 18);
    memset(base, 0, size);
    base[bit / 8] = (uint8_t)(1 << bit % 8);
}

static void check_ciphertexts(size_t size, uint8_t top, size_t count, size_t key_count) {
    enum { KEY_BYTES = 24, KEY_BITS = 171 };
    const size_t whole = 2 * size, base_count = (count + key_count - 1) / key_count;
    uint8_t *n_bytes = random_modulus(size, top), *bases = buffer(base_count * whole);
    uint8_t *key_bytes = buffer(key_count * KEY_BYTES), *plain = buffer(count * size);
    uint8_t *sent = buffer(count * whole), *pads = buffer(count * whole);
    uint8_t *expected = buffer(count * whole), *back = buffer(count * size);
    const secagg_jl_modulus modulus = {n_bytes, size};
    for (size_t i = 0; i < base_count; i++) make_base(bases + i * whole, whole);

    mpz_t n, square, x, base, key;
    mpz_inits(n, square, x, base, key, NULL);
    load(n, n_bytes, size), mpz_mul(square, n, n);
    memset(expected, 0, count * whole);
    for (size_t i = 0; i < count; i++) {
        plain[i * size + size - 1] = 0;
        load(x, plain + i * size, size), load(base, bases + i / key_count * whole, whole);
        load(key, key_bytes + i % key_count * KEY_BYTES, KEY_BYTES);
        mpz_fdiv_r_2exp(key, key, KEY_BITS), mpz_powm(base, base, key, square);
        mpz_mul(x, x, n), mpz_add_ui(x, x, 1), mpz_mul(x, x, base), mpz_mod(x, x, square);
        mpz_export(expected + i * whole, NULL, -1, 1, 0, 0, x);
    }
    mpz_clears(n, square, x, base, key, NULL);

    EACH(options) {
        secagg_jl_keys keys = {key_bytes, key_count, KEY_BYTES, KEY_BITS, 0};
        OK(secagg_jl_pads(options, sent, 1, 0, &modulus, bases, base_count, &keys));
        OK(secagg_jl_pads(options, sent + whole, count - 1, 1, &modulus, bases, base_count, &keys));
        OK(secagg_jl_encrypt(options, sent, &modulus, plain, count));
        SAME(sent, expected, count * whole);

        memset(sent, 0, count * whole);
        for (size_t i = 0; i < count; i++) sent[i * whole] = 1;
        OK(secagg_jl_multiply(options, sent, &modulus, expected, count));
        keys.negate = 1;
        OK(secagg_jl_pads(options, pads, count, 0, &modulus, bases, base_count, &keys));
        OK(secagg_jl_decrypt(options, back, &modulus, pads, sent, count));
        SAME(back, plain, count * size);

        sent[(count - 1) * whole] ^= 2;
        CHECK(secagg_jl_decrypt(options, back, &modulus, pads, sent, count) ==
              SECAGG_NOT_AUTHENTIC);
        CHECK(all_zero(back, count * size));
        for (int outside = 0; outside <= 0xff; outside += 0xff) {
            memcpy(pads, expected, count * whole), memcpy(sent, expected, count * whole);
            memset(sent + (count - 1) * whole, outside, whole);
            CHECK(secagg_jl_multiply(options, pads, &modulus, sent, count) == SECAGG_OUT_OF_RANGE);
            SAME(pads, expected, count * whole);
        }
    }
    release(n_bytes), release(bases), release(key_bytes), release(plain);
    release(sent), release(pads), release(expected), release(back);
}

static void packing(void) {
    enum { SIZE = 256, WORDS = 70 };
    uint8_t *n_bytes = random_modulus(SIZE, 0x80), plain[5 * SIZE];
    const secagg_jl_modulus modulus = {n_bytes, SIZE};
    for (size_t width = 4; width <= 16; width *= 2) {
        const secagg_run run = {width, WORDS};
        const size_t count = (WORDS - 1) / (2046 / (8 * width)) + 1;
        uint8_t *words = buffer(WORDS * width), *back = buffer(WORDS * width);
        OK(secagg_jl_pack(plain, count, &modulus, words, &run));
        OK(secagg_jl_unpack(back, &run, &modulus, plain, count));
        SAME(back, words, WORDS * width);
        REFUSED(secagg_jl_pack(plain, count - 1, &modulus, words, &run));
        REFUSED(secagg_jl_unpack(back, &run, &modulus, plain, count + 1));
        plain[count * SIZE - 1] ^= 0x10;
        CHECK(secagg_jl_unpack(back, &run, &modulus, plain, count) == SECAGG_OUT_OF_RANGE);
        CHECK(all_zero(back, WORDS * width));
        release(words), release(back);
    }
    /* The digits -1 and 1 make 2^32 - 1. */
    OK(secagg_jl_pack(plain, 1, &modulus, (const uint8_t *)(int32_t[]){-1, 1},
                      &(secagg_run){4, 2}));
    SAME(plain, &(uint32_t){UINT32_MAX}, 4);
    CHECK(all_zero(plain + 4, SIZE - 4));
    release(n_bytes);
}

static void keys_and_bases(void) {
    uint8_t keys[64][24], seen[24] = {0}, bases[3][512], again[512];
    OK(secagg_jl_draw_keys(*keys, 64, 24, 171));
    for (size_t i = 0; i < sizeof keys; i++) seen[i % 24] |= keys[i / 24][i % 24];
    CHECK(seen[0] == 0xff && seen[20] == 0xff && seen[21] == 7 && all_zero(seen + 22, 2));
    REFUSED(secagg_jl_draw_keys(*keys, 1, 24, 193));
    REFUSED(secagg_jl_draw_keys(*keys, 1, 24, 0));
    REFUSED(secagg_jl_draw_keys(*keys, SIZE_MAX, 24, 171));
    REFUSED(secagg_jl_draw_keys(NULL, 1, 24, 171));

    uint8_t *n_bytes = random_modulus(256, 0xff);
    const secagg_jl_modulus modulus = {n_bytes, 256};
    OK(secagg_jl_hash(*bases, 3, &modulus, (const uint8_t *)"one", 3));
    CHECK(memcmp(bases[0], bases[1], 512) != 0 && !all_zero(bases[2] + 504, 8));
    OK(secagg_jl_hash(again, 1, &modulus, (const uint8_t *)"one", 3));
    SAME(again, bases[0], 512);
    OK(secagg_jl_hash(again, 1, &modulus, (const uint8_t *)"two", 3));
    CHECK(memcmp(again, bases[0], 512) != 0);
    REFUSED(secagg_jl_hash(again, 1, &modulus, NULL, 3));
    n_bytes[255] = 0x7f;
    REFUSED(secagg_jl_hash(again, 1, &modulus, NULL, 0));
    release(n_bytes);
}

static void bad_arguments(void) {
    static uint8_t output[4096], input[4096] = {1}, ones[SECAGG_JL_MAX_MODULUS_BITS / 8 + 8];
    memset(ones, 0xff, sizeof ones);
    const secagg_jl_keys keys = {input, 1, 8, 64, 0};
    const secagg_jl_modulus *bad[] = {
        NULL,
        &(secagg_jl_modulus){NULL, 8},
        &(secagg_jl_modulus){ones, 0},
        &(secagg_jl_modulus){ones, 12},
        &(secagg_jl_modulus){ones, sizeof ones},
        &(secagg_jl_modulus){input, 8},
        &(secagg_jl_modulus){(uint8_t[8]){4}, 8},
        &(secagg_jl_modulus){(uint8_t[16]){7}, 16},
    };
    for (size_t i = 0; i < COUNT(bad); i++) {
        REFUSED(secagg_jl_hash(output, 1, bad[i], NULL, 0));
        REFUSED(secagg_jl_pads(NULL, output, 1, 0, bad[i], input, 1, &keys));
        REFUSED(secagg_jl_pack(output, 1, bad[i], input, &(secagg_run){4, 1}));
        REFUSED(secagg_jl_unpack(output, &(secagg_run){4, 1}, bad[i], input, 1));
        REFUSED(secagg_jl_encrypt(NULL, output, bad[i], input, 1));
        REFUSED(secagg_jl_multiply(NULL, output, bad[i], input, 1));
        REFUSED(secagg_jl_decrypt(NULL, output, bad[i], input, input, 1));
    }
    const secagg_jl_modulus good = {ones, 8};
    REFUSED(secagg_jl_pads(NULL, output, 2, 0, &good, input, 1, &keys));
    REFUSED(secagg_jl_pads(NULL, output, 1, SIZE_MAX, &good, input, 1, &keys));
    REFUSED(secagg_jl_pads(NULL, output, 1, 0, &good, input + 1, 1, &keys));
    REFUSED(secagg_jl_pads(NULL, output, 1, 0, &good, input, 1, NULL));
    REFUSED(
        secagg_jl_pads(NULL, output, 1, 0, &good, input, 1, &(secagg_jl_keys){input, 1, 8, 65, 0}));
    REFUSED(secagg_jl_encrypt(NULL, output, &good, NULL, 1));
    REFUSED(secagg_jl_multiply(NULL, NULL, &good, input, 1));
    REFUSED(secagg_jl_decrypt(NULL, output, &good, NULL, input, 1));
    CHECK(all_zero(output, sizeof output));
}

int main(void) {
    check_ciphertexts(8, 0xff, 300, 140); /* several tasks and batches */
    check_ciphertexts(24, 1, 9, 1);
    check_ciphertexts(256, 0x80, 5, 3);
    check_ciphertexts(SECAGG_JL_MAX_MODULUS_BITS / 8, 0xff, 2, 2);
    packing();
    keys_and_bases();
    bad_arguments();
}
