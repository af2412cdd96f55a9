/* Masks and sums, against known answers and against a model that works byte by byte. */
#include <openssl/evp.h>

#include "check.h"

static void encrypt(const EVP_CIPHER *kind, uint8_t *bytes, size_t size, const uint8_t *key,
                    const uint8_t *iv) {
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    CHECK(EVP_EncryptInit_ex(cipher, kind, NULL, key, iv));
    CHECK(EVP_EncryptUpdate(cipher, bytes, &(int){0}, bytes, (int)size));
    EVP_CIPHER_CTX_free(cipher);
}

static void model_add(uint8_t *total, const uint8_t *words, const secagg_run *runs, size_t count,
                      bool subtract) {
    for (const secagg_run *run = runs; run < runs + count; run++) {
        for (size_t word = 0; word < run->count; word++) {
            unsigned carry = subtract;
            for (size_t i = 0; i < run->word_bytes; i++, carry >>= 8) {
                carry += *total + (uint8_t)(subtract ? ~*words++ : *words++);
                *total++ = (uint8_t)carry;
            }
        }
    }
}

static void check_stream(const char *key, const char *stream) {
    secagg_mask mask = {{0}, 0};
    uint8_t expected[48], words[48];
    from_hex(mask.seed, key);
    from_hex(expected, stream);
    secagg_run run = {4, strlen(stream) / 8};
    EACH(options) {
        OK(secagg_apply_masks(options, words, NULL, &run, 1, &mask, 1));
        SAME(words, expected, 4 * run.count);
    }
}

static void known_streams(void) {
    /* NIST's AESAVS, KeySbox and VarKey for 256 bits: the encryption of a zero block. */
    check_stream("c47b0294dbbbee0fec4757f22ffeee3587ca4730c3d33b691df38bab076bc558",
                 "46f2fb342d6f0ab477476fc501242c5f");
    check_stream("80", "e35a6dcb19b201a01ebcfa8aa22b5759");
    /* Test cases 13 and 14 of the GCM specification: blocks 0, 1 and 2 under a zero key. */
    check_stream("00", "dc95c078a2408989ad48a21492842087530f8afbc74536b9a963b4f1c4cb738b"
                       "cea7403d4d606b6e074ec5d3baf39d18");
}

static void check_layout(const secagg_run *runs, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += runs[i].word_bytes * runs[i].count;
    const secagg_mask masks[] = {random_mask(0), random_mask(1), random_mask(0)};
    uint8_t *base = buffer(size), *masked = buffer(size), *sum = buffer(size);
    uint8_t *words = buffer(size);
    memcpy(masked, base, size);
    for (size_t i = 0; i < COUNT(masks); i++) {
        memset(words, 0, size);
        encrypt(EVP_aes_256_ctr(), words, size, masks[i].seed, (uint8_t[16]){0});
        model_add(masked, words, runs, count, masks[i].subtract);
    }
    memcpy(sum, base, size);
    model_add(sum, masked, runs, count, false);

    EACH(options) {
        OK(secagg_apply_masks(options, words, base, runs, count, masks, COUNT(masks)));
        SAME(words, masked, size);
        memcpy(words, base, size);
        OK(secagg_apply_masks(options, words, words, runs, count, masks, COUNT(masks)));
        SAME(words, masked, size);
        const size_t cut = runs->word_bytes * runs->count;
        memset(words + cut, 0, size - cut);
        OK(secagg_apply_masks_at(options, words + cut, base + cut, runs + 1, count - 1, masks,
                                 COUNT(masks), cut));
        SAME(words, masked, size);
        OK(secagg_add(options, words, base, runs, count));
        SAME(words, sum, size);
    }
    release(base), release(masked), release(sum), release(words);
}

static void layouts(void) {
    const size_t widths[] = {1, 2, 4, 8, 16, 24, 536};
    const size_t sizes[] = {0, 16, 32, 64, 4096, 8192, 16384, 32768};
    for (size_t w = 0; w < COUNT(widths); w++) {
        for (size_t s = 0; s < COUNT(sizes); s++) {
            size_t edge = sizes[s] / widths[w];
            for (size_t count = edge ? edge - 1 : 0; count <= edge + 1; count++) {
                check_layout(&(secagg_run){widths[w], count}, 1);
            }
        }
    }
    /* Long enough for many tasks, whose borders fall inside words and inside AES blocks. */
    const secagg_run mixed[] = {{4, 3},      {536, 700}, {8, 0},    {SECAGG_MAX_WORD_BYTES, 70},
                                {16, 20001}, {4, 50001}, {8, 30001}};
    check_layout(mixed, COUNT(mixed));
}

