/* What the passes over changes share. */
#ifndef SECAGG_CHANGES_H
#define SECAGG_CHANGES_H

#include "float_modes.h"
#include "formats.h"
#include "streams.h"

/* The square of anything smaller is left out, as it might be subnormal and slow. */
#define LEAST_SQUARED 0x1p-500

/* An unchanged value's word stays this far inside its dither's range. That is more than decoding
 * can lose to rounding, so a mean never reaches the midpoint between two floats. */
#define DITHER_MARGIN (1 - 0x1p-40)

/* Half the smaller gap from a 16-bit value to a neighbouring float, or 0 if it is not finite. That
 * gap is the last place of the next float towards zero. */
SPECIALISED double half_gap(uint64_t value, dtype_format format) {
    const uint64_t size = value & 0x7fff;
    const uint64_t exponent = larger64((larger64(size, 1) - 1) >> format.mantissa_bits, 1);
    const uint64_t power = exponent + 1022 - (uint64_t)format.bias - format.mantissa_bits;
    return double_of(mask_if(size < infinity_bits(format)) & power << 52);
}

static inline size_t draw_bytes(size_t word_bytes) { return word_bytes == 8 ? 8 : 4; }

/* Runs `statement` with DTYPE standing for the float dtype, as a constant. */
#define WITH_FLOAT_DTYPE(dtype, statement)                                                  \
    switch (dtype) {                                                                        \
    case SECAGG_FLOAT16: { const secagg_dtype DTYPE = SECAGG_FLOAT16; statement; } break;   \
    case SECAGG_BFLOAT16: { const secagg_dtype DTYPE = SECAGG_BFLOAT16; statement; } break; \
    case SECAGG_FLOAT32: { const secagg_dtype DTYPE = SECAGG_FLOAT32; statement; } break;   \
    default: { const secagg_dtype DTYPE = SECAGG_FLOAT64; statement; }                      \
    }

bool secagg_change_is_encodable(const secagg_change *change);

/* One thread's random bits for rounding, and for the dither. */
typedef struct {
    keystream rounding, dithering;
    _Alignas(64) uint8_t dither_draws[BLOCK_BYTES];
} change_draws;

/* Close the draws whether or not this succeeds. Zeroed ones may be closed too. */
secagg_status secagg_draws_open(change_draws *draws, const uint8_t seed[SECAGG_KEY_BYTES]);

void secagg_draws_close(change_draws *draws);

/* Writes at most a block of plain words, from value `first` on, which lie `position` bytes into
 * the vector. `cap` is NULL for no dither. */
secagg_status secagg_round_block(const kernel *loops, uint8_t *words, uint8_t scratch[BLOCK_BYTES],
                                 change_draws *draws, size_t position, const secagg_change *change,
                                 const double *cap, size_t first, size_t count);

#endif
