/* Lattice pads: the AES streams behind each block, and the threads that share the blocks. */
#include "lattice.h"

#include <stdlib.h>

#include "float_modes.h"
#include "parallel.h"
#include "streams.h"

enum {
    SECRET_BITS = 111, /* so that 2^17 secrets add up within a word */
    WORD_BYTES = 4,
    AES_BYTES = 16,
    SCAN_RESIDUES = 64,
    BLOCKS_PER_TASK = 8 /* several times the 50 us that a thread takes to start */
};
#define MAX_WORDS ((uint64_t)1 << 60) /* keeps positions and sizes from wrapping */
_Static_assert(SECAGG_LATTICE_SECRET_BYTES == DEGREE * sizeof(uint128), "a word per coefficient");

struct secagg_lattice_pad {
    lattice_tables tables;
    uint8_t public_seed[SECAGG_KEY_BYTES], error_seed[SECAGG_KEY_BYTES];
    bool has_errors;
};

secagg_status secagg_lattice_draw(uint8_t secret[SECAGG_LATTICE_SECRET_BYTES],
                                  uint8_t error_seed[SECAGG_KEY_BYTES]) {
    if (!secret || !error_seed) return SECAGG_BAD_ARGUMENT;
    secagg_status status = secagg_random(secret, SECAGG_LATTICE_SECRET_BYTES);
    if (status == SECAGG_OK) status = secagg_random(error_seed, SECAGG_KEY_BYTES);
    for (uint8_t *at = secret; at < secret + SECAGG_LATTICE_SECRET_BYTES; at += sizeof(uint128)) {
        store128(at, load128(at) & (((uint128)1 << SECRET_BITS) - 1));
    }
    if (status != SECAGG_OK) {
        secagg_wipe(secret, SECAGG_LATTICE_SECRET_BYTES);
        secagg_wipe(error_seed, SECAGG_KEY_BYTES);
    }
    return status;
}

secagg_status secagg_lattice_open(secagg_lattice_pad **pad,
                                  const uint8_t secret[SECAGG_LATTICE_SECRET_BYTES],
                                  const uint8_t public_seed[SECAGG_KEY_BYTES],
                                  const uint8_t error_seed[SECAGG_KEY_BYTES]) {
    if (!pad || !secret || !public_seed) return SECAGG_BAD_ARGUMENT;
    secagg_lattice_pad *made = *pad = allocate_aligned(_Alignof(secagg_lattice_pad), sizeof *made);
    if (!made) return SECAGG_NO_MEMORY;
    secagg_lattice_tables(&made->tables, secret);
    memcpy(made->public_seed, public_seed, SECAGG_KEY_BYTES);
    made->has_errors = error_seed != NULL;
    if (error_seed) memcpy(made->error_seed, error_seed, SECAGG_KEY_BYTES);
    return SECAGG_OK;
}

void secagg_lattice_close(secagg_lattice_pad *pad) {
    if (pad) secagg_wipe(pad, sizeof *pad);
    free_aligned(pad);
}

/* Reads the start of a block's stream, and leaves `stream` just after it. The block's number is
 * the high half of the counter, so no two blocks' streams overlap. */
static secagg_status read_block(keystream *stream, uint8_t *to, size_t size, uint64_t number) {
    const uint128 start = ((uint128)number << 64) * AES_BYTES;
    secagg_status status = SECAGG_OK;
    for (size_t at = 0; status == SECAGG_OK && at < size; at += BLOCK_BYTES) {
        const size_t part = smaller(size - at, BLOCK_BYTES);
        status = secagg_keystream_read(stream, to + at, part, start + at);
    }
    return status;
}

/* A residue of q or more has a large top third. Looking at every third, as a signed number,
 * lets any compiler's baseline take eight at a time. */
static bool may_reach_q(const uint8_t *residues) {
    int16_t greatest = INT16_MIN;
    _Pragma("GCC unroll 8") for (size_t at = 0; at < SCAN_RESIDUES * RESIDUE_BYTES; at += 2) {
        const int16_t third = (int16_t)(load16(residues + at) + INT16_MIN);
        greatest = third > greatest ? third : greatest;
    }
    return greatest >= Q_HIGH + INT16_MIN;
}

/* About two residues in a block are q or more. Each is replaced by the stream's next one that is
 * not, so a is exactly uniform. It is public, and timing may depend on it. */
static secagg_status expand_a(keystream *stream, uint8_t *a, uint64_t number) {
    secagg_status status = read_block(stream, a, DEGREE * RESIDUE_BYTES, number);
    for (size_t first = 0; status == SECAGG_OK && first < DEGREE; first += SCAN_RESIDUES) {
        if (!may_reach_q(a + RESIDUE_BYTES * first)) continue;
        for (size_t i = first; i < first + SCAN_RESIDUES; i++) {
            uint8_t *residue = a + RESIDUE_BYTES * i;
            while (status == SECAGG_OK && load_residue(residue) >= Q) {
                status = secagg_keystream_read(stream, residue, RESIDUE_BYTES, stream->position);
            }
        }
    }
    return status;
}

