/* Integer arithmetic without branches, for secret values. */
#ifndef SECAGG_EXACT_H
#define SECAGG_EXACT_H

#include "common.h"

static inline uint64_t select64(bool condition, uint64_t if_true, uint64_t if_false) {
    return if_false ^ (mask_if(condition) & (if_true ^ if_false));
}

static inline uint64_t larger64(uint64_t a, uint64_t b) { return select64(a > b, a, b); }

static inline uint64_t lesser64(uint64_t a, uint64_t b) { return select64(a < b, a, b); }

static inline unsigned clamp_shift(int64_t shift, unsigned most) {
    return (unsigned)select64(shift > most, most, select64(shift < 0, 0, (uint64_t)shift));
}

static inline uint128 join128(uint64_t high, uint64_t low) { return (uint128)high << 64 | low; }

/* A compiler may branch on bit 6 of a 128-bit shift, so both shifts (by 0 to 127) spell it out. */
static inline uint128 shift_left128(uint128 value, unsigned shift) {
    uint64_t low = (uint64_t)value, high = (uint64_t)(value >> 64);
    high = high << (shift & 63) | low >> 1 >> (~shift & 63);
    low <<= shift & 63;
    return join128(select64(shift >> 6, low, high), select64(shift >> 6, 0, low));
}

static inline uint128 shift_right128(uint128 value, unsigned shift) {
    uint64_t low = (uint64_t)value, high = (uint64_t)(value >> 64);
    low = low >> (shift & 63) | high << 1 << (~shift & 63);
    high >>= shift & 63;
    return join128(select64(shift >> 6, 0, high), select64(shift >> 6, high, low));
}

/* Whether value > limit, for a limit under 2^127. */
static inline bool exceeds128(uint128 value, uint128 limit) {
    return (bool)((value | (limit - value)) >> 127);
}

/* value / 2^shift, ties to even, for a value under 2^63 and a shift up to 62 (under 2^62 unless
 * the shift is 0). Doubling first gives a shift of 0 a half to round on. */
static inline uint64_t round_shift64(uint64_t value, unsigned shift) {
    uint64_t odd = value >> shift & 1;
    return (2 * value + ((uint64_t)1 << shift) - 1 + odd) >> (shift + 1);
}

/* The same, with 64 added to each bound. */
static inline uint128 round_shift128(uint128 value, unsigned shift) {
    uint128 odd = shift_right128(value, shift) & 1;
    return shift_right128(2 * value + shift_left128(1, shift) - 1 + odd, shift + 1);
}

/* A float's magnitude is mantissa * 2^(exponent - bias - mantissa_bits). */
typedef struct {
    uint64_t mantissa;
    int64_t exponent;
} float_parts;

static inline float_parts split_float(uint64_t magnitude_bits, unsigned mantissa_bits) {
    uint64_t stored = magnitude_bits >> mantissa_bits;
    uint64_t exponent = stored + opaque(stored == 0); /* subnormals share the least exponent */
    return (float_parts){magnitude_bits - ((exponent - 1) << mantissa_bits), (int64_t)exponent};
}

#endif
