/* Calls from many threads and after a fork, and the small calls that describe the library. */
#include <pthread.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "check.h"

enum { VALUES = 150000, UPLOAD_BYTES = 8 * VALUES, CALLERS = 4 };

static float values[VALUES];
static secagg_mask mask;

typedef struct {
    secagg_options options;
    uint8_t words[UPLOAD_BYTES], tags[5 * SECAGG_TAG_BYTES];
} upload;

static void *protect(void *argument) {
    upload *own = argument;
    secagg_tensor tensor = {{{8, VALUES}, SECAGG_FLOAT32, 30}, values, .weight = 2, .summands = 3};
    OK(secagg_encode(&own->options, own->words, NULL, NULL, &tensor, 1, &mask, 1));
    OK(secagg_authenticate(&own->options, own->tags, own->words, UPLOAD_BYTES, mask.seed,
                           mask.seed));
    return NULL;
}

static upload uploads[CALLERS];

static void concurrent_callers_agree(void) {
    pthread_t callers[CALLERS];
    for (unsigned i = 0; i < CALLERS; i++) {
        uploads[i].options = (secagg_options){i + 1, i % 2};
        CHECK(pthread_create(&callers[i], NULL, protect, &uploads[i]) == 0);
    }
    for (size_t i = 0; i < CALLERS; i++) CHECK(pthread_join(callers[i], NULL) == 0);
    for (size_t i = 1; i < CALLERS; i++)
        SAME(uploads[i].tags, uploads[0].tags, sizeof uploads->tags);
}

static void randomness_fills_a_buffer_to_its_end(void) {
    enum { KEYS = 1000, KEY_BYTES = 32 };
    static uint8_t keys[KEYS][KEY_BYTES];
    OK(secagg_jl_draw_keys(keys[0], KEYS, KEY_BYTES, 8 * KEY_BYTES));
    for (size_t i = 0; i < KEYS; i++) {
        CHECK(!all_zero(keys[i], KEY_BYTES));
        CHECK(i == 0 || memcmp(keys[i], keys[0], KEY_BYTES) != 0);
    }
}

#ifndef _WIN32
static void a_child_works_and_has_its_own_randomness(void) {
    uint8_t ours[32], theirs[32];
    int channel[2], status;
    CHECK(pipe(channel) == 0);
    OK(secagg_jl_draw_keys(ours, 1, 32, 256));
    pid_t child = fork();
    CHECK(child >= 0);
    OK(secagg_jl_draw_keys(ours, 1, 32, 256));
    if (child == 0) {
        memset(uploads[2].tags, 0, sizeof uploads->tags);
        protect(&uploads[2]);
        SAME(uploads[2].tags, uploads[0].tags, sizeof uploads->tags);
        _exit(write(channel[1], ours, 32) != 32);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(read(channel[0], theirs, 32) == 32 && memcmp(ours, theirs, 32) != 0);
}
#endif

static void small_calls(void) {
    for (secagg_status status = SECAGG_OK; status <= SECAGG_SYSTEM_FAILURE; status++) {
        CHECK(strcmp(secagg_status_text(status), secagg_status_text(status + 1)) != 0);
    }
    CHECK(strcmp(secagg_version(), SECAGG_VERSION) == 0);
    const char *fastest = "portable";
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) fastest = "avx2";
#elif defined(__aarch64__)
    fastest = "neon";
#endif
    CHECK(strcmp(secagg_kernel_name(NULL), fastest) == 0);
    CHECK(strcmp(secagg_kernel_name(&(secagg_options){0, 1}), "portable") == 0);

    enum { LARGE = 5 << 20 };
    uint8_t *large = buffer(LARGE), middle = large[LARGE / 2] |= 1;
    secagg_advise_large(large, LARGE), secagg_advise_large(NULL, 0);
    CHECK(large[LARGE / 2] == middle);
    secagg_wipe(large, LARGE), secagg_wipe(NULL, 0);
    CHECK(all_zero(large, LARGE));
    release(large);
}

#ifdef __x86_64__
/* Some C libraries' fenv calls see only the x87 unit, so this looks at the vector unit itself. */
static void a_callers_modes_are_ignored_and_kept(void) {
    const unsigned usual = __builtin_ia32_stmxcsr(), flushing = usual | 0x8040;
    const float subnormal = 0x1p-149f;
    const secagg_change change = {{0, 1}, SECAGG_FLOAT32, &subnormal, NULL, 0, 0};
    double largest;
    __builtin_ia32_ldmxcsr(flushing);
    OK(secagg_largest_changes(NULL, &largest, &change, 1));
    CHECK(__builtin_ia32_stmxcsr() == flushing);
    __builtin_ia32_ldmxcsr(usual);
    CHECK(largest == 0x1p-149);
}
#endif

static void only_allowed_cpus_count(void) {
#if defined(_WIN32)
    CHECK(SetProcessAffinityMask(GetCurrentProcess(), (DWORD_PTR)1 << GetCurrentProcessorNumber()));
    CHECK(secagg_default_threads() == 1);
#elif defined(__linux__)
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && secagg_default_threads() == 1);
#else /* macOS cannot tie a process to a CPU */
    CHECK(secagg_default_threads() == sysconf(_SC_NPROCESSORS_ONLN));
#endif
}

int main(void) {
    for (size_t i = 0; i < VALUES; i++) values[i] = (float)i / 7;
    mask = random_mask(0);
    concurrent_callers_agree();
    randomness_fills_a_buffer_to_its_end();
#ifndef _WIN32
    a_child_works_and_has_its_own_randomness();
#endif
    small_calls();
#ifdef __x86_64__
    a_callers_modes_are_ignored_and_kept();
#endif
    only_allowed_cpus_count();
}
