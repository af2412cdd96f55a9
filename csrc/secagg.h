/* libsecagg: the per-value work of secure aggregation.
 *
 * Conventions
 * - Arguments come in the order options, outputs, inputs; each length follows its buffer.
 * - A pointer may be NULL only where its call says so, or when its length is 0.
 * - Buffers need no alignment. They must not overlap, except where a call says so.
 * - Words are little-endian two's complement, and wrap modulo their width.
 * - There is no global state: calls are safe from several threads and after a fork.
 * - Every kernel and every thread count gives the same bytes.
 * - Timing never depends on keys, seeds, shares or values, beyond whether they were in range.
 * - A call that returns SECAGG_BAD_ARGUMENT has written nothing.
 */
#ifndef SECAGG_H
#define SECAGG_H

#include <stddef.h>
#include <stdint.h>

/* The version of the whole project. The build and the Python package read it from this line. */
#define SECAGG_VERSION "0.3.0"

#if defined(SECAGG_BUILDING_SHARED) && defined(_WIN32)
#define SECAGG_API __declspec(dllexport)
#elif defined(SECAGG_BUILDING_SHARED)
#define SECAGG_API __attribute__((visibility("default")))
#else
#define SECAGG_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* BEGIN DECLARATIONS */

#define SECAGG_KEY_BYTES 32
#define SECAGG_NONCE_BYTES 12
#define SECAGG_TAG_BYTES 16
#define SECAGG_DIGEST_BYTES 32
#define SECAGG_CHUNK_BYTES 262144
#define SECAGG_MAX_WORD_BYTES 4096
#define SECAGG_MAX_DIMENSIONS 32
#define SECAGG_MAX_FRACTION_BITS 149
#define SECAGG_SIZE_BYTES 64
#define SECAGG_MAX_SIZE_BITS 230
#define SECAGG_EXACT_WORD_BYTES 16
#define SECAGG_MAX_HOLDERS 255
#define SECAGG_MAX_THREADS 256
#define SECAGG_NOISE_MIN_DEVIATION 4
#define SECAGG_NOISE_MAX_DEVIATION_BITS 56
#define SECAGG_NOISE_ENTRIES 256
#define SECAGG_NOISE_ENTRY_BYTES 14
#define SECAGG_NARROW_TAG_BYTES 16
#define SECAGG_WIDE_TAG_BYTES 80
#define SECAGG_JL_MIN_MODULUS_BITS 2048
#define SECAGG_JL_MAX_MODULUS_BITS 8192
#define SECAGG_LATTICE_DEGREE 4096
#define SECAGG_LATTICE_SECRET_BYTES 65536
#define SECAGG_FEDBIOMED_NONCE_BYTES 16

typedef enum {
    SECAGG_OK = 0,
    SECAGG_BAD_ARGUMENT = 1,
    SECAGG_OUT_OF_RANGE = 2,  /* a value is NaN, infinite or too large */
    SECAGG_NOT_AUTHENTIC = 3, /* a tag does not match */
    SECAGG_NO_MEMORY = 4,
    SECAGG_SYSTEM_FAILURE = 5 /* libcrypto or the system's randomness failed */
} secagg_status;

/* How a call runs. NULL, like all zeros, selects the defaults. */
typedef struct {
    unsigned threads; /* 0: secagg_default_threads() */
    int portable;     /* nonzero: use the portable kernel even where a faster one would run */
} secagg_options;

/* Returns the SECAGG_VERSION of the loaded library, which may be later than the header's. */
SECAGG_API const char *secagg_version(void);

/* Returns a static description of `status`. */
SECAGG_API const char *secagg_status_text(secagg_status status);

/* Returns the name of the kernel that `options` selects: "avx2", "neon" or "portable". */
SECAGG_API const char *secagg_kernel_name(const secagg_options *options);

/* Returns the number of CPUs that the process may use, at most SECAGG_MAX_THREADS. */
SECAGG_API unsigned secagg_default_threads(void);

/* Zeroes a buffer in a way that the compiler cannot remove. */
SECAGG_API void secagg_wipe(void *buffer, size_t size);

