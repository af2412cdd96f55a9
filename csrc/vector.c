/* Passes over a whole vector: threads take ranges of it, and work through them in blocks. */
#include "changes.h"
#include "formats.h"
#include "parallel.h"
#include "streams.h"
#include "sum_hash.h"

/* A thread takes about 50 us to start, so a task is at least this many bytes of stream. */
enum { MIN_TASK_WORK = 1 << 19, TASKS_PER_THREAD = 16 };

typedef struct {
    const kernel *loops;
    uint8_t *words;
    const uint8_t *base;
    const secagg_tensor *tensors; /* one of these three gives the layout */
    const secagg_change *changes;
    const secagg_run *runs;
    size_t run_count;
    const secagg_mask *masks;
    size_t mask_count;
    uint64_t offset;
    const uint8_t *seed; /* of the changes' rounding */
    const double *caps;  /* of their dither, or NULL */
    secagg_sum_hash *hash;    /* of the plain words, or NULL */
    const secagg_span *spans; /* of each run, in that hash */
    size_t size, task_bytes;
    atomic_size_t bad_tensor;
} vector_job;

static secagg_run run_at(const vector_job *job, size_t index) {
    if (job->tensors) return job->tensors[index].encoding.run;
    return job->changes ? job->changes[index].run : job->runs[index];
}

static bool is_valid_at(const vector_job *job, size_t index) {
    if (job->tensors) return secagg_tensor_is_valid(&job->tensors[index]);
    if (job->changes) return secagg_change_is_encodable(&job->changes[index]);
    return job->runs && run_is_valid(job->runs[index]);
}

/* Walks one thread's tasks. A task owns the words that start in its range. */
typedef struct {
    size_t index, run_start; /* the current run, and its offset in the vector */
    size_t position, task_end;
    size_t first;     /* the block's first word, counted within its run */
    secagg_run block; /* starts at `position` */
} cursor;

static bool next_block(const vector_job *job, task_queue *queue, cursor *at) {
    at->position += at->block.word_bytes * at->block.count;
    for (;;) {
        if (at->position >= at->task_end) {
            size_t task;
            if (!next_task(queue, &task)) return false;
            at->position = task * job->task_bytes;
            at->task_end = smaller(at->position + job->task_bytes, job->size);
        }
        secagg_run run = run_at(job, at->index);
        size_t run_end = at->run_start + run.word_bytes * run.count;
        if (at->position >= run_end) {
            at->index++, at->run_start = run_end;
            continue;
        }
        at->first = divide_up(at->position - at->run_start, run.word_bytes);
        at->position = at->run_start + at->first * run.word_bytes;
        size_t end = smaller(run_end, at->task_end);
        if (at->position >= end) continue;
        size_t count = divide_up(end - at->position, run.word_bytes);
        at->block = (secagg_run){run.word_bytes, smaller(count, BLOCK_BYTES / run.word_bytes)};
        return true;
    }
}

static void report_bad_tensor(vector_job *job, size_t index) {
    size_t first = atomic_load(&job->bad_tensor);
    while (index < first && !atomic_compare_exchange_weak(&job->bad_tensor, &first, index)) {}
}

static upcoming this_block(const uint8_t *vector, const cursor *at) {
    return (upcoming){vector + at->position, at->block.word_bytes * at->block.count};
}

static upcoming next_input(const vector_job *job, const cursor *at) {
    if (job->base) return this_block(job->base, at);
    if (!job->tensors || job->tensors[at->index].dimensions) return (upcoming){NULL, 0};
    const secagg_tensor *tensor = &job->tensors[at->index];
    const size_t bytes = format_of(tensor->encoding.dtype).bytes, next = at->first + at->block.count;
    return (upcoming){(const uint8_t *)tensor->values + next * bytes,
                      smaller(at->block.count, tensor->encoding.run.count - next) * bytes};
}

static void write_block(const vector_job *job, const cursor *at, const uint8_t *block) {
    uint8_t *words = job->words + at->position;
    if (job->base) {
        job->loops->add(words, job->base + at->position, block, at->block, false);
    } else {
        memcpy(words, block, at->block.word_bytes * at->block.count);
    }
}

static secagg_status hash_block(const vector_job *job, hasher *own, const cursor *at,
                                const uint8_t *block) {
    if (!job->hash) return SECAGG_OK;
    secagg_span span = job->spans[at->index];
    span.first += at->first;
    return secagg_hasher_add(job->loops, own, span, block, at->block);
}

