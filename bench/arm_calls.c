/* Runs each pass and each whole call on two lengths with both kernels, for test_arm.py to count.
 * It prints a line for each run, and makes the run between two calls that mark qemu's log. */
#include <stdio.h>

#include "kernel.h"
#include "lattice.h"

enum { SHORT = DEGREE, LONG = 2 * SHORT, MASKS = 9 /* of a node among ten */ };

/* Only restoring, whose input is public, may branch on these. It gets ordinary finite values. */
static uint8_t values[8 * LONG], origin[8 * LONG], draws[8 * LONG], words[8 * LONG];
static uint64_t factors[HASH_BLOCK_WORDS];
static const uint8_t key[SECAGG_KEY_BYTES];
static const secagg_mask masks[MASKS];
static const double cap = 1;
static secagg_noise noise;
static secagg_lattice_pad *pad;
static secagg_sum_hash *hash;

typedef struct {
    secagg_options options;
    const kernel *loops;
    secagg_change change;
} task;

static void check(secagg_status status) {
    if (status == SECAGG_OK) return;
    fprintf(stderr, "%s\n", secagg_status_text(status));
    exit(1);
}

static void largest(const task *t) {
    t->loops->changes->largest(&t->change, 0, t->change.run.count);
}

static void add_squares(const task *t) {
    double sums[SQUARE_LANES] = {0};
    t->loops->changes->add_squares(sums, &t->change, 0, t->change.run.count);
}

static void round_words(const task *t) {
    const dither added = {t->change.dtype == SECAGG_FLOAT32 ? NULL : draws, cap};
    t->loops->changes->round(words, draws, added, &t->change, 0, t->change.run.count);
}

static void restore(const task *t) {
    t->loops->changes->restore(words, draws, &t->change, 0, t->change.run.count);
}

static void quantize(const task *t) { t->loops->quantize(words, t->change.run, values, 100, 10); }

static void add(const task *t) { t->loops->add(words, words, draws, t->change.run, true); }

static void weigh(const task *t) {
    const secagg_run block = {t->change.run.word_bytes, HASH_BLOCK_WORDS};
    for (size_t done = 0; done < t->change.run.count; done += block.count) {
        t->loops->weigh(words, block, 0, factors);
    }
}

/* The portable loop's count depends on the factor's length. Half of all factors have 8 bits. */
static void multiply_add(const task *t) {
    t->loops->multiply_add(words, draws, t->change.run.count, 0xa5);
}

static void multiply_in_ring(const task *t) {
    static lattice_block block;
    static lattice_tables tables;
    lattice_kernel *loop = t->options.portable ? secagg_lattice_portable : secagg_lattice_neon;
    for (size_t done = 0; done < t->change.run.count; done += DEGREE) loop(&block, &tables);
}

static void encode_sized(const task *t) {
    double size;
    check(secagg_largest_changes(&t->options, &size, &t->change, 1));
    check(secagg_encode_changes_and_hash(&t->options, words, hash, NULL, &t->change, &cap,
                                         &(secagg_span){0, 0}, 1, masks, MASKS, 0, key));
}

static void encode_fixed(const task *t) {
    const secagg_tensor tensor = {
        .encoding = {t->change.run, t->change.dtype, 10}, .values = values, .weight = 100,
        .summands = MASKS + 1};
    check(secagg_encode(&t->options, words, NULL, NULL, &tensor, 1, masks, MASKS));
}

static void add_noise(const task *t) {
    check(secagg_add_noise(&t->options, words, &t->change.run, &noise, 0, key));
}

static void add_pad(const task *t) {
    check(secagg_lattice_add(&t->options, words, words, t->change.run.count, pad, 0));
}

