/* Tensors' sizes: from doubles to blurred 512-bit words, and back. No step branches on a secret. */
#include <math.h>

#include "changes.h"
#include "formats.h"

enum {
    UNIT_BITS = 256, /* a size counts units of 2^-256 */
    LIMBS = SECAGG_SIZE_BYTES / 8,
    DRAW_LIMBS = 10 /* a blur is under 2^485, so 640 bits leave it within 2^-155 of uniform */
};

/* Holds secrets on their way, so its owner wipes it. Limbs are little-endian. */
typedef struct {
    uint64_t least[LIMBS], eighth[LIMBS], draw[DRAW_LIMBS], product[LIMBS + DRAW_LIMBS];
} size_scratch;

static bool is_in_range(const secagg_extent *extent) {
    /* In halves: converting all 64 bits at once branches on the highest. */
    const double weight = (double)(int64_t)opaque(extent->weight >> 32) * 0x1p32 +
                          (double)(int64_t)opaque((uint32_t)extent->weight);
    const double size = fabs(extent->largest * weight);
    uint64_t fits = opaque(bits_of(size) <= bits_of(ldexp(1, SECAGG_MAX_SIZE_BITS)));
    DECLASSIFY(&fits, sizeof fits);
    return fits;
}

/* The largest change, plus room for any dither. Doubles are compared by their bits. */
static double with_allowance(const secagg_extent *extent) {
    const dtype_format format = format_of(extent->dtype);
    const double largest = fabs(extent->largest);
    if (!is_float(extent->dtype) || format.bytes != 2) return largest;
    const double half_last_place = ldexp(1, -1 - (int)format.mantissa_bits);
    const double half_least_float = ldexp(1, -format.bias - (int)format.mantissa_bits);
    /* A caller may have left the peak out, so 0 sets no bound. */
    const uint64_t given = bits_of(fabs(extent->peak));
    const double peak = double_of(select64(given == 0, bits_of(INFINITY), given));
    const double most_half_gap = peak * half_last_place + half_least_float;
    return largest + double_of(lesser64(bits_of(most_half_gap), bits_of(largest)));
}

/* Sets `least` to ceil(weight * change * 2^256), which is under 2^488 for an extent in range. */
static void weigh_change(uint64_t least[LIMBS], double change, uint64_t weight) {
    const dtype_format format = format_of(SECAGG_FLOAT64);
    const float_parts parts = split_float(bits_of(change), format.mantissa_bits);
    const int64_t shift = parts.exponent - format.bias - format.mantissa_bits + UNIT_BITS;
    /* The product is under 2^117, so any longer shift to the right rounds up to the same 1. */
    const unsigned right = clamp_shift(-shift, 127), left = clamp_shift(shift, 64 * LIMBS);
    const uint128 product = (uint128)parts.mantissa * weight;
    const uint128 whole = shift_right128(product + shift_left128(1, right) - 1, right);
    for (size_t i = 0; i < LIMBS; i++) {
        const int64_t above = (int64_t)left - 64 * (int64_t)i;
        const uint128 raised = shift_left128(whole, clamp_shift(above, 127));
        least[i] = (uint64_t)shift_right128(raised, clamp_shift(-above, 127));
    }
}

/* Writes least + floor(draw * ceil(least / 8) / 2^640). */
static void blur(uint8_t size[SECAGG_SIZE_BYTES], size_scratch *own) {
    uint128 carry = opaque((own->least[0] & 7) != 0);
    for (size_t i = 0; i < LIMBS; i++, carry >>= 64) {
        const uint64_t next = i + 1 < LIMBS ? own->least[i + 1] : 0;
        carry += own->least[i] >> 3 | next << 61;
        own->eighth[i] = (uint64_t)carry;
    }
    memset(own->product, 0, sizeof own->product);
    for (size_t i = 0; i < LIMBS; i++) {
        carry = 0;
        for (size_t j = 0; j < DRAW_LIMBS; j++, carry >>= 64) {
            carry += (uint128)own->eighth[i] * own->draw[j] + own->product[i + j];
            own->product[i + j] = (uint64_t)carry;
        }
        own->product[i + DRAW_LIMBS] = (uint64_t)carry;
    }
    carry = 0;
    for (size_t i = 0; i < LIMBS; i++, carry >>= 64) {
        carry += (uint128)own->least[i] + own->product[DRAW_LIMBS + i];
        store64(size + 8 * i, (uint64_t)carry);
    }
}

