/* libFuzzer over the C calls that take bytes from a peer. Every buffer has its exact size, so
 * that AddressSanitizer sees one byte too many.
 * Each target returns whether its input was accepted. */
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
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

static bool decode(input *in) {
    secagg_encoding encoding = take_encoding(in);
    uint64_t divisor = number(in, 8);
    uint8_t *words = take(in, encoding.run.count * encoding.run.word_bytes);
    uint8_t *values = take(in, encoding.run.count * dtype_bytes[encoding.dtype]);
    double peak = 0;
    secagg_status status = secagg_decode(&fast, values, &peak, words, &encoding, divisor);
    assert(status <= SECAGG_OUT_OF_RANGE && isfinite(peak) && peak >= 0);
    return status == SECAGG_OK;
}

/* The values are the node's own, but the aggregator chooses their encoding. */
static bool encode(input *in) {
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
    return status == SECAGG_OK;
}

static bool verify(input *in) {
    size_t size = number(in, 1), flipped = number(in, 1) % (8 * SECAGG_TAG_BYTES);
    uint8_t *key = take(in, SECAGG_KEY_BYTES), *nonce = take(in, SECAGG_NONCE_BYTES);
    uint8_t *message = take(in, size), *tags = take(in, secagg_tags_size(size));
    assert(secagg_authenticate(&fast, tags, message, size, key, nonce) == SECAGG_OK);
    assert(secagg_verify(&fast, tags, message, size, key, nonce) == SECAGG_OK);
    tags[flipped / 8] ^= (uint8_t)(1 << flipped % 8);
    assert(secagg_verify(&fast, tags, message, size, key, nonce) == SECAGG_NOT_AUTHENTIC);
    return true;
}

static bool combine(input *in) {
    size_t count = number(in, 1) % 20, size = number(in, 1) % 80;
    uint8_t *points = take(in, count), *shares = take(in, count * size);
    uint8_t *one = take(in, size), *two = take(in, size);
    secagg_status status = secagg_shamir_combine(&fast, one, size, shares, points, count);
    assert(status == secagg_shamir_combine(&portable, two, size, shares, points, count));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, size));
    return status == SECAGG_OK;
}

/* Mostly short, so that the fuzzer reaches the edges of the group; at times the longest. */
static secagg_jl_modulus take_modulus(input *in) {
    size_t choice = number(in, 1);
    size_t size = choice == 255 ? SECAGG_JL_MAX_MODULUS_BITS / 8 : 8 * (choice % 6);
    return (secagg_jl_modulus){take(in, size), size};
}

static bool ciphertexts(input *in) {
    secagg_jl_modulus modulus = take_modulus(in);
    size_t count = number(in, 1) % 4, size = 2 * count * modulus.size;
    uint8_t *received = take(in, size), *total = take(in, size), *before = take(in, size);
    memcpy(before, total, size);
    const bool multiplied = secagg_jl_multiply(&fast, total, &modulus, received, count) == SECAGG_OK;
    assert(multiplied || !memcmp(before, total, size));
    /* A collector's file supplies the product, and the nodes supply the key. */
    secagg_jl_keys keys = {take(in, 8), 1, 8, 64, 1};
    uint8_t *pads = take(in, size), *plaintexts = take(in, size / 2);
    if (secagg_jl_pads(&fast, pads, count, 0, &modulus, received, count, &keys) == SECAGG_OK) {
        secagg_status status = secagg_jl_decrypt(&fast, plaintexts, &modulus, pads, total, count);
        assert(status == SECAGG_OK || status == SECAGG_NOT_AUTHENTIC);
        return multiplied && status == SECAGG_OK;
    }
    return false;
}

static bool unpack(input *in) {
    secagg_jl_modulus modulus = take_modulus(in);
    secagg_run run = take_encoding(in).run;
    size_t count = number(in, 1) % 8, size = run.count * run.word_bytes;
    uint8_t *plaintexts = take(in, count * modulus.size), *words = take(in, size);
    if (secagg_jl_unpack(words, &run, &modulus, plaintexts, count) != SECAGG_OK) return false;
    uint8_t *again = take(in, size);
    assert(secagg_jl_pack(plaintexts, count, &modulus, words, &run) == SECAGG_OK);
    assert(secagg_jl_unpack(again, &run, &modulus, plaintexts, count) == SECAGG_OK);
    assert(!memcmp(words, again, size));
    return true;
}

