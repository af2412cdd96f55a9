/* Lattice pads against the ring's definition, at the inputs that strain each bound. */
#include <fenv.h>
#include <openssl/evp.h>

#include "check.h"

enum { N = SECAGG_LATTICE_DEGREE, SECRET_BYTES = SECAGG_LATTICE_SECRET_BYTES };
static const uint64_t Q = 0xffe200000001;
typedef unsigned __int128 uint128;

static uint64_t times(uint64_t a, uint64_t b) { return (uint64_t)((uint128)a * b % Q); }

static uint64_t power(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base = times(base, base)) {
        if (exponent & 1) result = times(result, base);
    }
    return result;
}

static uint64_t roots[N]; /* psi^reverse(k) */

static void fill_roots(void) {
    for (unsigned k = 0; k < N; k++) {
        unsigned reversed = 0;
        for (unsigned bit = 1; bit < N; bit *= 2) reversed = 2 * reversed + !!(k & bit);
        roots[k] = power(3, (Q - 1) / (2 * N) * reversed);
    }
}

/* The forward NTT's stages that span less than `span`. The library has only the inverse. */
static void forward(uint64_t *values, size_t span) {
    for (size_t half = span / 2; half; half /= 2) {
        for (size_t i = 0; i < N; i++) {
            if (i & half) continue;
            const uint64_t turned = times(values[i + half], roots[(N + i) / (2 * half)]);
            values[i + half] = (values[i] + Q - turned) % Q;
            values[i] = (values[i] + turned) % Q;
        }
    }
}

/* The inverse's stages that span `span` or more, each sum reduced at once. */
static void inverse(uint64_t *values, size_t span) {
    for (size_t half = span; half < N; half *= 2) {
        for (size_t start = 0; start < N; start += 2 * half) {
            const uint64_t root = power(roots[(N + start) / (2 * half)], 2 * N - 1);
            for (size_t i = start; i < start + half; i++) {
                const uint64_t difference = values[i] + Q - values[i + half];
                values[i] = times(values[i] + values[i + half], (Q + 1) / 2);
                values[i + half] = times(times(difference, root), (Q + 1) / 2);
            }
        }
    }
}

static void read_stream(uint8_t *to, int size, const uint8_t *seed, uint64_t block) {
    uint8_t counter[16] = {0};
    for (int i = 0; i < 8; i++) counter[7 - i] = (uint8_t)(block >> 8 * i);
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    memset(to, 0, (size_t)size);
    CHECK(EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), NULL, seed, counter));
    CHECK(EVP_EncryptUpdate(cipher, to, &size, to, size));
    EVP_CIPHER_CTX_free(cipher);
}

/* One block's public element and errors. The number needs more than 32 bits of the counter. */
static const uint64_t BLOCK = 0x100000007;
static uint8_t public_seed[SECAGG_KEY_BYTES], error_seed[SECAGG_KEY_BYTES];
static uint64_t a[N], a_inverse[N], errors[N];

static void expand(void) {
    static uint8_t stream[8 * N];
    read_stream(stream, sizeof stream, public_seed, BLOCK);
    size_t spare = N;
    for (size_t i = 0; i < N; i++) {
        memcpy(&a[i], stream + 6 * i, 6);
        while (a[i] >= Q) memcpy(&a[i], stream + 6 * spare++, 6);
        a_inverse[i] = power(a[i], Q - 2);
    }
    CHECK(spare > N); /* or the replacing would go untested */
    read_stream((uint8_t *)errors, sizeof errors, error_seed, BLOCK);
    for (size_t i = 0; i < N; i++) {
        errors[i] = (Q + (uint64_t)__builtin_popcountll(errors[i]) - 32) % Q;
    }
}

static uint32_t rounded(uint64_t value) {
    return (uint32_t)((((uint128)value << 33) + Q) / (2 * Q));
}