/* Asks for huge pages under a large, untouched buffer, which makes filling it much cheaper.
 * A hint only: the contents stay as they are. */
SECAGG_API void secagg_advise_large(void *buffer, size_t size);

/* ---- Vectors of words, and LOM masks ---- */

/* A vector is a list of runs, laid end to end. */
typedef struct {
    size_t word_bytes; /* 1, 2, 4, or a multiple of 8 up to SECAGG_MAX_WORD_BYTES */
    size_t count;
} secagg_run;

/* A mask is the AES-256-CTR stream of `seed` from a zero counter, cut into the vector's words.
 * A seed must mask one vector only. */
typedef struct {
    uint8_t seed[SECAGG_KEY_BYTES];
    int subtract; /* public; nonzero: subtract the stream, do not add it */
} secagg_mask;

typedef enum {
    SECAGG_FLOAT16 = 0,
    SECAGG_BFLOAT16 = 1,
    SECAGG_FLOAT32 = 2,
    SECAGG_FLOAT64 = 3,
    SECAGG_BOOL = 4,
    SECAGG_INT8 = 5,
    SECAGG_INT16 = 6,
    SECAGG_INT32 = 7,
    SECAGG_INT64 = 8,
    SECAGG_UINT8 = 9,
    SECAGG_UINT16 = 10,
    SECAGG_UINT32 = 11,
    SECAGG_UINT64 = 12
} secagg_dtype;

/* A value becomes the word round(weight * value * 2^fraction_bits): exact, ties to even. */
typedef struct {
    secagg_run run; /* words of 4, 8 or 16 bytes */
    secagg_dtype dtype;
    unsigned fraction_bits; /* 0 for integers */
} secagg_encoding;

/* One tensor to encode. It is read in place, in row-major order. */
typedef struct {
    secagg_encoding encoding;
    const void *values;
    size_t dimensions;        /* 0: the values are contiguous, and the next two are unused */
    const size_t *shape;      /* its product is encoding.run.count */
    const ptrdiff_t *strides; /* in bytes */
    uint64_t weight;          /* timing shows whether it is below 2^29, and no more */
    uint32_t summands;        /* a word is out of range unless this many of it fit in a word */
    double clip;              /* nonzero: a float of greater magnitude is out of range */
} secagg_tensor;

/* Sets `words` to `base` plus the encoded tensors plus the masks, in one pass.
 * `base` may be `words` itself, or NULL for zeros. On SECAGG_OUT_OF_RANGE, `bad_tensor` (may be
 * NULL) is the index of the first tensor at fault. After any failure but a bad argument, `words`
 * is all zero. */
SECAGG_API secagg_status secagg_encode(const secagg_options *options, uint8_t *words,
                                       size_t *bad_tensor, const uint8_t *base,
                                       const secagg_tensor *tensors, size_t tensor_count,
                                       const secagg_mask *masks, size_t mask_count);

/* Sets `words` to `base` plus the masks. `base` and failures are as for secagg_encode. */
SECAGG_API secagg_status secagg_apply_masks(const secagg_options *options, uint8_t *words,
                                            const uint8_t *base, const secagg_run *runs,
                                            size_t run_count, const secagg_mask *masks,
                                            size_t mask_count);

/* The same two, for a window that starts `offset` bytes into the vector and its masks. Windows
 * that are cut between words give the bytes of one whole call. */
SECAGG_API secagg_status secagg_encode_at(const secagg_options *options, uint8_t *words,
                                          size_t *bad_tensor, const uint8_t *base,
                                          const secagg_tensor *tensors, size_t tensor_count,
                                          const secagg_mask *masks, size_t mask_count,
                                          uint64_t offset);
SECAGG_API secagg_status secagg_apply_masks_at(const secagg_options *options, uint8_t *words,
                                               const uint8_t *base, const secagg_run *runs,
                                               size_t run_count, const secagg_mask *masks,
                                               size_t mask_count, uint64_t offset);

/* Adds `words` to `total`. On failure `total` is as it was. */
SECAGG_API secagg_status secagg_add(const secagg_options *options, uint8_t *total,
                                    const uint8_t *words, const secagg_run *runs,
                                    size_t run_count);