static void carries_stop_at_the_end_of_a_word(void) {
    const secagg_run runs[] = {{4, 9}, {8, 9}, {16, 9}, {40, 9}};
    EACH(options) {
        uint8_t total[9 * 68], ones[9 * 68] = {0}, *one = ones;
        memset(total, 0xff, sizeof total);
        for (size_t i = 0; i < 4 * 9; one += runs[i++ / 9].word_bytes) *one = 1;
        OK(secagg_add(options, total, ones, runs, COUNT(runs)));
        CHECK(all_zero(total, sizeof total));
    }
}

static void fedbiomed_masks(void) {
    enum { WORDS = 5001, SIZE = 8 * WORDS, ROUND = 9 };
    const secagg_mask masks[] = {random_mask(0), random_mask(1)};
    uint8_t *nonce = buffer(SECAGG_FEDBIOMED_NONCE_BYTES), *base = buffer(SIZE);
    uint8_t *expected = buffer(SIZE), *words = buffer(SIZE);
    memcpy(expected, base, SIZE);
    for (size_t m = 0; m < COUNT(masks); m++) {
        for (size_t i = 0; i < WORDS; i++) {
            memcpy(words + 8 * i, &(uint64_t){__builtin_bswap64(ROUND + i)}, 8);
        }
        encrypt(EVP_chacha20(), words, SIZE, masks[m].seed, nonce);
        model_add(expected, words, &(secagg_run){8, WORDS}, 1, masks[m].subtract);
    }
    EACH(options) {
        memcpy(words, base, SIZE);
        OK(secagg_fedbiomed_mask(options, words, WORDS, masks, COUNT(masks), nonce, ROUND));
        SAME(words, expected, SIZE);
    }
    REFUSED(secagg_fedbiomed_mask(NULL, NULL, 1, masks, 1, nonce, ROUND));
    REFUSED(secagg_fedbiomed_mask(NULL, words, 1, NULL, 1, nonce, ROUND));
    REFUSED(secagg_fedbiomed_mask(NULL, words, 1, masks, 1, NULL, ROUND));
    release(nonce), release(base), release(expected), release(words);
}

static void bad_arguments(void) {
    uint8_t words[64] = {0}, other[64] = {1};
    const secagg_mask mask = random_mask(0);
    const secagg_run good = {8, 1};
    const secagg_run bad[] = {{0, 1},        {3, 1},
                              {12, 1},       {SECAGG_MAX_WORD_BYTES + 8, 1},
                              {8, SIZE_MAX}, {16, SIZE_MAX / 16 + 2}};
    for (size_t i = 0; i < COUNT(bad); i++) {
        const secagg_run runs[] = {good, bad[i]};
        REFUSED(secagg_apply_masks(NULL, words, NULL, runs, 2, &mask, 1));
        REFUSED(secagg_add(NULL, words, other, runs, 2));
    }
    REFUSED(secagg_apply_masks(NULL, NULL, NULL, &good, 1, &mask, 1));
    REFUSED(secagg_apply_masks(NULL, words, NULL, NULL, 1, &mask, 1));
    REFUSED(secagg_apply_masks(NULL, words, NULL, &good, 1, NULL, 1));
    REFUSED(secagg_apply_masks_at(NULL, words, NULL, &good, 1, &mask, 1, UINT64_MAX - 7));
    REFUSED(secagg_add(NULL, words, NULL, &good, 1));
    REFUSED(secagg_add(NULL, NULL, other, &good, 1));
    CHECK(all_zero(words, sizeof words));
    OK(secagg_apply_masks(NULL, NULL, NULL, NULL, 0, NULL, 0));
    OK(secagg_add(NULL, NULL, NULL, NULL, 0));
}

int main(void) {
    known_streams();
    layouts();
    carries_stop_at_the_end_of_a_word();
    fedbiomed_masks();
    bad_arguments();
}
