/* The ring in doubles, since AVX2 multiplies no wider integers than 32 bits. Every value is a whole
 * number, so none is subnormal and timing is constant. Bounds are magnitudes. */
#include "lattice.h"

#ifdef __x86_64__
#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))
#define FOUR_TIMES(i) _Pragma("GCC unroll 4") for (size_t i = 0; i < 4; i++)

enum { LANES = 4 };

/* Adding this to x rounds it to a whole number, and leaves that in the low bits, if |x| < 2^51. */
#define SHIFTER _mm256_set1_pd(0x1.8p52)

/* Returns SHIFTER + round(x * fl(1 / q)), for |x / q| < 2^50. The product is not rounded on its
 * own, so it is off x / q by at most |x / q| * 2^-53. */
INLINE __m256d shifted_quotient(__m256d x) {
    return _mm256_fmadd_pd(x, _mm256_set1_pd(1 / (double)Q), SHIFTER);
}

/* Returns x modulo q, within q / 2 + |x| * 2^-53. That is a whole number under 2^53, so exact. */
INLINE __m256d reduce(__m256d x) {
    return _mm256_fnmadd_pd(_mm256_sub_pd(shifted_quotient(x), SHIFTER), _mm256_set1_pd(Q), x);
}

/* Returns x * w modulo q, for |w| <= q / 2 and |x| <= b * q with b <= 8. Then |x * w / q| < 2^50,
 * as `reduce` needs. x * w is exactly high + low, with |low| <= |x * w| * 2^-53, so the result is
 * within q / 2 + 2 * |x * w| * 2^-53 <= (1/2 + b / 32) * q. (q is under 2^48 by far more than
 * `high` can be over x * w.) */
INLINE __m256d multiply(__m256d x, __m256d w) {
    const __m256d high = _mm256_mul_pd(x, w), low = _mm256_fmsub_pd(x, w, high);
    return _mm256_add_pd(reduce(high), low);
}

INLINE void butterfly(__m256d *low, __m256d *high, __m256d root) {
    const __m256d difference = _mm256_sub_pd(*low, *high);
    *low = _mm256_add_pd(*low, *high);
    *high = multiply(difference, root);
}

/* Two stages of Gentleman-Sande. If the inputs are within 8q / 7:
 *   stage 1 multiplies at most 16q / 7, and leaves x[0], x[2] <= 16q / 7 and x[1], x[3] <= 4q / 7;
 *   stage 2 multiplies at most 32q / 7, and leaves x[0] <= 32q / 7, x[1] <= 8q / 7 and
 *   x[2], x[3] <= 9q / 14.
 * So once x[0] is reduced, the outputs are within 8q / 7 again. */
INLINE void two_stages(__m256d x[4], const __m256d roots[3]) {
    butterfly(&x[0], &x[1], roots[0]);
    butterfly(&x[2], &x[3], roots[1]);
    butterfly(&x[0], &x[2], roots[2]);
    butterfly(&x[1], &x[3], roots[2]);
    x[0] = reduce(x[0]);
}

/* Returns 2^k times the small whole numbers in `bits`, less `offset`; `base` is 2^(52 + k). */
INLINE __m256d to_doubles(__m256i bits, double base, double offset) {
    const __m256d shifted = _mm256_or_pd(_mm256_castsi256_pd(bits), _mm256_set1_pd(base));
    return _mm256_sub_pd(shifted, _mm256_set1_pd(base + offset));
}

/* Returns residues 0, 1, 8 and 9, counted from `from`. */
INLINE __m256d load_residues(const uint8_t *from) {
    const __m128i widen = _mm_setr_epi8(0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8, 9, 10, 11, -1, -1);
    const __m256i bytes =
        _mm256_loadu2_m128i((const void *)(from + 8 * RESIDUE_BYTES), (const void *)from);
    return to_doubles(_mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(widen)), 0x1p52, 0);
}

/* Multiplies a by the secret, which gives values within 17q / 32, and runs the two stages whose
 * butterflies lie within a group of four. */
