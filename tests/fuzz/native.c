/* libFuzzer over the C calls that take bytes from a peer. Every buffer has its exact size, so
 * that AddressSanitizer sees one byte too many. */
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "secagg.h"

typedef struct {
    const uint8_t *bytes;
    size_t size;
    void *owned[8];
    size_t owned_count;
} input;

/* The next `size` bytes, then zeros once the input has run out. */
static uint8_t *take(input *in, size_t size) {
    uint8_t *buffer = in->owned[in->owned_count++] = calloc(size, 1);
    size_t given = size < in->size ? size : in->size;
    if (given) memcpy(buffer, in->bytes, given);
    in->bytes += given, in->size -= given;
    return buffer;
}

static uint64_t number(input *in, size_t size) {
    uint64_t value = 0;
    for (; size && in->size; size--, in->size--) value = value << 8 | *in->bytes++;
    return value;
}

static const size_t dtype_bytes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1, 2, 4, 8, 8};
static const secagg_options fast = {1, 0}, portable = {1, 1};

static secagg_encoding take_encoding(input *in) {
    secagg_encoding encoding;
    encoding.run.word_bytes = (size_t)4 << number(in, 1) % 4;
    encoding.run.count = number(in, 1) % 40;
    encoding.dtype = (secagg_dtype)(number(in, 1) % 14);
    encoding.fraction_bits = (unsigned)number(in, 1);
    return encoding;
}

static void decode(input *in) {
    secagg_encoding encoding = take_encoding(in);
    uint64_t divisor = number(in, 8);
    uint8_t *words = take(in, encoding.run.count * encoding.run.word_bytes);
    uint8_t *values = take(in, encoding.run.count * dtype_bytes[encoding.dtype]);
    double peak = 0;
    assert(secagg_decode(&fast, values, &peak, words, &encoding, divisor) <= SECAGG_OUT_OF_RANGE);
    assert(isfinite(peak) && peak >= 0);
}

/* The values are the node's own, but the aggregator chooses their encoding. */
static void encode(input *in) {
    secagg_tensor tensor = {.encoding = take_encoding(in)};
    tensor.weight = number(in, 1 + number(in, 1) % 8);
    tensor.summands = (uint32_t)number(in, 2);
    memcpy(&tensor.clip, take(in, sizeof tensor.clip), sizeof tensor.clip);
    const secagg_run run = tensor.encoding.run;
    tensor.values = take(in, run.count * dtype_bytes[tensor.encoding.dtype]);
    uint8_t *one = take(in, run.count * run.word_bytes),
            *two = take(in, run.count * run.word_bytes);
    secagg_status status = secagg_encode(&fast, one, NULL, NULL, &tensor, 1, NULL, 0);
    assert(status == secagg_encode(&portable, two, NULL, NULL, &tensor, 1, NULL, 0));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, run.count * run.word_bytes));
}

static void verify(input *in) {
    size_t size = number(in, 1), flipped = number(in, 1) % (8 * SECAGG_TAG_BYTES);
    uint8_t *key = take(in, SECAGG_KEY_BYTES), *nonce = take(in, SECAGG_NONCE_BYTES);
    uint8_t *message = take(in, size), *tags = take(in, secagg_tags_size(size));
    assert(secagg_authenticate(&fast, tags, message, size, key, nonce) == SECAGG_OK);
    assert(secagg_verify(&fast, tags, message, size, key, nonce) == SECAGG_OK);
    tags[flipped / 8] ^= (uint8_t)(1 << flipped % 8);
    assert(secagg_verify(&fast, tags, message, size, key, nonce) == SECAGG_NOT_AUTHENTIC);
}

static void combine(input *in) {
    size_t count = number(in, 1) % 20, size = number(in, 1) % 80;
    uint8_t *points = take(in, count), *shares = take(in, count * size);
    uint8_t *one = take(in, size), *two = take(in, size);
    secagg_status status = secagg_shamir_combine(&fast, one, size, shares, points, count);
    assert(status == secagg_shamir_combine(&portable, two, size, shares, points, count));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, size));
}