static secagg_status mask_worker(void *argument, task_queue *queue) {
    vector_job *job = argument;
    _Alignas(64) struct {
        uint8_t block[BLOCK_BYTES], stream[BLOCK_BYTES];
        encode_scratch values;
    } scratch;
    uint8_t *block = scratch.block;
    hasher hashing = {0};
    mask_streams streams;
    secagg_status status = secagg_streams_open(&streams, job->masks, job->mask_count);
    if (status == SECAGG_OK && job->hash) status = secagg_hasher_open(&hashing, job->hash);
    for (cursor at = {0}; status == SECAGG_OK && next_block(job, queue, &at);) {
        const size_t size = at.block.word_bytes * at.block.count;
        if (!job->tensors) {
            memset(block, 0, size);
        } else if (!secagg_encode_block(job->loops, block, &scratch.values, &job->tensors[at.index],
                                        at.first, at.block.count)) {
            report_bad_tensor(job, at.index);
        }
        status = hash_block(job, &hashing, &at, block);
        if (status != SECAGG_OK) break;
        const upcoming soon[] = {next_input(job, &at), this_block(job->words, &at)};
        status = secagg_streams_apply(job->loops, &streams, block, scratch.stream,
                                      job->offset + at.position, at.block, soon, 2);
        write_block(job, &at, block);
    }
    secagg_hasher_close(&hashing);
    secagg_streams_close(&streams);
    secagg_wipe(&scratch, sizeof scratch);
    return status;
}

static secagg_status change_worker(void *argument, task_queue *queue) {
    const vector_job *job = argument;
    _Alignas(64) struct {
        uint8_t block[BLOCK_BYTES], stream[BLOCK_BYTES];
    } scratch;
    const float_modes modes = use_default_modes();
    change_draws draws = {0};
    hasher hashing = {0};
    mask_streams streams;
    secagg_status status = secagg_streams_open(&streams, job->masks, job->mask_count);
    if (status == SECAGG_OK) status = secagg_draws_open(&draws, job->seed);
    if (status == SECAGG_OK && job->hash) status = secagg_hasher_open(&hashing, job->hash);
    for (cursor at = {0}; status == SECAGG_OK && next_block(job, queue, &at);) {
        const size_t position = job->offset + at.position;
        const double *cap = job->caps ? job->caps + at.index : NULL;
        status = secagg_round_block(job->loops, scratch.block, scratch.stream, &draws, position,
                                    &job->changes[at.index], cap, at.first, at.block.count);
        if (status == SECAGG_OK) status = hash_block(job, &hashing, &at, scratch.block);
        if (status != SECAGG_OK) break;
        /* Rounding is slow enough for the CPU to fetch its values ahead by itself. */
        const upcoming output = this_block(job->words, &at);
        status = secagg_streams_apply(job->loops, &streams, scratch.block, scratch.stream, position,
                                      at.block, &output, 1);
        write_block(job, &at, scratch.block);
    }
    secagg_hasher_close(&hashing);
    secagg_draws_close(&draws);
    secagg_streams_close(&streams);
    secagg_wipe(&scratch, sizeof scratch);
    restore_modes(modes);
    return status;
}

static secagg_status add_worker(void *argument, task_queue *queue) {
    const vector_job *job = argument;
    for (cursor at = {0}; next_block(job, queue, &at);) {
        uint8_t *total = job->words + at.position;
        job->loops->add(total, total, job->base + at.position, at.block, false);
    }
    return SECAGG_OK;
}

/* Also works out the job's size. */
static bool check_job(vector_job *job) {
    if (job->mask_count && !job->masks) return false;
    for (size_t i = 0; i < job->run_count; i++) {
        if (!is_valid_at(job, i)) return false;
        secagg_run run = run_at(job, i);
        if (job->hash && !(job->spans && secagg_span_is_valid(job->hash, job->spans[i], run))) {
            return false;
        }
        job->size += run.word_bytes * run.count;
        if (job->size > MAX_VECTOR_BYTES) return false;
    }
    return job->offset <= UINT64_MAX - job->size && (job->words || !job->size);
}

/* Leaves nothing of a job that has failed for a caller to use by mistake. */
static void discard(const vector_job *job) {
    secagg_wipe(job->words, job->size);
    if (job->hash) job->hash->incomplete = true;
}

static secagg_status run_job(const secagg_options *options, task_worker worker, vector_job *job) {
    size_t least = divide_up(MIN_TASK_WORK, job->mask_count + 1);
    size_t share = job->size / (secagg_thread_count(options) * TASKS_PER_THREAD);
    job->task_bytes = divide_up(share > least ? share : least, BLOCK_BYTES) * BLOCK_BYTES;
    job->loops = secagg_select_kernel(options);
    atomic_store(&job->bad_tensor, SIZE_MAX);

    secagg_status status =
        secagg_run_tasks(options, worker, job, divide_up(job->size, job->task_bytes));
    if (status == SECAGG_OK && job->bad_tensor != SIZE_MAX) status = SECAGG_OUT_OF_RANGE;
    if (status != SECAGG_OK) discard(job);
    return status;
}

