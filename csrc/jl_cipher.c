/* The short steps of Joye-Libert: encryption and decryption given the pads, and the product.
 * A pad is a pair times R, so its Montgomery product with a plain pair is plain. */
#include "jl_ring.h"
#include "parallel.h"

enum { TASK_CIPHERTEXTS = 128 };

typedef struct {
    jl_ring ring;
    jl_whole pad, pair;
} workspace;

typedef struct cipher_job cipher_job;
typedef secagg_status (*range_step)(const cipher_job *job, workspace *own, size_t at, size_t end);

struct cipher_job {
    jl_ring ring;
    range_step step;
    size_t count;
    uint8_t *output;
    const uint8_t *input, *pads;
};

static secagg_status take_ranges(void *shared, task_queue *queue) {
    const cipher_job *job = shared;
    workspace own = {.ring = job->ring};
    secagg_status status = SECAGG_OK;
    for (size_t task; status == SECAGG_OK && next_task(queue, &task);) {
        size_t at = task * TASK_CIPHERTEXTS;
        status = job->step(job, &own, at, smaller(at + TASK_CIPHERTEXTS, job->count));
    }
    secagg_wipe(&own, sizeof own);
    return status;
}

static secagg_status run(const secagg_options *options, cipher_job *job,
                         const secagg_jl_modulus *modulus, range_step step) {
    if (!secagg_jl_ring_init(&job->ring, modulus)) return SECAGG_BAD_ARGUMENT;
    if (job->count && (!job->output || !job->input)) return SECAGG_BAD_ARGUMENT;
    job->step = step;
    return secagg_run_tasks(options, take_ranges, job, divide_up(job->count, TASK_CIPHERTEXTS));
}

static secagg_status encrypt_range(const cipher_job *job, workspace *own, size_t at, size_t end) {
    jl_ring *ring = &own->ring;
    mpn_zero(own->pair, ring->n);
    own->pair[0] = 1;
    for (; at < end; at++) {
        uint8_t *slot = job->output + at * ring->whole_bytes;
        memcpy(own->pad, slot, ring->whole_bytes);
        memcpy(own->pair + ring->n, job->input + at * ring->half_bytes, ring->half_bytes);
        secagg_jl_ring_multiply(ring, own->pad, own->pad, own->pair);
        secagg_jl_ring_join(ring, slot, own->pad);
        DECLASSIFY(slot, ring->whole_bytes);
    }
    return SECAGG_OK;
}

secagg_status secagg_jl_encrypt(const secagg_options *options, uint8_t *pads,
                                const secagg_jl_modulus *modulus, const uint8_t *plaintexts,
                                size_t count) {
    cipher_job job = {.count = count, .output = pads, .input = plaintexts};
    return run(options, &job, modulus, encrypt_range);
}

static secagg_status check_range(const cipher_job *job, workspace *own, size_t at, size_t end) {
    const uint8_t *ciphertexts = job->input + at * own->ring.whole_bytes;
    bool in_group = secagg_jl_ring_all_units(&own->ring, ciphertexts, end - at);
    return in_group ? SECAGG_OK : SECAGG_OUT_OF_RANGE;
}

static secagg_status multiply_range(const cipher_job *job, workspace *own, size_t at, size_t end) {
    const jl_ring *ring = &own->ring;
    jl_whole left, right, remainder = {0};
    mp_limb_t product[4 * JL_MAX_LIMBS], unused[2 * JL_MAX_LIMBS + 2];
    for (; at < end; at++) {
        uint8_t *slot = job->output + at * ring->whole_bytes;
        memcpy(left, slot, ring->whole_bytes);
        memcpy(right, job->input + at * ring->whole_bytes, ring->whole_bytes);
        mpn_mul_n(product, left, right, 2 * ring->n);
        mpn_tdiv_qr(unused, remainder, 0, product, 4 * ring->n, ring->square, ring->square_n);
        memcpy(slot, remainder, ring->whole_bytes);
    }
    return SECAGG_OK;
}

secagg_status secagg_jl_multiply(const secagg_options *options, uint8_t *total,
                                 const secagg_jl_modulus *modulus, const uint8_t *ciphertexts,
                                 size_t count) {
    cipher_job job = {.count = count, .output = total, .input = ciphertexts};
    secagg_status status = run(options, &job, modulus, check_range);
    return status == SECAGG_OK ? run(options, &job, modulus, multiply_range) : status;
}

static secagg_status decrypt_range(const cipher_job *job, workspace *own, size_t at, size_t end) {
    jl_ring *ring = &own->ring;
    mp_limb_t difference = 0; /* of each a from 1 */
    for (; at < end; at++) {
        if (!secagg_jl_ring_split(ring, own->pair, job->input + at * ring->whole_bytes)) {
            return SECAGG_NOT_AUTHENTIC;
        }
        memcpy(own->pad, job->pads + at * ring->whole_bytes, ring->whole_bytes);
        secagg_jl_ring_multiply(ring, own->pair, own->pair, own->pad);
        for (mp_size_t i = 0; i < ring->n; i++) difference |= own->pair[i] ^ (mp_limb_t)(i == 0);
        memcpy(job->output + at * ring->half_bytes, own->pair + ring->n, ring->half_bytes);
    }
    uint64_t failed = mask_if(difference != 0);
    DECLASSIFY(&failed, sizeof failed);
    return failed ? SECAGG_NOT_AUTHENTIC : SECAGG_OK;
}

secagg_status secagg_jl_decrypt(const secagg_options *options, uint8_t *plaintexts,
                                const secagg_jl_modulus *modulus, const uint8_t *pads,
                                const uint8_t *ciphertexts, size_t count) {
    if (count && !pads) return SECAGG_BAD_ARGUMENT;
    cipher_job job = {.count = count, .output = plaintexts, .input = ciphertexts, .pads = pads};
    secagg_status status = run(options, &job, modulus, decrypt_range);
    if (status == SECAGG_NOT_AUTHENTIC) secagg_wipe(plaintexts, count * job.ring.half_bytes);
    return status;
}
