/* From a part's hash to a node's tag, and the check of a sum of tags.
 *
 * A pad is uniform and serves once, so tags show nothing of the hash's factors. A forger must then
 * guess the hash of its change to the words. That is a polynomial of degree 2 in the factors, and
 * is not constant modulo the prime, as no word can change by as much as the prime. Each factor
 * takes 2^60 values that differ modulo either prime, so by the Schwartz-Zippel lemma a guess is
 * right with a chance of at most 2 / 2^60. */
#include "exact.h"
#include "sum_hash.h"

enum { MAX_TAG_LIMBS = SECAGG_WIDE_TAG_BYTES / 8, SCRATCH_LIMBS = 8 * TOTAL_LIMBS };

/* The draw that becomes k. As k is under 2^119, its bias is under 2^-137. */
enum { MULTIPLE_LIMBS = 4 };

/* A number whose top limb is not zero, as GMP wants of a divisor. */
typedef struct {
    mp_size_t size;
    mp_limb_t limbs[MAX_TAG_LIMBS + 1];
} divisor;

#define ONES UINT64_MAX
static const divisor narrow_prime = {1, {ONES >> 3}};
static const divisor wide_prime = {9, {ONES, ONES, ONES, ONES, ONES, ONES, ONES, ONES, 0x1ff}};

static const divisor *prime_of(const hashed_part *part) {
    return part->tag_bytes == SECAGG_NARROW_TAG_BYTES ? &narrow_prime : &wide_prime;
}

/* Every secret number of a call, so that one wipe covers them. */
typedef struct {
    mp_limb_t sum[TOTAL_LIMBS], term[TOTAL_LIMBS], gmp[SCRATCH_LIMBS];
    struct {
        mp_limb_t multiple[MULTIPLE_LIMBS], random_tag[MAX_TAG_LIMBS];
    } drawn;
} tag_scratch;

/* GMP says how much scratch it needs only at run time. */
static bool scratch_is_enough(void) {
    return mpn_sec_div_r_itch(TOTAL_LIMBS, MAX_TAG_LIMBS) <= SCRATCH_LIMBS;
}

/* Replaces `number` by its remainder, in constant time. */
static void reduce(tag_scratch *own, mp_limb_t *number, mp_size_t size, const divisor *modulus) {
    mpn_sec_div_r(number, size, modulus->limbs, modulus->size, own->gmp);
    mpn_zero(number + modulus->size, size - modulus->size);
}

/* Sets `sum` to a number that is congruent to the part's hash plus the pads of `positions`. A
 * multiple of the prime in its top limbs keeps it positive, even if a tag is then subtracted. */
static secagg_status add_pads(tag_scratch *own, draw_reader *pads, const secagg_sum_hash *hash,
                              size_t part, const uint32_t *positions, size_t count) {
    const hashed_part *hashed = &hash->parts[part];
    const divisor *prime = prime_of(hashed);
    mpn_copyi(own->sum, hashed->total, TOTAL_LIMBS);
    mp_limb_t *top = own->sum + TOTAL_LIMBS - prime->size;
    mpn_add_n(top, top, prime->limbs, prime->size);

    mpn_zero(own->term, TOTAL_LIMBS);
    for (size_t i = 0; i < count; i++) {
        secagg_status status = secagg_reader_draw(pads, own->term, hashed->tag_bytes,
                                                  pad_section(part), load32(positions + i));
        if (status != SECAGG_OK) return status;
        mpn_add_n(own->sum, own->sum, own->term, TOTAL_LIMBS);
    }
    return SECAGG_OK;
}

/* floor(2^(tag bits) / (nodes * prime)), which is public, and at least 2^35. */
static divisor multiple_limit(const hashed_part *part, uint32_t nodes) {
    const divisor *prime = prime_of(part);
    const mp_size_t tag_limbs = (mp_size_t)part->tag_bytes / 8;
    mp_limb_t range[MAX_TAG_LIMBS + 1] = {0}, remainder[MAX_TAG_LIMBS];
    range[tag_limbs] = 1;
    divisor limit = {tag_limbs + 2 - prime->size, {0}};
    mpn_tdiv_qr(limit.limbs, remainder, 0, range, tag_limbs + 1, prime->limbs, prime->size);
    mpn_divrem_1(limit.limbs, 0, limit.limbs, limit.size, nodes);
    while (limit.limbs[limit.size - 1] == 0) limit.size--;
    return limit;
}

