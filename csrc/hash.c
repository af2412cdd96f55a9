/* SHA-256 over chunks, so that threads can share a model. */
#include <openssl/evp.h>

#include "formats.h"
#include "parallel.h"

typedef struct {
    uint8_t *digests;
    const secagg_buffer *buffers;
} hash_job;

static size_t chunk_count(const secagg_buffer *buffer) {
    return divide_up(buffer->size, SECAGG_CHUNK_BYTES);
}

static secagg_status hash_worker(void *argument, task_queue *queue) {
    const hash_job *job = argument;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    if (!hash) return SECAGG_NO_MEMORY;
    bool working = EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    const secagg_buffer *buffer = job->buffers;
    for (size_t chunk, passed = 0; working && next_task(queue, &chunk);) {
        while (chunk - passed >= chunk_count(buffer)) passed += chunk_count(buffer++);
        const size_t start = (chunk - passed) * SECAGG_CHUNK_BYTES;
        const size_t size = smaller(SECAGG_CHUNK_BYTES, buffer->size - start);
        working = EVP_DigestInit_ex(hash, NULL, NULL) &&
                  EVP_DigestUpdate(hash, buffer->bytes + start, size) &&
                  EVP_DigestFinal_ex(hash, job->digests + chunk * SECAGG_DIGEST_BYTES, NULL);
    }
    EVP_MD_CTX_free(hash);
    return working ? SECAGG_OK : SECAGG_SYSTEM_FAILURE;
}

secagg_status secagg_hash_chunks(const secagg_options *options, uint8_t *digests,
                                 size_t digest_count, const secagg_buffer *buffers,
                                 size_t buffer_count) {
    if ((digest_count && !digests) || (buffer_count && !buffers)) return SECAGG_BAD_ARGUMENT;
    size_t chunks = 0, size = 0;
    for (size_t i = 0; i < buffer_count; i++) {
        if (buffers[i].size > MAX_VECTOR_BYTES - size) return SECAGG_BAD_ARGUMENT;
        if (buffers[i].size && !buffers[i].bytes) return SECAGG_BAD_ARGUMENT;
        chunks += chunk_count(&buffers[i]), size += buffers[i].size;
    }
    if (chunks != digest_count) return SECAGG_BAD_ARGUMENT;
    const secagg_options crew = secagg_at_most(options, size / SECAGG_CHUNK_BYTES);
    return secagg_run_tasks(&crew, hash_worker, &(hash_job){digests, buffers}, chunks);
}