/* Sets contiguous `values`, of the encoding's dtype, to word / (divisor * 2^fraction_bits), ties
 * to even. Floats pass through a double whose relative error is under 2^-51; `peak` (may be NULL)
 * is the greatest magnitude among those doubles. Returns SECAGG_OUT_OF_RANGE if an integer does
 * not fit its dtype. A sum is the public result, so timing may depend on it. */
SECAGG_API secagg_status secagg_decode(const secagg_options *options, void *values, double *peak,
                                       const uint8_t *words, const secagg_encoding *encoding,
                                       uint64_t divisor);

/* ---- Changes from a base, in narrow words ---- */

/* One tensor's change: d = value - origin as a double, and 0 wherever the two have the same bits,
 * infinities and NaN included. These calls ignore the caller's floating-point modes. Some CPUs take
 * longer over a double below 2^-1022, so timing may show a float64 d, or a factor * d, so small. */
typedef struct {
    secagg_run run; /* only secagg_encode_changes reads word_bytes: 1, 2, 4 or 8 */
    secagg_dtype dtype;
    const void *values; /* contiguous */
    const void *origin; /* contiguous and of the same dtype, or NULL for zeros */
    double factor;      /* secret */
    int random;         /* secret; nonzero: send uniform words in place of this change */
} secagg_change;

/* Sets each of `largest` to its tensor's greatest |d|, or to infinity if a d is not finite.
 * Integers are subtracted exactly before they become doubles. */
SECAGG_API secagg_status secagg_largest_changes(const secagg_options *options, double *largest,
                                                const secagg_change *changes, size_t change_count);

/* Sets each of `sums` to the sum of (factor * d)^2 over its float tensor, or to infinity if that
 * is not finite. Terms under 2^-1000 are left out. The relative error is under
 * 2^-40 + run.count * 2^-69. */
SECAGG_API secagg_status secagg_sum_squared_changes(const secagg_options *options, double *sums,
                                                    const secagg_change *changes,
                                                    size_t change_count);

/* As secagg_encode_at, for the changes of float tensors. With x the double factor * d, a word is
 * exactly floor(x + u / 2^32), for 32 secret bits u. The caller must keep |x| below 2^(bits - 1):
 * any other x, finite or not, counts as 0, since a refusal would tell of it.
 * `seed` is NULL, for a fresh one from the system; one that is given must serve one vector only.
 * The word of w bytes at byte p of the vector takes draw number floor(p / w), of max(w, 4) bytes,
 * from the seed's AES-256-CTR stream at the counter w * 2^64. The draw's first 4 bytes are u, and
 * its first w are the random word. */
SECAGG_API secagg_status secagg_encode_changes(const secagg_options *options, uint8_t *words,
                                               const uint8_t *base, const secagg_change *changes,
                                               size_t change_count, const secagg_mask *masks,
                                               size_t mask_count, uint64_t offset,
                                               const uint8_t seed[SECAGG_KEY_BYTES]);

/* As secagg_encode_changes, with a dither on each finite float16 or bfloat16 value. Such a value
 * moves by whole units in its last place, so a sum under distinct weights could otherwise be split
 * into its terms. `caps` has a secret cap for each change, or is NULL for no dither. Other dtypes
 * ignore theirs. A cap that is 0, negative or NaN gives the words of secagg_encode_changes.
 * - a is the lesser of the cap and half the smaller gap from the value to a neighbouring float.
 * - r is (2s + 1) / 2^32, for 32 more secret bits s, read as a signed number. They are draw number
 *   floor(p / w), of 4 bytes, from the seed's stream at the counter (16 + w) * 2^64.
 * - x is factor * (d + a * r), each step in doubles. The caller must leave room for a.
 * - Where the value has its origin's bits, |x| is then cut to the greatest whole double below
 *   a * |factor| * (1 - 2^-40), or to 0 if that product is 0. So a weighted mean of values that no
 *   node changed is decoded as their origin, except that a zero may change its sign. */
