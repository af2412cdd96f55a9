/* From summed words back to values. The sum is public, so this code may branch on it. */
#include <math.h>

#include "exact.h"
#include "formats.h"
#include "parallel.h"

enum { TASK_VALUES = 1 << 17, BATCH_VALUES = 512 };

typedef struct {
    uint8_t *values;
    const uint8_t *words;
    secagg_encoding encoding;
    uint64_t divisor;
    _Atomic uint64_t peak_bits; /* nonnegative doubles order as their bits do */
} decode_job;

/* Two doubles of at most 26 bits each, whose products are exact (Veltkamp's split). */
typedef struct {
    double high, low;
} halves;

static halves halves_of(double value) {
    const double scaled = value * (0x1p27 + 1), high = scaled - (scaled - value);
    return (halves){high, value - high};
}

/* dividend - quotient * divisor, exactly, by Dekker's product. `fma` should give the same, but
 * mingw-w64's rounds more than once, and a mean must have the same bits on every machine. */
static double remainder_of(double dividend, double quotient, double divisor) {
    const halves q = halves_of(quotient), d = halves_of(divisor);
    const double product = quotient * divisor;
    const double lost = q.high * d.high - product + q.high * d.low + q.low * d.high + q.low * d.low;
    return dividend - product - lost;
}

/* A correction from the remainder makes a quotient that a double can hold come out exactly. */
static double divide_wide(int128 word, double divisor) {
    double high = (double)word, quotient = high / divisor;
    if (high == 0x1p127) return quotient;
    double remainder = remainder_of(high, quotient, divisor) + (double)(word - (int128)high);
    return quotient + remainder / divisor;
}

/* Three roundings at most (word, divisor, quotient), each of 2^-53. */
static void to_doubles(double *restrict means, const uint8_t *words, secagg_run run,
                       double divisor) {
    if (run.word_bytes == 4) {
        for (size_t i = 0; i < run.count; i++) means[i] = (int32_t)load32(words + 4 * i) / divisor;
    } else if (run.word_bytes == 8) {
        for (size_t i = 0; i < run.count; i++) means[i] = (double)(int64_t)load64(words + 8 * i);
        for (size_t i = 0; i < run.count; i++) means[i] /= divisor;
    } else {
        for (size_t i = 0; i < run.count; i++) {
            means[i] = divide_wide((int128)load128(words + 16 * i), divisor);
        }
    }
}

/* Folds the batch in half until one value is left: unlike a running maximum, that vectorises. */
static double greatest_magnitude(double means[BATCH_VALUES], size_t count) {
    memset(means + count, 0, (BATCH_VALUES - count) * sizeof *means);
    for (size_t half = BATCH_VALUES / 2; half; half /= 2) {
        for (size_t i = 0; i < half; i++) {
            double left = fabs(means[i]), right = fabs(means[half + i]);
            means[i] = left > right ? left : right;
        }
    }
    return means[0];
}

static void decode_floats(decode_job *job, size_t first, size_t end) {
    const dtype_format format = format_of(job->encoding.dtype);
    const size_t word_bytes = job->encoding.run.word_bytes;
    const double divisor = ldexp((double)job->divisor, (int)job->encoding.fraction_bits);
    double means[BATCH_VALUES], peak = 0;
    for (; first < end; first += BATCH_VALUES) {
        const size_t count = smaller(BATCH_VALUES, end - first);
        uint8_t *values = job->values + first * format.bytes;
        to_doubles(means, job->words + first * word_bytes, (secagg_run){word_bytes, count}, divisor);
        if (format.bytes == 8) {
            memcpy(values, means, 8 * count);
        } else if (format.bytes == 4) {
            for (size_t i = 0; i < count; i++) memcpy(values + 4 * i, &(float){(float)means[i]}, 4);
        } else {
            for (size_t i = 0; i < count; i++) store16(values + 2 * i, to_half(means[i], format));
        }
        peak = fmax(peak, greatest_magnitude(means, count));
    }
    raise_to(&job->peak_bits, bits_of(peak));
}

static bool decode_integers(const decode_job *job, size_t first, size_t end) {
    const dtype_format format = format_of(job->encoding.dtype);
    const size_t word_bytes = job->encoding.run.word_bytes;
    const unsigned value_bits =
        job->encoding.dtype == SECAGG_BOOL ? 1 : 8 * format.bytes - format.is_signed;
    const uint128 most_positive = ((uint128)1 << value_bits) - 1;
    const uint128 most_negative = format.is_signed ? most_positive + 1 : 0;
    for (size_t i = first; i < end; i++) {
        const uint8_t *at = job->words + i * word_bytes;
        int128 word = word_bytes == 4   ? (int32_t)load32(at)
                      : word_bytes == 8 ? (int64_t)load64(at)
                                        : (int128)load128(at);
        uint128 magnitude = word < 0 ? 0 - (uint128)word : (uint128)word;
        uint128 mean = magnitude / job->divisor;
        mean += 2 * (magnitude - mean * job->divisor) + (mean & 1) > job->divisor;
        if (mean > (word < 0 ? most_negative : most_positive)) return false;
        uint64_t value = (uint64_t)(word < 0 ? 0 - mean : mean);
        memcpy(job->values + i * format.bytes, &value, format.bytes);
    }
    return true;
}

static secagg_status decode_worker(void *argument, task_queue *queue) {
    decode_job *job = argument;
    for (size_t task; next_task(queue, &task);) {
        size_t first = task * TASK_VALUES;
        size_t end = smaller(first + TASK_VALUES, job->encoding.run.count);
        if (format_of(job->encoding.dtype).mantissa_bits) {
            decode_floats(job, first, end);
        } else if (!decode_integers(job, first, end)) {
            return SECAGG_OUT_OF_RANGE;
        }
    }
    return SECAGG_OK;
}

secagg_status secagg_decode(const secagg_options *options, void *values, double *peak,
                            const uint8_t *words, const secagg_encoding *encoding,
                            uint64_t divisor) {
    if (!encoding || !encoding_is_valid(encoding) || !divisor) return SECAGG_BAD_ARGUMENT;
    if (encoding->run.count && (!values || !words)) return SECAGG_BAD_ARGUMENT;
    decode_job job = {values, words, *encoding, divisor, 0};
    secagg_status status =
        secagg_run_tasks(options, decode_worker, &job, divide_up(encoding->run.count, TASK_VALUES));
    if (peak) store64(peak, job.peak_bits);
    return status;
}