secagg_status secagg_encode_and_hash(
    const secagg_options *options, uint8_t *words, size_t *bad_tensor, secagg_sum_hash *hash,
    const uint8_t *base, const secagg_tensor *tensors, const secagg_span *spans,
    size_t tensor_count, const secagg_mask *masks, size_t mask_count, uint64_t offset) {
    vector_job job = {.words = words, .base = base, .tensors = tensors, .run_count = tensor_count,
                      .masks = masks, .mask_count = mask_count, .offset = offset, .hash = hash,
                      .spans = spans};
    if (!check_job(&job)) return SECAGG_BAD_ARGUMENT;
    secagg_status status = run_job(options, mask_worker, &job);
    if (status == SECAGG_OUT_OF_RANGE && bad_tensor) *bad_tensor = job.bad_tensor;
    return status;
}

secagg_status secagg_encode_at(const secagg_options *options, uint8_t *words, size_t *bad_tensor,
                               const uint8_t *base, const secagg_tensor *tensors,
                               size_t tensor_count, const secagg_mask *masks, size_t mask_count,
                               uint64_t offset) {
    return secagg_encode_and_hash(options, words, bad_tensor, NULL, base, tensors, NULL,
                                  tensor_count, masks, mask_count, offset);
}

secagg_status secagg_encode(const secagg_options *options, uint8_t *words, size_t *bad_tensor,
                            const uint8_t *base, const secagg_tensor *tensors, size_t tensor_count,
                            const secagg_mask *masks, size_t mask_count) {
    return secagg_encode_at(options, words, bad_tensor, base, tensors, tensor_count, masks,
                            mask_count, 0);
}

secagg_status secagg_encode_changes_and_hash(
    const secagg_options *options, uint8_t *words, secagg_sum_hash *hash, const uint8_t *base,
    const secagg_change *changes, const double *caps, const secagg_span *spans, size_t change_count,
    const secagg_mask *masks, size_t mask_count, uint64_t offset,
    const uint8_t seed[SECAGG_KEY_BYTES]) {
    uint8_t chosen[SECAGG_KEY_BYTES];
    vector_job job = {.words = words, .base = base, .changes = changes, .run_count = change_count,
                      .masks = masks, .mask_count = mask_count, .offset = offset, .seed = chosen,
                      .caps = caps, .hash = hash, .spans = spans};
    if (!check_job(&job)) return SECAGG_BAD_ARGUMENT;
    secagg_status status = secagg_choose_seed(chosen, seed);
    if (status == SECAGG_OK) {
        status = run_job(options, change_worker, &job);
    } else {
        discard(&job);
    }
    secagg_wipe(chosen, sizeof chosen);
    return status;
}

secagg_status secagg_encode_dithered_changes(const secagg_options *options, uint8_t *words,
                                             const uint8_t *base, const secagg_change *changes,
                                             const double *caps, size_t change_count,
                                             const secagg_mask *masks, size_t mask_count,
                                             uint64_t offset, const uint8_t seed[SECAGG_KEY_BYTES]) {
    return secagg_encode_changes_and_hash(options, words, NULL, base, changes, caps, NULL,
                                          change_count, masks, mask_count, offset, seed);
}

secagg_status secagg_encode_changes(const secagg_options *options, uint8_t *words,
                                    const uint8_t *base, const secagg_change *changes,
                                    size_t change_count, const secagg_mask *masks,
                                    size_t mask_count, uint64_t offset,
                                    const uint8_t seed[SECAGG_KEY_BYTES]) {
    return secagg_encode_dithered_changes(options, words, base, changes, NULL, change_count, masks,
                                          mask_count, offset, seed);
}

secagg_status secagg_apply_masks_at(const secagg_options *options, uint8_t *words,
                                    const uint8_t *base, const secagg_run *runs, size_t run_count,
                                    const secagg_mask *masks, size_t mask_count, uint64_t offset) {
    vector_job job = {.words = words, .base = base, .runs = runs, .run_count = run_count,
                      .masks = masks, .mask_count = mask_count, .offset = offset};
    return check_job(&job) ? run_job(options, mask_worker, &job) : SECAGG_BAD_ARGUMENT;
}

secagg_status secagg_apply_masks(const secagg_options *options, uint8_t *words, const uint8_t *base,
                                 const secagg_run *runs, size_t run_count, const secagg_mask *masks,
                                 size_t mask_count) {
    return secagg_apply_masks_at(options, words, base, runs, run_count, masks, mask_count, 0);
}

secagg_status secagg_add(const secagg_options *options, uint8_t *total, const uint8_t *words,
                         const secagg_run *runs, size_t run_count) {
    vector_job job = {.words = total, .base = words, .runs = runs, .run_count = run_count};
    if (!check_job(&job) || (job.size && !words)) return SECAGG_BAD_ARGUMENT;
    return run_job(options, add_worker, &job);
}
