/* Points, and so every factor, are public. Only the bytes that they multiply are secret. */
#include <stdlib.h>

#include "kernel.h"

static uint8_t product(uint8_t a, uint8_t b) { return (uint8_t)gf_multiply(a, b); }

/* a^254 = a^2 * a^4 * ... * a^128 */
static uint8_t inverse(uint8_t a) {
    uint8_t result = 1;
    for (int step = 0; step < 7; step++) a = product(a, a), result = product(result, a);
    return result;
}

secagg_status secagg_shamir_split(const secagg_options *options, uint8_t *shares, size_t holders,
                                  const uint8_t *secrets, size_t size, size_t threshold) {
    if (threshold < 1 || threshold > holders || holders > SECAGG_MAX_HOLDERS ||
        size > SIZE_MAX / holders || (size && (!shares || !secrets))) {
        return SECAGG_BAD_ARGUMENT;
    }
    if (!size) return SECAGG_OK;
    const kernel *loops = secagg_select_kernel(options);
    uint8_t powers[SECAGG_MAX_HOLDERS], *coefficients = malloc(size);
    secagg_status status = coefficients ? SECAGG_OK : SECAGG_NO_MEMORY;
    for (size_t holder = 0; holder < holders; holder++) {
        memcpy(shares + holder * size, secrets, size);
        powers[holder] = 1;
    }
    for (size_t degree = 1; degree < threshold && status == SECAGG_OK; degree++) {
        status = secagg_random(coefficients, size);
        for (size_t holder = 0; holder < holders && status == SECAGG_OK; holder++) {
            powers[holder] = product(powers[holder], (uint8_t)(holder + 1));
            loops->multiply_add(shares + holder * size, coefficients, size, powers[holder]);
        }
    }
    if (coefficients) secagg_wipe(coefficients, size);
    free(coefficients);
    if (status != SECAGG_OK) secagg_wipe(shares, holders * size);
    return status;
}

secagg_status secagg_shamir_combine(const secagg_options *options, uint8_t *secrets, size_t size,
                                    const uint8_t *shares, const uint8_t *points,
                                    size_t share_count) {
    if (!share_count || !points || (size && (!secrets || !shares))) return SECAGG_BAD_ARGUMENT;
    bool taken[SECAGG_MAX_HOLDERS + 1] = {true};
    for (size_t i = 0; i < share_count; i++) {
        if (taken[points[i]]) return SECAGG_BAD_ARGUMENT;
        taken[points[i]] = true;
    }
    if (!size) return SECAGG_OK;
    const kernel *loops = secagg_select_kernel(options);
    memset(secrets, 0, size);
    for (size_t i = 0; i < share_count; i++) {
        uint8_t numerator = 1, denominator = 1; /* of Lagrange's basis polynomial, at 0 */
        for (size_t j = 0; j < share_count; j++) {
            if (j == i) continue;
            numerator = product(numerator, points[j]);
            denominator = product(denominator, points[i] ^ points[j]);
        }
        loops->multiply_add(secrets, shares + i * size, size,
                            product(numerator, inverse(denominator)));
    }
    return SECAGG_OK;
}