/* Mostly short, so that the fuzzer reaches the edges of the group; at times the longest. */
static secagg_jl_modulus take_modulus(input *in) {
    size_t choice = number(in, 1);
    size_t size = choice == 255 ? SECAGG_JL_MAX_MODULUS_BITS / 8 : 8 * (choice % 6);
    return (secagg_jl_modulus){take(in, size), size};
}

static void ciphertexts(input *in) {
    secagg_jl_modulus modulus = take_modulus(in);
    size_t count = number(in, 1) % 4, size = 2 * count * modulus.size;
    uint8_t *received = take(in, size), *total = take(in, size), *before = take(in, size);
    memcpy(before, total, size);
    if (secagg_jl_multiply(&fast, total, &modulus, received, count) != SECAGG_OK) {
        assert(!memcmp(before, total, size));
    }
    /* A collector's file supplies the product, and the nodes supply the key. */
    secagg_jl_keys keys = {take(in, 8), 1, 8, 64, 1};
    uint8_t *pads = take(in, size), *plaintexts = take(in, size / 2);
    if (secagg_jl_pads(&fast, pads, count, 0, &modulus, received, count, &keys) == SECAGG_OK) {
        secagg_status status = secagg_jl_decrypt(&fast, plaintexts, &modulus, pads, total, count);
        assert(status == SECAGG_OK || status == SECAGG_NOT_AUTHENTIC);
    }
}

static void unpack(input *in) {
    secagg_jl_modulus modulus = take_modulus(in);
    secagg_run run = take_encoding(in).run;
    size_t count = number(in, 1) % 8, size = run.count * run.word_bytes;
    uint8_t *plaintexts = take(in, count * modulus.size), *words = take(in, size);
    if (secagg_jl_unpack(words, &run, &modulus, plaintexts, count) != SECAGG_OK) return;
    uint8_t *again = take(in, size);
    assert(secagg_jl_pack(plaintexts, count, &modulus, words, &run) == SECAGG_OK);
    assert(secagg_jl_unpack(again, &run, &modulus, plaintexts, count) == SECAGG_OK);
    assert(!memcmp(words, again, size));
}

/* The nodes supply the sum of the secrets, so it may be any words at all. A block costs as much
 * as thousands of the other calls, so most inputs stop at the digits. */
static void lattice(input *in) {
    const size_t count = number(in, 1) % 40, word_bytes = number(in, 1) % 5, size = 4 * count;
    const uint64_t first = number(in, number(in, 1) % 9);
    const int removes_pad = number(in, 1) == 0x5a;
    uint8_t *total = take(in, size), *one = take(in, size), *two = take(in, size);
    memcpy(one, total, size);
    assert(secagg_unfold_digits(one, size, word_bytes) == secagg_fold_digits(one, size, word_bytes));
    assert(!memcmp(one, total, size));
    if (!removes_pad) return;
    uint8_t *seed = take(in, SECAGG_KEY_BYTES), *secret = take(in, SECAGG_LATTICE_SECRET_BYTES);
    secagg_lattice_pad *pad;
    assert(secagg_lattice_open(&pad, secret, seed, NULL) == SECAGG_OK);
    secagg_status status = secagg_lattice_remove(&fast, one, total, count, pad, first);
    assert(status == secagg_lattice_remove(&portable, two, total, count, pad, first));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, size));
    secagg_lattice_close(pad);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static void (*const calls[])(input *) = {decode,      encode, verify, combine,
                                             ciphertexts, unpack, lattice};
    input in = {.bytes = bytes, .size = size};
    calls[number(&in, 1) % (sizeof calls / sizeof *calls)](&in);
    while (in.owned_count) free(in.owned[--in.owned_count]);
    return 0;
}
