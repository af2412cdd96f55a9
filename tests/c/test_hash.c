/* The digests of chunks, against libcrypto's own SHA-256. */
#include <openssl/sha.h>

#include "check.h"

enum { CHUNK = SECAGG_CHUNK_BYTES, DIGESTS = 7 };

int main(void) {
    const size_t sizes[] = {0, 1, CHUNK, 0, CHUNK + 1, 3 * CHUNK - 1, 0};
    secagg_buffer buffers[COUNT(sizes)];
    uint8_t expected[DIGESTS * SECAGG_DIGEST_BYTES], *next = expected;
    for (size_t i = 0; i < COUNT(sizes); i++) {
        buffers[i] = (secagg_buffer){buffer(sizes[i]), sizes[i]};
        for (size_t at = 0; at < sizes[i]; at += CHUNK, next += SECAGG_DIGEST_BYTES) {
            SHA256(buffers[i].bytes + at, sizes[i] - at < CHUNK ? sizes[i] - at : CHUNK, next);
        }
    }
    uint8_t *digests = buffer(sizeof expected);
    EACH(options) {
        memset(digests, 0, sizeof expected);
        OK(secagg_hash_chunks(options, digests, DIGESTS, buffers, COUNT(buffers)));
        SAME(digests, expected, sizeof expected);
    }
    OK(secagg_hash_chunks(NULL, NULL, 0, NULL, 0));
    REFUSED(secagg_hash_chunks(NULL, digests, DIGESTS - 1, buffers, COUNT(buffers)));
    REFUSED(secagg_hash_chunks(NULL, NULL, DIGESTS, buffers, COUNT(buffers)));
    REFUSED(secagg_hash_chunks(NULL, digests, 1, NULL, 1));
    REFUSED(secagg_hash_chunks(NULL, digests, 1, &(secagg_buffer){NULL, 1}, 1));
    for (size_t i = 0; i < COUNT(sizes); i++) release((uint8_t *)buffers[i].bytes);
    release(digests);
}
