/* When memory, randomness or threads run out, a call says so and leaves nothing half done.
 * The linker sends the library's calls to the wrappers here. */
#include <errno.h>
#include <pthread.h>

#include "check.h"

static bool no_memory, no_aligned_memory, no_randomness, no_threads;

#define WRAP(type, name, parameters, arguments, failing, failure) \
    type __real_##name parameters;                                \
    type __wrap_##name parameters { return failing ? failure : __real_##name arguments; }
WRAP(void *, malloc, (size_t size), (size), no_memory, NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), no_memory, NULL)
#ifdef _WIN32
WRAP(long, BCryptGenRandom, (void *how, void *to, unsigned long size, unsigned long flags),
     (how, to, size, flags), no_randomness, -1)
/* This one is called through a pointer that the loader fills in. */
extern void *(*__real___imp__aligned_malloc)(size_t size, size_t to);
static void *aligned_or_none(size_t size, size_t to) {
    return no_aligned_memory ? NULL : __real___imp__aligned_malloc(size, to);
}
void *(*__wrap___imp__aligned_malloc)(size_t size, size_t to) = aligned_or_none;
#else
WRAP(void *, aligned_alloc, (size_t to, size_t size), (to, size), no_aligned_memory, NULL)
WRAP(long, getrandom, (void *to, size_t size, unsigned flags), (to, size, flags), no_randomness,
     (errno = EIO, -1))
#endif
WRAP(int, pthread_create,
     (pthread_t * id, const pthread_attr_t *how, void *(*run)(void *), void *on),
     (id, how, run, on), no_threads, EAGAIN)

/* The start of this block must have been wiped by the time that it is freed. */
enum { WIPED_BYTES = 8192 + SECAGG_KEY_BYTES };
static void *secret_block;
void __real_free(void *block);
void __wrap_free(void *block) {
    if (block && block == secret_block) {
        CHECK(all_zero(block, WIPED_BYTES));
        secret_block = NULL;
    }
    __real_free(block);
}

#define FAILS(call, status, output)             \
    do {                                        \
        memset(output, 1, sizeof output);       \
        CHECK((call) == status);                \
        CHECK(all_zero(output, sizeof output)); \
    } while (0)

int main(void) {
    static uint8_t words[1 << 20], expected[1 << 20], small[16];
    const uint8_t secret[8] = {7}, base[16] = {2};
    const secagg_mask mask = random_mask(0);
    const secagg_run run = {8, sizeof words / 8};
    const secagg_jl_modulus modulus = {secret, 8};
    const secagg_jl_keys keys = {secret, 1, 8, 64, 0};
    const secagg_options four = {4, 0};

    OK(secagg_apply_masks(&four, expected, NULL, &run, 1, &mask, 1));
    no_threads = true;
    OK(secagg_apply_masks(&four, words, NULL, &run, 1, &mask, 1));
    SAME(words, expected, sizeof words);

    static uint8_t lattice_secret[SECAGG_LATTICE_SECRET_BYTES], error_seed[SECAGG_KEY_BYTES];
    secagg_lattice_pad *pad, *no_pad;
    OK(secagg_lattice_open(&pad, lattice_secret, error_seed, error_seed));
    const secagg_change change = {{4, sizeof small / 4}, SECAGG_FLOAT32, base, NULL, 1, 0};
    secagg_noise noise;
    OK(secagg_prepare_noise(&noise, 16));

    const uint8_t tag_bytes = sizeof small, not_random = 0;
    const secagg_span span = {0, 0};
    secagg_sum_hash *hash, *other_hash;
    OK(secagg_sum_hash_open(&hash, mask.seed, &tag_bytes, 1));
    OK(secagg_sum_hash_open(&other_hash, mask.seed, &tag_bytes, 1));

    no_randomness = true;
    FAILS(secagg_sum_tags_write(small, hash, 0, 1, &not_random, NULL), SECAGG_SYSTEM_FAILURE, small);
    FAILS(secagg_encode_changes_and_hash(NULL, small, hash, NULL, &change, NULL, &span, 1, NULL, 0,
                                         0, NULL),
          SECAGG_SYSTEM_FAILURE, small);
    REFUSED(secagg_sum_tags_write(small, hash, 0, 1, &not_random, mask.seed));
    secret_block = hash;
    secagg_sum_hash_close(hash);
    CHECK(!secret_block);
    FAILS(secagg_encode_changes(NULL, small, NULL, &change, 1, &mask, 1, 0, NULL),
          SECAGG_SYSTEM_FAILURE, small);
    FAILS(secagg_add_noise(NULL, small, &change.run, &noise, 0, NULL), SECAGG_SYSTEM_FAILURE, small);
    uint8_t size[SECAGG_SIZE_BYTES], exact[4 * SECAGG_EXACT_WORD_BYTES];
    const secagg_extent extent = {SECAGG_FLOAT32, 1, 0, 1};
    const uint64_t weight = 1;
    FAILS(secagg_draw_sizes(size, NULL, &extent, 1, NULL), SECAGG_SYSTEM_FAILURE, size);
    FAILS(secagg_encode_exact_changes(NULL, exact, NULL, &change, &weight, 1, 3, NULL),
          SECAGG_SYSTEM_FAILURE, exact);
    FAILS(secagg_lattice_draw(lattice_secret, error_seed), SECAGG_SYSTEM_FAILURE, lattice_secret);
    FAILS(secagg_shamir_split(NULL, small, 2, secret, 8, 2), SECAGG_SYSTEM_FAILURE, small);
    FAILS(secagg_jl_draw_keys(small, 2, 8, 64), SECAGG_SYSTEM_FAILURE, small);

    no_memory = true;
    CHECK(secagg_sum_hash_open(&hash, mask.seed, &tag_bytes, 1) == SECAGG_NO_MEMORY);
    CHECK(!hash);
    FAILS(secagg_encode_changes_and_hash(NULL, small, other_hash, NULL, &change, NULL, &span, 1,
                                         NULL, 0, 0, mask.seed),
          SECAGG_NO_MEMORY, small);
    REFUSED(secagg_sum_tags_write(small, other_hash, 0, 1, &not_random, mask.seed));
    secagg_sum_hash_close(other_hash);
    FAILS(secagg_encode_changes(NULL, small, NULL, &change, 1, &mask, 1, 0, mask.seed),
          SECAGG_NO_MEMORY, small);
    const secagg_change halves = {{0, 4}, SECAGG_FLOAT16, base, NULL, 0, 0};
    FAILS(secagg_encode_exact_changes(NULL, exact, NULL, &halves, &weight, 1, 3, mask.seed),
          SECAGG_NO_MEMORY, exact);
    CHECK(secagg_largest_changes(NULL, &(double){0}, &change, 1) == SECAGG_NO_MEMORY);
    FAILS(secagg_apply_masks(NULL, words, words, &run, 1, &mask, 1), SECAGG_NO_MEMORY, words);
    FAILS(secagg_shamir_split(NULL, small, 2, secret, 8, 2), SECAGG_NO_MEMORY, small);

    no_memory = false, no_aligned_memory = true; /* GMP aborts if its own malloc fails */
    FAILS(secagg_jl_pads(NULL, small, 1, 0, &modulus, base, 1, &keys), SECAGG_NO_MEMORY, small);
    FAILS(secagg_lattice_add(NULL, small, small, sizeof small / 4, pad, 0), SECAGG_NO_MEMORY, small);
    CHECK(secagg_lattice_open(&no_pad, lattice_secret, error_seed, NULL) == SECAGG_NO_MEMORY);
    CHECK(!no_pad);
    secagg_lattice_close(pad);
}
