/* The ring in 64-bit integers: the tables of all kernels, and the portable one. */
#include "lattice.h"

/* 3^((q - 1) / 8192), where 3 is the least generator modulo q. Its 4096th power is -1. */
#define PSI 115493750928481
/* The inverse of q modulo 2^64: (1 + m * 2^32) * (1 - m * 2^32) = 1 - m^2 * 2^64. */
#define Q_INVERSE (1 - ((uint64_t)Q_HIGH << 32))

enum { LIMB_BITS = 48, LIMBS = 3 };

/* Returns x * w / 2^64 modulo q. The difference below is a multiple of 2^64, and |t| <= 2^63, so
 * the result is at most |x * w| / 2^64 + q / 2: under 3q / 4 for any x, if |w| <= q / 2. */
static inline int64_t multiply(int64_t x, int64_t w) {
    const int128 product = (int128)x * w;
    const int64_t t = (int64_t)((uint64_t)product * Q_INVERSE);
    return (int64_t)(product >> 64) - (int64_t)((int128)t * Q >> 64);
}

/* Returns the residue nearest to zero, if |x| < 3q / 2. */
static inline int64_t center(int64_t x) {
    const uint64_t above = opaque((uint64_t)((Q / 2 - x) >> 63));
    const uint64_t below = opaque((uint64_t)((Q / 2 + x) >> 63));
    return x - (int64_t)(above & Q) + (int64_t)(below & Q);
}

/* Returns factor * base^exponent. It divides and branches, so it is for constants only. */
static int64_t times_power(uint64_t factor, uint64_t base, unsigned exponent) {
    for (; exponent; exponent >>= 1, base = (uint64_t)((uint128)base * base % Q)) {
        if (exponent & 1) factor = (uint64_t)((uint128)factor * base % Q);
    }
    return center((int64_t)factor);
}

/* Setting bit b of k adds 2^(11 - b) to reverse(k). */
static void fill_roots(int64_t roots[DEGREE]) {
    roots[0] = times_power(1, 2, 64);
    for (unsigned bit = 1; bit < DEGREE; bit *= 2) {
        const unsigned exponent = 2 * DEGREE - DEGREE / 2 / bit;
        const int64_t step = times_power((uint64_t)(roots[0] + Q), PSI, exponent);
        for (size_t k = 0; k < bit; k++) roots[bit + k] = center(multiply(roots[k], step));
    }
}

static void fill_secret(int64_t residues[DEGREE], const uint8_t *words) {
    int64_t weights[LIMBS]; /* with one factor of 2^64 for `multiply` to remove, and one to keep */
    for (unsigned limb = 0; limb < LIMBS; limb++) {
        weights[limb] = times_power(1, 2, LIMB_BITS * limb + 32 - LOG_DEGREE + 2 * 64);
    }
    for (size_t i = 0; i < DEGREE; i++) {
        uint128 word = load128(words + sizeof word * i);
        int64_t sum = 0;
        for (unsigned limb = 0; limb < LIMBS; limb++, word >>= LIMB_BITS) {
            const int64_t bits = (int64_t)(word & (((uint64_t)1 << LIMB_BITS) - 1));
            sum = center(sum + multiply(bits, weights[limb])); /* of under q / 2 + 3q / 4 */
        }
        residues[i] = sum;
    }
}

static double to_double(int64_t entry) { return (double)center(multiply(entry, 1)); }

void secagg_lattice_tables(lattice_tables *tables,
                           const uint8_t secret[SECAGG_LATTICE_SECRET_BYTES]) {
    fill_roots(tables->roots);
    fill_secret(tables->secret, secret);
    for (size_t group = 0; group < DEGREE / 4; group++) {
        lattice_tile *tile = &tables->tiles[group / 4];
        const size_t lane = group % 4, root = DEGREE / 4 + group;
        for (size_t i = 0; i < 4; i++) {
            tile->secret[i][lane] = to_double(tables->secret[4 * group + i]);
        }
        tile->roots[0][lane] = to_double(tables->roots[2 * root]);
        tile->roots[1][lane] = to_double(tables->roots[2 * root + 1]);
        tile->roots[2][lane] = to_double(tables->roots[root]);
        tables->later_roots[group] = to_double(tables->roots[group]);
    }
}

/* The compiler's own may look bytes up in a table. */
static inline int64_t count_ones(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    bits = (bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f;
    return (int64_t)(opaque(bits) * 0x0101010101010101 >> 56);
}

void secagg_lattice_portable(lattice_block *block, const lattice_tables *tables) {
    int64_t *values = block->integers;
    for (size_t i = 0; i < DEGREE; i++) {
        values[i] = multiply(load_residue(block->a + RESIDUE_BYTES * i), tables->secret[i]);
    }
    /* Gentleman-Sande. Values start under 3q / 4 < 2^48, and each of the 12 stages at most doubles
     * the bound, so they stay under 2^60 and no sum needs reducing. */
    for (size_t half = 1, groups = DEGREE / 2; groups; half *= 2, groups /= 2) {
        for (size_t group = 0; group < groups; group++) {
            const int64_t root = tables->roots[groups + group];
            int64_t *low = values + 2 * half * group, *high = low + half;
            for (size_t i = 0; i < half; i++) {
                const int64_t difference = low[i] - high[i];
                low[i] += high[i];
                high[i] = multiply(difference, root);
            }
        }
    }
    const int64_t one = tables->roots[0];
    for (size_t i = 0; i < DEGREE; i++) {
        const int64_t error = count_ones(load64(block->error_bits + ERROR_BYTES * i)) - ERROR_MEAN;
        block->pad[i] = (uint32_t)-center(multiply(values[i] + error * ((int64_t)1 << 32), one));
    }
}
