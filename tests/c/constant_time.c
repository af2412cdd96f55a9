/* Marks every secret as undefined, so that Valgrind reports any branch or address that depends
 * on one. With the argument "leak" it passes a secret where a public number belongs, which must
 * be reported. */
#include <sys/syscall.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

#include "check.h"

#define SECRET(pointer, size) ((void)VALGRIND_MAKE_MEM_UNDEFINED(pointer, size))
#define PUBLIC(pointer, size) ((void)VALGRIND_MAKE_MEM_DEFINED(pointer, size))

static secagg_mask secret_mask(int subtract) {
    secagg_mask mask = random_mask(subtract);
    SECRET(mask.seed, sizeof mask.seed);
    return mask;
}

static void vectors(const secagg_options *options) {
    enum { VALUES = 37 };
    const secagg_mask masks[] = {secret_mask(0), secret_mask(1)};
    uint8_t values[16 * VALUES], words[536 * VALUES], total[536 * VALUES] = {0};
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_UINT64; dtype++) {
        for (unsigned variant = 0; variant < 24; variant++) {
            secagg_tensor tensor = {
                {{4u << variant % 3, VALUES}, dtype, dtype <= SECAGG_FLOAT64 ? 9 : 0},
                values,
                variant / 3 % 2,
                &(size_t){VALUES},
                &(ptrdiff_t){16},
                .weight = variant / 6 % 2 ? (uint64_t)1 << 40 : 5,
                .summands = 3,
                .clip = variant / 12 * 2.5};
            /* The header makes public whether the weight is below 2^29. */
            CHECK(VALGRIND_SET_VBITS(&tensor.weight, &(uint64_t){(1 << 29) - 1}, 8) == 1);
            fill(values, sizeof values);
            if (variant % 5) memset(values, 0, sizeof values);
            SECRET(values, sizeof values);
            secagg_status status = secagg_encode(options, words, NULL, total, &tensor, 1, masks, 2);
            CHECK(status == SECAGG_OK || (variant % 5 == 0 && status == SECAGG_OUT_OF_RANGE));
        }
    }
    const size_t widths[] = {1, 2, 4, 8, 16, 536};
    for (size_t i = 0; i < COUNT(widths); i++) {
        const secagg_run run = {widths[i], VALUES};
        OK(secagg_apply_masks(options, words, total, &run, 1, masks, 2));
        OK(secagg_add(options, total, words, &run, 1));
    }
    OK(secagg_fedbiomed_mask(options, words, VALUES, masks, 2, (uint8_t[16]){0}, 1));
}

/* Fails unless each byte has a secret bit: a check on outputs that are public would be empty. */
static void still_secret(const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        uint8_t undefined = 0;
        CHECK(VALGRIND_GET_VBITS((const uint8_t *)bytes + i, &undefined, 1) == 1 && undefined);
    }
}

static void changes(const secagg_options *options) {
    enum { VALUES = 37 };
    const secagg_mask mask = secret_mask(1);
    uint8_t values[8 * VALUES], origin[8 * VALUES], words[8 * VALUES];
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_UINT64; dtype++) {
        for (unsigned variant = 0; variant < 8; variant++) {
            secagg_change change = {
                {1u << variant % 4, VALUES}, dtype, values, variant / 4 ? origin : NULL, 3.5, 0};
            fill(values, sizeof values), fill(origin, sizeof origin);
            SECRET(values, sizeof values), SECRET(origin, sizeof origin);
            SECRET(&change.factor, sizeof change.factor);
            SECRET(&change.random, sizeof change.random);
            double size;
            OK(secagg_largest_changes(options, &size, &change, 1));
            still_secret((uint8_t *)&size + 7, 1);
            if (dtype > SECAGG_FLOAT64) continue;
            OK(secagg_sum_squared_changes(options, &size, &change, 1));
            OK(secagg_encode_changes(options, words, NULL, &change, 1, &mask, 1, 3, NULL));
            double cap = 0.01;
            SECRET(&cap, sizeof cap);
            OK(secagg_encode_dithered_changes(options, words, NULL, &change, &cap, 1, &mask, 1, 3,
                                              NULL));
        }
    }
}

static void sizes(void) {
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_UINT64; dtype++) {
        secagg_extent extent = {dtype, 0.3, 2.5, 77};
        SECRET(&extent.largest, sizeof extent.largest), SECRET(&extent.peak, sizeof extent.peak);
        SECRET(&extent.weight, sizeof extent.weight);
        uint8_t size[SECAGG_SIZE_BYTES];
        double scale;
        OK(secagg_draw_sizes(size, NULL, &extent, 1, NULL));
        still_secret(size, sizeof size);
        OK(secagg_decode_sizes(&scale, size, 1));
        still_secret(&scale, sizeof scale);
    }
}

