/* Encoding and decoding, against GMP's exact rationals. */
#include <gmp.h>
#include <math.h>

#include "check.h"

static const struct {
    size_t bytes;
    int mantissa_bits, bias;
} formats[] = {{2, 10, 15}, {2, 7, 127}, {4, 23, 127}, {8, 52, 1023}, {1, 0, 0},
               {1, 0, 0},   {2, 0, 0},   {4, 0, 0},    {8, 0, 0},     {1, 0, 0},
               {2, 0, 0},   {4, 0, 0},   {8, 0, 0}};

static void read_signed(mpz_t number, const uint8_t *bytes, size_t size, bool is_signed) {
    uint8_t flipped[16];
    bool negative = is_signed && bytes[size - 1] >> 7;
    for (size_t i = 0; i < size; i++) flipped[i] = (uint8_t)(negative ? ~bytes[i] : bytes[i]);
    mpz_import(number, size, -1, 1, 0, 0, flipped);
    if (negative) mpz_com(number, number);
}

/* Returns false for NaN and infinity. */
static bool read_value(mpq_t value, const uint8_t *bytes, secagg_dtype dtype) {
    const size_t size = formats[dtype].bytes;
    const int digits = formats[dtype].mantissa_bits, bias = formats[dtype].bias;
    mpq_set_ui(value, dtype == SECAGG_BOOL && *bytes, 1);
    if (dtype > SECAGG_BOOL) read_signed(mpq_numref(value), bytes, size, dtype <= SECAGG_INT64);
    if (!digits) return true;
    uint64_t bits = 0, one = (uint64_t)1 << digits;
    memcpy(&bits, bytes, size);
    int exponent = (int)(bits >> digits) & (2 * bias + 1);
    if (exponent == 2 * bias + 1) return false;
    double mantissa = (double)(bits % one + (exponent ? one : 0));
    mpq_set_d(value, ldexp(bytes[size - 1] >> 7 ? -mantissa : mantissa,
                           (exponent ? exponent : 1) - bias - digits));
    return true;
}

static void round_to_even(mpz_t rounded, const mpq_t value) {
    mpz_t rest;
    mpz_init(rest);
    mpz_fdiv_qr(rounded, rest, mpq_numref(value), mpq_denref(value));
    mpz_mul_2exp(rest, rest, 1);
    int side = mpz_cmp(rest, mpq_denref(value));
    if (side > 0 || (side == 0 && mpz_odd_p(rounded))) mpz_add_ui(rounded, rounded, 1);
    mpz_clear(rest);
}

/* Returns whether the value is in range. */
static bool model_encode(mpz_t word, const uint8_t *bytes, const secagg_tensor *tensor) {
    mpq_t value;
    mpz_t weight, sum; /* The calls that end in _ui take only 32 bits on Windows. */
    mpq_init(value), mpz_init(weight), mpz_init(sum);
    bool in_range = read_value(value, bytes, tensor->encoding.dtype);
    if (tensor->clip) in_range &= fabs(mpq_get_d(value)) <= tensor->clip;
    mpz_import(weight, 1, 1, sizeof tensor->weight, 0, 0, &tensor->weight);
    mpz_mul(mpq_numref(value), mpq_numref(value), weight);
    mpz_mul_2exp(mpq_numref(value), mpq_numref(value), tensor->encoding.fraction_bits);
    round_to_even(word, value);
    mpz_mul_ui(sum, word, tensor->summands);
    in_range &= mpz_sizeinbase(sum, 2) < 8 * tensor->encoding.run.word_bytes;
    mpq_clear(value), mpz_clear(weight), mpz_clear(sum);
    return in_range;
}

static secagg_tensor random_tensor(size_t count) {
    secagg_tensor tensor = {.encoding.run.count = count};
    tensor.encoding.run.word_bytes = (size_t)4 << next_random() % 3;
    tensor.encoding.dtype =
        (secagg_dtype)(next_random() % 2 ? next_random() % 4 : next_random() % 13);
    tensor.summands = 1 + (uint32_t)(next_random() % 17);
    tensor.weight = next_random();
    tensor.weight >>= next_random() % 2 ? 52 + next_random() % 12 : next_random() % 64;
    if (formats[tensor.encoding.dtype].mantissa_bits) {
        size_t most =
            next_random() % 8 ? 6 * tensor.encoding.run.word_bytes : SECAGG_MAX_FRACTION_BITS;
        tensor.encoding.fraction_bits = (unsigned)(next_random() % (most + 1));
        if (next_random() % 4 == 0) tensor.clip = (double)(next_random() % 1000) / 10;
    }
    return tensor;
}

