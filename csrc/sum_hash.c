/* h = sum over blocks of (the block's factor) * (sum over places of the place's factor * word).
 *
 * The inner sum is the only work per word, and needs no cipher. Everything is an exact integer, so
 * threads and windows may add their shares in any order. Parts have the same place factors, which
 * is safe as each part's pads hide its hash entirely. */
#include "sum_hash.h"

#include <stdlib.h>

#include "formats.h"
#include "parallel.h"

/* A thread takes about 50 us to start, in which one hashes about this many bytes. */
enum { TASK_BYTES = 1 << 19 };

#define FACTOR_MASK (((uint64_t)1 << HASH_FACTOR_BITS) - 1)

secagg_status secagg_reader_open(draw_reader *reader, const uint8_t key[SECAGG_KEY_BYTES]) {
    reader->start = reader->end = 0;
    return secagg_keystream_open(&reader->stream, key);
}

void secagg_reader_close(draw_reader *reader) {
    secagg_keystream_close(&reader->stream);
    secagg_wipe(reader, sizeof *reader);
}

secagg_status secagg_reader_draw(draw_reader *reader, void *to, size_t size, uint64_t section,
                                 uint64_t number) {
    const uint128 position = section_start(section) + (uint128)number * size;
    if (position < reader->start || position + size > reader->end) {
        secagg_status status =
            secagg_keystream_read(&reader->stream, reader->bytes, sizeof reader->bytes, position);
        if (status != SECAGG_OK) return status;
        reader->start = position;
        reader->end = position + sizeof reader->bytes;
    }
    memcpy(to, reader->bytes + (size_t)(position - reader->start), size);
    return SECAGG_OK;
}

static secagg_status draw_places(secagg_sum_hash *hash) {
    _Static_assert(sizeof hash->places <= BLOCK_BYTES, "one read gives all the places");
    keystream stream;
    secagg_status status = secagg_keystream_open(&stream, hash->key);
    if (status == SECAGG_OK) {
        status = secagg_keystream_read(&stream, (uint8_t *)hash->places, sizeof hash->places,
                                       section_start(PLACE_SECTION));
    }
    secagg_keystream_close(&stream);
    for (size_t i = 0; i < HASH_BLOCK_WORDS; i++) hash->places[i] &= FACTOR_MASK;
    return status;
}

static size_t hash_size(size_t part_count) {
    return sizeof(secagg_sum_hash) + part_count * sizeof(hashed_part);
}

secagg_status secagg_sum_hash_open(secagg_sum_hash **hash, const uint8_t key[SECAGG_KEY_BYTES],
                                   const uint8_t *tag_bytes, size_t part_count) {
    if (!hash || !key || part_count > UINT32_MAX || (part_count && !tag_bytes)) {
        return SECAGG_BAD_ARGUMENT;
    }
    for (size_t i = 0; i < part_count; i++) {
        if (tag_bytes[i] != SECAGG_NARROW_TAG_BYTES && tag_bytes[i] != SECAGG_WIDE_TAG_BYTES) {
            return SECAGG_BAD_ARGUMENT;
        }
    }
    *hash = NULL;
    secagg_sum_hash *opened = calloc(1, hash_size(part_count));
    if (!opened || pthread_mutex_init(&opened->lock, NULL) != 0) {
        free(opened);
        return SECAGG_NO_MEMORY;
    }
    memcpy(opened->key, key, SECAGG_KEY_BYTES);
    opened->part_count = part_count;
    for (size_t i = 0; i < part_count; i++) opened->parts[i].tag_bytes = tag_bytes[i];

    secagg_status status = draw_places(opened);
    if (status == SECAGG_OK) {
        *hash = opened;
    } else {
        secagg_sum_hash_close(opened);
    }
    return status;
}

void secagg_sum_hash_close(secagg_sum_hash *hash) {
    if (!hash) return;
    pthread_mutex_destroy(&hash->lock);
    secagg_wipe(hash, hash_size(hash->part_count));
    free(hash);
}

bool secagg_span_is_valid(const secagg_sum_hash *hash, secagg_span span, secagg_run run) {
    if (hash->incomplete || span.part >= hash->part_count) return false;
    if (!run_is_valid(run) || span.first > UINT64_MAX - run.count) return false;
    /* If a word could hold its part's prime, a forger could add the prime to it unseen. */
    const size_t width = run.word_bytes;
    if (hash->parts[span.part].tag_bytes == SECAGG_NARROW_TAG_BYTES) return width <= 4;
    return width <= 16 || width == HASH_UNSIGNED_WORD_BYTES;
}

