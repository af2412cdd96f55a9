/* Sum tags: known answers, whole rounds on every kernel and thread count, and refusals. */
#include "check.h"

enum { NARROW = SECAGG_NARROW_TAG_BYTES, WIDE = SECAGG_WIDE_TAG_BYTES };

/* Every message here has a narrow part and then a wide one. */
enum { PARTS = 2, TAGS_BYTES = NARROW + WIDE };
static const uint8_t tag_bytes[PARTS] = {NARROW, WIDE}, not_random[PARTS];
static uint8_t key[SECAGG_KEY_BYTES], seed[SECAGG_KEY_BYTES];

static secagg_sum_hash *open_hash(void) {
    secagg_sum_hash *hash;
    OK(secagg_sum_hash_open(&hash, key, tag_bytes, PARTS));
    return hash;
}

static void finish(uint8_t *tags, secagg_sum_hash *hash, uint32_t position) {
    OK(secagg_sum_tags_write(tags, hash, position, 3, not_random, seed));
    secagg_sum_hash_close(hash);
}

/* From tests/core/sum_tag_answers.json, which the slow model wrote. */
static void known_answers(const secagg_options *options) {
    uint8_t tags[TAGS_BYTES], expected[WIDE];
    secagg_sum_hash *hash = open_hash();
    OK(secagg_sum_hash_add(options, hash, &(secagg_span){0, 0}, (uint8_t *)(int16_t[]){1, -2, 3},
                           &(secagg_run){2, 3}));
    finish(tags, hash, 0);
    from_hex(expected, "3848b8e43f62dba0555e9d27db4ccd1a");
    SAME(tags, expected, NARROW);

    hash = open_hash();
    OK(secagg_sum_hash_add(options, hash, &(secagg_span){1, 0}, (uint8_t *)(int64_t[]){1, -2, 3},
                           &(secagg_run){8, 3}));
    finish(tags, hash, 2);
    from_hex(expected,
             "39e7ac8508f8cce26f457bdd3a3c7532fd95bfd8cb7be078e47caf9ddaa550ffc649a96aea0aab28"
             "790b78f8a381c3a151fe917bc1904211b4c509ef828bc61d48918c42f33984e4146ee7bd1d767654");
    SAME(tags + NARROW, expected, WIDE);
}

/* Long enough for several tasks. The words are the least, the greatest, and then any. */
static void kernels_threads_and_windows_agree(size_t part, size_t width) {
    const secagg_run run = {width, (1 << 19) / width + 1027};
    uint8_t *words = buffer(width * run.count), expected[TAGS_BYTES], tags[TAGS_BYTES];
    memset(words, 0, 2048 * width), memset(words + 2048 * width, 0xff, 2048 * width);
    for (size_t i = 0; i < 4096; i++) words[(i + 1) * width - 1] ^= 0x80;

    secagg_sum_hash *hash = open_hash();
    for (size_t end = run.count, count; end > 0; end -= count) {
        count = 1 + next_random() % end;
        OK(secagg_sum_hash_add(NULL, hash, &(secagg_span){part, 5 + end - count},
                               words + (end - count) * width, &(secagg_run){width, count}));
    }
    finish(expected, hash, 1);
    EACH(options) {
        hash = open_hash();
        OK(secagg_sum_hash_add(options, hash, &(secagg_span){part, 5}, words, &run));
        finish(tags, hash, 1);
        SAME(tags, expected, TAGS_BYTES);
    }
    release(words);
}

/* Three nodes send a change and a tensor, under masks that cancel. */
static void a_round_is_checked(const secagg_options *options) {
    enum { VALUES = 90001, NODES = 3, WIDE_AT = 2 * VALUES, TAGS_AT = 10 * VALUES };
    const secagg_run runs[] = {{2, VALUES}, {8, VALUES}, {NARROW, 1}, {WIDE, 1}};
    const secagg_span spans[PARTS] = {{0, 0}, {1, 7}};
    const uint32_t positions[NODES] = {0, 3, 4}, others[NODES] = {0, 2, 4};
    const secagg_mask ring[NODES] = {random_mask(0), random_mask(0), random_mask(0)};
    uint8_t *upload = buffer(TAGS_AT + TAGS_BYTES), *total = buffer(TAGS_AT + TAGS_BYTES);
    memset(total, 0, TAGS_AT + TAGS_BYTES);
    static float values[VALUES];
    for (size_t node = 0; node < NODES; node++) {
        for (size_t i = 0; i < VALUES; i++) values[i] = (float)(next_random() % 2001) - 1000;
        secagg_mask masks[] = {ring[node], ring[(node + 1) % NODES]};
        masks[1].subtract = 1;
        const secagg_change change = {runs[0], SECAGG_FLOAT32, values, NULL, 9.5, 0};
        const secagg_tensor tensor = {{runs[1], SECAGG_FLOAT32, 40}, values, .weight = 5,
                                      .summands = NODES};
        uint8_t *tags = upload + TAGS_AT;
        secagg_sum_hash *hash = open_hash();
        OK(secagg_encode_changes_and_hash(options, upload, hash, NULL, &change, NULL, &spans[0], 1,
                                          masks, 2, 0, NULL));
        OK(secagg_encode_and_hash(options, upload + WIDE_AT, NULL, hash, NULL, &tensor, &spans[1], 1,
                                  masks, 2, WIDE_AT));
        OK(secagg_sum_tags_write(tags, hash, positions[node], NODES, not_random, NULL));
        secagg_sum_hash_close(hash);
        OK(secagg_apply_masks_at(options, tags, tags, runs + 2, PARTS, masks, 2, TAGS_AT));
        OK(secagg_add(options, total, upload, runs, COUNT(runs)));
    }

    secagg_sum_hash *hash = open_hash();
    for (size_t part = 0; part < PARTS; part++) {
        const uint8_t *tag = total + TAGS_AT + part * NARROW, one = 1;
        OK(secagg_sum_hash_add(options, hash, &spans[part], total + part * WIDE_AT, &runs[part]));
        OK(secagg_sum_tag_check(hash, part, tag, positions, NODES));
        CHECK(secagg_sum_tag_check(hash, part, tag, positions, 2) == SECAGG_NOT_AUTHENTIC);
        CHECK(secagg_sum_tag_check(hash, part, tag, others, NODES) == SECAGG_NOT_AUTHENTIC);
        OK(secagg_sum_hash_add(options, hash, &spans[part], &one, &(secagg_run){1, 1}));
        CHECK(secagg_sum_tag_check(hash, part, tag, positions, NODES) == SECAGG_NOT_AUTHENTIC);
    }
    secagg_sum_hash_close(hash);
    release(upload), release(total);
}

