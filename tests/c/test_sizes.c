/* Sizes and exact changes: known answers, every rounding mode, and bad arguments. tests/core
 * compares them with a slow model. */
#include <fenv.h>
#include <math.h>

#include "check.h"

enum { SIZE = SECAGG_SIZE_BYTES, WORD = SECAGG_EXACT_WORD_BYTES };

static const uint8_t seed[SECAGG_KEY_BYTES] = {0};
static const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};

static void known_sizes(void) {
    const secagg_extent extents[] = {{SECAGG_FLOAT32, 0.1, 0, 3},
                                     {SECAGG_FLOAT16, 0.1, 0.7, ((uint64_t)1 << 63) + 1},
                                     {SECAGG_INT8, 0, 0, 5},
                                     {SECAGG_FLOAT64, 0x1p-1074, 0, 1}};
    uint8_t expected[4 * SIZE] = {[3 * SIZE] = 1}, *sizes = buffer(sizeof expected);
    from_hex(expected, "bd3213ce788ae6aefb26c5e21f37d00943f9b1e441642e544fbf4004fea25253"
                       "0000000000000000000000000000000000000000000000000000000000000000"
                       "20f9cfa9ae4ddc9ba953acef22caa75da45bc2bad30012b26e27a6ec92d969ec"
                       "9f7239562184d10d000000000000000000000000000000000000000000000000");
    for (size_t i = 0; i < COUNT(modes); i++) {
        double scales[4];
        fesetround(modes[i]);
        OK(secagg_draw_sizes(sizes, NULL, extents, 4, seed));
        OK(secagg_decode_sizes(scales, sizes, 4));
        CHECK(fegetround() == modes[i]);
        SAME(sizes, expected, sizeof expected);
        CHECK(scales[0] == 0x1.4d4a8bf811030p-2 && scales[1] == 0x1.ba30842ac72e6p+59);
        CHECK(scales[2] == 0 && scales[3] == 0x1p-256);
    }
    OK(secagg_draw_sizes(sizes, NULL, extents, 4, NULL));
    CHECK(memcmp(sizes, expected, SIZE) != 0);
    release(sizes);
}

static void known_exact_changes(void) {
    const double values[] = {0x1p40, INFINITY, 0.1}, origin[] = {0x1p-30, INFINITY, 0.7};
    const uint16_t halves[] = {0x3c00, 0x3e01}, half_origin[] = {0x3c00, 0x3e00};
    const secagg_change changes[] = {{{0, 3}, SECAGG_FLOAT64, values, origin, 0, 0},
                                     {{0, 0}, SECAGG_FLOAT32, NULL, NULL, 0, 0},
                                     {{0, 2}, SECAGG_FLOAT16, halves, half_origin, 0, 0}};
    const uint64_t weights[] = {3, 1, 1000};
    uint8_t expected[5 * WORD], *words = buffer(sizeof expected);
    from_hex(expected, "00000000f4ffffffffffffffff02000000000000000000000000000000000000"
                       "003e333333333333feffffffffffffff0000801fc14062060000000000000000"
                       "0000006b465ab84e0100000000000000");
    EACH(options) {
        for (size_t i = 0; i < COUNT(modes); i++) {
            fesetround(modes[i]);
            OK(secagg_encode_exact_changes(options, words, NULL, changes, weights, 3, 4, seed));
            CHECK(fegetround() == modes[i]);
            SAME(words, expected, sizeof expected);
        }
    }
    OK(secagg_encode_exact_changes(NULL, words, NULL, changes, weights, 3, 4, NULL));
    SAME(words, expected, 3 * WORD);
    CHECK(memcmp(words + 3 * WORD, expected + 3 * WORD, 2 * WORD) != 0);
    release(words);
}

/* A long tensor, at an odd address, gives the words of its parts. */
static void long_tensors(void) {
    enum { VALUES = 1000, CUT = 301 };
    uint8_t *values = buffer(2 * VALUES), *whole = buffer(WORD * VALUES);
    uint8_t *parts = buffer(WORD * VALUES);
    for (size_t i = 0; i < VALUES; i++) values[2 * i + 1] &= 0xbf; /* finite, and under 2 */
    const secagg_change changes[] = {
        {{0, VALUES}, SECAGG_BFLOAT16, values, NULL, 0, 0},
        {{0, CUT}, SECAGG_BFLOAT16, values, NULL, 0, 0},
        {{0, VALUES - CUT}, SECAGG_BFLOAT16, values + 2 * CUT, NULL, 0, 0}};
    const uint64_t weights[] = {7, 7};
    OK(secagg_encode_exact_changes(NULL, whole, NULL, changes, weights, 1, 3, seed));
    OK(secagg_encode_exact_changes(NULL, parts, NULL, changes + 1, weights, 2, 3, seed));
    SAME(whole, parts, WORD * VALUES);
    release(values), release(whole), release(parts);
}

