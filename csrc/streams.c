#include "streams.h"

#include <stdlib.h>

enum { AES_BYTES = 16, CACHE_LINE = 64 };

static _Alignas(64) const uint8_t zeros[BLOCK_BYTES];

secagg_status secagg_streams_open(mask_streams *streams, const secagg_mask *masks, size_t count) {
    *streams = (mask_streams){masks, 0, calloc(count + 1, sizeof(EVP_CIPHER_CTX *)), 0};
    if (!streams->ciphers) return SECAGG_NO_MEMORY;
    while (streams->count < count) {
        EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
        if (!cipher) return SECAGG_NO_MEMORY;
        streams->ciphers[streams->count] = cipher;
        const uint8_t *seed = masks[streams->count++].seed;
        if (!EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), NULL, seed, zeros)) {
            return SECAGG_SYSTEM_FAILURE;
        }
    }
    return SECAGG_OK;
}

void secagg_streams_close(mask_streams *streams) {
    while (streams->count) EVP_CIPHER_CTX_free(streams->ciphers[--streams->count]); /* wipes */
    free(streams->ciphers);
}

static bool read_stream(EVP_CIPHER_CTX *cipher, uint8_t *to, size_t size) {
    int written;
    return EVP_EncryptUpdate(cipher, to, &written, zeros, (int)size) && (size_t)written == size;
}

static bool seek(EVP_CIPHER_CTX *cipher, size_t position, uint8_t *scratch) {
    uint8_t counter[AES_BYTES] = {0};
    store64(counter + 8, __builtin_bswap64(position / AES_BYTES));
    return EVP_EncryptInit_ex(cipher, NULL, NULL, NULL, counter) &&
           read_stream(cipher, scratch, position % AES_BYTES);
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
                                   upcoming input, upcoming output) {
    const size_t size = run.word_bytes * run.count;
    for (size_t i = 0; i < streams->count; i++) {
        EVP_CIPHER_CTX *cipher = streams->ciphers[i];
        prefetch_part(input, i, streams->count);
        prefetch_part(output, i, streams->count);
        bool in_place = position == streams->position || seek(cipher, position, scratch);
        if (!in_place || !read_stream(cipher, scratch, size)) return SECAGG_SYSTEM_FAILURE;
        loops->add(words, words, scratch, run, streams->masks[i].subtract);
    }
    streams->position = position + size;
    return SECAGG_OK;
}