static void first_pass(lattice_block *block, const lattice_tables *tables) {
    for (size_t at = 0; at < DEGREE; at += 4 * LANES) {
        const lattice_tile *tile = &tables->tiles[at / (4 * LANES)];
        __m256d pairs[4], x[4];
        FOUR_TIMES(i) pairs[i] = load_residues(block->a + RESIDUE_BYTES * (at + 2 * i));
        x[0] = _mm256_unpacklo_pd(pairs[0], pairs[2]);
        x[1] = _mm256_unpackhi_pd(pairs[0], pairs[2]);
        x[2] = _mm256_unpacklo_pd(pairs[1], pairs[3]);
        x[3] = _mm256_unpackhi_pd(pairs[1], pairs[3]);
        FOUR_TIMES(i) x[i] = multiply(x[i], _mm256_load_pd(tile->secret[i]));
        two_stages(x, (__m256d[]){_mm256_load_pd(tile->roots[0]), _mm256_load_pd(tile->roots[1]),
                                  _mm256_load_pd(tile->roots[2])});
        pairs[0] = _mm256_unpacklo_pd(x[0], x[1]), pairs[2] = _mm256_unpackhi_pd(x[0], x[1]);
        pairs[1] = _mm256_unpacklo_pd(x[2], x[3]), pairs[3] = _mm256_unpackhi_pd(x[2], x[3]);
        FOUR_TIMES(i) {
            double *to = block->doubles + at + 2 * i;
            _mm256_storeu2_m128d(to + 8, to, pairs[i]);
        }
    }
}

/* The two stages whose butterflies span `stride` and twice that. */
INLINE void later_pass(double *values, const double *roots, size_t stride) {
    for (size_t root = DEGREE / 4 / stride; root < DEGREE / 2 / stride; root++) {
        const __m256d three[] = {_mm256_set1_pd(roots[2 * root]),
                                 _mm256_set1_pd(roots[2 * root + 1]), _mm256_set1_pd(roots[root])};
        for (size_t at = 0; at < stride; at += LANES) {
            __m256d x[4];
            FOUR_TIMES(i) x[i] = _mm256_load_pd(values + at + stride * i);
            two_stages(x, three);
            FOUR_TIMES(i) _mm256_store_pd(values + at + stride * i, x[i]);
        }
        values += 4 * stride;
    }
}

/* Returns four errors, times 2^32. Nibbles are looked up within a register. */
INLINE __m256d load_errors(const uint8_t *from) {
    const __m256i ones = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i bits = _mm256_load_si256((const void *)from), nibble = _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(ones, _mm256_and_si256(bits, nibble));
    const __m256i high =
        _mm256_shuffle_epi8(ones, _mm256_and_si256(_mm256_srli_epi16(bits, 4), nibble));
    const __m256i counts = _mm256_sad_epu8(_mm256_add_epi8(low, high), _mm256_setzero_si256());
    return to_doubles(counts, 0x1p84, ERROR_MEAN * 0x1p32);
}

/* Returns four words of the pad, in the low halves of the lanes. Here |v| < 2q, so the quotient t
 * is taken of a number within 2^-52 of v / q. As q is odd, v / q is over 2^-49 from any tie, so t
 * is exact. The word is -(v - t * q), which is t - v modulo 2^32. */
INLINE __m256 pad_words(const lattice_block *block, size_t at) {
    const __m256d v = _mm256_add_pd(_mm256_load_pd(block->doubles + at),
                                    load_errors(block->error_bits + ERROR_BYTES * at));
    return _mm256_castpd_ps(_mm256_sub_pd(shifted_quotient(v), v));
}

void secagg_lattice_avx2(lattice_block *block, const lattice_tables *tables) {
    first_pass(block, tables);
    later_pass(block->doubles, tables->later_roots, 4);
    later_pass(block->doubles, tables->later_roots, 16);
    later_pass(block->doubles, tables->later_roots, 64);
    later_pass(block->doubles, tables->later_roots, 256);
    later_pass(block->doubles, tables->later_roots, 1024);
    for (size_t at = 0; at < DEGREE; at += 2 * LANES) {
        const __m256 words = _mm256_shuffle_ps(pad_words(block, at), pad_words(block, at + LANES),
                                               _MM_SHUFFLE(2, 0, 2, 0));
        _mm256_store_si256((void *)(block->pad + at),
                           _mm256_permute4x64_epi64(_mm256_castps_si256(words),
                                                    _MM_SHUFFLE(3, 1, 2, 0)));
    }
}
#endif