/* The nodes supply the sum of the secrets, so it may be any words at all. A block costs as much
 * as thousands of the other calls, so most inputs stop at the digits. */
static bool lattice(input *in) {
    const size_t count = number(in, 1) % 40, word_bytes = number(in, 1) % 5, size = 4 * count;
    const uint64_t first = number(in, number(in, 1) % 9);
    const int removes_pad = number(in, 1) == 0x5a;
    uint8_t *total = take(in, size), *one = take(in, size), *two = take(in, size);
    memcpy(one, total, size);
    const secagg_status unfolded = secagg_unfold_digits(one, size, word_bytes);
    assert(unfolded == secagg_fold_digits(one, size, word_bytes));
    assert(!memcmp(one, total, size));
    if (!removes_pad) return false;
    uint8_t *seed = take(in, SECAGG_KEY_BYTES), *secret = take(in, SECAGG_LATTICE_SECRET_BYTES);
    secagg_lattice_pad *pad;
    assert(secagg_lattice_open(&pad, secret, seed, NULL) == SECAGG_OK);
    secagg_status status = secagg_lattice_remove(&fast, one, total, count, pad, first);
    assert(status == secagg_lattice_remove(&portable, two, total, count, pad, first));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, size));
    secagg_lattice_close(pad);
    return unfolded == SECAGG_OK && status == SECAGG_OK;
}

static double take_double(input *in) {
    double value;
    memcpy(&value, &(uint64_t){number(in, 8)}, sizeof value);
    return value;
}

static secagg_change take_change(input *in) {
    secagg_change change;
    change.run.word_bytes = number(in, 1) % 18;
    change.run.count = number(in, 1) % 40;
    change.dtype = (secagg_dtype)(number(in, 1) % 14);
    const uint64_t flags = number(in, 1);
    change.random = flags & 1;
    change.factor = take_double(in);
    const size_t size = change.run.count * dtype_bytes[change.dtype];
    change.values = take(in, size);
    change.origin = flags & 2 ? take(in, size) : NULL;
    return change;
}

/* The aggregator chooses the base, the width and, through the range, the factor. */
static bool encode_change(input *in) {
    const uint64_t offset = number(in, 8);
    const secagg_change change = take_change(in);
    const double cap = take_double(in);
    const secagg_mask mask = {{1}, 1};
    const size_t size = change.run.count * change.run.word_bytes;
    uint8_t *words[] = {take(in, size), take(in, size)};
    double largest[2] = {0}, squares[2] = {0};
    secagg_status status[2][3];
    for (int i = 0; i < 2; i++) {
        const secagg_options *options = i ? &portable : &fast;
        status[i][0] = secagg_largest_changes(options, &largest[i], &change, 1);
        status[i][1] = secagg_sum_squared_changes(options, &squares[i], &change, 1);
        status[i][2] = secagg_encode_dithered_changes(options, words[i], NULL, &change, &cap, 1,
                                                      &mask, 1, offset, mask.seed);
    }
    assert(!memcmp(status[0], status[1], sizeof *status));
    assert(largest[0] == largest[1] && squares[0] == squares[1]);
    assert(status[0][2] == SECAGG_BAD_ARGUMENT || !memcmp(words[0], words[1], size));
    return !status[0][0] && !status[0][1] && !status[0][2];
}

/* The aggregator chooses the base, and the number of nodes. */
static bool exact_change(input *in) {
    const uint64_t weight = number(in, 8);
    const uint32_t nodes = (uint32_t)number(in, 4);
    const secagg_change change = take_change(in);
    const size_t size = change.run.count * SECAGG_EXACT_WORD_BYTES;
    uint8_t *one = take(in, size), *two = take(in, size), seed[SECAGG_KEY_BYTES] = {1};
    secagg_status status =
        secagg_encode_exact_changes(&fast, one, NULL, &change, &weight, 1, nodes, seed);
    assert(status ==
           secagg_encode_exact_changes(&portable, two, NULL, &change, &weight, 1, nodes, seed));
    assert(status == SECAGG_BAD_ARGUMENT || !memcmp(one, two, size));
    return status == SECAGG_OK;
}