/* Checks both the node's pad of `secret` and the aggregator's, under both kernels. */
static void check_secret(const uint128 *secret) {
    static uint64_t exact[N];
    static uint32_t added[N], removed[N];
    for (size_t i = 0; i < N; i++) exact[i] = times(a[i], (uint64_t)(secret[i] % Q));
    inverse(exact, 1);
    secagg_lattice_pad *node, *aggregator;
    OK(secagg_lattice_open(&node, (const uint8_t *)secret, public_seed, error_seed));
    OK(secagg_lattice_open(&aggregator, (const uint8_t *)secret, public_seed, NULL));
    for (int portable = 0; portable < 2; portable++) {
        const secagg_options options = {1, portable};
        OK(secagg_lattice_add(&options, (uint8_t *)added, NULL, N, node, BLOCK * N));
        OK(secagg_lattice_remove(&options, (uint8_t *)removed, NULL, N, aggregator, BLOCK * N));
        for (size_t i = 0; i < N; i++) {
            CHECK(added[i] == rounded((exact[i] + errors[i]) % Q));
            CHECK(removed[i] == 0 - rounded(exact[i]));
        }
    }
    secagg_lattice_close(node), secagg_lattice_close(aggregator);
}

/* Picks the secret for which a * s is `values`, once the stages under `span` have run. */
static void check_product(uint64_t *values, size_t span) {
    static uint128 secret[N];
    forward(values, span);
    for (size_t i = 0; i < N; i++) secret[i] = times(values[i], a_inverse[i]);
    check_secret(secret);
}

static void extreme_secrets(void) {
    static uint128 secret[N];
    fill(secret, sizeof secret);
    check_secret(secret);
    const uint64_t half = times(times(Q / 2, N), power(2, Q - 1 - 32)); /* is prepared as q / 2 */
    const uint128 words[] = {0, 1, Q - 1, Q, half, Q - half, ((uint128)1 << 111) - 1, ~(uint128)0};
    for (size_t i = 0; i < COUNT(words); i++) {
        for (size_t k = 0; k < N; k++) secret[k] = words[i];
        check_secret(secret);
    }
}

/* The kernels reduce sums late. So feed each stage values near q / 2, as a kernel holds them, with
 * the signs that make a later sum or difference the largest. */
static void extreme_sums(void) {
    static uint64_t values[N];
    for (size_t span = 1; span < N; span *= 2) {
        const uint64_t unscale = times(N / span, power(2, Q - 1 - 32));
        const size_t sign_bits[] = {0, span, 2 * span, N / 2};
        for (size_t signs = 0; signs < COUNT(sign_bits); signs++) {
            for (size_t i = 0; i < N; i++) {
                const uint64_t large = Q / 2 - next_random() % (Q / 64);
                values[i] = times(i & sign_bits[signs] ? Q - large : large, unscale);
            }
            check_product(values, span);
        }
    }
}

/* Coefficients on either side of a tie, as close as whole numbers come, with and without errors. */
static void nearest_to_ties(void) {
    static uint64_t values[N];
    const uint64_t unscale = power(2, Q - 1 - 32);
    for (int with_errors = 0; with_errors < 2; with_errors++) {
        for (size_t i = 0; i < N; i++) {
            values[i] = times(Q / 2 - 3 + next_random() % 8, unscale) + Q - with_errors * errors[i];
            values[i] %= Q;
        }
        check_product(values, N);
    }
}

static void any_rounding_mode(void) {
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    for (size_t i = 0; i < COUNT(modes); i++) {
        CHECK(fesetround(modes[i]) == 0);
        nearest_to_ties();
        volatile float tiny = 0x1p-30f; /* fegetround may not read the register that SSE uses */
        CHECK((1 + tiny > 1) == (modes[i] == FE_UPWARD));
        CHECK((1 - tiny < 1) == (modes[i] != FE_UPWARD));
    }
    fesetround(FE_TONEAREST);
}

static void windows_and_threads(void) {
    enum { WORDS = 19 * N + 5 };
    uint8_t *secret = buffer(SECRET_BYTES), *base = buffer(4 * WORDS), *whole = buffer(4 * WORDS);
    secagg_lattice_pad *pad;
    OK(secagg_lattice_open(&pad, secret, public_seed, error_seed));
    OK(secagg_lattice_add(NULL, whole, base, WORDS, pad, 0));
    const size_t windows[][2] = {{0, WORDS}, {0, 1},     {N - 1, 2},         {N, N},
                                 {7, 0},     {5, N - 6}, {3 * N + 1, 9 * N}, {WORDS - 1, 1}};
    EACH(options) {
        for (size_t i = 0; i < COUNT(windows); i++) {
            const size_t first = windows[i][0], count = windows[i][1];
            uint8_t *words = buffer(4 * count);
            memcpy(words, base + 4 * first, 4 * count);
            OK(secagg_lattice_add(options, words, words, count, pad, first));
            SAME(words, whole + 4 * first, 4 * count);
            release(words);
        }
    }
    secagg_lattice_close(pad);
    release(secret), release(base), release(whole);
}