static void run_kernel(const kernel *loops, lattice_block *block, const lattice_tables *tables) {
#ifdef __x86_64__
    if (loops == &secagg_avx2_kernel) {
        const float_modes modes = use_default_modes();
        secagg_lattice_avx2(block, tables);
        restore_modes(modes);
        return;
    }
#endif
#ifdef __aarch64__
    if (loops == &secagg_neon_kernel) {
        secagg_lattice_neon(block, tables);
        return;
    }
#endif
    (void)loops;
    secagg_lattice_portable(block, tables);
}

typedef struct {
    const kernel *loops;
    uint8_t *words;
    const uint8_t *base;
    const secagg_lattice_pad *pad;
    uint64_t first, end;             /* in words of the pad */
    uint64_t first_block, end_block; /* the blocks that those touch */
} pad_job;

/* Adds a node's pad to the block's part of the window, or subtracts the aggregator's. */
static void combine(const pad_job *job, const lattice_block *block, uint64_t number) {
    const uint64_t start = number == job->first_block ? job->first : number * DEGREE;
    const secagg_run run = {WORD_BYTES, smaller(job->end, (number + 1) * DEGREE) - start};
    const size_t at = WORD_BYTES * (start - job->first);
    uint8_t *words = job->words + at;
    if (!job->base) memset(words, 0, WORD_BYTES * run.count);
    job->loops->add(words, job->base ? job->base + at : words,
                    (const uint8_t *)(block->pad + start % DEGREE), run, !job->pad->has_errors);
}

static secagg_status make_blocks(const pad_job *job, task_queue *queue, lattice_block *block,
                                 keystream *public_stream, keystream *error_stream) {
    memset(block->a + DEGREE * RESIDUE_BYTES, 0, READ_AHEAD);
    /* With half of its bits set, an error is 0. */
    if (!job->pad->has_errors) memset(block->error_bits, 0x0f, sizeof block->error_bits);
    for (size_t task; next_task(queue, &task);) {
        const uint64_t first = job->first_block + task * BLOCKS_PER_TASK;
        const uint64_t end = smaller(first + BLOCKS_PER_TASK, job->end_block);
        for (uint64_t number = first; number < end; number++) {
            secagg_status status = expand_a(public_stream, block->a, number);
            if (status == SECAGG_OK && job->pad->has_errors) {
                status = read_block(error_stream, block->error_bits, DEGREE * ERROR_BYTES, number);
            }
            if (status != SECAGG_OK) return status;
            run_kernel(job->loops, block, &job->pad->tables);
            combine(job, block, number);
        }
    }
    return SECAGG_OK;
}

static secagg_status pad_worker(void *argument, task_queue *queue) {
    const pad_job *job = argument;
    lattice_block *block = allocate_aligned(_Alignof(lattice_block), sizeof *block);
    if (!block) return SECAGG_NO_MEMORY;
    keystream public_stream = {0}, error_stream = {0};
    secagg_status status = secagg_keystream_open(&public_stream, job->pad->public_seed);
    if (status == SECAGG_OK && job->pad->has_errors) {
        status = secagg_keystream_open(&error_stream, job->pad->error_seed);
    }
    if (status == SECAGG_OK) status = make_blocks(job, queue, block, &public_stream, &error_stream);
    secagg_keystream_close(&public_stream);
    secagg_keystream_close(&error_stream);
    secagg_wipe(block, sizeof *block);
    free_aligned(block);
    return status;
}

static secagg_status apply(const secagg_options *options, uint8_t *words, const uint8_t *base,
                           size_t count, const secagg_lattice_pad *pad, uint64_t first) {
    if (count > MAX_WORDS || first > MAX_WORDS || (count && !words)) return SECAGG_BAD_ARGUMENT;
    if (!count) return SECAGG_OK;
    pad_job job = {.loops = secagg_select_kernel(options), .words = words, .base = base,
                   .pad = pad, .first = first, .end = first + count, .first_block = first / DEGREE,
                   .end_block = divide_up(first + count, DEGREE)};
    const size_t tasks = divide_up(job.end_block - job.first_block, BLOCKS_PER_TASK);
    secagg_status status = secagg_run_tasks(options, pad_worker, &job, tasks);
    if (status != SECAGG_OK) secagg_wipe(words, WORD_BYTES * count);
    return status;
}

secagg_status secagg_lattice_add(const secagg_options *options, uint8_t *words, const uint8_t *base,
                                 size_t count, const secagg_lattice_pad *pad, uint64_t first) {
    if (!pad || !pad->has_errors) return SECAGG_BAD_ARGUMENT;
    return apply(options, words, base, count, pad, first);
}

secagg_status secagg_lattice_remove(const secagg_options *options, uint8_t *words,
                                    const uint8_t *base, size_t count,
                                    const secagg_lattice_pad *pad, uint64_t first) {
    if (!pad || pad->has_errors) return SECAGG_BAD_ARGUMENT;
    return apply(options, words, base, count, pad, first);
}
