/* Raises public bases to secret keys with a fixed-base comb (Lim and Lee, 1994).
 *
 * A key is cut into TEETH * tables rows of `span` bits. Entry d of table t is the product of
 * base^(2^(row * span)) over the rows tooth * tables + t whose tooth is a set bit of d. The
 * squarings that make those powers are paid once for all the keys that share the base. */
#include <stdlib.h>

#include "jl_ring.h"
#include "parallel.h"

enum { TEETH = 6, ENTRIES = 1 << TEETH, MAX_TABLES = 32, MAX_BATCH = 128 };

typedef mp_limb_t lanes __attribute__((vector_size(16), may_alias));
enum { CHUNK_LANES = 8, CHUNK_LIMBS = CHUNK_LANES * sizeof(lanes) / sizeof(mp_limb_t) };

typedef struct {
    jl_ring ring;
    uint8_t *pads;
    size_t first, count;
    const uint8_t *bases;
    const secagg_jl_keys *keys;
    size_t batch; /* pads per task */
    size_t tables, span;
    size_t stride; /* limbs from one pair to the next: whole chunks */
} pad_job;

/* One thread's memory. Every pair in it carries a factor R. */
typedef struct {
    jl_ring ring;
    const pad_job *job;
    mp_limb_t *entries, *powers, *selected;
} comb;

static mp_limb_t *entry(const comb *self, size_t table, size_t digit) {
    return self->entries + (table * ENTRIES + digit) * self->job->stride;
}

static void invert(const jl_ring *ring, mp_limb_t *unit) {
    mpz_t inverse, number, square;
    mpz_init(inverse);
    mpz_invert(inverse, mpz_roinit_n(number, unit, 2 * ring->n),
               mpz_roinit_n(square, ring->square, ring->square_n));
    for (mp_size_t i = 0; i < 2 * ring->n; i++) unit[i] = mpz_getlimbn(inverse, i);
    mpz_clear(inverse);
}

static void build_tables(comb *self, const uint8_t *base) {
    jl_ring *ring = &self->ring;
    const pad_job *job = self->job;
    jl_whole power, one = {1};
    memcpy(power, base, ring->whole_bytes);
    if (job->keys->negate) invert(ring, power);
    secagg_jl_ring_split(ring, power, power);
    secagg_jl_ring_multiply(ring, power, power, ring->r_squared);
    secagg_jl_ring_multiply(ring, one, one, ring->r_squared);

    for (size_t row = 0; row < TEETH * job->tables; row++) {
        size_t table = row % job->tables, bit = (size_t)1 << (row / job->tables);
        for (size_t i = 0; row && i < job->span; i++) secagg_jl_ring_square(ring, power, power);
        memcpy(entry(self, table, 0), one, ring->whole_bytes);
        memcpy(entry(self, table, bit), power, ring->whole_bytes);
        for (size_t digit = 1; digit < bit; digit++) {
            secagg_jl_ring_multiply(ring, entry(self, table, bit + digit),
                                    entry(self, table, digit), power);
        }
    }
}

static uint64_t key_digit(const pad_job *job, const uint8_t *key, size_t table, size_t column) {
    uint64_t digit = 0;
    for (size_t tooth = 0; tooth < TEETH; tooth++) {
        size_t bit = (tooth * job->tables + table) * job->span + column;
        if (bit < job->keys->key_bits) digit |= (uint64_t)(key[bit / 8] >> bit % 8 & 1) << tooth;
    }
    return digit;
}

/* Reads the whole table, whatever the digit. Unlike mpn_sec_tabselect, it keeps its result in
 * vector registers. */
static void select_entry(const comb *self, size_t table, uint64_t digit) {
    for (size_t at = 0; at < self->job->stride; at += CHUNK_LIMBS) {
        lanes chosen[CHUNK_LANES] = {{0}};
        for (uint64_t candidate = 0; candidate < ENTRIES; candidate++) {
            const lanes *from = (const lanes *)(entry(self, table, candidate) + at);
            mp_limb_t mask = mask_if(candidate == digit);
#pragma GCC unroll 8
            for (size_t i = 0; i < CHUNK_LANES; i++) chosen[i] |= from[i] & mask;
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < CHUNK_LANES; i++) ((lanes *)(self->selected + at))[i] = chosen[i];
    }
}