static secagg_status write_sizes(uint8_t *sizes, size_t *bad_tensor, const secagg_extent *extents,
                                 size_t count, const uint8_t seed[SECAGG_KEY_BYTES]) {
    size_scratch own;
    keystream draws;
    secagg_status status = secagg_keystream_open(&draws, seed);
    for (size_t i = 0; status == SECAGG_OK && i < count; i++) {
        if (!is_in_range(&extents[i])) {
            if (bad_tensor) *bad_tensor = i;
            status = SECAGG_OUT_OF_RANGE;
            break;
        }
        const uint128 position = section_start(SECAGG_SIZE_BYTES) + (uint128)i * sizeof own.draw;
        status = secagg_keystream_read(&draws, (uint8_t *)own.draw, sizeof own.draw, position);
        if (status != SECAGG_OK) break;
        weigh_change(own.least, with_allowance(&extents[i]), extents[i].weight);
        blur(sizes + i * SECAGG_SIZE_BYTES, &own);
    }
    secagg_keystream_close(&draws);
    secagg_wipe(&own, sizeof own);
    return status;
}

secagg_status secagg_draw_sizes(uint8_t *sizes, size_t *bad_tensor, const secagg_extent *extents,
                                size_t count, const uint8_t seed[SECAGG_KEY_BYTES]) {
    if (count > MAX_VECTOR_BYTES / SECAGG_SIZE_BYTES) return SECAGG_BAD_ARGUMENT;
    if (count && (!sizes || !extents)) return SECAGG_BAD_ARGUMENT;
    for (size_t i = 0; i < count; i++) {
        if ((unsigned)extents[i].dtype > SECAGG_UINT64) return SECAGG_BAD_ARGUMENT;
    }
    uint8_t chosen[SECAGG_KEY_BYTES];
    const float_modes modes = use_default_modes();
    secagg_status status = secagg_choose_seed(chosen, seed);
    if (status == SECAGG_OK) status = write_sizes(sizes, bad_tensor, extents, count, chosen);
    restore_modes(modes);
    if (status != SECAGG_OK) secagg_wipe(sizes, count * SECAGG_SIZE_BYTES);
    secagg_wipe(chosen, sizeof chosen);
    return status;
}

/* The bits of the least double that is not below size / 2^256. */
static uint64_t scale_bits(const uint8_t size[SECAGG_SIZE_BYTES]) {
    /* The highest limb that is not zero, its number, the limb below it, and the OR of the rest. */
    uint64_t high = 0, number = 0, low = 0, rest = 0;
    for (uint64_t i = 0, previous = 0, earlier = 0; i < LIMBS; i++) {
        const uint64_t limb = load64(size + 8 * i);
        high = select64(limb != 0, limb, high);
        number = select64(limb != 0, i, number);
        low = select64(limb != 0, previous, low);
        rest = select64(limb != 0, earlier, rest);
        earlier |= previous, previous = limb;
    }
    uint128 top = join128(high, low);
    uint64_t highest_bit = 64 * number + 63;
    for (unsigned step = 32; step; step /= 2) { /* until that bit is the top's bit 127 */
        const uint64_t shift = select64(top >> (128 - step) == 0, step, 0);
        top = shift_left128(top, (unsigned)shift);
        highest_bit -= shift;
    }
    const dtype_format format = format_of(SECAGG_FLOAT64);
    const uint64_t mantissa = (uint64_t)(top >> (127 - format.mantissa_bits));
    const uint128 cut = top << (format.mantissa_bits + 1);
    const uint64_t is_inexact = opaque((rest | (uint64_t)cut | (uint64_t)(cut >> 64)) != 0);
    /* The mantissa's leading 1 adds one to the exponent, and so does a carry out of it. */
    const uint64_t exponent = highest_bit + (uint64_t)format.bias - UNIT_BITS - 1;
    return select64(high != 0, (exponent << format.mantissa_bits) + mantissa + is_inexact, 0);
}

secagg_status secagg_decode_sizes(double *scales, const uint8_t *sizes, size_t count) {
    if (count > MAX_VECTOR_BYTES / SECAGG_SIZE_BYTES) return SECAGG_BAD_ARGUMENT;
    if (count && (!scales || !sizes)) return SECAGG_BAD_ARGUMENT;
    for (size_t i = 0; i < count; i++) {
        store64(scales + i, scale_bits(sizes + i * SECAGG_SIZE_BYTES));
    }
    return SECAGG_OK;
}