/* The aggregator supplies sums of sizes. A node's own size covers its change, and a blur and a
 * dither cannot make it three times as large. */
static bool sizes(input *in) {
    secagg_extent extent;
    extent.dtype = (secagg_dtype)(number(in, 1) % 14);
    extent.largest = take_double(in), extent.peak = take_double(in), extent.weight = number(in, 8);
    uint8_t *size = take(in, SECAGG_SIZE_BYTES), seed[SECAGG_KEY_BYTES] = {1};
    double scale;
    assert(secagg_decode_sizes(&scale, size, 1) == SECAGG_OK && scale >= 0 && scale <= 0x1p256);
    if (secagg_draw_sizes(size, NULL, &extent, 1, seed) != SECAGG_OK) return false;
    const double weighted = fabs(extent.largest) * (double)extent.weight;
    assert(secagg_decode_sizes(&scale, size, 1) == SECAGG_OK);
    assert(scale >= weighted * (1 - 0x1p-50) && scale <= 3 * weighted + 0x1p-255);
    return true;
}

static bool decode_change(input *in) {
    const secagg_change change = take_change(in);
    const size_t size = change.run.count * dtype_bytes[change.dtype];
    const uint8_t *words = take(in, change.run.count * change.run.word_bytes);
    uint8_t *values[] = {take(in, size), take(in, size)};
    double peaks[2] = {0};
    secagg_status status[2];
    for (int i = 0; i < 2; i++) {
        status[i] = secagg_decode_change(i ? &portable : &fast, values[i], &peaks[i], words,
                                         &change.run, change.dtype, change.origin, change.factor);
    }
    assert(status[0] == status[1] && peaks[0] == peaks[1] && isfinite(peaks[0]));
    assert(status[0] == SECAGG_BAD_ARGUMENT || !memcmp(values[0], values[1], size));
    return status[0] == SECAGG_OK;
}

/* The variance follows from the aggregator's request. */
static bool noise(input *in) {
    secagg_noise tables;
    if (secagg_prepare_noise(&tables, take_double(in)) != SECAGG_OK) return false;
    secagg_run run;
    run.word_bytes = number(in, 1) % 9, run.count = number(in, 1) % 40;
    const uint64_t offset = number(in, 8);
    const size_t size = run.count * run.word_bytes;
    uint8_t *seed = take(in, SECAGG_KEY_BYTES), *one = take(in, size), *two = take(in, size);
    memcpy(two, one, size);
    secagg_status status = secagg_add_noise(&fast, one, &run, &tables, offset, seed);
    assert(status == secagg_add_noise(&portable, two, &run, &tables, offset, seed));
    assert(!memcmp(one, two, size));
    return status == SECAGG_OK;
}

/* The aggregator supplies a sum's words, its tag and its positions. One kernel tags the words, and
 * the other must accept that tag, but not with one bit changed, nor for other positions. */
static bool sum_tag(input *in) {
    const uint8_t tag_bytes = number(in, 1) % 2 ? SECAGG_WIDE_TAG_BYTES : SECAGG_NARROW_TAG_BYTES;
    secagg_run run;
    run.word_bytes = number(in, 1) % 80, run.count = number(in, 1) % 40;
    secagg_span span;
    span.part = number(in, 1) % 2, span.first = number(in, 8);
    const uint32_t position = (uint32_t)number(in, 4), nodes = (uint32_t)number(in, 4);
    const size_t flipped = number(in, 2) % (8 * tag_bytes), listed = number(in, 1) % 5;
    const uint32_t *positions = (const uint32_t *)take(in, 4 * listed);
    const uint8_t *key = take(in, SECAGG_KEY_BYTES), *words = take(in, run.word_bytes * run.count);
    uint8_t *tag = take(in, tag_bytes), seed[SECAGG_KEY_BYTES] = {1};

    secagg_sum_hash *sender, *checker;
    assert(secagg_sum_hash_open(&sender, key, &tag_bytes, 1) == SECAGG_OK);
    assert(secagg_sum_hash_open(&checker, key, &tag_bytes, 1) == SECAGG_OK);
    secagg_status status = secagg_sum_hash_add(&fast, sender, &span, words, &run);
    assert(status == secagg_sum_hash_add(&portable, checker, &span, words, &run));
    assert(secagg_sum_tag_check(checker, 0, tag, positions, listed) ==
           secagg_sum_tag_check(sender, 0, tag, positions, listed));
    if (status == SECAGG_OK) {
        status = secagg_sum_tags_write(tag, sender, position, nodes, &(uint8_t){0}, seed);
    }
    if (status == SECAGG_OK) {
        assert(secagg_sum_tag_check(checker, 0, tag, &position, 1) == SECAGG_OK);
        const bool is_same_list = listed == 1 && positions[0] == position;
        assert(secagg_sum_tag_check(checker, 0, tag, positions, listed) ==
               (is_same_list ? SECAGG_OK : SECAGG_NOT_AUTHENTIC));
        tag[flipped / 8] ^= (uint8_t)(1 << flipped % 8);
        assert(secagg_sum_tag_check(checker, 0, tag, &position, 1) == SECAGG_NOT_AUTHENTIC);
    }
    secagg_sum_hash_close(sender), secagg_sum_hash_close(checker);
    return status == SECAGG_OK;
}

