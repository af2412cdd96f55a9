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

unsigned secagg_thread_count(const secagg_options *options);

/* Runs `worker` on at most one thread per task, the caller's included. If a thread cannot start,
 * the others do its share. Returns a worker's failure, if any. */
secagg_status secagg_run_tasks(const secagg_options *options, task_worker worker, void *job,
                               size_t task_count);

#endif