SECAGG_API secagg_status secagg_encode_dithered_changes(
    const secagg_options *options, uint8_t *words, const uint8_t *base,
    const secagg_change *changes, const double *caps, size_t change_count, const secagg_mask *masks,
    size_t mask_count, uint64_t offset, const uint8_t seed[SECAGG_KEY_BYTES]);

/* Sets contiguous float `values` to origin + word * factor, worked out in doubles and rounded once
 * to the dtype, whose greatest finite value stands for any beyond it. Where the word is 0 or the
 * origin is not finite, the origin's bits come back. `origin` may be NULL for zeros. Words have 1,
 * 2, 4, 8 or 16 bytes, and `factor` is finite. `peak` (may be NULL) is the greatest finite
 * magnitude among the doubles. A sum is the public result, so timing may depend on it. */
SECAGG_API secagg_status secagg_decode_change(const secagg_options *options, void *values,
                                              double *peak, const uint8_t *words,
                                              const secagg_run *run, secagg_dtype dtype,
                                              const void *origin, double factor);

/* ---- The rest of a sized round: sizes, and changes in exact words ---- */

/* What a tensor's size follows from. All but the dtype are secret. */
typedef struct {
    secagg_dtype dtype; /* of the node's values */
    double largest;     /* from secagg_largest_changes */
    /* For float16 and bfloat16: the same with a NULL origin. 0 is safe too, at the cost of a size
     * that is up to twice as large. */
    double peak;
    uint64_t weight;
} secagg_extent;

/* Writes each tensor's blurred size, as a plain unsigned word of SECAGG_SIZE_BYTES. The caller
 * masks the sizes, and keeps them for a second sum. A size has room for a dither whose cap is
 * `largest`. docs/reference/format.md defines the least size m. The size is
 * m + floor(r * ceil(m / 8) / 2^640), for 640 secret bits r.
 * `seed` is NULL, for a fresh one from the system; one that is given must serve one call only.
 * Size i takes draw number i, of 80 bytes, from the seed's stream at the counter 64 * 2^64.
 * Returns SECAGG_OUT_OF_RANGE unless each weight * largest, in doubles, is at most
 * 2^SECAGG_MAX_SIZE_BITS. `bad_tensor` and failures are as for secagg_encode. The caller's
 * floating-point modes are ignored, and timing is as for a secagg_change. */
SECAGG_API secagg_status secagg_draw_sizes(uint8_t *sizes, size_t *bad_tensor,
                                           const secagg_extent *extents, size_t count,
                                           const uint8_t seed[SECAGG_KEY_BYTES]);

/* Sets each of `scales` to the least double that is not below its size / 2^256. For a sum of sizes
 * that is the tensor's scale. For a node's own size, `scale > range` holds exactly if the size is
 * over that range, and so gives a change's `random`, in the first sum and in the second. */
SECAGG_API secagg_status secagg_decode_sizes(double *scales, const uint8_t *sizes, size_t count);

/* Writes the exact changes of float tensors end to end, as plain signed words of
 * SECAGG_EXACT_WORD_BYTES, which the caller masks. A change's `factor` and `random` are not read.
 * There is a secret weight for each change. `nodes` is the n of the sum, from 1 to 2^32 - 2.
 * A word is round(weight * d * 2^64) + round(weight * e * 2^64), where e is what d lost when it was
 * rounded to a double. A float16 or bfloat16 value first gets a dither, whose cap is its tensor's
 * greatest |d|. docs/reference/format.md defines each step.
 * `seed` is NULL, for a fresh one from the system; one that is given must serve one call only.
 * The dither of the call's word i takes draw number i, of 4 bytes, from the seed's stream at the
 * counter 32 * 2^64.
 * Returns SECAGG_OUT_OF_RANGE if a d is not finite, or if a rounded product's magnitude is over
 * (2^127 - 1) / (nodes + 1). `bad_tensor` and failures are as for secagg_encode. The caller's
 * floating-point modes are ignored, and timing is as for a secagg_change. */
SECAGG_API secagg_status secagg_encode_exact_changes(const secagg_options *options, uint8_t *words,
                                                     size_t *bad_tensor,
                                                     const secagg_change *changes,
                                                     const uint64_t *weights, size_t change_count,
                                                     uint32_t nodes,
                                                     const uint8_t seed[SECAGG_KEY_BYTES]);