static void drawn_pads_cancel(void) {
    enum { NODES = 5, WORDS = N + 9 };
    static uint128 secret[N], sum[N];
    static int32_t total[WORDS];
    uint8_t seed[SECAGG_KEY_BYTES] = {0}, last_seed[SECAGG_KEY_BYTES];
    secagg_lattice_pad *pad;
    for (int node = 0; node < NODES; node++) {
        memcpy(last_seed, seed, sizeof seed);
        OK(secagg_lattice_draw((uint8_t *)secret, seed));
        CHECK(memcmp(seed, last_seed, sizeof seed) != 0);
        uint128 bits = 0;
        for (size_t i = 0; i < N; i++) sum[i] += secret[i], bits |= secret[i];
        CHECK(bits == ((uint128)1 << 111) - 1);
        OK(secagg_lattice_open(&pad, (uint8_t *)secret, public_seed, seed));
        OK(secagg_lattice_add(NULL, (uint8_t *)total, (uint8_t *)total, WORDS, pad, 0));
        secagg_lattice_close(pad);
    }
    OK(secagg_lattice_open(&pad, (uint8_t *)sum, public_seed, NULL));
    OK(secagg_lattice_remove(NULL, (uint8_t *)total, (uint8_t *)total, WORDS, pad, 0));
    secagg_lattice_close(pad);
    for (size_t i = 0; i < WORDS; i++) CHECK(abs(total[i]) <= (NODES + 1) / 2);
}

static void refusals(void) {
    static uint8_t secret[SECRET_BYTES];
    uint8_t words[8] = {0};
    secagg_lattice_pad *node, *aggregator;
    REFUSED(secagg_lattice_draw(NULL, error_seed));
    REFUSED(secagg_lattice_draw(secret, NULL));
    REFUSED(secagg_lattice_open(NULL, secret, public_seed, NULL));
    REFUSED(secagg_lattice_open(&node, NULL, public_seed, NULL));
    REFUSED(secagg_lattice_open(&node, secret, NULL, NULL));
    fill(secret, sizeof secret);
    OK(secagg_lattice_open(&node, secret, public_seed, error_seed));
    OK(secagg_lattice_open(&aggregator, secret, public_seed, NULL));
    REFUSED(secagg_lattice_add(NULL, words, NULL, 2, aggregator, 0));
    REFUSED(secagg_lattice_remove(NULL, words, NULL, 2, node, 0));
    REFUSED(secagg_lattice_add(NULL, words, NULL, 2, NULL, 0));
    REFUSED(secagg_lattice_add(NULL, NULL, NULL, 2, node, 0));
    REFUSED(secagg_lattice_add(NULL, words, NULL, SIZE_MAX, node, 0));
    REFUSED(secagg_lattice_add(NULL, words, NULL, 2, node, UINT64_MAX));
    REFUSED(secagg_fold_digits(words, 6, 2));
    REFUSED(secagg_unfold_digits(words, 8, 8));
    CHECK(all_zero(words, sizeof words));
    OK(secagg_lattice_add(NULL, NULL, NULL, 0, node, 0));
    secagg_lattice_close(node), secagg_lattice_close(aggregator), secagg_lattice_close(NULL);
}

static void digits(void) {
    int8_t bytes[] = {-1, 0, -128, 127};
    int16_t halves[] = {-32768, 1};
    OK(secagg_fold_digits((uint8_t *)bytes, sizeof bytes, 1));
    OK(secagg_fold_digits((uint8_t *)halves, sizeof halves, 2));
    SAME(bytes, &(int32_t){-1 - 128 * 65536 + 127 * 16777216}, 4);
    SAME(halves, &(int32_t){-32768 + 65536}, 4);
    OK(secagg_unfold_digits((uint8_t *)bytes, sizeof bytes, 1));
    OK(secagg_unfold_digits((uint8_t *)halves, sizeof halves, 2));
    SAME(bytes, ((int8_t[]){-1, 0, -128, 127}), 4);
    SAME(halves, ((int16_t[]){-32768, 1}), 4);
}

int main(void) {
    fill(public_seed, sizeof public_seed), fill(error_seed, sizeof error_seed);
    fill_roots();
    expand();
    extreme_secrets();
    extreme_sums();
    nearest_to_ties();
    any_rounding_mode();
    windows_and_threads();
    drawn_pads_cancel();
    refusals();
    digits();
}
