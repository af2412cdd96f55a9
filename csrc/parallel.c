#include "parallel.h"

#include <pthread.h> /* on Windows, mingw-w64's */
#ifdef _WIN32
#include <windows.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

typedef struct {
    task_worker worker;
    void *job;
    task_queue queue;
    atomic_int status;
} crew;

static void *work(void *argument) {
    crew *shared = argument;
    secagg_status status = shared->worker(shared->job, &shared->queue);
    if (status != SECAGG_OK) atomic_store(&shared->status, (int)status);
    return NULL;
}

static unsigned within_limits(int64_t threads) {
    return threads < 1 ? 1 : threads > SECAGG_MAX_THREADS ? SECAGG_MAX_THREADS : (unsigned)threads;
}

#ifdef _WIN32
static int64_t usable_cpus(void) {
    /* The mask is empty if the process spans several groups of up to 64 CPUs. */
    DWORD_PTR allowed, all;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed) {
        return __builtin_popcountll(allowed);
    }
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
#else
static int64_t usable_cpus(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}
#endif

unsigned secagg_default_threads(void) { return within_limits(usable_cpus()); }

unsigned secagg_thread_count(const secagg_options *options) {
    return options && options->threads ? within_limits(options->threads) : secagg_default_threads();
}

secagg_status secagg_run_tasks(const secagg_options *options, task_worker worker, void *job,
                               size_t task_count) {
    if (task_count == 0) return SECAGG_OK;
    size_t threads = task_count == 1 ? 1 : secagg_thread_count(options);
    if (threads > task_count) threads = task_count;

    crew shared = {worker, job, {0, task_count}, SECAGG_OK};
    pthread_t helpers[SECAGG_MAX_THREADS];
    size_t started = 0;
    while (started + 1 < threads && pthread_create(&helpers[started], NULL, work, &shared) == 0) {
        started++;
    }
    work(&shared);
    while (started) pthread_join(helpers[--started], NULL);
    return (secagg_status)atomic_load(&shared.status);
}

secagg_options secagg_at_most(const secagg_options *options, size_t threads) {
    const unsigned allowed = threads > 1 ? secagg_thread_count(options) : 1;
    return (secagg_options){threads > 1 && threads < allowed ? (unsigned)threads : allowed,
                            options && options->portable};
}