/* ---- Discrete Gaussian noise ---- */

/* A sample is x[levels] * 4^levels + ... + x[1] * 4 + x[0], with x[levels] drawn from `top` and
 * the others from `lower`. Entry i is the chance that |x| > i, in units of 2^-112, little-endian.
 * Only secagg_prepare_noise should fill this in; it is laid open so that it can be checked. */
typedef struct {
    size_t levels;
    uint8_t top[SECAGG_NOISE_ENTRIES][SECAGG_NOISE_ENTRY_BYTES];
    uint8_t lower[SECAGG_NOISE_ENTRIES][SECAGG_NOISE_ENTRY_BYTES];
} secagg_noise;

/* Works out the tables for exactly this variance, which is public. Its square root must be from
 * SECAGG_NOISE_MIN_DEVIATION to 2^SECAGG_NOISE_MAX_DEVIATION_BITS. */
SECAGG_API secagg_status secagg_prepare_noise(secagg_noise *noise, double variance);

/* Adds an independent sample to each word, of 4 or 8 bytes. Each is within 2^-100, in statistical
 * distance, of taking x with a chance proportional to exp(-x^2 / (2 * variance)). `offset` and
 * `seed` are as for secagg_encode_changes. After any failure but a bad argument, `words` is all
 * zero. */
SECAGG_API secagg_status secagg_add_noise(const secagg_options *options, uint8_t *words,
                                          const secagg_run *run, const secagg_noise *noise,
                                          uint64_t offset, const uint8_t seed[SECAGG_KEY_BYTES]);

/* ---- Sum tags: a linear hash and one-time pads, by which nodes check a sum ---- */

/* The hash h of each part of one message. The nodes of a sum share its key, which the aggregator
 * must lack, and which must serve one sum only. docs/reference/format-handshake.md has every byte.
 * - A narrow part has the prime 2^61 - 1, a tag of SECAGG_NARROW_TAG_BYTES, and signed words of 1,
 *   2 or 4 bytes.
 * - A wide part has the prime 2^521 - 1 and a tag of SECAGG_WIDE_TAG_BYTES. It also takes signed
 *   words of 8 or 16 bytes, and unsigned ones of 64.
 * Several threads may add words at once, but not while another writes or checks a tag. If a call
 * that adds words fails, other than by a bad argument, the hash is incomplete: every later call but
 * the close refuses it as a bad argument. */
typedef struct secagg_sum_hash secagg_sum_hash;

/* Where some words belong. A part's words are numbered from 0, whatever their widths. */
typedef struct {
    size_t part;
    uint64_t first; /* the number of the first word */
} secagg_span;

/* Starts at h = 0. `tag_bytes` has the size of each part's tag, which says whether the part is
 * narrow or wide. After any failure but a bad argument, `*hash` is NULL. */
SECAGG_API secagg_status secagg_sum_hash_open(secagg_sum_hash **hash,
                                              const uint8_t key[SECAGG_KEY_BYTES],
                                              const uint8_t *tag_bytes, size_t part_count);

/* Wipes and frees `hash`, which may be NULL. */
SECAGG_API void secagg_sum_hash_close(secagg_sum_hash *hash);

/* Adds plain words to their part's hash. They may come in any order and in any pieces. */
SECAGG_API secagg_status secagg_sum_hash_add(const secagg_options *options, secagg_sum_hash *hash,
                                             const secagg_span *span, const uint8_t *words,
                                             const secagg_run *run);

/* As secagg_encode_at and secagg_encode_dithered_changes. In the same pass, each tensor's plain
 * words, without `base` or the masks, are added to `hash` at that tensor's entry of `spans`.
 * If `hash` is NULL, `spans` is not read. */
SECAGG_API secagg_status secagg_encode_and_hash(
    const secagg_options *options, uint8_t *words, size_t *bad_tensor, secagg_sum_hash *hash,
    const uint8_t *base, const secagg_tensor *tensors, const secagg_span *spans,
    size_t tensor_count, const secagg_mask *masks, size_t mask_count, uint64_t offset);