/* An input's first byte chooses its target. A seed is the rest of an input that it must accept. */
static const struct {
    bool (*call)(input *);
    uint8_t seed[40];
} targets[] = {
    {decode, {0, 2, SECAGG_FLOAT32, 8, [11] = 3, 1, 2, 3}},
    {encode, {0, 2, SECAGG_FLOAT32, 8, 0, 5, 0, 3, [18] = 0x80, 0x3f}},
    {verify, {20, 3}},
    {combine, {2, 4, 1, 2, 9, 8, 7}},
    {ciphertexts, {1, 7, [9] = 1, 1, [26] = 8}},
    {unpack, {1, 255, 255, 255, 255, 255, 255, 255, 255, 0, 1, 0, 0, 1, 5}},
    {lattice, {2, 2, 1, 7, 0x5a, 1, 2, 3}},
    {encode_change, {[8] = 2, 19, SECAGG_BFLOAT16, 2, 0x40, 0x59, [20] = 0x80, 0x3f}},
    {encode_change, {[8] = 2, 9, SECAGG_FLOAT16, 0, 0x40, 0xc0, [21] = 0x3c, [38] = 0x3f, 0xf0}},
    {exact_change, {[7] = 5, [11] = 3, 0, 4, SECAGG_FLOAT16, 2, [25] = 0x3c, [33] = 0x3b}},
    {sizes, {SECAGG_BFLOAT16, 0x3f, 0xf0, [9] = 0x40, [24] = 5}},
    {decode_change, {2, 19, SECAGG_FLOAT16, 2, 0x3f, 0x59}},
    {noise, {0x40, 0xf0, [8] = 8, 9}},
    {sum_tag, {0, 2, 19, [10] = 3, 0xfa, [19] = 3, [22] = 1}},
    {sum_tag, {1, 64, 3, [15] = 7, [19] = 10, [22] = 2}},
};
enum { TARGETS = sizeof targets / sizeof *targets };

static bool run(const uint8_t *bytes, size_t size) {
    input in = {.bytes = bytes, .size = size};
    const bool accepted = targets[number(&in, 1) % TARGETS].call(&in);
    while (in.owned_count) free(in.owned[--in.owned_count]);
    return accepted;
}

/* A call that refused everything would pass every other check here. The seeds then start the
 * corpus, if the first argument is its folder. */
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    for (size_t i = 0; i < TARGETS; i++) {
        uint8_t bytes[1 + sizeof targets->seed] = {(uint8_t)i};
        memcpy(bytes + 1, targets[i].seed, sizeof targets->seed);
        if (!run(bytes, sizeof bytes)) {
            fprintf(stderr, "target %zu refuses its valid seed\n", i);
            abort();
        }
        if (*argc < 2) continue;
        char path[4096];
        snprintf(path, sizeof path, "%s/seed-%zu", (*argv)[1], i);
        FILE *file = fopen(path, "wb");
        if (file) assert(fwrite(bytes, sizeof bytes, 1, file) == 1 && fclose(file) == 0);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    run(bytes, size);
    return 0;
}
