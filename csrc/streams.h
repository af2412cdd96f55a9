/* One thread's view of the AES-256-CTR streams of a list of masks, all at one position. */
#ifndef SECAGG_STREAMS_H
#define SECAGG_STREAMS_H

#include <openssl/evp.h>

#include "encode.h"

typedef struct {
    const secagg_mask *masks;
    size_t count;
    EVP_CIPHER_CTX **ciphers;
    size_t position;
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
                                   upcoming input, upcoming output);

#endif
