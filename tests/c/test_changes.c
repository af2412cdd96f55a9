/* Changes: known answers, and the same bytes from every kernel, thread count, window and rounding
 * mode. tests/core compares them with a slow model. */
#include <fenv.h>
#include <math.h>

#include "check.h"

static const size_t dtype_bytes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1, 2, 4, 8};
static const uint8_t seed[SECAGG_KEY_BYTES] = {0};

static void known_answers(void) {
    const float values[9] = {1.5f, INFINITY, -2, NAN, 0.125f, 1, 0, 0, 0.5f};
    const float origin[9] = {0.5f, INFINITY, 1, NAN, 0, 1, -0.0f, 0, 0.75f};
    const int16_t expected[9] = {8, 0, -24, 0, 1, 0, 0, 0, -2};
    const secagg_change change = {{2, 9}, SECAGG_FLOAT32, values, origin, 8, 0};
    EACH(options) {
        double largest, squares, peak;
        uint8_t words[sizeof expected];
        float decoded[9];
        OK(secagg_largest_changes(options, &largest, &change, 1));
        OK(secagg_sum_squared_changes(options, &squares, &change, 1));
        OK(secagg_encode_changes(options, words, NULL, &change, 1, NULL, 0, 0, NULL));
        OK(secagg_decode_change(options, decoded, &peak, words, &change.run, change.dtype, origin,
                                0.125));
        SAME(words, expected, sizeof words);
        CHECK(largest == 3 && squares == 64 + 576 + 1 + 4 && peak == 2);
        SAME(decoded, values, 6 * sizeof *values);
        CHECK(decoded[6] == 0 && signbit(decoded[6]) && decoded[8] == 0.5f);
    }
}

/* The bfloat16 values near 1.5 are 2^-7 apart, so each node's dither reaches 2^-8: 4 * weight. */
static void dither_leaves_unchanged_values(void) {
    enum { VALUES = 1001 };
    const double weights[] = {1, 2}, cap = INFINITY, no_cap = 0;
    uint16_t origin[VALUES], mean[VALUES];
    for (size_t i = 0; i < VALUES; i++) origin[i] = 0x3fc0 + i % 2;
    secagg_change change = {{1, VALUES}, SECAGG_BFLOAT16, origin, origin, 0, 0};
    EACH(options) {
        int8_t total[VALUES] = {0}, least = 0, most = 0;
        uint8_t *words = (uint8_t *)total;
        for (uint8_t node = 0; node < COUNT(weights); node++) {
            change.factor = weights[node] * 0x1p10;
            OK(secagg_encode_dithered_changes(options, words, words, &change, &cap, 1, NULL, 0, 0,
                                              (uint8_t[SECAGG_KEY_BYTES]){node}));
        }
        for (size_t i = 0; i < VALUES; i++) {
            if (total[i] < least) least = total[i];
            if (total[i] > most) most = total[i];
        }
        CHECK(most == 3 + 7 && least == -most);
        OK(secagg_decode_change(options, mean, NULL, words, &change.run, change.dtype, origin,
                                0x1p-10 / 3));
        SAME(mean, origin, sizeof mean);
        OK(secagg_encode_dithered_changes(options, words, NULL, &change, &no_cap, 1, NULL, 0, 0,
                                          NULL));
        CHECK(all_zero(total, sizeof total));
    }
}

typedef struct {
    uint8_t *words, *values;
    double largest, squares, peak;
} results;

static results work_out(const secagg_options *options, secagg_change change, size_t cut,
                        const double *cap, const secagg_mask *mask) {
    const size_t width = change.run.word_bytes, bytes = dtype_bytes[change.dtype];
    const size_t count = change.run.count;
    results got = {buffer(width * count), buffer(bytes * count), 0, 0, 0};
    secagg_change head = change, tail = change;
    head.run.count = cut, tail.run.count = count - cut;
    tail.values = (const uint8_t *)change.values + cut * bytes;
    if (change.origin) tail.origin = (const uint8_t *)change.origin + cut * bytes;
    OK(secagg_encode_dithered_changes(options, got.words, NULL, &head, cap, 1, mask, 1, 5, seed));
    OK(secagg_encode_dithered_changes(options, got.words + cut * width, NULL, &tail, cap, 1, mask, 1,
                                      5 + cut * width, seed));
    OK(secagg_largest_changes(options, &got.largest, &change, 1));
    OK(secagg_sum_squared_changes(options, &got.squares, &change, 1));
    OK(secagg_decode_change(options, got.values, &got.peak, got.words, &change.run, change.dtype,
                            change.origin, 0.1));
    return got;
}