secagg_status secagg_hasher_open(hasher *own, secagg_sum_hash *hash) {
    *own = (hasher){.hash = hash};
    return secagg_reader_open(&own->blocks, hash->key);
}

static void hand_in(hasher *own) {
    mp_limb_t *total = own->hash->parts[own->part].total;
    pthread_mutex_lock(&own->hash->lock);
    mpn_add_n(total, total, own->total, TOTAL_LIMBS);
    pthread_mutex_unlock(&own->hash->lock);
    mpn_zero(own->total, TOTAL_LIMBS);
}

void secagg_hasher_close(hasher *own) {
    if (!own->hash) return;
    hand_in(own);
    secagg_reader_close(&own->blocks);
    secagg_wipe(own, sizeof *own);
}

/* Adds the block's factor times `sum` times 256^shift_bytes to the total. */
static void add_term(hasher *own, int128 sum, size_t shift_bytes) {
    const uint64_t sign = (uint64_t)(sum >> 127);
    for (size_t i = 0; i < TOTAL_LIMBS; i++) own->term[i] = sign;
    memset(own->term, 0, shift_bytes);
    store128((uint8_t *)own->term + shift_bytes, (uint128)sum);
    mpn_addmul_1(own->total, own->term, TOTAL_LIMBS, own->block_factor & FACTOR_MASK);
}

secagg_status secagg_hasher_add(const kernel *loops, hasher *own, secagg_span span,
                                const uint8_t *words, secagg_run run) {
    if (span.part != own->part) {
        hand_in(own);
        own->part = span.part;
    }
    for (size_t done = 0, count; done < run.count; done += count) {
        const uint64_t block = (span.first + done) / HASH_BLOCK_WORDS;
        const size_t place = (span.first + done) % HASH_BLOCK_WORDS;
        count = smaller(run.count - done, HASH_BLOCK_WORDS - place);
        secagg_status status =
            secagg_reader_draw(&own->blocks, &own->block_factor, sizeof own->block_factor,
                               block_section(span.part), block);
        if (status != SECAGG_OK) return status;

        const uint8_t *start = words + done * run.word_bytes;
        const secagg_run within_block = {run.word_bytes, count};
        for (size_t at = 0; at < run.word_bytes; at += HASH_DIGIT_BYTES) {
            add_term(own, loops->weigh(start, within_block, at, own->hash->places + place), at);
        }
    }
    return SECAGG_OK;
}

typedef struct {
    const kernel *loops;
    secagg_sum_hash *hash;
    secagg_span span;
    const uint8_t *words;
    secagg_run run;
} hash_job;

static secagg_status hash_worker(void *argument, task_queue *queue) {
    const hash_job *job = argument;
    const size_t width = job->run.word_bytes, task_words = TASK_BYTES / width;
    hasher own;
    secagg_status status = secagg_hasher_open(&own, job->hash);
    for (size_t task; status == SECAGG_OK && next_task(queue, &task);) {
        const size_t first = task * task_words;
        const secagg_span span = {job->span.part, job->span.first + first};
        const secagg_run run = {width, smaller(task_words, job->run.count - first)};
        status = secagg_hasher_add(job->loops, &own, span, job->words + first * width, run);
    }
    secagg_hasher_close(&own);
    return status;
}

secagg_status secagg_sum_hash_add(const secagg_options *options, secagg_sum_hash *hash,
                                  const secagg_span *span, const uint8_t *words,
                                  const secagg_run *run) {
    if (!hash || !span || !run || !secagg_span_is_valid(hash, *span, *run)) {
        return SECAGG_BAD_ARGUMENT;
    }
    if (run->count && !words) return SECAGG_BAD_ARGUMENT;
    hash_job job = {secagg_select_kernel(options), hash, *span, words, *run};
    const size_t tasks = divide_up(run->word_bytes * run->count, TASK_BYTES);
    secagg_status status = secagg_run_tasks(options, hash_worker, &job, tasks);
    if (status != SECAGG_OK) hash->incomplete = true;
    return status;
}
