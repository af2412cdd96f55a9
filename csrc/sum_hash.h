/* The linear hash under the sum tags, as the encoder and the tags use it. */
#ifndef SECAGG_SUM_HASH_H
#define SECAGG_SUM_HASH_H

#include <gmp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "streams.h"

/* A total is an exact integer in two's complement, and is reduced only when a tag needs it. A word
 * times its coefficient is under 2^(512 + 120), so 2^64 of them leave the top limb to spare. */
enum { TOTAL_LIMBS = 12 };

typedef struct {
    size_t tag_bytes;
    mp_limb_t total[TOTAL_LIMBS];
} hashed_part;

struct secagg_sum_hash {
    uint64_t places[HASH_BLOCK_WORDS]; /* the factor of each place in a block */
    uint8_t key[SECAGG_KEY_BYTES];
    atomic_bool incomplete; /* a call failed after it may have added some of its words */
    pthread_mutex_t lock;   /* held to add to a total */
    size_t part_count;
    hashed_part parts[];
};

/* The sections of the key's stream. */
enum { PLACE_SECTION = 0 };
static inline uint64_t block_section(size_t part) { return 2 * part + 1; }
static inline uint64_t pad_section(size_t part) { return 2 * part + 2; }

/* Reads a key's stream some draws ahead, as a call to the cipher costs more than a short draw. */
typedef struct {
    keystream stream;
    uint128 start, end; /* of `bytes`, in the stream */
    uint8_t bytes[8 * SECAGG_WIDE_TAG_BYTES];
} draw_reader;

/* Close the reader whether or not this succeeds. A zeroed one may be closed too. */
secagg_status secagg_reader_open(draw_reader *reader, const uint8_t key[SECAGG_KEY_BYTES]);

void secagg_reader_close(draw_reader *reader);

/* Copies draw `number` of those of `size` bytes that start at the counter section * 2^64. */
secagg_status secagg_reader_draw(draw_reader *reader, void *to, size_t size, uint64_t section,
                                 uint64_t number);

/* Whether `hash` can take these words. */
bool secagg_span_is_valid(const secagg_sum_hash *hash, secagg_span span, secagg_run run);

/* One thread's share of a hash. It reaches the hash when the part changes, and at the close. */
typedef struct {
    secagg_sum_hash *hash;
    draw_reader blocks;
    size_t part;
    mp_limb_t total[TOTAL_LIMBS], term[TOTAL_LIMBS];
    uint64_t block_factor;
} hasher;

/* Close the hasher whether or not this succeeds. A zeroed one may be closed too. */
secagg_status secagg_hasher_open(hasher *own, secagg_sum_hash *hash);

void secagg_hasher_close(hasher *own);

/* Adds plain words, whose span must be valid. */
secagg_status secagg_hasher_add(const kernel *loops, hasher *own, secagg_span span,
                                const uint8_t *words, secagg_run run);

#endif