/* Turns the padded hash in `sum` into a tag, with the numbers in `drawn`. */
static void write_tag(tag_scratch *own, uint8_t *tag, const hashed_part *part, uint32_t nodes,
                      uint8_t random) {
    const divisor *prime = prime_of(part), limit = multiple_limit(part, nodes);
    reduce(own, own->sum, TOTAL_LIMBS, prime);
    reduce(own, own->drawn.multiple, MULTIPLE_LIMBS, &limit);
    for (mp_size_t i = 0; i < limit.size; i++) {
        mpn_addmul_1(own->sum + i, prime->limbs, MAX_TAG_LIMBS, own->drawn.multiple[i]);
    }
    for (size_t i = 0; i < part->tag_bytes / 8; i++) {
        store64(tag + 8 * i, select64(random != 0, own->drawn.random_tag[i], own->sum[i]));
    }
}

static secagg_status write_tags(uint8_t *tags, const secagg_sum_hash *hash, uint32_t position,
                                uint32_t nodes, const uint8_t *random,
                                const uint8_t seed[SECAGG_KEY_BYTES]) {
    tag_scratch own;
    draw_reader pads, draws = {0};
    secagg_status status = secagg_reader_open(&pads, hash->key);
    if (status == SECAGG_OK) status = secagg_reader_open(&draws, seed);
    for (size_t part = 0; status == SECAGG_OK && part < hash->part_count; part++) {
        status = secagg_reader_draw(&draws, &own.drawn, sizeof own.drawn, 0, part);
        if (status == SECAGG_OK) status = add_pads(&own, &pads, hash, part, &position, 1);
        if (status == SECAGG_OK) write_tag(&own, tags, &hash->parts[part], nodes, random[part]);
        tags += hash->parts[part].tag_bytes;
    }
    secagg_reader_close(&draws);
    secagg_reader_close(&pads);
    secagg_wipe(&own, sizeof own);
    return status;
}

secagg_status secagg_sum_tags_write(uint8_t *tags, const secagg_sum_hash *hash, uint32_t position,
                                    uint32_t nodes, const uint8_t *random,
                                    const uint8_t seed[SECAGG_KEY_BYTES]) {
    if (!hash || hash->incomplete || nodes == 0) return SECAGG_BAD_ARGUMENT;
    if (hash->part_count && (!tags || !random)) return SECAGG_BAD_ARGUMENT;
    uint8_t chosen[SECAGG_KEY_BYTES];
    secagg_status status = scratch_is_enough() ? secagg_choose_seed(chosen, seed) : SECAGG_NO_MEMORY;
    if (status == SECAGG_OK) status = write_tags(tags, hash, position, nodes, random, chosen);
    secagg_wipe(chosen, sizeof chosen);
    if (status != SECAGG_OK) {
        size_t size = 0;
        for (size_t part = 0; part < hash->part_count; part++) size += hash->parts[part].tag_bytes;
        secagg_wipe(tags, size);
    }
    return status;
}

/* With no position, anyone could tag a sum of zeros. With repeats, anyone could double a sum. */
static bool is_a_set(const uint32_t *positions, size_t count) {
    for (size_t i = 1; i < count; i++) {
        if (load32(positions + i - 1) >= load32(positions + i)) return false;
    }
    return count > 0;
}

/* Whether `tag` is congruent to the padded hash in `sum`. */
static bool is_congruent(tag_scratch *own, const uint8_t *tag, const hashed_part *part) {
    mpn_zero(own->term, TOTAL_LIMBS);
    memcpy(own->term, tag, part->tag_bytes);
    mpn_sub_n(own->sum, own->sum, own->term, TOTAL_LIMBS);
    reduce(own, own->sum, TOTAL_LIMBS, prime_of(part));
    uint64_t difference = 0;
    for (size_t i = 0; i < TOTAL_LIMBS; i++) difference = opaque(difference | own->sum[i]);
    bool congruent = difference == 0;
    DECLASSIFY(&congruent, sizeof congruent);
    return congruent;
}

secagg_status secagg_sum_tag_check(const secagg_sum_hash *hash, size_t part, const uint8_t *tag,
                                   const uint32_t *positions, size_t position_count) {
    if (!hash || hash->incomplete || part >= hash->part_count) return SECAGG_BAD_ARGUMENT;
    if (!tag || (position_count && !positions)) return SECAGG_BAD_ARGUMENT;
    if (!is_a_set(positions, position_count)) return SECAGG_NOT_AUTHENTIC;
    if (!scratch_is_enough()) return SECAGG_NO_MEMORY;
    tag_scratch own;
    draw_reader pads;
    secagg_status status = secagg_reader_open(&pads, hash->key);
    if (status == SECAGG_OK) status = add_pads(&own, &pads, hash, part, positions, position_count);
    if (status == SECAGG_OK && !is_congruent(&own, tag, &hash->parts[part])) {
        status = SECAGG_NOT_AUTHENTIC;
    }
    secagg_reader_close(&pads);
    secagg_wipe(&own, sizeof own);
    return status;
}
