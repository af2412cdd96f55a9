/* One block of a lattice pad: the ring's constants, the prepared tables and the kernels.
 *
 * All kernels work on V = (a * s + e) * 2^32, whose factor is part of the prepared secret. If r is
 * the residue of V nearest to zero, then V = y * q + r for the wanted y = round(V / q). As q is
 * 1 modulo 2^32 and V a multiple of 2^32, y = -r modulo 2^32: rounding needs no division. */
#ifndef SECAGG_LATTICE_H
#define SECAGG_LATTICE_H

#include "common.h"

enum {
    DEGREE = SECAGG_LATTICE_DEGREE,
    LOG_DEGREE = 12,
    RESIDUE_BYTES = 6,
    ERROR_BYTES = 8,
    ERROR_MEAN = 32,
    READ_AHEAD = 16 /* a kernel may read this far past the last residue */
};

/* The greatest prime under 2^48 that is 1 modulo 2^32. */
#define Q_HIGH 65506
#define Q (((int64_t)Q_HIGH << 32) + 1)

/* Sixteen neighbours, as four groups of four. Each lane of a vector takes one group. */
typedef struct {
    double secret[4][4], roots[3][4];
} lattice_tile;

/* Every entry is at most q / 2 in magnitude. Root k is psi^-reverse(k), and the secret is
 * s * 2^32 / 4096. The integers carry Montgomery's factor, 2^64. */
typedef struct {
    _Alignas(64) int64_t secret[DEGREE], roots[DEGREE];
    lattice_tile tiles[DEGREE / 16];
    double later_roots[DEGREE / 4];
} lattice_tables;

/* One thread's memory. It holds errors and pads, so its owner wipes it. */
typedef struct {
    _Alignas(64) union {
        int64_t integers[DEGREE];
        double doubles[DEGREE];
    };
    uint8_t error_bits[DEGREE * ERROR_BYTES];
    uint32_t pad[DEGREE];
    uint8_t a[DEGREE * RESIDUE_BYTES + READ_AHEAD];
} lattice_block;

/* Sets `pad` from `a`, whose residues are below q, and `error_bits`. The AVX2 kernel needs the
 * CPU to round to nearest. */
typedef void lattice_kernel(lattice_block *block, const lattice_tables *tables);
lattice_kernel secagg_lattice_portable, secagg_lattice_avx2, secagg_lattice_neon;

void secagg_lattice_tables(lattice_tables *tables,
                           const uint8_t secret[SECAGG_LATTICE_SECRET_BYTES]);

static inline int64_t load_residue(const uint8_t *from) {
    return (int64_t)(load64(from) & (((uint64_t)1 << 8 * RESIDUE_BYTES) - 1));
}

#endif
