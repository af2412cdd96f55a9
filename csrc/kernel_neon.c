/* Each loop leaves its last few elements to the portable kernel. */
#include "kernel.h"

#ifdef __aarch64__
#include <math.h>

#include "exact.h"
#include "neon.h"
#include "noise_level.h"

/* The product is exact, and its conversion rounds ties to even whatever mode the caller has set. */
static uint32_t quantize(uint8_t *words, secagg_run run, const uint8_t *floats, uint32_t weight,
                         unsigned fraction_bits) {
    const double scale = weight * ldexp(1, (int)fraction_bits);
    uint32x4_t peaks = vdupq_n_u32(0);
    size_t i = 0;
    for (; i + 4 <= run.count; i += 4) {
        const uint32x4_t bits = load_32s(floats + 4 * i);
        peaks = vmaxq_u32(peaks, vandq_u32(bits, vdupq_n_u32(INT32_MAX)));
        uint64x2_t rounded[2];
        UNROLLED for (size_t h = 0; h < 2; h++) {
            const float64x2_t values = half_as_doubles(vreinterpretq_f32_u32(bits), h);
            rounded[h] = vreinterpretq_u64_s64(vcvtnq_s64_f64(vmulq_n_f64(values, scale)));
        }
        if (run.word_bytes == 4) {
            store_32s(words + 4 * i, low_halves(rounded[0], rounded[1]));
        } else {
            store_64s(words + 8 * i, rounded[0]);
            store_64s(words + 8 * i + VECTOR_BYTES, rounded[1]);
        }
    }
    run.count -= i;
    const uint32_t rest = secagg_portable_kernel.quantize(words + run.word_bytes * i, run,
                                                          floats + 4 * i, weight, fraction_bits);
    return (uint32_t)larger64(vmaxvq_u32(peaks), rest);
}

#define COMBINE_AS(type) \
    (uint8x16_t)(subtract ? (type)left - (type)right : (type)left + (type)right)

SPECIALISED uint8x16_t combine(uint8x16_t left, uint8x16_t right, size_t width, bool subtract) {
    switch (width) {
    case 1: return COMBINE_AS(uint8x16_t);
    case 2: return COMBINE_AS(uint16x8_t);
    case 4: return COMBINE_AS(uint32x4_t);
    default: return COMBINE_AS(uint64x2_t);
    }
}

/* Returns how many bytes it took. A step reads four vectors before it writes any, which lets the
 * compiler load and store them in pairs even though `result` may be `left`. */
SPECIALISED size_t add_steps(uint8_t *result, const uint8_t *left, const uint8_t *right,
                             size_t size, size_t width, bool subtract) {
    const size_t step = 4 * VECTOR_BYTES, done = size / step * step;
    for (const uint8_t *end = result + done; result < end; result += step) {
        uint8x16_t sums[4];
        UNROLLED for (size_t i = 0; i < 4; i++) {
            sums[i] = combine(vld1q_u8(left), vld1q_u8(right), width, subtract);
            left += VECTOR_BYTES;
            right += VECTOR_BYTES;
        }
        UNROLLED for (size_t i = 0; i < 4; i++) vst1q_u8(result + i * VECTOR_BYTES, sums[i]);
    }
    return done;
}

static void add(uint8_t *result, const uint8_t *left, const uint8_t *right, secagg_run run,
                bool subtract) {
    const size_t width = run.word_bytes, size = width * run.count;
    size_t done = 0;
    if (width == 1 && subtract) done = add_steps(result, left, right, size, 1, true);
    if (width == 2 && subtract) done = add_steps(result, left, right, size, 2, true);
    if (width == 4 && subtract) done = add_steps(result, left, right, size, 4, true);
    if (width == 8 && subtract) done = add_steps(result, left, right, size, 8, true);
    if (width == 1 && !subtract) done = add_steps(result, left, right, size, 1, false);
    if (width == 2 && !subtract) done = add_steps(result, left, right, size, 2, false);
    if (width == 4 && !subtract) done = add_steps(result, left, right, size, 4, false);
    if (width == 8 && !subtract) done = add_steps(result, left, right, size, 8, false);
    if (done == size) return;
    run.count -= done / width;
    secagg_portable_kernel.add(result + done, left + done, right + done, run, subtract);
}

/* The low and the high bytes of sixteen products of polynomials over GF(2). */
static inline uint8x16x2_t polynomial_products(uint8x16_t bytes, uint8_t factor) {
    const poly8x16_t left = vreinterpretq_p8_u8(bytes), right = vdupq_n_p8(factor);
    return vuzpq_u8(vreinterpretq_u8_p16(vmull_p8(vget_low_p8(left), vget_low_p8(right))),
                    vreinterpretq_u8_p16(vmull_high_p8(left, right)));
}

/* In the field x^8 is 0x1b, so a high byte is folded down by multiplying it by that. A product has
 * 15 bits, the first fold 11 and the second 7. */
static void multiply_add(uint8_t *total, const uint8_t *bytes, size_t size, uint8_t factor) {
    size_t at = 0;
    for (; at + VECTOR_BYTES <= size; at += VECTOR_BYTES) {
        const uint8x16x2_t product = polynomial_products(vld1q_u8(bytes + at), factor);
        const uint8x16x2_t first_fold = polynomial_products(product.val[1], 0x1b);
        const uint8x16x2_t second_fold = polynomial_products(first_fold.val[1], 0x1b);
        const uint8x16_t folds = veorq_u8(first_fold.val[0], second_fold.val[0]);
        vst1q_u8(total + at, veorq_u8(vld1q_u8(total + at), veorq_u8(product.val[0], folds)));
    }
    secagg_portable_kernel.multiply_add(total + at, bytes + at, size - at, factor);
}

/* Noise has no loop of its own here: compilers already turn its logic into NEON instructions. */
const kernel secagg_neon_kernel = {"neon", quantize, add, multiply_add,
                                   add_noise_level, secagg_neon_weigh, &secagg_neon_changes};
#endif
