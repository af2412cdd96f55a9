/* Arithmetic modulo N^2 on pairs.
 *
 * A pair is 2n limbs: a, then b, both below N, and stands for a + bN. The N^2 term of a product
 * vanishes, so a product takes three multiplications and two reductions of n limbs, where plain
 * numbers take the work of four and four. */
#ifndef SECAGG_JL_RING_H
#define SECAGG_JL_RING_H

#include <gmp.h>

#include "common.h"

_Static_assert(GMP_NUMB_BITS == 64 && sizeof(mp_limb_t) == 8, "GMP must have full 64-bit limbs");

enum { JL_MAX_LIMBS = SECAGG_JL_MAX_MODULUS_BITS / 64 };

typedef mp_limb_t jl_half[JL_MAX_LIMBS];
typedef mp_limb_t jl_whole[2 * JL_MAX_LIMBS]; /* a pair, or a plain number below N^2 */

/* The constants of one modulus, and room to work. A thread takes a copy, and wipes it when done. */
typedef struct {
    mp_size_t n;        /* limbs of N; R = 2^(64n) */
    mp_size_t square_n; /* limbs of N^2 */
    size_t bits;        /* of N */
    size_t half_bytes, whole_bytes;
    mp_limb_t minus_inverse; /* -1/N modulo 2^64 */
    jl_half modulus;
    jl_whole square;
    jl_whole r_squared; /* as a pair */
    jl_whole low, cross, spare;
    jl_half quotient, gmp_scratch;
} jl_ring;

/* Returns false if `modulus` breaks its contract. */
bool secagg_jl_ring_init(jl_ring *ring, const secagg_jl_modulus *modulus);

/* Constant time. `out` may be an input. */

/* Sets `out` to xy/R, as Montgomery does. The b of one factor may be any n limbs. */
void secagg_jl_ring_multiply(jl_ring *ring, mp_limb_t *out, const mp_limb_t *x, const mp_limb_t *y);
void secagg_jl_ring_square(jl_ring *ring, mp_limb_t *out, const mp_limb_t *x);
void secagg_jl_ring_join(jl_ring *ring, uint8_t *number, const mp_limb_t *pair);

/* Variable time: for public numbers only. */

/* Returns false unless `number` is below N^2. */
bool secagg_jl_ring_split(const jl_ring *ring, mp_limb_t *pair, const void *number);
bool secagg_jl_ring_all_units(const jl_ring *ring, const uint8_t *numbers, size_t count);

#endif