static void exact_changes(const secagg_options *options) {
    enum { VALUES = 37 };
    uint8_t values[8 * VALUES] = {1}, origin[8 * VALUES] = {2};
    uint8_t words[SECAGG_EXACT_WORD_BYTES * VALUES];
    uint64_t weight = 77;
    SECRET(values, sizeof values), SECRET(origin, sizeof origin), SECRET(&weight, sizeof weight);
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_FLOAT64; dtype++) {
        const secagg_change listed[] = {{{0, VALUES}, dtype, values, origin, 0, 0},
                                        {{0, VALUES}, dtype, values, NULL, 0, 0}};
        for (size_t i = 0; i < COUNT(listed); i++) {
            OK(secagg_encode_exact_changes(options, words, NULL, &listed[i], &weight, 1, 3, NULL));
            still_secret(words, sizeof words);
        }
    }
}

static void noise(const secagg_options *options) {
    secagg_noise tables;
    OK(secagg_prepare_noise(&tables, 1e7));
    for (size_t width = 4; width <= 8; width += 4) {
        uint8_t words[8 * 300] = {0};
        OK(secagg_add_noise(options, words, &(secagg_run){width, 300}, &tables, 40, NULL));
        still_secret(words, width * 300);
        OK(secagg_add_noise(options, words, &(secagg_run){width, 300}, &tables, 40, NULL));
    }
}

static void sum_tags(const secagg_options *options) {
    enum { VALUES = 37, NARROW = SECAGG_NARROW_TAG_BYTES, WIDE = SECAGG_WIDE_TAG_BYTES };
    uint8_t key[SECAGG_KEY_BYTES] = {1}, random[] = {0, 0}, tags[NARROW + WIDE];
    uint8_t values[4 * VALUES] = {0}, words[64 * VALUES];
    fill(words, sizeof words);
    SECRET(key, sizeof key), SECRET(random, sizeof random);
    SECRET(values, sizeof values), SECRET(words, sizeof words);
    secagg_sum_hash *hash;
    OK(secagg_sum_hash_open(&hash, key, (uint8_t[]){NARROW, WIDE}, 2));
    const size_t widths[] = {1, 2, 4, 8, 16, 64};
    for (size_t i = 0; i < COUNT(widths); i++) {
        const secagg_span span = {widths[i] <= 4 ? 0 : 1, 1010}; /* across a block's edge */
        OK(secagg_sum_hash_add(options, hash, &span, words, &(secagg_run){widths[i], VALUES}));
    }
    const secagg_change change = {{2, VALUES}, SECAGG_FLOAT32, values, NULL, 3.5, 0};
    const secagg_tensor tensor = {{{8, VALUES}, SECAGG_FLOAT32, 9}, values, .weight = 5,
                                  .summands = 3};
    OK(secagg_encode_changes_and_hash(options, words, hash, NULL, &change, NULL,
                                      &(secagg_span){0, 0}, 1, NULL, 0, 0, NULL));
    OK(secagg_encode_and_hash(options, words, NULL, hash, NULL, &tensor, &(secagg_span){1, 0}, 1,
                              NULL, 0, 0));
    const uint32_t positions[] = {4, 9};
    OK(secagg_sum_tags_write(tags, hash, positions[0], 3, random, NULL));
    still_secret(tags, sizeof tags);
    for (size_t part = 0; part < 2; part++) {
        const uint8_t *tag = tags + part * NARROW;
        OK(secagg_sum_tag_check(hash, part, tag, positions, 1));
        CHECK(secagg_sum_tag_check(hash, part, tag, positions, 2) == SECAGG_NOT_AUTHENTIC);
    }
    secagg_sum_hash_close(hash);
}

static void tags(void) {
    uint8_t key[SECAGG_KEY_BYTES] = {1}, nonce[SECAGG_NONCE_BYTES] = {0}, message[300] = {0};
    uint8_t tag[SECAGG_TAG_BYTES];
    SECRET(key, sizeof key);
    OK(secagg_authenticate(NULL, tag, message, sizeof message, key, nonce));
    OK(secagg_verify(NULL, tag, message, sizeof message, key, nonce));
    CHECK(secagg_verify(NULL, tag, message, 299, key, nonce) == SECAGG_NOT_AUTHENTIC);
}

