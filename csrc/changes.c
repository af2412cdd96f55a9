/* Measuring, rounding and restoring changes: the checks, and the division of work. */
#include "changes.h"

#include <math.h>
#include <stdlib.h>

#include "formats.h"
#include "parallel.h"

/* A task's size is fixed, so that sums of doubles do not depend on the number of threads. */
enum { TASK_VALUES = 1 << 16, VALUES_PER_THREAD = 1 << 18 };

/* The sections of a seed's stream below this one are for rounding. */
enum { DITHER_SECTION = 16 };

static bool is_readable(const secagg_change *change) {
    return (unsigned)change->dtype <= SECAGG_UINT64 && change->run.count <= MAX_VECTOR_BYTES / 8 &&
           (change->values || !change->run.count);
}

bool secagg_change_is_encodable(const secagg_change *change) {
    return is_readable(change) && is_float(change->dtype) && run_is_valid(change->run) &&
           change->run.word_bytes <= 8;
}

secagg_status secagg_draws_open(change_draws *draws, const uint8_t seed[SECAGG_KEY_BYTES]) {
    secagg_status status = secagg_keystream_open(&draws->rounding, seed);
    return status == SECAGG_OK ? secagg_keystream_open(&draws->dithering, seed) : status;
}

void secagg_draws_close(change_draws *draws) {
    secagg_keystream_close(&draws->rounding);
    secagg_keystream_close(&draws->dithering);
    secagg_wipe(draws, sizeof *draws);
}

/* Reads draws of `bytes` each, from number `first` on, of those at the counter section * 2^64. */
static secagg_status read_draws(keystream *stream, uint8_t *to, size_t section, size_t bytes,
                                size_t first, size_t count) {
    const uint128 position = section_start(section) + (uint128)first * bytes;
    return secagg_keystream_read(stream, to, count * bytes, position);
}

secagg_status secagg_round_block(const kernel *loops, uint8_t *words, uint8_t scratch[BLOCK_BYTES],
                                 change_draws *draws, size_t position, const secagg_change *change,
                                 const double *cap, size_t first, size_t count) {
    const size_t width = change->run.word_bytes, draw = draw_bytes(width);
    dither added = {NULL, 0};
    if (cap && format_of(change->dtype).bytes == 2) {
        const uint64_t bits = load64(cap); /* those of a negative number or a NaN are greater */
        added = (dither){draws->dither_draws, double_of(bits & mask_if(bits <= bits_of(INFINITY)))};
    }
    for (size_t done = 0, part; done < count; done += part) {
        part = smaller(count - done, BLOCK_BYTES / draw);
        const size_t number = position / width + done;
        secagg_status status = read_draws(&draws->rounding, scratch, width, draw, number, part);
        if (status == SECAGG_OK && added.draws) {
            status = read_draws(&draws->dithering, draws->dither_draws, DITHER_SECTION + width,
                                DITHER_DRAW_BYTES, number, part);
        }
        if (status != SECAGG_OK) return status;
        loops->changes->round(words + done * width, scratch, added, change, first + done, part);
    }
    return SECAGG_OK;
}

typedef struct {
    const change_kernel *loops;
    const secagg_change *changes;
    bool squares;  /* or else the largest */
    double *parts; /* one per task */
} measure_job;

static size_t task_count(const secagg_change *change) {
    return divide_up(change->run.count, TASK_VALUES);
}

static double measure_part(const measure_job *job, const secagg_change *change, size_t first) {
    const size_t count = smaller(TASK_VALUES, change->run.count - first);
    if (!job->squares) return double_of(job->loops->largest(change, first, count));
    double sums[SQUARE_LANES] = {0}, sum = 0;
    job->loops->add_squares(sums, change, first, count);
    for (size_t lane = 0; lane < SQUARE_LANES; lane++) sum += sums[lane];
    secagg_wipe(sums, sizeof sums);
    return sum;
}

