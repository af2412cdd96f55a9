#include "streams.h"

#include <stdlib.h>

enum { AES_BYTES = 16, CACHE_LINE = 64 };

static _Alignas(64) const uint8_t zeros[BLOCK_BYTES];

secagg_status secagg_keystream_open(keystream *stream, const uint8_t seed[SECAGG_KEY_BYTES]) {
    *stream = (keystream){EVP_CIPHER_CTX_new(), 0};
    if (!stream->cipher) return SECAGG_NO_MEMORY;
    bool keyed = EVP_EncryptInit_ex(stream->cipher, EVP_aes_256_ctr(), NULL, seed, zeros);
    return keyed ? SECAGG_OK : SECAGG_SYSTEM_FAILURE;
}

void secagg_keystream_close(keystream *stream) { EVP_CIPHER_CTX_free(stream->cipher); /* wipes */ }

static bool read_on(EVP_CIPHER_CTX *cipher, uint8_t *to, size_t size) {
    int written;
    return EVP_EncryptUpdate(cipher, to, &written, zeros, (int)size) && (size_t)written == size;
}

static bool seek(EVP_CIPHER_CTX *cipher, uint128 position) {
    uint8_t block[AES_BYTES];
    const uint128 counter = position / AES_BYTES;
    store64(block, __builtin_bswap64((uint64_t)(counter >> 64)));
    store64(block + 8, __builtin_bswap64((uint64_t)counter));
    bool moved = EVP_EncryptInit_ex(cipher, NULL, NULL, NULL, block) &&
                 read_on(cipher, block, position % AES_BYTES);
    secagg_wipe(block, sizeof block);
    return moved;
}

secagg_status secagg_keystream_read(keystream *stream, uint8_t *to, size_t size, uint128 position) {
    bool in_place = position == stream->position || seek(stream->cipher, position);
    stream->position = position + size;
    return in_place && read_on(stream->cipher, to, size) ? SECAGG_OK : SECAGG_SYSTEM_FAILURE;
}

secagg_status secagg_choose_seed(uint8_t seed[SECAGG_KEY_BYTES], const uint8_t *given) {
    if (!given) return secagg_random(seed, SECAGG_KEY_BYTES);
    memcpy(seed, given, SECAGG_KEY_BYTES);
    return SECAGG_OK;
}

secagg_status secagg_streams_open(mask_streams *streams, const secagg_mask *masks, size_t count) {
    *streams = (mask_streams){masks, 0, calloc(count + 1, sizeof(keystream))};
    secagg_status status = streams->each ? SECAGG_OK : SECAGG_NO_MEMORY;
    for (; status == SECAGG_OK && streams->count < count; streams->count++) {
        status = secagg_keystream_open(&streams->each[streams->count], masks[streams->count].seed);
    }
    return status;
}

void secagg_streams_close(mask_streams *streams) {
    while (streams->count) secagg_keystream_close(&streams->each[--streams->count]);
    free(streams->each);
}

/* A part at a time: a burst of misses would stall the core as long as the reads themselves. */
static void prefetch_part(upcoming memory, size_t part, size_t parts) {
    const size_t step = divide_up(memory.size, parts * CACHE_LINE) * CACHE_LINE;
    for (size_t at = part * step; at < smaller((part + 1) * step, memory.size); at += CACHE_LINE) {
        __builtin_prefetch(memory.start + at, 0, 2);
    }
}

secagg_status secagg_streams_apply(const kernel *loops, mask_streams *streams, uint8_t *words,
                                   uint8_t scratch[BLOCK_BYTES], size_t position, secagg_run run,
                                   const upcoming *soon, size_t soon_count) {
    const size_t size = run.word_bytes * run.count;
    for (size_t i = 0; i < streams->count; i++) {
        for (size_t j = 0; j < soon_count; j++) prefetch_part(soon[j], i, streams->count);
        secagg_status status = secagg_keystream_read(&streams->each[i], scratch, size, position);
        if (status != SECAGG_OK) return status;
        loops->add(words, words, scratch, run, streams->masks[i].subtract);
    }
    return SECAGG_OK;
}