/* With `tame`, a cleared bit of each exponent keeps the values finite and under 2. */
static void check_agreement(secagg_dtype dtype, secagg_run run, bool tame, bool has_origin,
                            const double *cap) {
    static const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    const size_t bytes = dtype_bytes[dtype], size = bytes * run.count;
    uint8_t *values = buffer(size), *origin = buffer(size);
    for (size_t at = bytes - 1; tame && at < size; at += bytes) {
        values[at] &= 0xbf, origin[at] &= 0xbf;
    }
    for (size_t at = 0; at < size; at += 3 * bytes) memcpy(origin + at, values + at, bytes);
    const secagg_change change = {run, dtype, values, has_origin ? origin : NULL,
                                  ldexp(0.3, 8 * (int)run.word_bytes - 1), 0};
    const secagg_mask mask = random_mask(1);
    const results first = work_out(all_options, change, 0, cap, &mask);
    if (!cap || *cap == 0) {
        uint8_t *plain = buffer(run.word_bytes * run.count);
        OK(secagg_encode_changes(NULL, plain, NULL, &change, 1, &mask, 1, 5, seed));
        SAME(plain, first.words, run.word_bytes * run.count);
        release(plain);
    }
    EACH(options) {
        const int mode = modes[next_random() % COUNT(modes)];
        fesetround(mode);
        const results got = work_out(options, change, next_random() % (run.count + 1), cap, &mask);
        CHECK(fegetround() == mode);
        fesetround(FE_TONEAREST);
        SAME(got.words, first.words, run.word_bytes * run.count);
        SAME(got.values, first.values, size);
        CHECK(got.largest == first.largest && got.squares == first.squares);
        CHECK(got.peak == first.peak);
        release(got.words), release(got.values);
    }
    release(first.words), release(first.values), release(values), release(origin);
}

static void integers(void) {
    for (secagg_dtype dtype = SECAGG_BOOL; dtype <= SECAGG_UINT64; dtype++) {
        const size_t count = 19, size = count * dtype_bytes[dtype];
        uint8_t *values = buffer(size), *origin = buffer(size);
        memcpy(origin, values, size);
        origin[size - dtype_bytes[dtype]] ^= 1;
        const secagg_change changes[] = {{{0, count}, dtype, values, origin, 0, 0},
                                         {{0, count - 1}, dtype, values, origin, 0, 0}};
        double largest[2];
        OK(secagg_largest_changes(NULL, largest, changes, 2));
        CHECK(largest[0] == 1 && largest[1] == 0);
        release(values), release(origin);
    }
}

static void bad_arguments(void) {
    uint8_t words[16] = {0}, values[16] = {1};
    double size = 0;
    const secagg_change good = {{2, 2}, SECAGG_FLOAT32, values, NULL, 1, 0};
    secagg_change bad[] = {good, good, good, good, good, good};
    bad[0].values = NULL;
    bad[1].dtype = (secagg_dtype)(SECAGG_UINT64 + 1);
    bad[2].run.count = SIZE_MAX;
    bad[3].dtype = SECAGG_INT32;
    bad[4].run.word_bytes = 3;
    bad[5].run.word_bytes = 16;
    for (size_t i = 0; i < COUNT(bad); i++) {
        if (i < 3) REFUSED(secagg_largest_changes(NULL, &size, &bad[i], 1));
        if (i < 4) REFUSED(secagg_sum_squared_changes(NULL, &size, &bad[i], 1));
        REFUSED(secagg_encode_changes(NULL, words, NULL, &bad[i], 1, NULL, 0, 0, seed));
        if (i < 5) {
            REFUSED(secagg_decode_change(NULL, words, &size, bad[i].values, &bad[i].run,
                                         bad[i].dtype, NULL, 1));
        }
    }
    REFUSED(secagg_largest_changes(NULL, NULL, &good, 1));
    REFUSED(secagg_largest_changes(NULL, &size, NULL, 1));
    REFUSED(secagg_encode_changes(NULL, NULL, NULL, &good, 1, NULL, 0, 0, seed));
    REFUSED(secagg_encode_changes(NULL, words, NULL, NULL, 1, NULL, 0, 0, seed));
    REFUSED(secagg_encode_changes(NULL, words, NULL, &good, 1, NULL, 1, 0, seed));
    REFUSED(secagg_encode_changes(NULL, words, NULL, &good, 1, NULL, 0, UINT64_MAX, seed));
    REFUSED(secagg_decode_change(NULL, words, &size, values, NULL, good.dtype, NULL, 1));
    REFUSED(secagg_decode_change(NULL, NULL, &size, values, &good.run, good.dtype, NULL, 1));
    REFUSED(secagg_decode_change(NULL, words, &size, values, &good.run, good.dtype, NULL, NAN));
    CHECK(all_zero(words, sizeof words) && size == 0);
}

int main(void) {
    const size_t counts[] = {0, 1, 7, 8, 17, 129, 2049};
    const double *caps[] = {NULL, &(double){0}, &(double){1e-4}, &(double){INFINITY}};
    known_answers();
    dither_leaves_unchanged_values();
    for (secagg_dtype dtype = SECAGG_FLOAT16; dtype <= SECAGG_FLOAT64; dtype++) {
        for (size_t width = 1; width <= 8; width *= 2) {
            for (size_t i = 0; i < 4 * COUNT(counts); i++) {
                const double *cap = caps[next_random() % COUNT(caps)];
                check_agreement(dtype, (secagg_run){width, counts[i / 4]}, i & 1, i & 2, cap);
            }
        }
    }
    const secagg_run for_threads = {2, (1 << 19) + 3};
    check_agreement(SECAGG_FLOAT32, for_threads, true, true, NULL);
    check_agreement(SECAGG_FLOAT16, for_threads, true, true, caps[3]);
    integers();
    bad_arguments();
}
