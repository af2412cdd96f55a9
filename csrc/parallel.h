/* Threads that live for one call, so that nothing is left to repair after a fork. */
#ifndef SECAGG_PARALLEL_H
#define SECAGG_PARALLEL_H

#include <stdatomic.h>
#include <stdbool.h>

#include "secagg.h"

typedef struct {
    atomic_size_t next;
    size_t count;
} task_queue;

/* Takes tasks from `queue` until it is empty. `job` is shared by all workers. */
typedef secagg_status (*task_worker)(void *job, task_queue *queue);

static inline bool next_task(task_queue *queue, size_t *task) {
    *task = atomic_fetch_add(&queue->next, 1);
    return *task < queue->count;
}

static inline void raise_to(_Atomic uint64_t *greatest, uint64_t value) {
    uint64_t seen = atomic_load(greatest);
    while (value > seen && !atomic_compare_exchange_weak(greatest, &seen, value)) {}
}

unsigned secagg_thread_count(const secagg_options *options);

/* Runs `worker` on at most one thread per task, the caller's included. If a thread cannot start,
 * the others do its share. Returns a worker's failure, if any. */
secagg_status secagg_run_tasks(const secagg_options *options, task_worker worker, void *job,
                               size_t task_count);

/* The options for a job that has work for at most `threads`, however many tasks it is cut into. */
secagg_options secagg_at_most(const secagg_options *options, size_t threads);

#endif
