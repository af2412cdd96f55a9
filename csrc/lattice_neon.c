/* The ring in doubles, since NEON multiplies no wider integers than 32 bits. Every value is a whole
 * number, so none is subnormal and timing is constant. Bounds are magnitudes.
 *
 * The bounds allow each rounding a relative error of 2^-52, so they hold in every rounding mode,
 * and the caller's modes can stay as they are. */
#include "lattice.h"

#ifdef __aarch64__
#include "neon.h"

enum { LANES = 2 };

/* Returns x / q, off by at most |x / q| * 3 * 2^-53: the constant and the product are rounded. */
SPECIALISED float64x2_t quotient(float64x2_t x) { return vmulq_n_f64(x, 1 / (double)Q); }

/* Returns x modulo q, within q / 2 + |x| * 3 * 2^-53. For |x| < 2^100 that is a whole number under
 * 2^53, so exact. */
SPECIALISED float64x2_t reduce(float64x2_t x) {
    return vfmsq_f64(x, vrndnq_f64(quotient(x)), vdupq_n_f64(Q));
}

/* Returns x * w modulo q, for |w| <= q / 2 and |x| <= b * q with b <= 6. x * w is exactly
 * rounded - excess, with |excess| <= |x * w| * 2^-52. So the result is within
 * q / 2 + 5 * |x * w| * 2^-53 <= (1/2 + 5b / 64) * q. (q is under 2^48 by far more than the
 * products of two errors, which these bounds leave out.) */
SPECIALISED float64x2_t multiply(float64x2_t x, float64x2_t w) {
    const float64x2_t rounded = vmulq_f64(x, w), excess = vfmsq_f64(rounded, x, w);
    return vsubq_f64(reduce(rounded), excess);
}

SPECIALISED void butterfly(float64x2_t *low, float64x2_t *high, float64x2_t root) {
    const float64x2_t difference = vsubq_f64(*low, *high);
    *low = vaddq_f64(*low, *high);
    *high = multiply(difference, root);
}

/* Two stages of Gentleman-Sande. If the inputs are within 3q / 2:
 *   stage 1 multiplies at most 3q, and leaves x[0], x[2] <= 3q and x[1], x[3] <= 3q / 4;
 *   stage 2 multiplies at most 6q, and leaves x[0] <= 6q, x[1] <= 3q / 2 and x[2], x[3] <= q.
 * So once x[0] is reduced, the outputs are within 3q / 2 again. */
SPECIALISED void two_stages(float64x2_t x[4], const float64x2_t roots[3]) {
    butterfly(&x[0], &x[1], roots[0]);
    butterfly(&x[2], &x[3], roots[1]);
    butterfly(&x[0], &x[2], roots[2]);
    butterfly(&x[1], &x[3], roots[2]);
    x[0] = reduce(x[0]);
}

/* Returns residues 0 and 4, counted from `from`. */
SPECIALISED float64x2_t load_residues(const uint8_t *from) {
    const uint8x16_t bytes = vcombine_u8(vld1_u8(from), vld1_u8(from + 4 * RESIDUE_BYTES));
    const uint64x2_t mask = vdupq_n_u64(((uint64_t)1 << 8 * RESIDUE_BYTES) - 1);
    return vcvtq_f64_u64(vandq_u64(vreinterpretq_u64_u8(bytes), mask));
}

/* Multiplies a by the secret, which gives values within 37q / 64, and runs the two stages whose
 * butterflies lie within a group of four. Each lane takes one group, so a step is half a tile. */
static void first_pass(lattice_block *block, const lattice_tables *tables) {
    for (size_t group = 0; group < DEGREE / 4; group += LANES) {
        const lattice_tile *tile = &tables->tiles[group / 4];
        const size_t lane = group % 4;
        float64x2_t x[4], roots[3];
        UNROLLED for (size_t i = 0; i < 4; i++) {
            x[i] = multiply(load_residues(block->a + RESIDUE_BYTES * (4 * group + i)),
                            vld1q_f64(&tile->secret[i][lane]));
        }
        UNROLLED for (size_t i = 0; i < 3; i++) roots[i] = vld1q_f64(&tile->roots[i][lane]);
        two_stages(x, roots);
        const float64x2x4_t groups = {{x[0], x[1], x[2], x[3]}};
        vst4q_f64(block->doubles + 4 * group, groups); /* one lane's four, then the other's */
    }
}

/* The two stages whose butterflies span `stride` and twice that. */
static void later_pass(double *values, const double *roots, size_t stride) {
    for (size_t root = DEGREE / 4 / stride; root < DEGREE / 2 / stride; root++) {
        const float64x2_t three[] = {vdupq_n_f64(roots[2 * root]), vdupq_n_f64(roots[2 * root + 1]),
                                     vdupq_n_f64(roots[root])};
        for (size_t at = 0; at < stride; at += LANES) {
            float64x2_t x[4];
            UNROLLED for (size_t i = 0; i < 4; i++) x[i] = vld1q_f64(values + at + stride * i);
            two_stages(x, three);
            UNROLLED for (size_t i = 0; i < 4; i++) vst1q_f64(values + at + stride * i, x[i]);
        }
        values += 4 * stride;
    }
}

/* Returns two errors, times 2^32. */
SPECIALISED float64x2_t load_errors(const uint8_t *from) {
    const uint64x2_t ones = vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(vcntq_u8(vld1q_u8(from)))));
    return vmulq_n_f64(vsubq_f64(vcvtq_f64_u64(ones), vdupq_n_f64(ERROR_MEAN)), 0x1p32);
}

/* Returns two words of the pad, in the low halves of the lanes. Here |v| < 2q, so t is rounded from
 * a number within 2^-50 of v / q. As q is odd, v / q is over 2^-49 from any tie, so t is exact.
 * The word is -(v - t * q), which is t - v modulo 2^32. */
SPECIALISED uint64x2_t pad_words(const lattice_block *block, size_t at) {
    const float64x2_t v = vaddq_f64(vld1q_f64(block->doubles + at),
                                    load_errors(block->error_bits + ERROR_BYTES * at));
    const int64x2_t t = vcvtnq_s64_f64(quotient(v));
    return vreinterpretq_u64_s64(vsubq_s64(t, vcvtq_s64_f64(v)));
}

void secagg_lattice_neon(lattice_block *block, const lattice_tables *tables) {
    first_pass(block, tables);
    for (size_t stride = 4; stride < DEGREE; stride *= 4) {
        later_pass(block->doubles, tables->later_roots, stride);
    }
    for (size_t at = 0; at < DEGREE; at += 2 * LANES) {
        vst1q_u32(block->pad + at, low_halves(pad_words(block, at), pad_words(block, at + LANES)));
    }
}
#endif