static void out_of_range(void) {
    uint8_t words[2 * SIZE];
    size_t bad = 0;
    const secagg_extent extents[] = {{SECAGG_FLOAT64, 0x1p229, 0, 2},
                                     {SECAGG_FLOAT64, 0x1p229, 0, 3}};
    CHECK(secagg_draw_sizes(words, &bad, extents, 2, seed) == SECAGG_OUT_OF_RANGE);
    CHECK(bad == 1 && all_zero(words, 2 * SIZE));

    const float values[] = {1, 0x1p61f};
    const secagg_change changes[] = {{{0, 1}, SECAGG_FLOAT32, values, NULL, 0, 0},
                                     {{0, 2}, SECAGG_FLOAT32, values, NULL, 0, 0}};
    const uint64_t weights[] = {1, 1};
    bad = 0;
    OK(secagg_encode_exact_changes(NULL, words, &bad, changes, weights, 2, 2, seed));
    CHECK(secagg_encode_exact_changes(NULL, words, &bad, changes, weights, 2, 3, seed) ==
          SECAGG_OUT_OF_RANGE);
    CHECK(bad == 1 && all_zero(words, 3 * WORD));
}

static void bad_arguments(void) {
    uint8_t words[2 * SIZE] = {0};
    const secagg_extent extents[] = {{SECAGG_FLOAT32, 1, 0, 1}, {SECAGG_UINT64 + 1, 1, 0, 1}};
    REFUSED(secagg_draw_sizes(words, NULL, extents, 2, seed));
    REFUSED(secagg_draw_sizes(words, NULL, extents, SIZE_MAX, seed));
    REFUSED(secagg_draw_sizes(words, NULL, NULL, 1, seed));
    REFUSED(secagg_draw_sizes(NULL, NULL, extents, 1, seed));
    OK(secagg_draw_sizes(NULL, NULL, NULL, 0, NULL));

    double scale = 1;
    REFUSED(secagg_decode_sizes(&scale, words, SIZE_MAX));
    REFUSED(secagg_decode_sizes(&scale, NULL, 1));
    REFUSED(secagg_decode_sizes(NULL, words, 1));
    OK(secagg_decode_sizes(NULL, NULL, 0));
    CHECK(scale == 1);

    const float value = 1;
    const uint64_t weights[] = {1, 1};
    const secagg_change good = {{0, 1}, SECAGG_FLOAT32, &value, NULL, 0, 0};
    secagg_change bad[] = {good, good, good};
    bad[0].values = NULL;
    bad[1].dtype = SECAGG_INT32;
    bad[2].run.count = SIZE_MAX / WORD + 1;
    for (size_t i = 0; i < COUNT(bad); i++) {
        const secagg_change both[] = {good, bad[i]};
        REFUSED(secagg_encode_exact_changes(NULL, words, NULL, both, weights, 2, 3, seed));
    }
    REFUSED(secagg_encode_exact_changes(NULL, NULL, NULL, &good, weights, 1, 3, seed));
    REFUSED(secagg_encode_exact_changes(NULL, words, NULL, NULL, weights, 1, 3, seed));
    REFUSED(secagg_encode_exact_changes(NULL, words, NULL, &good, NULL, 1, 3, seed));
    REFUSED(secagg_encode_exact_changes(NULL, words, NULL, &good, weights, 1, 0, seed));
    REFUSED(secagg_encode_exact_changes(NULL, words, NULL, &good, weights, 1, UINT32_MAX, seed));
    OK(secagg_encode_exact_changes(NULL, NULL, NULL, NULL, NULL, 0, 3, NULL));
    CHECK(all_zero(words, sizeof words));
}

int main(void) {
    known_sizes();
    known_exact_changes();
    long_tensors();
    out_of_range();
    bad_arguments();
}