/* The keys are the inner loop, so that one table stays in the cache while they all read it. */
static void raise_to_keys(comb *self, uint8_t *pads, const uint8_t *keys, size_t count) {
    jl_ring *ring = &self->ring;
    const pad_job *job = self->job;
    for (size_t i = 0; i < count; i++) {
        memcpy(self->powers + i * job->stride, entry(self, 0, 0), ring->whole_bytes);
    }
    for (size_t column = job->span; column--;) {
        for (size_t table = 0; table < job->tables; table++) {
            for (size_t i = 0; i < count; i++) {
                mp_limb_t *power = self->powers + i * job->stride;
                const uint8_t *key = keys + i * job->keys->key_bytes;
                if (table == 0) secagg_jl_ring_square(ring, power, power);
                select_entry(self, table, key_digit(job, key, table, column));
                secagg_jl_ring_multiply(ring, power, power, self->selected);
            }
        }
    }
    for (size_t i = 0; i < count; i++) {
        memcpy(pads + i * ring->whole_bytes, self->powers + i * job->stride, ring->whole_bytes);
    }
}

static secagg_status make_pads(void *shared, task_queue *queue) {
    const pad_job *job = shared;
    const secagg_jl_keys *keys = job->keys;
    size_t whole_bytes = job->ring.whole_bytes, pair_bytes = job->stride * sizeof(mp_limb_t);
    size_t table_bytes = job->tables * ENTRIES * pair_bytes;
    size_t secret_bytes = (job->batch + 1) * pair_bytes;
    mp_limb_t *memory = allocate_aligned(64, table_bytes + secret_bytes);
    if (!memory) return SECAGG_NO_MEMORY;
    memset(memory, 0, table_bytes);
    mp_limb_t *secrets = memory + table_bytes / sizeof(mp_limb_t);
    comb self = {job->ring, job, memory, secrets + job->stride, secrets};

    for (size_t task; next_task(queue, &task);) {
        size_t at = task * job->batch, end = smaller(at + job->batch, job->count);
        while (at < end) {
            size_t base = (job->first + at) / keys->count, key = (job->first + at) % keys->count;
            size_t count = smaller(end - at, keys->count - key);
            build_tables(&self, job->bases + base * whole_bytes);
            raise_to_keys(&self, job->pads + at * whole_bytes, keys->bytes + key * keys->key_bytes,
                          count);
            at += count;
        }
    }
    secagg_wipe(secrets, secret_bytes);
    secagg_wipe(&self, sizeof self);
    free_aligned(memory);
    return SECAGG_OK;
}

/* Doubling t tables costs about ENTRIES * t products, and saves each key after the first
 * key_bits / (2t * TEETH) squarings, at 2/3 of a product each. */
static size_t table_count(size_t key_count, size_t key_bits) {
    size_t tables = 1;
    while (tables < MAX_TABLES &&
           3 * TEETH * ENTRIES * tables * tables < (key_count - 1) * key_bits) {
        tables *= 2;
    }
    return tables;
}

secagg_status secagg_jl_pads(const secagg_options *options, uint8_t *pads, size_t count,
                             size_t first, const secagg_jl_modulus *modulus, const uint8_t *bases,
                             size_t base_count, const secagg_jl_keys *keys) {
    pad_job job = {.pads = pads, .first = first, .count = count, .bases = bases, .keys = keys};
    if (!secagg_jl_ring_init(&job.ring, modulus) || !keys) return SECAGG_BAD_ARGUMENT;
    if (count == 0) return SECAGG_OK;
    if (!pads || !bases || !keys->bytes || !keys->count || first > SIZE_MAX - count ||
        divide_up(keys->key_bits, 8) > keys->key_bytes) {
        return SECAGG_BAD_ARGUMENT;
    }
    size_t first_base = first / keys->count, end_base = divide_up(first + count, keys->count);
    if (end_base > base_count ||
        !secagg_jl_ring_all_units(&job.ring, bases + first_base * job.ring.whole_bytes,
                                  end_base - first_base)) {
        return SECAGG_BAD_ARGUMENT;
    }
    /* Threads that share a base each build its tables: waiting for one builder is no quicker. */
    job.batch = smaller(smaller(keys->count, MAX_BATCH),
                        divide_up(count, secagg_thread_count(options)));
    job.tables = table_count(job.batch, keys->key_bits);
    job.span = divide_up(keys->key_bits, TEETH * job.tables);
    job.stride = divide_up(2 * (size_t)job.ring.n, CHUNK_LIMBS) * CHUNK_LIMBS;

    secagg_status status = secagg_run_tasks(options, make_pads, &job, divide_up(count, job.batch));
    if (status != SECAGG_OK) secagg_wipe(pads, count * job.ring.whole_bytes);
    return status;
}
