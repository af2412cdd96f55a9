/* The sampler against a plain scan of its tables. tests/core checks the tables themselves. */
#include <math.h>
#include <openssl/evp.h>

#include "check.h"

enum { BATCH = 256, PLANES = 8 * SECAGG_NOISE_ENTRY_BYTES + 1, PLANE_BYTES = BATCH / 8 };
typedef unsigned __int128 uint128;

static int draw(const uint8_t *planes, size_t sample,
                const uint8_t (*table)[SECAGG_NOISE_ENTRY_BYTES]) {
    uint128 u = 0;
    for (size_t bit = 0; bit < PLANES; bit++) {
        u |= (uint128)(planes[bit * PLANE_BYTES + sample % 32] >> sample / 32 & 1) << bit;
    }
    const bool negative = u >> (PLANES - 1);
    u -= (uint128)negative << (PLANES - 1);
    int magnitude = 0;
    for (size_t i = 0; i < SECAGG_NOISE_ENTRIES; i++) {
        uint128 entry = 0;
        memcpy(&entry, table[i], SECAGG_NOISE_ENTRY_BYTES);
        magnitude += u < entry;
    }
    return negative ? -magnitude : magnitude;
}

static void model(uint8_t *words, secagg_run run, const secagg_noise *noise, const uint8_t *seed) {
    const uint8_t counter[16] = {[3] = (uint8_t)run.word_bytes};
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    CHECK(EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), NULL, seed, counter));
    for (size_t first = 0; first < run.count; first += BATCH) {
        uint64_t samples[BATCH] = {0};
        for (size_t level = 0; level <= noise->levels; level++) {
            uint8_t planes[PLANES * PLANE_BYTES] = {0};
            CHECK(EVP_EncryptUpdate(cipher, planes, &(int){0}, planes, sizeof planes));
            for (size_t i = 0; i < BATCH; i++) {
                samples[i] = 4 * samples[i] + draw(planes, i, level ? noise->lower : noise->top);
            }
        }
        for (size_t i = 0; i < BATCH && first + i < run.count; i++, words += run.word_bytes) {
            uint64_t word = 0;
            memcpy(&word, words, run.word_bytes);
            memcpy(words, &(uint64_t){word + samples[i]}, run.word_bytes);
        }
    }
    EVP_CIPHER_CTX_free(cipher);
}

static void check_noise(double variance, secagg_run run) {
    const size_t width = run.word_bytes, size = width * run.count;
    uint8_t *seed = buffer(SECAGG_KEY_BYTES), *plain = buffer(size);
    uint8_t *expected = buffer(size), *words = buffer(size);
    secagg_noise noise;
    OK(secagg_prepare_noise(&noise, variance));
    memcpy(expected, plain, size);
    model(expected, run, &noise, seed);
    EACH(options) {
        const size_t cut = next_random() % (run.count / 8 + 1);
        memcpy(words, plain, size);
        OK(secagg_add_noise(options, words, &(secagg_run){width, cut}, &noise, 0, seed));
        OK(secagg_add_noise(options, words + cut * width, &(secagg_run){width, run.count - cut},
                            &noise, cut * width, seed));
        SAME(words, expected, size);
    }
    release(seed), release(plain), release(expected), release(words);
}

static void bad_arguments(void) {
    static secagg_noise noise;
    uint8_t words[16] = {0};
    const secagg_run run = {8, 2};
    const double bad[] = {0, -16, 15.999, 0x1.0000000000001p112, INFINITY, NAN};
    for (size_t i = 0; i < COUNT(bad); i++) REFUSED(secagg_prepare_noise(&noise, bad[i]));
    REFUSED(secagg_prepare_noise(NULL, 16));
    REFUSED(secagg_add_noise(NULL, words, &run, &noise, 0, NULL)); /* never prepared */
    OK(secagg_prepare_noise(&noise, 16));
    REFUSED(secagg_add_noise(NULL, NULL, &run, &noise, 0, NULL));
    REFUSED(secagg_add_noise(NULL, words, NULL, &noise, 0, NULL));
    REFUSED(secagg_add_noise(NULL, words, &run, NULL, 0, NULL));
    REFUSED(secagg_add_noise(NULL, words, &run, &noise, UINT64_MAX - 8, NULL));
    REFUSED(secagg_add_noise(NULL, words, &(secagg_run){2, 2}, &noise, 0, NULL));
    REFUSED(secagg_add_noise(NULL, words, &(secagg_run){16, 1}, &noise, 0, NULL));
    CHECK(all_zero(words, sizeof words));
}

int main(void) {
    check_noise(16, (secagg_run){4, 0});
    check_noise(399.99, (secagg_run){8, 257});
    check_noise(400, (secagg_run){4, 10000}); /* with threads */
    check_noise(0x1p80, (secagg_run){4, 1});
    check_noise(0x1p112, (secagg_run){8, 256});
    bad_arguments();
}
