/* From one tensor's values to plain words, a block at a time. */
#ifndef SECAGG_ENCODE_H
#define SECAGG_ENCODE_H

#include "kernel.h"

/* A block's words, its stream and the zeros under the stream stay in a 32 KiB first-level cache. */
enum { BLOCK_BYTES = 8192, BLOCK_VALUES = BLOCK_BYTES / 4 };

/* Holds values on their way, so its owner wipes it. */
typedef struct {
    uint8_t gathered[BLOCK_VALUES * 8];
    uint8_t widened[BLOCK_VALUES * 4];
} encode_scratch;

bool secagg_tensor_is_valid(const secagg_tensor *tensor);

/* Encodes at most a block, from value `first` on. Returns whether all were in range. */
bool secagg_encode_block(const kernel *loops, uint8_t *words, encode_scratch *scratch,
                         const secagg_tensor *tensor, size_t first, size_t count);

#endif