static void shares(const secagg_options *options, bool leak) {
    enum { SIZE = 77, HOLDERS = 4 };
    uint8_t secrets[SIZE] = {0}, split[HOLDERS * SIZE], points[] = {1, 2, 3};
    SECRET(secrets, SIZE);
    OK(secagg_shamir_split(options, split, HOLDERS, secrets, SIZE, 3));
    if (leak) SECRET(points, 1);
    OK(secagg_shamir_combine(options, secrets, SIZE, split, points, 3));
}

static void joye_libert(size_t size) {
    enum {
        CIPHERTEXTS = 3,
        KEYS = 2,
        KEY_BYTES = 40,
        KEY_BITS = 301,
        WORDS = 140,
        WHOLE = 2 * 264
    };
    uint8_t n[264], bases[2 * WHOLE], key_bytes[KEYS * KEY_BYTES], words[4 * WORDS],
        sent[4 * WORDS];
    uint8_t pads[CIPHERTEXTS * WHOLE], total[CIPHERTEXTS * WHOLE] = {0}, plain[CIPHERTEXTS * 264];
    fill(n, size), fill(sent, sizeof sent), memcpy(words, sent, sizeof words);
    n[0] |= 1, n[size - 1] |= 0x80;
    const secagg_jl_modulus modulus = {n, size};
    const secagg_run run = {4, WORDS};
    secagg_jl_keys keys = {key_bytes, KEYS, KEY_BYTES, KEY_BITS, 0};
    OK(secagg_jl_hash(bases, 2, &modulus, NULL, 0));
    OK(secagg_jl_draw_keys(key_bytes, KEYS, KEY_BYTES, KEY_BITS));
    SECRET(key_bytes, sizeof key_bytes), SECRET(words, sizeof words);

    OK(secagg_jl_pads(NULL, pads, CIPHERTEXTS, 0, &modulus, bases, 2, &keys));
    OK(secagg_jl_pack(plain, CIPHERTEXTS, &modulus, words, &run));
    OK(secagg_jl_encrypt(NULL, pads, &modulus, plain, CIPHERTEXTS));
    for (size_t i = 0; i < CIPHERTEXTS; i++) total[i * 2 * size] = 1;
    OK(secagg_jl_multiply(NULL, total, &modulus, pads, CIPHERTEXTS));
    keys.negate = 1;
    OK(secagg_jl_pads(NULL, pads, CIPHERTEXTS, 0, &modulus, bases, 2, &keys));
    OK(secagg_jl_decrypt(NULL, plain, &modulus, pads, total, CIPHERTEXTS));
    OK(secagg_jl_unpack(words, &run, &modulus, plain, CIPHERTEXTS));
    PUBLIC(words, sizeof words);
    SAME(words, sent, sizeof words);
}

static void lattice(const secagg_options *options) {
    static uint8_t secret[SECAGG_LATTICE_SECRET_BYTES];
    uint8_t error_seed[SECAGG_KEY_BYTES], public_seed[SECAGG_KEY_BYTES] = {1}, words[4 * 37] = {0};
    secagg_lattice_pad *node, *aggregator;
    OK(secagg_lattice_draw(secret, error_seed));
    SECRET(secret, sizeof secret), SECRET(words, sizeof words);
    OK(secagg_lattice_open(&node, secret, public_seed, error_seed));
    OK(secagg_lattice_open(&aggregator, secret, public_seed, NULL));
    for (size_t word_bytes = 1; word_bytes <= 2; word_bytes++) {
        OK(secagg_fold_digits(words, sizeof words, word_bytes));
        OK(secagg_lattice_add(options, words, words, sizeof words / 4, node, 4090));
        OK(secagg_lattice_remove(options, words, words, sizeof words / 4, aggregator, 4090));
        OK(secagg_unfold_digits(words, sizeof words, word_bytes));
    }
    secagg_lattice_close(node), secagg_lattice_close(aggregator);
}

/* The library's own randomness is as secret as its inputs. This stands in for the C library's. */
long getrandom(void *bytes, size_t size, unsigned flags) {
    long got = syscall(SYS_getrandom, bytes, size, flags);
    SECRET(bytes, size);
    return got;
}

int main(int argc, char **argv) {
    CHECK(RUNNING_ON_VALGRIND);
    if (argc > 1 && strcmp(argv[1], "leak") == 0) {
        shares(NULL, true);
        return 0;
    }
    for (int portable = 0; portable < 2; portable++) {
        vectors(&(secagg_options){1, portable});
        changes(&(secagg_options){1, portable});
        exact_changes(&(secagg_options){1, portable});
        noise(&(secagg_options){1, portable});
        sum_tags(&(secagg_options){1, portable});
        shares(&(secagg_options){1, portable}, false);
        lattice(&(secagg_options){1, portable});
    }
    sizes();
    tags();
    joye_libert(256);
    joye_libert(264);
}
