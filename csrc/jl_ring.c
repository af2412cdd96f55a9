#include "jl_ring.h"

bool secagg_jl_ring_init(jl_ring *ring, const secagg_jl_modulus *modulus) {
    if (!modulus || !modulus->bytes) return false;
    if (!modulus->size || modulus->size % 8 || modulus->size > sizeof ring->modulus) return false;
    mp_size_t n = (mp_size_t)(modulus->size / 8);
    *ring = (jl_ring){.n = n, .half_bytes = modulus->size, .whole_bytes = 2 * modulus->size};
    memcpy(ring->modulus, modulus->bytes, modulus->size);
    mp_limb_t lowest = ring->modulus[0];
    if (lowest % 2 == 0 || ring->modulus[n - 1] == 0 || (n == 1 && lowest == 1)) return false;
    if (mpn_sec_mul_itch(n, n) > JL_MAX_LIMBS || mpn_sec_sqr_itch(n) > JL_MAX_LIMBS ||
        mpn_sec_add_1_itch(n) > JL_MAX_LIMBS || mpn_sec_sub_1_itch(n) > JL_MAX_LIMBS) {
        return false;
    }
    ring->bits = mpn_sizeinbase(ring->modulus, n, 2);

    /* An odd number is its own inverse to 3 bits, and each Newton step doubles that. */
    mp_limb_t inverse = lowest;
    for (int step = 0; step < 5; step++) inverse *= 2 - lowest * inverse;
    ring->minus_inverse = 0 - inverse;

    mpn_sqr(ring->square, ring->modulus, n);
    ring->square_n = 2 * n - (ring->square[2 * n - 1] == 0);

    mp_limb_t power[2 * JL_MAX_LIMBS + 1] = {0};
    jl_whole remainder = {0}, unused;
    power[2 * n] = 1;
    mpn_tdiv_qr(unused, remainder, 0, power, 2 * n + 1, ring->square, ring->square_n);
    return secagg_jl_ring_split(ring, ring->r_squared, remainder);
}

/* Sets `out` to the low limbs of (t + qN)/R and returns its carry, for the q that makes the
 * division exact. Spoils `t`, and leaves q in the ring. */
static mp_limb_t reduce(jl_ring *ring, mp_limb_t *out, mp_limb_t *t) {
    mp_size_t n = ring->n;
    for (mp_size_t i = 0; i < n; i++) {
        ring->quotient[i] = t[i] * ring->minus_inverse;
        t[i] = mpn_addmul_1(t + i, ring->modulus, n, ring->quotient[i]);
    }
    return mpn_add_n(out, t + n, t, n);
}

/* Subtracts N from x + top * R if that leaves it nonnegative. Returns 1 if it did, else 0. */
static mp_limb_t trim(const jl_ring *ring, mp_limb_t *x, mp_limb_t *top) {
    *top -= mpn_sub_n(x, x, ring->modulus, ring->n);
    mp_limb_t negative = opaque(*top >> 63);
    *top += mpn_cnd_add_n(negative, x, x, ring->modulus, ring->n);
    return 1 - negative;
}

/* Sets `out` to (low + cross * N)/R, where `top` is the limb above `cross`.
 * With low + qN = aR, that is a + ((cross - q)/R) N. */
static void finish_product(jl_ring *ring, mp_limb_t *out, mp_limb_t top) {
    mp_size_t n = ring->n;
    mp_limb_t *a = out, *b = out + n, *cross = ring->cross;

    mp_limb_t a_top = reduce(ring, a, ring->low); /* below 2N */
    mp_limb_t carry = trim(ring, a, &a_top);

    /* cross - q may be negative, but is above -R, so its reduction is not. */
    mp_limb_t borrow = mpn_sub_n(cross, cross, ring->quotient, n);
    top -= mpn_sec_sub_1(cross + n, cross + n, n, borrow, ring->gmp_scratch);
    top += mpn_sec_add_1(cross + n, cross + n, n, carry, ring->gmp_scratch);
    top += reduce(ring, b, cross); /* below 3N */
    trim(ring, b, &top);
    trim(ring, b, &top);
}

void secagg_jl_ring_multiply(jl_ring *ring, mp_limb_t *out, const mp_limb_t *x,
                             const mp_limb_t *y) {
    mp_size_t n = ring->n;
    mpn_sec_mul(ring->low, x, n, y, n, ring->gmp_scratch);
    mpn_sec_mul(ring->cross, x, n, y + n, n, ring->gmp_scratch);
    mpn_sec_mul(ring->spare, x + n, n, y, n, ring->gmp_scratch);
    finish_product(ring, out, mpn_add_n(ring->cross, ring->cross, ring->spare, 2 * n));
}

void secagg_jl_ring_square(jl_ring *ring, mp_limb_t *out, const mp_limb_t *x) {
    mp_size_t n = ring->n;
    mpn_sec_sqr(ring->low, x, n, ring->gmp_scratch);
    mpn_sec_mul(ring->cross, x, n, x + n, n, ring->gmp_scratch);
    finish_product(ring, out, mpn_add_n(ring->cross, ring->cross, ring->cross, 2 * n));
}

void secagg_jl_ring_join(jl_ring *ring, uint8_t *number, const mp_limb_t *pair) {
    mp_size_t n = ring->n;
    mp_limb_t *sum = ring->low;
    mpn_sec_mul(sum, pair + n, n, ring->modulus, n, ring->gmp_scratch);
    mpn_sec_add_1(sum + n, sum + n, n, mpn_add_n(sum, sum, pair, n), ring->gmp_scratch);
    memcpy(number, sum, ring->whole_bytes);
}

bool secagg_jl_ring_split(const jl_ring *ring, mp_limb_t *pair, const void *number) {
    mp_size_t n = ring->n;
    jl_whole whole, quotient;
    memcpy(whole, number, ring->whole_bytes);
    if (mpn_cmp(whole, ring->square, 2 * n) >= 0) return false;
    mpn_tdiv_qr(quotient, pair, 0, whole, 2 * n, ring->modulus, n);
    mpn_copyi(pair + n, quotient, n);
    return true;
}

/* A product is a unit only if each factor is, so one gcd serves them all. */
bool secagg_jl_ring_all_units(const jl_ring *ring, const uint8_t *numbers, size_t count) {
    mp_size_t n = ring->n;
    jl_half product = {1};
    for (size_t i = 0; i < count; i++) {
        jl_whole pair, wide, unused;
        if (!secagg_jl_ring_split(ring, pair, numbers + i * ring->whole_bytes)) return false;
        mpn_mul_n(wide, product, pair, n);
        mpn_tdiv_qr(unused, product, 0, wide, 2 * n, ring->modulus, n);
    }
    mpz_t divisor, left, right;
    mpz_init(divisor);
    mpz_gcd(divisor, mpz_roinit_n(left, product, n), mpz_roinit_n(right, ring->modulus, n));
    bool coprime = mpz_cmp_ui(divisor, 1) == 0;
    mpz_clear(divisor);
    return coprime;
}
