/* The sampler's tables, in exact and fixed-point integers. The variance is public.
 * docs/reference/c-library.md gives the argument for the constants. */
#include <gmp.h>
#include <math.h>

#include "noise_level.h"

/* 4y + z, with z of variance 80, is Gaussian once y has a variance of 20: 4^2 / 80 + 1 / 20 is 1/4.
 * So a variance of 80 + 4^2 * 20 or more is split. */
enum { LOWER_VARIANCE = 80, SPLIT_VARIANCE = 400 };

/* Weights keep 256 bits after the point. At the widest, the 400th is under 2^-288. */
enum { POINT = 256, WEIGHTS = 400 };

static void set_one(mpz_t number) {
    mpz_set_ui(number, 0);
    mpz_setbit(number, POINT);
}

static void multiply(mpz_t product, const mpz_t factor) {
    mpz_mul(product, product, factor);
    mpz_tdiv_q_2exp(product, product, POINT);
}

/* exp(-1 / (2 * variance)), by its series. */
static void first_weight(mpz_t weight, const mpq_t variance) {
    mpz_t term;
    mpz_init(term);
    set_one(term), set_one(weight);
    for (unsigned long n = 1; mpz_sgn(term); n++) {
        mpz_mul(term, term, mpq_denref(variance));
        mpz_tdiv_q(term, term, mpq_numref(variance));
        mpz_tdiv_q_ui(term, term, 2 * n);
        mpz_neg(term, term);
        mpz_add(weight, weight, term);
    }
    mpz_clear(term);
}

/* Sets sums[i] to the weight of -i to i, where x weighs exp(-x^2 / (2 * variance)). */
static void sum_weights(mpz_t sums[WEIGHTS], const mpq_t variance) {
    mpz_t weight, ratio, growth;
    mpz_inits(weight, ratio, growth, NULL);
    first_weight(ratio, variance);
    mpz_set(growth, ratio), multiply(growth, ratio);
    set_one(weight), set_one(sums[0]);
    for (size_t i = 1; i < WEIGHTS; i++) {
        multiply(weight, ratio), multiply(ratio, growth); /* i^2 = (i - 1)^2 + (2i - 1) */
        mpz_set(sums[i], sums[i - 1]);
        mpz_addmul_ui(sums[i], weight, 2);
    }
    mpz_clears(weight, ratio, growth, NULL);
}

static void fill_table(uint8_t (*table)[SECAGG_NOISE_ENTRY_BYTES], const mpq_t variance) {
    mpz_t sums[WEIGHTS], entry;
    for (size_t i = 0; i < WEIGHTS; i++) mpz_init(sums[i]);
    mpz_init(entry);
    sum_weights(sums, variance);
    for (size_t i = 0; i < SECAGG_NOISE_ENTRIES; i++) {
        mpz_sub(entry, sums[WEIGHTS - 1], sums[i]);
        mpz_mul_2exp(entry, entry, ENTRY_BITS + 1); /* one bit more, to round on */
        mpz_tdiv_q(entry, entry, sums[WEIGHTS - 1]);
        mpz_cdiv_q_2exp(entry, entry, 1);
        mpz_export(table[i], NULL, -1, 1, 0, 0, entry);
    }
    mpz_clear(entry);
    for (size_t i = 0; i < WEIGHTS; i++) mpz_clear(sums[i]);
}

secagg_status secagg_prepare_noise(secagg_noise *noise, double variance) {
    if (!noise || !(variance >= SECAGG_NOISE_MIN_DEVIATION * SECAGG_NOISE_MIN_DEVIATION) ||
        variance > ldexp(1, 2 * SECAGG_NOISE_MAX_DEVIATION_BITS)) {
        return SECAGG_BAD_ARGUMENT;
    }
    memset(noise, 0, sizeof *noise);
    mpq_t top, lower;
    mpq_inits(top, lower, NULL);
    mpq_set_d(top, variance);
    mpq_set_ui(lower, LOWER_VARIANCE, 1);
    for (; mpq_cmp_ui(top, SPLIT_VARIANCE, 1) >= 0; noise->levels++) {
        mpq_sub(top, top, lower);
        mpq_div_2exp(top, top, 2 * LEVEL_BITS);
    }
    fill_table(noise->top, top);
    fill_table(noise->lower, lower);
    mpq_clears(top, lower, NULL);
    return SECAGG_OK;
}
