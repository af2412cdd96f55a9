/* Adding noise to words: threads take batches, each of which has its own part of the stream. */
#include "formats.h"
#include "noise_level.h"
#include "parallel.h"
#include "streams.h"

enum { MAX_LEVELS = SECAGG_NOISE_MAX_DEVIATION_BITS / LEVEL_BITS, BATCHES_PER_TASK = 16 };

typedef struct {
    const kernel *loops;
    uint8_t *words;
    size_t word_bytes, levels;
    uint64_t first, end; /* the window's words, numbered within the vector */
    noise_table top, lower;
    uint8_t seed[SECAGG_KEY_BYTES];
} noise_job;

/* Fails for a table that was never prepared, which would add no noise. */
static bool read_table(noise_table *table, const uint8_t (*entries)[SECAGG_NOISE_ENTRY_BYTES]) {
    for (size_t i = 0; i < SECAGG_NOISE_ENTRIES; i++) {
        for (size_t digit = 0; digit < ENTRY_DIGITS; digit++) {
            const size_t value = entries[i][digit / 2] >> 4 * (digit % 2) & 15;
            table->digits[i][digit] = place(digit, value);
            if (value) table->lengths[i] = (uint8_t)(digit + 1);
        }
        if (table->lengths[i]) table->count = (i / SIDE_BY_SIDE + 1) * SIDE_BY_SIDE;
    }
    return table->count && table->count < 1 << MAGNITUDE_BITS;
}

static secagg_status add_batch(const noise_job *job, keystream *stream, noise_scratch *batch,
                               uint64_t number) {
    const size_t width = job->word_bytes, step = sizeof batch->random;
    const uint128 start = ((uint128)width << 100) + (uint128)number * (job->levels + 1) * step;
    memset(batch->samples, 0, sizeof batch->samples);
    for (size_t level = 0; level <= job->levels; level++) {
        secagg_status status =
            secagg_keystream_read(stream, (uint8_t *)batch->random, step, start + level * step);
        if (status != SECAGG_OK) return status;
        job->loops->add_noise_level(batch, level ? &job->lower : &job->top);
    }
    for (size_t i = 0; i < BATCH_SAMPLES; i++) {
        const uint64_t word = number * BATCH_SAMPLES + i;
        if (word < job->first || word >= job->end) continue;
        uint8_t *at = job->words + (word - job->first) * width;
        store_bits(at, load_bits(at, width) + batch->samples[i], width);
    }
    return SECAGG_OK;
}

static secagg_status noise_worker(void *argument, task_queue *queue) {
    const noise_job *job = argument;
    noise_scratch batch;
    keystream stream;
    secagg_status status = secagg_keystream_open(&stream, job->seed);
    for (size_t task; status == SECAGG_OK && next_task(queue, &task);) {
        uint64_t number = job->first / BATCH_SAMPLES + task * BATCHES_PER_TASK;
        const uint64_t end = smaller(number + BATCHES_PER_TASK, divide_up(job->end, BATCH_SAMPLES));
        for (; status == SECAGG_OK && number < end; number++) {
            status = add_batch(job, &stream, &batch, number);
        }
    }
    secagg_keystream_close(&stream);
    secagg_wipe(&batch, sizeof batch);
    return status;
}

secagg_status secagg_add_noise(const secagg_options *options, uint8_t *words, const secagg_run *run,
                               const secagg_noise *noise, uint64_t offset,
                               const uint8_t seed[SECAGG_KEY_BYTES]) {
    if (!run || !run_is_valid(*run) || (run->word_bytes != 4 && run->word_bytes != 8)) {
        return SECAGG_BAD_ARGUMENT;
    }
    const size_t size = run->word_bytes * run->count, first = offset / run->word_bytes;
    if ((size && !words) || offset > UINT64_MAX - size || !noise) return SECAGG_BAD_ARGUMENT;
    noise_job job = {.loops = secagg_select_kernel(options), .words = words,
                     .word_bytes = run->word_bytes, .levels = noise->levels,
                     .first = first, .end = first + run->count};
    if (job.levels > MAX_LEVELS || !read_table(&job.top, noise->top) ||
        !read_table(&job.lower, noise->lower)) {
        return SECAGG_BAD_ARGUMENT;
    }
    const size_t batches = divide_up(job.end, BATCH_SAMPLES) - first / BATCH_SAMPLES;
    secagg_status status = secagg_choose_seed(job.seed, seed);
    if (status == SECAGG_OK) {
        status = secagg_run_tasks(options, noise_worker, &job, divide_up(batches, BATCHES_PER_TASK));
    }
    if (status != SECAGG_OK) secagg_wipe(words, size);
    secagg_wipe(job.seed, sizeof job.seed);
    return status;
}