SECAGG_API secagg_status secagg_encode_changes_and_hash(
    const secagg_options *options, uint8_t *words, secagg_sum_hash *hash, const uint8_t *base,
    const secagg_change *changes, const double *caps, const secagg_span *spans, size_t change_count,
    const secagg_mask *masks, size_t mask_count, uint64_t offset,
    const uint8_t seed[SECAGG_KEY_BYTES]);

/* Writes the tags of all parts, end to end, for the node at `position`. A tag is the unsigned word
 * (h + pad) mod p + k * p, for a secret k below floor(2^(tag bits) / (nodes * p)), so the sum of
 * `nodes` tags does not wrap. Tags must travel masked, and a position must tag one message only.
 * `random` has a secret byte for each part; if it is nonzero, that tag is uniform over all its bits.
 * `seed` is NULL, for a fresh one from the system; one that is given must serve one call only.
 * After any failure but a bad argument, `tags` is all zero. */
SECAGG_API secagg_status secagg_sum_tags_write(uint8_t *tags, const secagg_sum_hash *hash,
                                               uint32_t position, uint32_t nodes,
                                               const uint8_t *random,
                                               const uint8_t seed[SECAGG_KEY_BYTES]);

/* Checks one part of a sum whose words have been added to `hash`. `tag` is the sum of that part's
 * tags. Returns SECAGG_NOT_AUTHENTIC unless it is h plus the pads of `positions`, modulo the prime,
 * and the positions are one or more, in strictly rising order. Words or positions that someone
 * without the key has altered pass with a chance of at most about 2^-59. */
SECAGG_API secagg_status secagg_sum_tag_check(const secagg_sum_hash *hash, size_t part,
                                              const uint8_t *tag, const uint32_t *positions,
                                              size_t position_count);

/* ---- Hashes and authentication of long messages ---- */

typedef struct {
    const uint8_t *bytes;
    size_t size;
} secagg_buffer;

/* Writes the SHA-256 of each chunk of SECAGG_CHUNK_BYTES of each buffer, end to end. A buffer's
 * last chunk may be shorter, and an empty buffer has none. `digest_count` must be their number. */
SECAGG_API secagg_status secagg_hash_chunks(const secagg_options *options, uint8_t *digests,
                                            size_t digest_count, const secagg_buffer *buffers,
                                            size_t buffer_count);

/* Returns the size of the tags of a message: one per chunk of SECAGG_CHUNK_BYTES, at least one. */
SECAGG_API size_t secagg_tags_size(size_t message_size);

/* Writes the AES-256-GMAC of each chunk. Chunk i takes `nonce` XOR i (big-endian) as its nonce.
 * The tags do not cover the number of chunks: the receiver must know the message's size. */
SECAGG_API secagg_status secagg_authenticate(const secagg_options *options, uint8_t *tags,
                                             const uint8_t *message, size_t message_size,
                                             const uint8_t key[SECAGG_KEY_BYTES],
                                             const uint8_t nonce[SECAGG_NONCE_BYTES]);

/* Returns SECAGG_NOT_AUTHENTIC unless secagg_authenticate would write exactly `tags`. */
SECAGG_API secagg_status secagg_verify(const secagg_options *options, const uint8_t *tags,
                                       const uint8_t *message, size_t message_size,
                                       const uint8_t key[SECAGG_KEY_BYTES],
                                       const uint8_t nonce[SECAGG_NONCE_BYTES]);

/* ---- Shamir sharing, byte by byte over the AES field GF(2^8) ---- */

/* Writes `holders` shares of `size` bytes, for the points 1 to `holders`. Any `threshold` of them
 * give the secrets back; fewer show nothing. To share many secrets, lay them end to end.
 * After any failure but a bad argument, `shares` is all zero. */
SECAGG_API secagg_status secagg_shamir_split(const secagg_options *options, uint8_t *shares,
                                             size_t holders, const uint8_t *secrets, size_t size,
                                             size_t threshold);

/* Interpolates `share_count` shares of `size` bytes, taken at distinct nonzero `points`.
 * Too few or damaged shares give wrong secrets, not an error: the caller must check them. */