static void encoding_is_exact(void) {
    enum { VALUES = 19 }; /* whole vectors, and a tail */
    size_t accepted = 0, refused = 0;
    mpz_t expected[VALUES], found;
    mpz_init(found);
    for (size_t i = 0; i < VALUES; i++) mpz_init(expected[i]);
    for (int trial = 0; trial < 1500; trial++) {
        secagg_tensor tensor = random_tensor(VALUES);
        const size_t size = formats[tensor.encoding.dtype].bytes;
        const size_t width = tensor.encoding.run.word_bytes;
        uint8_t *values = buffer(VALUES * size), *words = buffer(VALUES * width);
        tensor.values = values;
        const size_t unchecked =
            next_random() % (2 * VALUES); /* the one that may be out of range */
        bool in_range = true;
        for (size_t i = 0; i < VALUES; i++) {
            uint8_t *value = values + i * size;
            if (next_random() % 2) memset(value, 0, size / 2); /* short mantissas give ties */
            for (int tries = 0; !model_encode(expected[i], value, &tensor); tries++) {
                if (i == unchecked) {
                    in_range = false;
                    break;
                }
                memset(value, 0, size);
                if (tries < 9) fill(value, next_random() % 2 ? size : 1 + next_random() % size);
            }
        }
        EACH(options) {
            secagg_status status = secagg_encode(options, words, NULL, NULL, &tensor, 1, NULL, 0);
            CHECK(status == (in_range ? SECAGG_OK : SECAGG_OUT_OF_RANGE));
            CHECK(in_range || all_zero(words, VALUES * width));
            for (size_t i = 0; in_range && i < VALUES; i++) {
                read_signed(found, words + i * width, width, true);
                CHECK(mpz_cmp(found, expected[i]) == 0);
            }
        }
        accepted += in_range, refused += !in_range;
        release(values), release(words);
    }
    CHECK(accepted > 500 && refused > 100);
    for (size_t i = 0; i < VALUES; i++) mpz_clear(expected[i]);
    mpz_clear(found);
}

/* With a weight as the divisor, every value comes back, unless it is finer than a word's step. */
static void every_short_value_round_trips(void) {
    enum { PATTERNS = 1 << 16 };
    static uint16_t values[PATTERNS], back[PATTERNS];
    const struct {
        secagg_dtype dtype;
        unsigned first, end, fraction_bits;
    } cases[] = {{SECAGG_FLOAT16, 0, 0x7c00, 24},
                 {SECAGG_FLOAT16, 0x8001, 0xfc00, 24},
                 {SECAGG_BFLOAT16, 0x3b00, 0x4700, 24},
                 {SECAGG_INT16, 0, PATTERNS, 0},
                 {SECAGG_UINT16, 0, PATTERNS, 0}};
    uint8_t *words = buffer(16 * PATTERNS);
    for (size_t c = 0; c < COUNT(cases); c++) {
        const size_t count = cases[c].end - cases[c].first;
        for (size_t i = 0; i < count; i++) values[i] = (uint16_t)(cases[c].first + i);
        for (int portable = 0; portable < 2; portable++) {
            const secagg_options options = {2, portable};
            secagg_encoding encoding = {
                {8 << portable, count}, cases[c].dtype, cases[c].fraction_bits};
            secagg_tensor tensor = {encoding, values, .weight = 7, .summands = 3};
            OK(secagg_encode(&options, words, NULL, NULL, &tensor, 1, NULL, 0));
            OK(secagg_decode(&options, back, NULL, words, &encoding, 7));
            SAME(back, values, 2 * count);
        }
    }
    release(words);
}

static void decoding_rounds_to_even(void) {
    const int32_t words[] = {1, 3, 5, -1, -3, 254, -257};
    int8_t means[7];
    OK(secagg_decode(NULL, means, NULL, (const uint8_t *)words,
                     &(secagg_encoding){{4, 7}, SECAGG_INT8, 0}, 2));
    SAME(means, ((int8_t[]){0, 2, 2, 0, -2, 127, -128}), 7);
    for (secagg_dtype dtype = SECAGG_BOOL; dtype <= SECAGG_UINT64; dtype++) {
        const __int128 too_large = (__int128)1 << 8 * formats[dtype].bytes;
        secagg_encoding encoding = {{16, 1}, dtype, 0};
        CHECK(secagg_decode(NULL, &(uint64_t){0}, NULL, (const uint8_t *)&too_large, &encoding,
                            1) == SECAGG_OUT_OF_RANGE);
    }
    double halves[7], peak;
    OK(secagg_decode(NULL, halves, &peak, (const uint8_t *)words,
                     &(secagg_encoding){{4, 7}, SECAGG_FLOAT64, 1}, 1));
    CHECK(halves[4] == -1.5 && peak == 128.5);
}