static secagg_status measure_worker(void *argument, task_queue *queue) {
    const measure_job *job = argument;
    const float_modes modes = use_default_modes();
    const secagg_change *change = job->changes;
    for (size_t task, passed = 0; next_task(queue, &task);) {
        while (task - passed >= task_count(change)) passed += task_count(change++);
        job->parts[task] = measure_part(job, change, (task - passed) * TASK_VALUES);
    }
    restore_modes(modes);
    return SECAGG_OK;
}

static double join_parts(const double *parts, size_t count, bool squares) {
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++) {
        bits = squares ? bits_of(double_of(bits) + parts[i]) : larger64(bits, bits_of(parts[i]));
    }
    return double_of(select64(bits > bits_of(INFINITY), bits_of(INFINITY), bits));
}

static secagg_status measure(const secagg_options *options, double *results,
                             const secagg_change *changes, size_t change_count, bool squares) {
    if (change_count && (!results || !changes)) return SECAGG_BAD_ARGUMENT;
    size_t tasks = 0, values = 0;
    for (size_t i = 0; i < change_count; i++) {
        const secagg_change *change = &changes[i];
        if (!is_readable(change) || (squares && !is_float(change->dtype))) {
            return SECAGG_BAD_ARGUMENT;
        }
        tasks += task_count(change), values += change->run.count;
        if (values > MAX_VECTOR_BYTES) return SECAGG_BAD_ARGUMENT;
    }
    double *parts = calloc(tasks + 1, sizeof *parts);
    if (!parts) return SECAGG_NO_MEMORY;
    measure_job job = {secagg_select_kernel(options)->changes, changes, squares, parts};
    const secagg_options crew = secagg_at_most(options, values / VALUES_PER_THREAD);
    secagg_status status = secagg_run_tasks(&crew, measure_worker, &job, tasks);
    const float_modes modes = use_default_modes();
    for (size_t i = 0, passed = 0; i < change_count; passed += task_count(&changes[i++])) {
        store64(results + i, bits_of(join_parts(parts + passed, task_count(&changes[i]), squares)));
    }
    restore_modes(modes);
    secagg_wipe(parts, tasks * sizeof *parts);
    free(parts);
    return status;
}

secagg_status secagg_largest_changes(const secagg_options *options, double *largest,
                                     const secagg_change *changes, size_t change_count) {
    return measure(options, largest, changes, change_count, false);
}

secagg_status secagg_sum_squared_changes(const secagg_options *options, double *sums,
                                         const secagg_change *changes, size_t change_count) {
    return measure(options, sums, changes, change_count, true);
}

typedef struct {
    const change_kernel *loops;
    uint8_t *values;
    const uint8_t *words;
    secagg_change change;
    _Atomic uint64_t peak_bits;
} restore_job;

static secagg_status restore_worker(void *argument, task_queue *queue) {
    restore_job *job = argument;
    const float_modes modes = use_default_modes();
    for (size_t task; next_task(queue, &task);) {
        const size_t first = task * TASK_VALUES;
        const size_t count = smaller(TASK_VALUES, job->change.run.count - first);
        double peak = job->loops->restore(job->values, job->words, &job->change, first, count);
        raise_to(&job->peak_bits, bits_of(peak));
    }
    restore_modes(modes);
    return SECAGG_OK;
}

secagg_status secagg_decode_change(const secagg_options *options, void *values, double *peak,
                                   const uint8_t *words, const secagg_run *run, secagg_dtype dtype,
                                   const void *origin, double factor) {
    if (!run || !run_is_valid(*run) || run->word_bytes > 16) return SECAGG_BAD_ARGUMENT;
    if (!is_float(dtype) || !isfinite(factor)) return SECAGG_BAD_ARGUMENT;
    if (run->count && (!values || !words)) return SECAGG_BAD_ARGUMENT;
    restore_job job = {secagg_select_kernel(options)->changes, values, words,
                       {*run, dtype, NULL, origin, factor, 0}, 0};
    const secagg_options crew = secagg_at_most(options, 2 * run->count / VALUES_PER_THREAD);
    secagg_status status = secagg_run_tasks(&crew, restore_worker, &job, task_count(&job.change));
    if (peak) store64(peak, job.peak_bits);
    return status;
}