static void bad_arguments_are_refused(void) {
    uint8_t words[128] = {0}, tags[TAGS_BYTES] = {0};
    const uint32_t position = 0;
    const secagg_span span = {0, 0};
    const secagg_run run = {4, 1};
    secagg_sum_hash *hash;
    REFUSED(secagg_sum_hash_open(NULL, key, tag_bytes, PARTS));
    REFUSED(secagg_sum_hash_open(&hash, NULL, tag_bytes, PARTS));
    REFUSED(secagg_sum_hash_open(&hash, key, NULL, PARTS));
    REFUSED(secagg_sum_hash_open(&hash, key, &(uint8_t){24}, 1));
    OK(secagg_sum_hash_open(&hash, key, NULL, 0));
    OK(secagg_sum_tags_write(NULL, hash, 0, 1, NULL, NULL));
    secagg_sum_hash_close(hash), secagg_sum_hash_close(NULL);

    hash = open_hash();
    REFUSED(secagg_sum_hash_add(NULL, NULL, &span, words, &run));
    REFUSED(secagg_sum_hash_add(NULL, hash, NULL, words, &run));
    REFUSED(secagg_sum_hash_add(NULL, hash, &span, NULL, &run));
    REFUSED(secagg_sum_hash_add(NULL, hash, &span, words, NULL));
    REFUSED(secagg_sum_hash_add(NULL, hash, &span, words, &(secagg_run){3, 1}));
    REFUSED(secagg_sum_hash_add(NULL, hash, &span, words, &(secagg_run){8, 1}));
    REFUSED(secagg_sum_hash_add(NULL, hash, &(secagg_span){1, 0}, words, &(secagg_run){72, 1}));
    REFUSED(secagg_sum_hash_add(NULL, hash, &(secagg_span){PARTS, 0}, words, &run));
    REFUSED(secagg_sum_hash_add(NULL, hash, &(secagg_span){0, UINT64_MAX}, words, &run));
    REFUSED(secagg_sum_tags_write(NULL, hash, 0, 1, not_random, NULL));
    REFUSED(secagg_sum_tags_write(tags, NULL, 0, 1, not_random, NULL));
    REFUSED(secagg_sum_tags_write(tags, hash, 0, 0, not_random, NULL));
    REFUSED(secagg_sum_tags_write(tags, hash, 0, 1, NULL, NULL));
    REFUSED(secagg_sum_tag_check(NULL, 0, tags, &position, 1));
    REFUSED(secagg_sum_tag_check(hash, PARTS, tags, &position, 1));
    REFUSED(secagg_sum_tag_check(hash, 0, NULL, &position, 1));
    REFUSED(secagg_sum_tag_check(hash, 0, tags, NULL, 1));

    const secagg_tensor too_large = {{run, SECAGG_FLOAT32, 0}, &(float){1e30f}, .weight = 1,
                                     .summands = 1};
    REFUSED(secagg_encode_and_hash(NULL, words, NULL, hash, NULL, &too_large, NULL, 1, NULL, 0, 0));
    CHECK(all_zero(tags, sizeof tags));
    OK(secagg_sum_hash_add(NULL, hash, &span, NULL, &(secagg_run){4, 0}));

    /* None of those spoiled the hash, but a failure midway does. */
    CHECK(secagg_encode_and_hash(NULL, words, NULL, hash, NULL, &too_large, &span, 1, NULL, 0, 0) ==
          SECAGG_OUT_OF_RANGE);
    REFUSED(secagg_sum_hash_add(NULL, hash, &span, words, &run));
    REFUSED(secagg_sum_tags_write(tags, hash, 0, 1, not_random, NULL));
    REFUSED(secagg_sum_tag_check(hash, 0, tags, &position, 1));
    secagg_sum_hash_close(hash);
}

int main(void) {
    for (size_t i = 0; i < SECAGG_KEY_BYTES; i++) key[i] = (uint8_t)i, seed[i] = (uint8_t)(32 + i);
    EACH(options) {
        known_answers(options);
        a_round_is_checked(options);
    }
    const size_t widths[] = {1, 2, 4, 8, 16, 64};
    for (size_t i = 0; i < COUNT(widths); i++) {
        kernels_threads_and_windows_agree(widths[i] <= 4 ? 0 : 1, widths[i]);
    }
    bad_arguments_are_refused();
}
