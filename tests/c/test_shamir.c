#include "check.h"

/* FIPS 197, section 4.2: 57 * 83 = c1 and 57 * 13 = fe. So these lie on the line 2a + 57x. */
static void known_line(void) {
    EACH(options) {
        uint8_t secret, shares[] = {0x2a ^ 0xc1, 0x2a ^ 0xfe}, points[] = {0x83, 0x13};
        OK(secagg_shamir_combine(options, &secret, 1, shares, points, 2));
        CHECK(secret == 0x2a);
    }
}

static void every_subset(size_t size, size_t threshold) {
    enum { HOLDERS = 5 };
    uint8_t *secrets = buffer(size), *shares = buffer(HOLDERS * size), *back = buffer(size);
    uint8_t *chosen = buffer(HOLDERS * size), points[HOLDERS];
    EACH(options) {
        OK(secagg_shamir_split(options, shares, HOLDERS, secrets, size, threshold));
        for (unsigned subset = 1; subset < 1 << HOLDERS; subset++) {
            size_t count = 0;
            for (size_t holder = HOLDERS; holder--;) {
                if (!(subset >> holder & 1)) continue;
                memcpy(chosen + count * size, shares + holder * size, size);
                points[count++] = (uint8_t)(holder + 1);
            }
            const secagg_options other_kernel = {1, !options->portable};
            OK(secagg_shamir_combine(&other_kernel, back, size, chosen, points, count));
            if (count >= threshold) SAME(back, secrets, size);
            if (count < threshold && size >= 16) CHECK(memcmp(back, secrets, size) != 0);
        }
    }
    release(secrets), release(shares), release(back), release(chosen);
}

static void most_holders(void) {
    enum { HOLDERS = SECAGG_MAX_HOLDERS, SIZE = 33 };
    uint8_t secrets[SIZE], shares[HOLDERS * SIZE], again[HOLDERS * SIZE], points[HOLDERS],
        back[SIZE];
    fill(secrets, SIZE);
    for (size_t i = 0; i < HOLDERS; i++) points[i] = (uint8_t)(i + 1);
    OK(secagg_shamir_split(NULL, shares, HOLDERS, secrets, SIZE, HOLDERS));
    OK(secagg_shamir_split(NULL, again, HOLDERS, secrets, SIZE, HOLDERS));
    CHECK(memcmp(shares, again, SIZE) != 0);
    OK(secagg_shamir_combine(NULL, back, SIZE, shares, points, HOLDERS));
    SAME(back, secrets, SIZE);
}

static void bad_arguments(void) {
    uint8_t output[512] = {0}, input[4] = {1, 2, 3, 4};
    REFUSED(secagg_shamir_split(NULL, output, 3, input, 1, 0));
    REFUSED(secagg_shamir_split(NULL, output, 3, input, 1, 4));
    REFUSED(secagg_shamir_split(NULL, output, SECAGG_MAX_HOLDERS + 1, input, 1, 2));
    REFUSED(secagg_shamir_split(NULL, output, 3, input, SIZE_MAX / 2, 2));
    REFUSED(secagg_shamir_split(NULL, output, 3, NULL, 1, 2));
    REFUSED(secagg_shamir_split(NULL, NULL, 3, input, 1, 2));
    REFUSED(secagg_shamir_combine(NULL, output, 1, input, (uint8_t[]){1, 1}, 2));
    REFUSED(secagg_shamir_combine(NULL, output, 1, input, (uint8_t[]){1, 0}, 2));
    REFUSED(secagg_shamir_combine(NULL, output, 1, input, input, 0));
    REFUSED(secagg_shamir_combine(NULL, output, 1, input, NULL, 2));
    REFUSED(secagg_shamir_combine(NULL, output, 1, NULL, input, 2));
    CHECK(all_zero(output, sizeof output));
}

int main(void) {
    known_line();
    const size_t sizes[] = {0, 1, 7, 8, 31, 32, 33, 200};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (size_t threshold = 1; threshold <= 5; threshold++) every_subset(sizes[i], threshold);
    }
    most_holders();
    bad_arguments();
}
