/* What only Arm can get wrong. Under each bit of the floating-point control register, and at every
 * short length, both kernels give the bytes that the portable one gives in the default modes.
 * Buffers end at an unreadable page, since no sanitizer runs on this target. */
#include "check.h"

#ifdef __aarch64__
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    UPWARD = 1 << 22,
    DOWNWARD = 2 << 22,
    TOWARD_ZERO = 3 << 22,
    FLUSH_TO_ZERO = 1 << 24,
    DEFAULT_NAN = 1 << 25,
    ALTERNATIVE_FLOAT16 = 1 << 26,
};
static const uint64_t all_modes[] = {
    0, UPWARD, DOWNWARD, TOWARD_ZERO, FLUSH_TO_ZERO, DEFAULT_NAN, ALTERNATIVE_FLOAT16,
};

enum { MOST_VALUES = 67 /* more than any loop's step */, ROOM = 8 * MOST_VALUES };

static const uint8_t seed[SECAGG_KEY_BYTES] = {0};
static uint8_t *values_end, *origin_end, *words_end, *output_end;

static uint8_t *end_of_readable_page(void) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return pages + page;
}

/* Returns the modes that were set before. */
static uint64_t swap_modes(uint64_t modes) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(modes) : "memory");
    return before;
}

typedef struct {
    double largest, squares, peak;
    uint8_t rounded[ROOM], restored[ROOM], quantized[ROOM], sum[ROOM], shared[ROOM];
    uint8_t tag[SECAGG_WIDE_TAG_BYTES];
} results;

static void work_on_changes(results *got, const secagg_options *options, secagg_change change) {
    const size_t size = change.run.word_bytes * change.run.count;
    const size_t value_size = (size_t)(values_end - (const uint8_t *)change.values);
    const double cap = INFINITY;
    OK(secagg_largest_changes(options, &got->largest, &change, 1));
    OK(secagg_sum_squared_changes(options, &got->squares, &change, 1));
    OK(secagg_encode_dithered_changes(options, got->rounded, NULL, &change, &cap, 1, NULL, 0, 0,
                                      seed));
    OK(secagg_decode_change(options, output_end - value_size, &got->peak, words_end - size,
                            &change.run, change.dtype, change.origin, change.factor));
    memcpy(got->restored, output_end - value_size, value_size);
}

static void work_on_words(results *got, const secagg_options *options, secagg_change change) {
    const secagg_run run = change.run;
    const size_t size = run.word_bytes * run.count;
    const uint8_t *words = words_end - size;
    uint8_t *output = output_end - size;

    memset(output, 0xa7, size);
    OK(secagg_add(options, output, words, &run, 1));
    memcpy(got->sum, output, size);

    /* Two shares, so that neither factor is 1. */
    OK(secagg_shamir_combine(options, output, size, words - size, (uint8_t[]){7, 200}, 2));
    memcpy(got->shared, output, size);

    secagg_sum_hash *hash;
    OK(secagg_sum_hash_open(&hash, seed, &(uint8_t){SECAGG_WIDE_TAG_BYTES}, 1));
    OK(secagg_sum_hash_add(options, hash, &(secagg_span){0, 0}, words, &run));
    OK(secagg_sum_tags_write(got->tag, hash, 0, 1, &(uint8_t){0}, seed));
    secagg_sum_hash_close(hash);

    /* A value that is out of range leaves zeros. */
    const secagg_tensor tensor = {.encoding = {run, change.dtype, 20}, .values = change.values,
                                  .weight = 3, .summands = 1};
    if (run.word_bytes < 4) return;
    CHECK(secagg_encode(options, got->quantized, NULL, NULL, &tensor, 1, NULL, 0) !=
          SECAGG_BAD_ARGUMENT);
}

static results work_out(int portable, uint64_t modes, secagg_change change) {
    const secagg_options options = {1, portable};
    results got;
    memset(&got, 0, sizeof got);
    swap_modes(modes);
    work_on_changes(&got, &options, change);
    work_on_words(&got, &options, change);
    CHECK(swap_modes(0) == modes);
    return got;
}

/* Random values whose top byte keeps only `kept` and gains `set`. Every third one is unchanged. */
typedef struct {
    uint8_t kept, set;
    double factor;
} kind;

static const kind kinds[] = {
    {0xff, 0x00, 1e-3},     /* any bits */
    {0x83, 0x3c, 1000.3},   /* ordinary */
    {0x80, 0x00, 0x1p130},  /* subnormal, or nearly */
    {0x80, 0x00, 0x1p-140}, /* the same, and so are the restored values */
    {0x87, 0x78, 1e-3},     /* huge, infinite or NaN */
    {0x83, 0x3c, 0x1p-497}, /* with squares on both sides of the least that counts */
};

static void check_agreement(secagg_dtype dtype, secagg_run run, kind chosen) {
    const size_t bytes = dtype == SECAGG_FLOAT32 ? 4 : 2, size = bytes * run.count;
    uint8_t *values = values_end - size, *origin = origin_end - size;
    fill(values, size);
    fill(origin, size);
    fill(words_end - 2 * ROOM, 2 * ROOM);
    for (size_t top = bytes - 1; top < size; top += bytes) {
        values[top] = (values[top] & chosen.kept) | chosen.set;
        origin[top] = (origin[top] & chosen.kept) | chosen.set;
    }
    for (size_t at = 0; at < size; at += 3 * bytes) memcpy(origin + at, values + at, bytes);

    const secagg_change change = {run, dtype, values, origin, chosen.factor, 0};
    const results expected = work_out(1, 0, change);
    const uint64_t modes = all_modes[next_random() % COUNT(all_modes)];
    for (int portable = 0; portable < 2; portable++) {
        const results got = work_out(portable, modes, change);
        SAME(&got, &expected, sizeof got);
    }
}

int main(void) {
    CHECK(strcmp(secagg_kernel_name(NULL), "neon") == 0);
    values_end = end_of_readable_page();
    origin_end = end_of_readable_page();
    words_end = end_of_readable_page();
    output_end = end_of_readable_page();
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_FLOAT32; dtype++) {
        for (size_t width = 1; width <= 8; width *= 2) {
            for (size_t count = 0; count <= MOST_VALUES; count++) {
                check_agreement(dtype, (secagg_run){width, count},
                                kinds[next_random() % COUNT(kinds)]);
            }
        }
    }
}
#else
int main(void) {}
#endif
