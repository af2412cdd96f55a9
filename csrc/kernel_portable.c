#include "exact.h"
#include "formats.h"
#include "kernel.h"
#include "noise_level.h"

static uint32_t quantize(uint8_t *words, secagg_run run, const uint8_t *floats, uint32_t weight,
                         unsigned fraction_bits) {
    const dtype_format format = format_of(SECAGG_FLOAT32);
    const int offset = (int)fraction_bits - format.bias - (int)format.mantissa_bits;
    uint64_t peak = 0;
    for (size_t i = 0; i < run.count; i++) {
        uint32_t bits = load32(floats + 4 * i), magnitude = bits & INT32_MAX;
        peak = larger64(peak, magnitude);
        float_parts parts = split_float(magnitude, format.mantissa_bits);
        int64_t shift = parts.exponent + offset;
        uint64_t product = parts.mantissa * weight << clamp_shift(shift, 63);
        uint64_t sign = mask_if(bits >> 31);
        uint64_t word = (round_shift64(product, clamp_shift(-shift, 62)) ^ sign) - sign;
        if (run.word_bytes == 4) {
            store32(words + 4 * i, (uint32_t)word);
        } else {
            store64(words + 8 * i, word);
        }
    }
    return (uint32_t)peak;
}

/* Subtraction adds the complement and one. */
#define ADD_WORDS(bits, type)                                                              \
    for (size_t at = 0; at < size; at += sizeof(type)) {                                   \
        type flip = 0 - (type)subtract;                                                    \
        store##bits(result + at, load##bits(left + at) + (load##bits(right + at) ^ flip) - flip); \
    }

static void add(uint8_t *result, const uint8_t *left, const uint8_t *right, secagg_run run,
                bool subtract) {
    const size_t size = run.word_bytes * run.count;
    switch (run.word_bytes) {
    case 1: ADD_WORDS(8, uint8_t) return;
    case 2: ADD_WORDS(16, uint16_t) return;
    case 4: ADD_WORDS(32, uint32_t) return;
    case 8: ADD_WORDS(64, uint64_t) return;
    case 16: ADD_WORDS(128, uint128) return;
    }
    const uint64_t flip = 0 - (uint64_t)subtract;
    for (size_t word = 0; word < size; word += run.word_bytes) {
        uint128 carry = subtract;
        for (size_t at = word; at < word + run.word_bytes; at += 8, carry >>= 64) {
            carry += (uint128)load64(left + at) + (load64(right + at) ^ flip);
            store64(result + at, (uint64_t)carry);
        }
    }
}

static void multiply_add(uint8_t *total, const uint8_t *bytes, size_t size, uint8_t factor) {
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
        store64(total + at, load64(total + at) ^ gf_multiply(load64(bytes + at), factor));
    }
    for (; at < size; at++) total[at] ^= (uint8_t)gf_multiply(bytes[at], factor);
}

const kernel secagg_portable_kernel = {"portable", quantize, add, multiply_add,
                                       add_noise_level, secagg_portable_weigh,
                                       &secagg_portable_changes};
