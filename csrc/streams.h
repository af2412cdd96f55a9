/* One thread's view of AES-256-CTR streams: a single one, or those of a list of masks. */
#ifndef SECAGG_STREAMS_H
#define SECAGG_STREAMS_H

#include <openssl/evp.h>

#include "encode.h"

typedef struct {
    EVP_CIPHER_CTX *cipher;
    uint128 position;
} keystream;

/* Close the stream whether or not this succeeds. A zeroed one may be closed too. */
secagg_status secagg_keystream_open(keystream *stream, const uint8_t seed[SECAGG_KEY_BYTES]);

void secagg_keystream_close(keystream *stream);

/* Reads at most BLOCK_BYTES, from byte `position` of the stream on. */
secagg_status secagg_keystream_read(keystream *stream, uint8_t *to, size_t size, uint128 position);

/* The position of the counter section * 2^64. Each use of one seed has a section to itself. */
static inline uint128 section_start(uint64_t section) { return (uint128)section << 68; }

/* Copies `given`, or draws a fresh seed if it is NULL. */
secagg_status secagg_choose_seed(uint8_t seed[SECAGG_KEY_BYTES], const uint8_t *given);

typedef struct {
    const secagg_mask *masks;
    size_t count;
    keystream *each;
} mask_streams;

/* Close the streams whether or not this succeeds. */
secagg_status secagg_streams_open(mask_streams *streams, const secagg_mask *masks, size_t count);

void secagg_streams_close(mask_streams *streams);

/* Memory that is needed next. The cipher leaves the bus idle, so it is fetched meanwhile. */
typedef struct {
    const uint8_t *start;
    size_t size;
} upcoming;

/* Masks at most a block of `words`, which lie `position` bytes into the vector. */
secagg_status secagg_streams_apply(const kernel *loops, mask_streams *streams, uint8_t *words,
                                   uint8_t scratch[BLOCK_BYTES], size_t position, secagg_run run,
                                   const upcoming *soon, size_t soon_count);

#endif