static const struct {
    const char *label;
    void (*run)(const task *);
    secagg_dtype dtype;
    size_t word_bytes;
} cases[] = {
    {"largest change, float32", largest, SECAGG_FLOAT32, 2},
    {"largest change, bfloat16", largest, SECAGG_BFLOAT16, 2},
    {"largest change, float16", largest, SECAGG_FLOAT16, 2},
    {"sum of squares, float32", add_squares, SECAGG_FLOAT32, 2},
    {"sum of squares, bfloat16", add_squares, SECAGG_BFLOAT16, 2},
    {"sum of squares, float16", add_squares, SECAGG_FLOAT16, 2},
    {"round, float32 to 8 bits", round_words, SECAGG_FLOAT32, 1},
    {"round, float32 to 16 bits", round_words, SECAGG_FLOAT32, 2},
    {"round, float32 to 32 bits", round_words, SECAGG_FLOAT32, 4},
    {"round, float32 to 64 bits", round_words, SECAGG_FLOAT32, 8},
    {"dither and round, bfloat16 to 16 bits", round_words, SECAGG_BFLOAT16, 2},
    {"dither and round, float16 to 16 bits", round_words, SECAGG_FLOAT16, 2},
    {"restore, float32 from 8 bits", restore, SECAGG_FLOAT32, 1},
    {"restore, float32 from 16 bits", restore, SECAGG_FLOAT32, 2},
    {"restore, float32 from 32 bits", restore, SECAGG_FLOAT32, 4},
    {"restore, float32 from 64 bits", restore, SECAGG_FLOAT32, 8},
    {"restore, bfloat16 from 16 bits", restore, SECAGG_BFLOAT16, 2},
    {"restore, float16 from 16 bits", restore, SECAGG_FLOAT16, 2},
    {"quantize to 32 bits", quantize, SECAGG_FLOAT32, 4},
    {"quantize to 64 bits", quantize, SECAGG_FLOAT32, 8},
    {"add, 8 bits", add, SECAGG_FLOAT32, 1},
    {"add, 16 bits", add, SECAGG_FLOAT32, 2},
    {"add, 32 bits", add, SECAGG_FLOAT32, 4},
    {"add, 64 bits", add, SECAGG_FLOAT32, 8},
    {"sum tags' hash, 8 bits", weigh, SECAGG_FLOAT32, 1},
    {"sum tags' hash, 16 bits", weigh, SECAGG_FLOAT32, 2},
    {"sum tags' hash, 32 bits", weigh, SECAGG_FLOAT32, 4},
    {"Shamir's product, a byte", multiply_add, SECAGG_FLOAT32, 1},
    {"lattice product", multiply_in_ring, SECAGG_FLOAT32, 4},
    {"whole call: lattice pad", add_pad, SECAGG_FLOAT32, 4},
    {"whole call: noise", add_noise, SECAGG_FLOAT32, 4},
    {"whole call: float32 at bits=16", encode_sized, SECAGG_FLOAT32, 2},
    {"whole call: bfloat16 at bits=16", encode_sized, SECAGG_BFLOAT16, 2},
    {"whole call: 32-bit words", encode_fixed, SECAGG_FLOAT32, 4},
    {"whole call: 64-bit words", encode_fixed, SECAGG_FLOAT32, 8},
};

/* The log names the function that each instruction is in. */
static volatile bool counting;
__attribute__((noinline)) void start_counting(void) { counting = true; }
__attribute__((noinline)) void stop_counting(void) { counting = false; }

int main(void) {
    static const uint8_t secret[SECAGG_LATTICE_SECRET_BYTES];
    memset(values, 0x3c, sizeof values);
    memset(origin, 0x3b, sizeof origin);
    memset(draws, 0x5a, sizeof draws);
    check(secagg_prepare_noise(&noise, 0x1p40));
    check(secagg_lattice_open(&pad, secret, key, key));
    check(secagg_sum_hash_open(&hash, key, &(uint8_t){SECAGG_NARROW_TAG_BYTES}, 1));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        for (int portable = 0; portable < 2; portable++) {
            for (size_t count = SHORT; count <= LONG; count += SHORT) {
                task t = {.options = {.threads = 1, .portable = portable},
                          .change = {{cases[i].word_bytes, count}, cases[i].dtype, values, origin,
                                     .factor = 100}};
                t.loops = secagg_select_kernel(&t.options);
                printf("%s\t%s\t%zu\n", cases[i].label, t.loops->name, count);
                start_counting();
                cases[i].run(&t);
                stop_counting();
            }
        }
    }
}
