/* The masks of Fed-BioMed 6.4's LOM, one cache-sized block at a time. */
#include <openssl/evp.h>

#include "common.h"
#include "parallel.h"

enum { BLOCK_WORDS = 2048, CHACHA_BLOCK_WORDS = 8 };

typedef struct {
    uint8_t *words;
    size_t count;
    const secagg_mask *masks;
    size_t mask_count;
    const uint8_t *nonce;
    uint64_t round;
} mask_job;

static bool mask_block(const mask_job *job, EVP_CIPHER_CTX *cipher, uint64_t *stream, size_t at) {
    size_t count = smaller(BLOCK_WORDS, job->count - at);
    uint64_t indices[BLOCK_WORDS];
    for (size_t i = 0; i < count; i++) indices[i] = __builtin_bswap64(job->round + at + i);

    /* libcrypto counts blocks in the first 8 bytes of the nonce. */
    uint8_t nonce[SECAGG_FEDBIOMED_NONCE_BYTES];
    memcpy(nonce, job->nonce, sizeof nonce);
    store64(nonce, load64(nonce) + at / CHACHA_BLOCK_WORDS);

    uint8_t *words = job->words + 8 * at;
    for (const secagg_mask *mask = job->masks; mask < job->masks + job->mask_count; mask++) {
        int written;
        if (!EVP_EncryptInit_ex(cipher, NULL, NULL, mask->seed, nonce) ||
            !EVP_EncryptUpdate(cipher, (uint8_t *)stream, &written, (const uint8_t *)indices,
                               (int)(8 * count))) {
            return false;
        }
        uint64_t negate = mask_if(mask->subtract);
        for (size_t i = 0; i < count; i++) {
            store64(words + 8 * i, load64(words + 8 * i) + ((stream[i] ^ negate) - negate));
        }
    }
    return true;
}

static secagg_status mask_blocks(void *job, task_queue *queue) {
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    if (!cipher) return SECAGG_NO_MEMORY;
    uint64_t stream[BLOCK_WORDS];
    bool masked = EVP_EncryptInit_ex(cipher, EVP_chacha20(), NULL, NULL, NULL);
    for (size_t task; masked && next_task(queue, &task);) {
        masked = mask_block(job, cipher, stream, task * BLOCK_WORDS);
    }
    secagg_wipe(stream, sizeof stream);
    EVP_CIPHER_CTX_free(cipher);
    return masked ? SECAGG_OK : SECAGG_SYSTEM_FAILURE;
}

secagg_status secagg_fedbiomed_mask(const secagg_options *options, uint8_t *words, size_t count,
                                    const secagg_mask *masks, size_t mask_count,
                                    const uint8_t nonce[SECAGG_FEDBIOMED_NONCE_BYTES],
                                    uint64_t round) {
    if ((count && !words) || (mask_count && !masks) || !nonce) return SECAGG_BAD_ARGUMENT;
    if (!mask_count) return SECAGG_OK;
    mask_job job = {words, count, masks, mask_count, nonce, round};
    secagg_status status =
        secagg_run_tasks(options, mask_blocks, &job, divide_up(count, BLOCK_WORDS));
    if (status != SECAGG_OK) secagg_wipe(words, 8 * count);
    return status;
}
