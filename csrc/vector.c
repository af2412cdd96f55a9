/* Passes over a whole vector: threads take ranges of it, and work through them in blocks. */
#include "formats.h"
#include "parallel.h"
#include "streams.h"

/* A thread takes about 50 us to start, so a task is at least this many bytes of stream. */
enum { MIN_TASK_WORK = 1 << 19, TASKS_PER_THREAD = 16 };

typedef struct {
    const kernel *loops;
    uint8_t *words;
    const uint8_t *base;
    const secagg_tensor *tensors; /* or NULL, and then `runs` gives the layout */
    const secagg_run *runs;
    size_t run_count;
    const secagg_mask *masks;
    size_t mask_count;
    size_t size, task_bytes;
    atomic_size_t bad_tensor;
} vector_job;

static secagg_run run_at(const vector_job *job, size_t index) {
    return job->tensors ? job->tensors[index].encoding.run : job->runs[index];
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

static upcoming next_input(const vector_job *job, const cursor *at) {
    if (job->base) return (upcoming){job->base + at->position, at->block.word_bytes * at->block.count};
    if (!job->tensors || job->tensors[at->index].dimensions) return (upcoming){NULL, 0};
    const secagg_tensor *tensor = &job->tensors[at->index];
    const size_t bytes = format_of(tensor->encoding.dtype).bytes, next = at->first + at->block.count;
    return (upcoming){(const uint8_t *)tensor->values + next * bytes,
                      smaller(at->block.count, tensor->encoding.run.count - next) * bytes};
}

static secagg_status mask_worker(void *argument, task_queue *queue) {
    vector_job *job = argument;
    _Alignas(64) struct {
        uint8_t block[BLOCK_BYTES], stream[BLOCK_BYTES];
        encode_scratch values;
    } scratch;
    uint8_t *block = scratch.block;
    mask_streams streams;
    secagg_status status = secagg_streams_open(&streams, job->masks, job->mask_count);
    for (cursor at = {0}; status == SECAGG_OK && next_block(job, queue, &at);) {
        const size_t size = at.block.word_bytes * at.block.count;
        if (!job->tensors) {
            memset(block, 0, size);
        } else if (!secagg_encode_block(job->loops, block, &scratch.values, &job->tensors[at.index],
                                        at.first, at.block.count)) {
            report_bad_tensor(job, at.index);
        }
        status = secagg_streams_apply(job->loops, &streams, block, scratch.stream, at.position,
                                      at.block, next_input(job, &at),
                                      (upcoming){job->words + at.position, size});
        if (job->base) {
            job->loops->add(job->words + at.position, job->base + at.position, block, at.block,
                            false);
        } else {
            memcpy(job->words + at.position, block, size);
        }
    }
    secagg_streams_close(&streams);
    secagg_wipe(&scratch, sizeof scratch);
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

static secagg_status run_job(const secagg_options *options, task_worker worker, vector_job *job) {
    if (job->run_count && !job->tensors && !job->runs) return SECAGG_BAD_ARGUMENT;
    if (job->mask_count && !job->masks) return SECAGG_BAD_ARGUMENT;
    for (size_t i = 0; i < job->run_count; i++) {
        secagg_run run = run_at(job, i);
        if (job->tensors ? !secagg_tensor_is_valid(&job->tensors[i]) : !run_is_valid(run)) {
            return SECAGG_BAD_ARGUMENT;
        }
        job->size += run.word_bytes * run.count;
        if (job->size > MAX_VECTOR_BYTES) return SECAGG_BAD_ARGUMENT;
    }
    if (job->size && (!job->words || (worker == add_worker && !job->base))) {
        return SECAGG_BAD_ARGUMENT;
    }
    size_t least = divide_up(MIN_TASK_WORK, job->mask_count + 1);
    size_t share = job->size / (secagg_thread_count(options) * TASKS_PER_THREAD);
    job->task_bytes = divide_up(share > least ? share : least, BLOCK_BYTES) * BLOCK_BYTES;
    job->loops = secagg_select_kernel(options);
    atomic_store(&job->bad_tensor, SIZE_MAX);

    secagg_status status =
        secagg_run_tasks(options, worker, job, divide_up(job->size, job->task_bytes));
    if (status == SECAGG_OK && job->bad_tensor != SIZE_MAX) status = SECAGG_OUT_OF_RANGE;
    if (status != SECAGG_OK) secagg_wipe(job->words, job->size);
    return status;
}

secagg_status secagg_encode(const secagg_options *options, uint8_t *words, size_t *bad_tensor,
                            const uint8_t *base, const secagg_tensor *tensors, size_t tensor_count,
                            const secagg_mask *masks, size_t mask_count) {
    vector_job job = {.words = words, .base = base, .tensors = tensors, .run_count = tensor_count,
                      .masks = masks, .mask_count = mask_count};
    secagg_status status = run_job(options, mask_worker, &job);
    if (status == SECAGG_OUT_OF_RANGE && bad_tensor) *bad_tensor = job.bad_tensor;
    return status;
}

secagg_status secagg_apply_masks(const secagg_options *options, uint8_t *words, const uint8_t *base,
                                 const secagg_run *runs, size_t run_count, const secagg_mask *masks,
                                 size_t mask_count) {
    vector_job job = {.words = words, .base = base, .runs = runs, .run_count = run_count,
                      .masks = masks, .mask_count = mask_count};
    return run_job(options, mask_worker, &job);
}

secagg_status secagg_add(const secagg_options *options, uint8_t *total, const uint8_t *words,
                         const secagg_run *runs, size_t run_count) {
    vector_job job = {.words = total, .base = words, .runs = runs, .run_count = run_count};
    return run_job(options, add_worker, &job);
}