SECAGG_API secagg_status secagg_shamir_combine(const secagg_options *options, uint8_t *secrets,
                                               size_t size, const uint8_t *shares,
                                               const uint8_t *points, size_t share_count);

/* ---- Joye-Libert: the ciphertext of x is (1 + xN) * base^key modulo N^2 ---- */

/* N, odd and at least 3. Numbers are little-endian. A plaintext takes `size` bytes; a base, a pad
 * or a ciphertext takes twice that. "The group" is the units modulo N^2. Timing may depend on N,
 * on bases and on finished ciphertexts, which are public. */
typedef struct {
    const uint8_t *bytes;
    size_t size; /* the least multiple of 8 that holds N */
} secagg_jl_modulus;

/* Keys, laid end to end. */
typedef struct {
    const uint8_t *bytes;
    size_t count;
    size_t key_bytes;
    size_t key_bits; /* public; higher bits are ignored */
    int negate;      /* public; nonzero: raise to minus each key, as decryption needs */
} secagg_jl_keys;

/* Writes `count` keys of `key_bytes` bytes, uniform below 2^key_bits. A safe key has
 * 2 * bits(N) + 128 bits. After any failure but a bad argument, `keys` is all zero. */
SECAGG_API secagg_status secagg_jl_draw_keys(uint8_t *keys, size_t count, size_t key_bytes,
                                             size_t key_bits);

/* Writes H(context, 0) to H(context, count - 1), which cover the whole group.
 * Refuses a modulus of fewer than SECAGG_JL_MIN_MODULUS_BITS bits. */
SECAGG_API secagg_status secagg_jl_hash(uint8_t *bases, size_t count,
                                        const secagg_jl_modulus *modulus, const uint8_t *context,
                                        size_t context_size);

/* The long step. Writes pads `first` to `first + count - 1`, where pad i stands for
 * bases[i / keys->count] ^ keys[i % keys->count]. A pad is secret, is in a form that only this
 * build of the library can read, and must encrypt one plaintext only. The bases must be in the
 * group. After any failure but a bad argument, `pads` is all zero. */
SECAGG_API secagg_status secagg_jl_pads(const secagg_options *options, uint8_t *pads, size_t count,
                                        size_t first, const secagg_jl_modulus *modulus,
                                        const uint8_t *bases, size_t base_count,
                                        const secagg_jl_keys *keys);

/* Packs signed words of w = 32, 64 or 128 bits as balanced digits, floor((bits(N) - 2) / w) to a
 * plaintext. `count` must be the least number of plaintexts that holds the run. */
SECAGG_API secagg_status secagg_jl_pack(uint8_t *plaintexts, size_t count,
                                        const secagg_jl_modulus *modulus, const uint8_t *words,
                                        const secagg_run *run);

/* Undoes secagg_jl_pack. Returns SECAGG_OUT_OF_RANGE, with `words` all zero, if no words pack to
 * these plaintexts. A sum that overflows a word carries into the next, mostly unseen. */
SECAGG_API secagg_status secagg_jl_unpack(uint8_t *words, const secagg_run *run,
                                          const secagg_jl_modulus *modulus,
                                          const uint8_t *plaintexts, size_t count);

/* Turns `count` pads into ciphertexts in place, which spends them. Plaintexts count modulo N. */
SECAGG_API secagg_status secagg_jl_encrypt(const secagg_options *options, uint8_t *pads,
                                           const secagg_jl_modulus *modulus,
                                           const uint8_t *plaintexts, size_t count);

/* Multiplies each of `total` by its ciphertext, which adds the plaintexts. The empty product is 1.
 * Returns SECAGG_OUT_OF_RANGE, with `total` as it was, if a ciphertext is outside the group. */
SECAGG_API secagg_status secagg_jl_multiply(const secagg_options *options, uint8_t *total,
                                            const secagg_jl_modulus *modulus,
                                            const uint8_t *ciphertexts, size_t count);

/* Decrypts with the pads of the negated sum of the keys. Returns SECAGG_NOT_AUTHENTIC, with
 * `plaintexts` all zero, unless every pad cancels. That shows a wrong key or base, or a missing
 * ciphertext; it cannot show that a plaintext was altered. */
