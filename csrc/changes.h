/* What the passes over changes share. */
#ifndef SECAGG_CHANGES_H
#define SECAGG_CHANGES_H

#include <fenv.h>

#include "streams.h"

/* The square of anything smaller is left out, as it might be subnormal and slow. */
#define LEAST_SQUARED 0x1p-500

/* An unchanged value's word stays this far inside its dither's range. That is more than decoding
 * can lose to rounding, so a mean never reaches the midpoint between two floats. */
#define DITHER_MARGIN (1 - 0x1p-40)

/* Rounding to nearest, with subnormals, whatever the caller has set. Returns what to restore. */
static inline fenv_t use_default_modes(void) {
    fenv_t modes;
    fegetenv(&modes);
    fesetenv(FE_DFL_ENV);
    return modes;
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
