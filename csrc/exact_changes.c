/* Changes in exact words. A difference of two doubles is not always a double, but it is always the
 * sum of two. Each of those is encoded as any float64 is, and their words are added. */
#include <math.h>

#include "changes.h"
#include "formats.h"

enum {
    WORD_BYTES = SECAGG_EXACT_WORD_BYTES,
    FRACTION_BITS = 64,
    DITHER_SECTION = 16 + WORD_BYTES,
    VALUES_AT_ONCE = 256
};

/* Holds secrets on their way, so its owner wipes it. */
typedef struct {
    keystream dithering;
    int32_t draws[VALUES_AT_ONCE];
    double cap, first[VALUES_AT_ONCE], second[VALUES_AT_ONCE];
    uint8_t second_words[VALUES_AT_ONCE * WORD_BYTES];
    secagg_tensor terms;
    encode_scratch encoding;
} exact_scratch;

static bool is_dithered(const secagg_change *change) { return format_of(change->dtype).bytes == 2; }

/* Cuts towards zero, to a multiple of 2^-64. Rounding to a word then cannot take a dither up to
 * its reach, at which an unchanged value might be decoded as its neighbour. */
static double in_whole_steps(double dither) {
    const dtype_format format = format_of(SECAGG_FLOAT64);
    const int64_t exponent = (int64_t)(bits_of(fabs(dither)) >> format.mantissa_bits) - format.bias;
    const unsigned spare = clamp_shift(format.mantissa_bits - exponent - FRACTION_BITS, 63);
    return double_of(select64(spare > format.mantissa_bits, 0, bits_of(dither) >> spare << spare));
}

/* Fills in the two terms of `count` values, from value `first` on. */
static void split_changes(exact_scratch *own, const secagg_change *change, size_t first,
                          size_t count) {
    const dtype_format format = format_of(change->dtype);
    const uint8_t *values = change->values, *origins = change->origin;
    for (size_t i = 0; i < count; i++) {
        const size_t at = (first + i) * format.bytes;
        const uint64_t new_bits = load_bits(values + at, format.bytes);
        const uint64_t old_bits = origins ? load_bits(origins + at, format.bytes) : 0;
        const double value = float_as_double(new_bits, change->dtype);
        const double origin = float_as_double(old_bits, change->dtype);
        /* Zeros stand in for an infinity or a NaN that has stayed as it was. */
        const uint64_t kept =
            mask_if(new_bits != old_bits) | mask_if(bits_of(fabs(value)) < bits_of(INFINITY));
        double a = double_of(bits_of(value) & kept), b = -double_of(bits_of(origin) & kept);
        if (is_dithered(change)) {
            const double gap = half_gap(new_bits, format);
            const double reach = double_of(lesser64(bits_of(gap), bits_of(own->cap)));
            a += in_whole_steps(reach * ((own->draws[i] + 0.5) * 0x1p-31));
        }
        /* Knuth's TwoSum: a + b as it is rounded, and exactly what the rounding lost. */
        const double rounded = a + b, from_b = rounded - a, from_a = rounded - from_b;
        own->first[i] = rounded;
        own->second[i] = (a - from_a) + (b - from_b);
    }
}

static bool encode_terms(const kernel *loops, uint8_t *words, exact_scratch *own,
                         const double *terms, size_t count) {
    own->terms.values = terms;
    own->terms.encoding.run.count = count;
    return secagg_encode_block(loops, words, &own->encoding, &own->terms, 0, count);
}

/* `number` is that of the tensor's first word among all of the call's. */
static secagg_status encode_tensor(const secagg_options *options, uint8_t *words,
                                   exact_scratch *own, const secagg_change *change, size_t number) {
    const kernel *loops = secagg_select_kernel(options);
    if (is_dithered(change)) {
        secagg_status status = secagg_largest_changes(options, &own->cap, change, 1);
        if (status != SECAGG_OK) return status;
    }
    for (size_t done = 0, count; done < change->run.count; done += count) {
        count = smaller(change->run.count - done, VALUES_AT_ONCE);
        if (is_dithered(change)) {
            const uint128 position =
                section_start(DITHER_SECTION) + (uint128)(number + done) * sizeof *own->draws;
            secagg_status status = secagg_keystream_read(&own->dithering, (uint8_t *)own->draws,
                                                         count * sizeof *own->draws, position);
            if (status != SECAGG_OK) return status;
        }
        split_changes(own, change, done, count);
        uint8_t *block = words + done * WORD_BYTES;
        if (!encode_terms(loops, block, own, own->first, count) ||
            !encode_terms(loops, own->second_words, own, own->second, count)) {
            return SECAGG_OUT_OF_RANGE;
        }
        loops->add(block, block, own->second_words, (secagg_run){WORD_BYTES, count}, false);
    }
    return SECAGG_OK;
}

static secagg_status encode_tensors(const secagg_options *options, uint8_t *words,
                                    size_t *bad_tensor, const secagg_change *changes,
                                    const uint64_t *weights, size_t change_count, uint32_t nodes,
                                    const uint8_t seed[SECAGG_KEY_BYTES]) {
    /* One more summand leaves room for the second term, which is 2^-53 of the first at most. */
    exact_scratch own = {.terms = {.encoding = {{WORD_BYTES, 0}, SECAGG_FLOAT64, FRACTION_BITS},
                                   .summands = nodes + 1}};
    secagg_status status = secagg_keystream_open(&own.dithering, seed);
    for (size_t i = 0, number = 0; status == SECAGG_OK && i < change_count; i++) {
        if (!changes[i].run.count) continue;
        own.terms.weight = load64(weights + i);
        status = encode_tensor(options, words + number * WORD_BYTES, &own, &changes[i], number);
        if (status == SECAGG_OUT_OF_RANGE && bad_tensor) *bad_tensor = i;
        number += changes[i].run.count;
    }
    secagg_keystream_close(&own.dithering);
    secagg_wipe(&own, sizeof own);
    return status;
}

secagg_status secagg_encode_exact_changes(const secagg_options *options, uint8_t *words,
                                          size_t *bad_tensor, const secagg_change *changes,
                                          const uint64_t *weights, size_t change_count,
                                          uint32_t nodes, const uint8_t seed[SECAGG_KEY_BYTES]) {
    if (nodes == 0 || nodes == UINT32_MAX) return SECAGG_BAD_ARGUMENT;
    if (change_count && (!changes || !weights)) return SECAGG_BAD_ARGUMENT;
    size_t size = 0;
    for (size_t i = 0; i < change_count; i++) {
        const secagg_change *change = &changes[i];
        if (!is_float(change->dtype) || (change->run.count && !change->values) ||
            change->run.count > MAX_VECTOR_BYTES / WORD_BYTES) {
            return SECAGG_BAD_ARGUMENT;
        }
        size += change->run.count * WORD_BYTES;
        if (size > MAX_VECTOR_BYTES) return SECAGG_BAD_ARGUMENT;
    }
    if (size && !words) return SECAGG_BAD_ARGUMENT;

    uint8_t chosen[SECAGG_KEY_BYTES];
    const float_modes modes = use_default_modes();
    secagg_status status = secagg_choose_seed(chosen, seed);
    if (status == SECAGG_OK) {
        status = encode_tensors(options, words, bad_tensor, changes, weights, change_count, nodes,
                                chosen);
    }
    restore_modes(modes);
    if (status != SECAGG_OK) secagg_wipe(words, size);
    secagg_wipe(chosen, sizeof chosen);
    return status;
}