SECAGG_API secagg_status secagg_jl_decrypt(const secagg_options *options, uint8_t *plaintexts,
                                           const secagg_jl_modulus *modulus, const uint8_t *pads,
                                           const uint8_t *ciphertexts, size_t count);

/* ---- Narrow words as digits of 32-bit numbers ---- */

/* Rewrites each 4 bytes of signed words w[i], of 1, 2 or 4 bytes, as the sum of
 * w[i] * 2^(8 * word_bytes * i) modulo 2^32. Adding such numbers adds their words, as long as each
 * word's sum fits. `size` is a multiple of 4. */
SECAGG_API secagg_status secagg_fold_digits(uint8_t *words, size_t size, size_t word_bytes);

/* Undoes secagg_fold_digits. */
SECAGG_API secagg_status secagg_unfold_digits(uint8_t *words, size_t size, size_t word_bytes);

/* ---- Lattice pads: round((a * s + e) * 2^32 / q), over Z_q[X] / (X^4096 + 1) ---- */

/* One message's pad: a 32-bit word for each coefficient, in blocks of SECAGG_LATTICE_DEGREE. It is
 * never changed once open, so threads may share it.
 * docs/reference/format-schemes.md defines every byte. */
typedef struct secagg_lattice_pad secagg_lattice_pad;

/* Draws what one message needs: a secret of 111-bit numbers in unsigned words of 16 bytes, and the
 * seed of its errors. After any failure but a bad argument, both are all zero. */
SECAGG_API secagg_status secagg_lattice_draw(uint8_t secret[SECAGG_LATTICE_SECRET_BYTES],
                                             uint8_t error_seed[SECAGG_KEY_BYTES]);

/* Prepares the pad of `secret`. All parties to a sum take the same `public_seed`, which gives each
 * block's a. To remove pads, pass the sum of the secrets, and NULL for `error_seed`. On failure
 * `*pad` is NULL. */
SECAGG_API secagg_status secagg_lattice_open(secagg_lattice_pad **pad,
                                             const uint8_t secret[SECAGG_LATTICE_SECRET_BYTES],
                                             const uint8_t public_seed[SECAGG_KEY_BYTES],
                                             const uint8_t error_seed[SECAGG_KEY_BYTES]);

/* Wipes and frees `pad`, which may be NULL. */
SECAGG_API void secagg_lattice_close(secagg_lattice_pad *pad);

/* Sets `count` words of 4 bytes to `base` plus the pad's words from number `first` on. `base` may
 * be `words` itself, or NULL for zeros. A word of a pad must hide one value only. Refuses a pad
 * without errors, which would hide nothing. A block that is touched costs as much as a whole one.
 * After any failure but a bad argument, `words` is all zero. */
SECAGG_API secagg_status secagg_lattice_add(const secagg_options *options, uint8_t *words,
                                            const uint8_t *base, size_t count,
                                            const secagg_lattice_pad *pad, uint64_t first);

/* As secagg_lattice_add, but subtracts, and refuses a pad with errors. From a sum of n padded
 * vectors this leaves the sum of their words, give or take (n + 1) / 2 + n / 2000. */
SECAGG_API secagg_status secagg_lattice_remove(const secagg_options *options, uint8_t *words,
                                               const uint8_t *base, size_t count,
                                               const secagg_lattice_pad *pad, uint64_t first);

/* ---- Fed-BioMed's format. For compatibility only: new code uses secagg_apply_masks. ---- */

/* Adds Fed-BioMed's LOM masks to `count` words of 8 bytes. Each is the ChaCha20 encryption, under
 * its seed and `nonce`, of round, round + 1, ... as big-endian words. After any failure but a bad
 * argument, `words` is all zero. */
SECAGG_API secagg_status secagg_fedbiomed_mask(const secagg_options *options, uint8_t *words,
                                               size_t count, const secagg_mask *masks,
                                               size_t mask_count,
                                               const uint8_t nonce[SECAGG_FEDBIOMED_NONCE_BYTES],
                                               uint64_t round);

/* END DECLARATIONS */

#ifdef __cplusplus
}
#endif

#endif
