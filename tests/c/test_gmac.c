#include "check.h"

static void check_known(const char *key_hex, const char *nonce_hex, const char *message_hex,
                        const char *tag_hex) {
    uint8_t key[SECAGG_KEY_BYTES] = {0}, nonce[SECAGG_NONCE_BYTES] = {0}, message[16];
    uint8_t expected[SECAGG_TAG_BYTES], tag[SECAGG_TAG_BYTES];
    from_hex(key, key_hex), from_hex(nonce, nonce_hex);
    from_hex(message, message_hex), from_hex(expected, tag_hex);
    OK(secagg_authenticate(NULL, tag, message, strlen(message_hex) / 2, key, nonce));
    SAME(tag, expected, sizeof tag);
}

/* From NIST's gcmEncryptExtIV256, with no plaintext. */
static void known_tags(void) {
    check_known("b52c505a37d78eda5dd34f20c22540ea1b58963cf8e5bf8ffa85f9f2492505b4",
                "516c33929df5a3284ff463d7", "", "bdc1ac884d332457a1d2664f168c76f0");
    check_known("78dc4e0aaf52d935c3c01eea57428f00ca1fd475f5da86a49c8dd73d68c8e223",
                "d79cf22d504cc793c3fb6c8a", "b96baa8c1c75a671bfb2d08d06be5f36",
                "3e5d486aa2e30b22e040b85723a06e76");
}

static void check_size(size_t size, size_t chunks) {
    const size_t tags_size = secagg_tags_size(size);
    CHECK(tags_size == chunks * SECAGG_TAG_BYTES);
    uint8_t *key = buffer(SECAGG_KEY_BYTES), *nonce = buffer(SECAGG_NONCE_BYTES);
    uint8_t *message = buffer(size), *expected = buffer(tags_size), *tags = buffer(tags_size);
    for (size_t chunk = 0; chunk < chunks; chunk++) {
        size_t start = chunk * SECAGG_CHUNK_BYTES;
        nonce[SECAGG_NONCE_BYTES - 1] ^= (uint8_t)chunk;
        OK(secagg_authenticate(NULL, expected + chunk * SECAGG_TAG_BYTES, message + start,
                               chunk + 1 < chunks ? SECAGG_CHUNK_BYTES : size - start, key, nonce));
        nonce[SECAGG_NONCE_BYTES - 1] ^= (uint8_t)chunk;
    }
    EACH(options) {
        OK(secagg_authenticate(options, tags, message, size, key, nonce));
        SAME(tags, expected, tags_size);
        OK(secagg_verify(options, tags, message, size, key, nonce));
        uint8_t *spots[] = {key, nonce, tags + tags_size - 1, message, message + size - 1};
        for (size_t i = 0; i < (size ? COUNT(spots) : 3); i++) {
            *spots[i] ^= 1;
            CHECK(secagg_verify(options, tags, message, size, key, nonce) == SECAGG_NOT_AUTHENTIC);
            *spots[i] ^= 1;
        }
    }
    release(key), release(nonce), release(message), release(expected), release(tags);
}

static void bad_arguments(void) {
    uint8_t tag[SECAGG_TAG_BYTES] = {0}, bytes[SECAGG_KEY_BYTES] = {0};
    REFUSED(secagg_authenticate(NULL, NULL, bytes, 1, bytes, bytes));
    REFUSED(secagg_authenticate(NULL, tag, NULL, 1, bytes, bytes));
    REFUSED(secagg_authenticate(NULL, tag, bytes, 1, NULL, bytes));
    REFUSED(secagg_authenticate(NULL, tag, bytes, 1, bytes, NULL));
    REFUSED(secagg_verify(NULL, NULL, bytes, 1, bytes, bytes));
    CHECK(all_zero(tag, sizeof tag));
}

int main(void) {
    known_tags();
    check_size(0, 1);
    check_size(1, 1);
    check_size(SECAGG_CHUNK_BYTES, 1);
    check_size(SECAGG_CHUNK_BYTES + 1, 2);
    check_size(5 * SECAGG_CHUNK_BYTES - 1, 5);
    bad_arguments();
}
