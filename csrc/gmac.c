/* GMAC over chunks, so that threads can share a long message. */
#include <openssl/crypto.h>
#include <openssl/evp.h>

#include "common.h"
#include "parallel.h"

enum { CHUNKS_PER_TASK = 4 };

typedef struct {
    uint8_t *tags;           /* written, unless NULL */
    const uint8_t *expected; /* compared, unless NULL */
    const uint8_t *message;
    size_t size;
    const uint8_t *key, *nonce;
} gmac_job;

static size_t chunk_count(size_t size) { return size ? divide_up(size, SECAGG_CHUNK_BYTES) : 1; }

size_t secagg_tags_size(size_t message_size) { return chunk_count(message_size) * SECAGG_TAG_BYTES; }

static bool tag_chunk(EVP_CIPHER_CTX *cipher, uint8_t tag[SECAGG_TAG_BYTES], const gmac_job *job,
                      size_t chunk) {
    uint8_t nonce[SECAGG_NONCE_BYTES], *tail = nonce + SECAGG_NONCE_BYTES - 8;
    memcpy(nonce, job->nonce, sizeof nonce);
    store64(tail, load64(tail) ^ __builtin_bswap64(chunk));
    const size_t start = chunk * SECAGG_CHUNK_BYTES;
    int size = (int)smaller(SECAGG_CHUNK_BYTES, job->size - start), written;
    return EVP_EncryptInit_ex(cipher, NULL, NULL, NULL, nonce) &&
           (!size || EVP_EncryptUpdate(cipher, NULL, &written, job->message + start, size)) &&
           EVP_EncryptFinal_ex(cipher, tag, &written) &&
           EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, SECAGG_TAG_BYTES, tag) > 0;
}

static secagg_status gmac_worker(void *argument, task_queue *queue) {
    const gmac_job *job = argument;
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    if (!cipher) return SECAGG_NO_MEMORY;
    bool working = EVP_EncryptInit_ex(cipher, EVP_aes_256_gcm(), NULL, job->key, NULL);
    int differs = 0;
    uint8_t tag[SECAGG_TAG_BYTES] = {0};
    for (size_t task; working && next_task(queue, &task);) {
        size_t end = smaller((task + 1) * CHUNKS_PER_TASK, chunk_count(job->size));
        for (size_t chunk = task * CHUNKS_PER_TASK; working && chunk < end; chunk++) {
            working = tag_chunk(cipher, tag, job, chunk);
            const size_t at = chunk * SECAGG_TAG_BYTES;
            if (job->tags) memcpy(job->tags + at, tag, sizeof tag);
            if (job->expected) differs |= CRYPTO_memcmp(job->expected + at, tag, sizeof tag);
        }
    }
    EVP_CIPHER_CTX_free(cipher);
    secagg_wipe(tag, sizeof tag); /* the right tag of a forged chunk is a secret */
    DECLASSIFY(&differs, sizeof differs);
    return !working ? SECAGG_SYSTEM_FAILURE : differs ? SECAGG_NOT_AUTHENTIC : SECAGG_OK;
}

static secagg_status run_job(const secagg_options *options, gmac_job job) {
    if ((!job.tags && !job.expected) || (job.size && !job.message) || !job.key || !job.nonce) {
        return SECAGG_BAD_ARGUMENT;
    }
    size_t tasks = divide_up(chunk_count(job.size), CHUNKS_PER_TASK);
    return secagg_run_tasks(options, gmac_worker, &job, tasks);
}

secagg_status secagg_authenticate(const secagg_options *options, uint8_t *tags,
                                  const uint8_t *message, size_t message_size,
                                  const uint8_t key[SECAGG_KEY_BYTES],
                                  const uint8_t nonce[SECAGG_NONCE_BYTES]) {
    return run_job(options, (gmac_job){tags, NULL, message, message_size, key, nonce});
}

secagg_status secagg_verify(const secagg_options *options, const uint8_t *tags,
                            const uint8_t *message, size_t message_size,
                            const uint8_t key[SECAGG_KEY_BYTES],
                            const uint8_t nonce[SECAGG_NONCE_BYTES]) {
    return run_job(options, (gmac_job){NULL, tags, message, message_size, key, nonce});
}