/* A long, transposed and reversed tensor, after a short one, under masks and on top of a base. */
static void one_pass_equals_its_steps(void) {
    enum { ROWS = 401, COLUMNS = 353, VALUES = ROWS * COLUMNS, SIZE = 16 + 8 * VALUES };
    static float stored[COLUMNS][ROWS], plain[ROWS][COLUMNS], back[ROWS][COLUMNS];
    for (size_t i = 0; i < VALUES; i++) {
        size_t row = i / COLUMNS, column = i % COLUMNS;
        plain[row][column] = stored[column][ROWS - 1 - row] = (float)i / 64 - 1000;
    }
    const secagg_encoding encoding = {{8, VALUES}, SECAGG_FLOAT32, 20};
    secagg_tensor tensors[] = {
        {{{16, 1}, SECAGG_INT64, 0}, &(int64_t){-5}, .weight = 1, .summands = 3},
        {encoding, plain, .weight = 3, .summands = 3}};
    const secagg_run runs[] = {{16, 1}, {8, VALUES}};
    const secagg_mask masks[] = {random_mask(1), random_mask(0)};
    uint8_t *base = buffer(SIZE), *encoded = buffer(SIZE), *expected = buffer(SIZE);
    uint8_t *words = buffer(SIZE);
    OK(secagg_encode(NULL, encoded, NULL, NULL, tensors, 2, NULL, 0));
    OK(secagg_apply_masks(NULL, expected, encoded, runs, 2, masks, 2));
    OK(secagg_add(NULL, expected, base, runs, 2));

    tensors[1].values = &stored[0][ROWS - 1], tensors[1].dimensions = 2;
    tensors[1].shape = (size_t[]){ROWS, COLUMNS}, tensors[1].strides = (ptrdiff_t[]){-4, 4 * ROWS};
    EACH(options) {
        memcpy(words, base, SIZE);
        OK(secagg_encode(options, words, NULL, words, tensors, 2, masks, 2));
        SAME(words, expected, SIZE);
        double peak;
        OK(secagg_decode(options, back, &peak, encoded + 16, &encoding, 3));
        SAME(back, plain, sizeof plain);
        CHECK(peak == plain[ROWS - 1][COLUMNS - 1]);
    }
    stored[COLUMNS - 1][0] = NAN;
    EACH(options) {
        size_t bad = 0;
        CHECK(secagg_encode(options, words, &bad, base, tensors, 2, masks, 2) ==
              SECAGG_OUT_OF_RANGE);
        CHECK(bad == 1 && all_zero(words, SIZE));
    }
    release(base), release(encoded), release(expected), release(words);
}

static void bad_arguments(void) {
    enum { CASES = 10, BAD_ENCODINGS = 4 };
    const float values[] = {1, 2};
    uint8_t words[64] = {0};
    secagg_tensor bad[CASES];
    bad[0] = (secagg_tensor){{{8, 2}, SECAGG_FLOAT32, 9},
                             values,
                             1,
                             &(size_t){2},
                             &(ptrdiff_t){4},
                             .weight = 1,
                             .summands = 1};
    for (size_t i = 1; i < CASES; i++) bad[i] = bad[0];
    OK(secagg_encode(NULL, (uint8_t[16]){0}, NULL, NULL, bad, 1, NULL, 0));
    bad[0].encoding.run.word_bytes = 24;
    bad[1].encoding.dtype = (secagg_dtype)(SECAGG_UINT64 + 1);
    bad[2].encoding.dtype = SECAGG_INT32;
    bad[3].encoding.fraction_bits = SECAGG_MAX_FRACTION_BITS + 1;
    bad[4].values = NULL;
    bad[5].summands = 0;
    bad[6].clip = NAN;
    bad[7].dimensions = SECAGG_MAX_DIMENSIONS + 1;
    bad[8].shape = &(size_t){3};
    bad[9].strides = NULL;
    for (size_t i = 0; i < CASES; i++) {
        REFUSED(secagg_encode(NULL, words, NULL, NULL, &bad[i], 1, NULL, 0));
        if (i < BAD_ENCODINGS)
            REFUSED(secagg_decode(NULL, words, NULL, words + 16, &bad[i].encoding, 1));
    }
    const secagg_encoding *good = &bad[4].encoding;
    REFUSED(secagg_encode(NULL, words, NULL, NULL, NULL, 1, NULL, 0));
    REFUSED(secagg_decode(NULL, words, NULL, words + 16, good, 0));
    const secagg_encoding narrow = {{2, 1}, SECAGG_FLOAT32, 0};
    REFUSED(secagg_decode(NULL, words, NULL, words + 16, &narrow, 1));
    REFUSED(secagg_decode(NULL, words, NULL, words + 16, NULL, 1));
    REFUSED(secagg_decode(NULL, words, NULL, NULL, good, 1));
    REFUSED(secagg_decode(NULL, NULL, NULL, words, good, 1));
    CHECK(all_zero(words, sizeof words));
}

/* A mean that lies halfway between two doubles shows the least error in a quotient's remainder. */
static void ties_in_wide_words_go_to_even(void) {
    for (int i = 0; i < 10000; i++) {
        const uint64_t halfway = next_random() >> 10 | (uint64_t)1 << 53 | 1;
        const uint64_t divisor = next_random() >> 12 | 1;
        const unsigned __int128 word = (unsigned __int128)halfway * divisor;
        const secagg_encoding encoding = {{16, 1}, SECAGG_FLOAT64, 0};
        double mean;
        OK(secagg_decode(NULL, &mean, NULL, (const uint8_t *)&word, &encoding, divisor));
        CHECK(mean == (double)halfway);
    }
}

int main(void) {
    ties_in_wide_words_go_to_even();
    encoding_is_exact();
    every_short_value_round_trips();
    decoding_rounds_to_even();
    one_pass_equals_its_steps();
    bad_arguments();
}
