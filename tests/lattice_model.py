"""Every byte of a lattice pad, in plain integers. It shares no code or algorithm with libsecagg."""

from itertools import count

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

DEGREE = 4096
Q = 65506 * 2**32 + 1
PSI = pow(3, (Q - 1) // (2 * DEGREE), Q)
POWERS = [pow(PSI, k, Q) for k in range(2 * DEGREE)]
# Entry i of an element in the NTT domain is the polynomial's value at PSI ** EXPONENTS[i].
EXPONENTS = [2 * int(f"{i:012b}"[::-1], 2) + 1 for i in range(DEGREE)]


def numbers(data, size, signed=False):
    cuts = range(0, len(data), size)
    return [int.from_bytes(data[at : at + size], "little", signed=signed) for at in cuts]


def to_bytes(values, size):
    return b"".join((value % 256**size).to_bytes(size, "little") for value in values)


def stream(seed, block, size):
    """Yield the numbers of `size` bytes in one block's stream."""
    counter = (block << 64).to_bytes(16, "big")
    cipher = Cipher(algorithms.AES(seed), modes.CTR(counter)).encryptor()
    for _ in count():
        yield from numbers(cipher.update(bytes(size * DEGREE)), size)


def public_element(seed, block):
    candidates = stream(seed, block, 6)
    first = [next(candidates) for _ in range(DEGREE)]
    spares = (candidate for candidate in candidates if candidate < Q)
    return [candidate if candidate < Q else next(spares) for candidate in first]


def errors(seed, block):
    bits = stream(seed, block, 8)
    return [next(bits).bit_count() - 32 for _ in range(DEGREE)]


def coefficient(element, k):
    """The definition of the inverse NTT, one coefficient at a time."""
    terms = (x * POWERS[-e * k % (2 * DEGREE)] for x, e in zip(element, EXPONENTS, strict=True))
    return sum(terms) * pow(DEGREE, -1, Q) % Q


def coefficients(element):
    """All of `coefficient` at once, as one product of big integers (Bluestein).

    It uses -(2j + 1) * k = (k - j)^2 - j^2 - k^2 - k, and that PSI ** (d * d) has period 4096.
    """
    by_exponent = dict(zip(EXPONENTS, element, strict=True))
    left = [by_exponent[2 * j + 1] * POWERS[-j * j % (2 * DEGREE)] % Q for j in range(DEGREE)]
    right = [POWERS[d * d % (2 * DEGREE)] for d in range(DEGREE)]
    slot = 14  # bytes: a sum of 4096 products is under 2^108
    left, right = (int.from_bytes(to_bytes(side, slot), "little") for side in (left, right))
    sums = numbers((left * right).to_bytes(2 * DEGREE * slot, "little"), slot)
    scale = pow(DEGREE, -1, Q)
    return [
        (sums[k] + sums[k + DEGREE]) * POWERS[-(k * k + k) % (2 * DEGREE)] * scale % Q
        for k in range(DEGREE)
    ]


def rounded(value):
    """round(value * 2^32 / Q) modulo 2^32. Q is odd, so there are no ties."""
    return (2 * value * 2**32 + Q) // (2 * Q) % 2**32


def product(secret, public_seed, block):
    """a * s, in the NTT domain."""
    pairs = zip(public_element(public_seed, block), numbers(secret, 16), strict=True)
    return [a * s % Q for a, s in pairs]


def pad_block(secret, public_seed, error_seed, block):
    """The aggregator's has no `error_seed`."""
    noise = errors(error_seed, block) if error_seed else [0] * DEGREE
    exact = coefficients(product(secret, public_seed, block))
    return [rounded(value + error) for value, error in zip(exact, noise, strict=True)]


def pad(secret, public_seed, error_seed, size, first=0):
    blocks = range(first // DEGREE, -(-(first + size) // DEGREE))
    words = [word for block in blocks for word in pad_block(secret, public_seed, error_seed, block)]
    return words[first % DEGREE :][:size]


def fold(words, word_bytes):
    """Signed words as the balanced digits of 32-bit coefficients."""
    digits, per = numbers(words, word_bytes, signed=True), 4 // word_bytes
    return [
        sum(digit << 8 * word_bytes * i for i, digit in enumerate(digits[at : at + per])) % 2**32
        for at in range(0, len(digits), per)
    ]


def evaluate(polynomial):
    """The NTT. Modulo X^n - r^2, the halves of the entries are the remainders by X^(n/2) -+ r."""

    def split(part, exponent):
        if len(part) == 1:
            return part
        half, root = len(part) // 2, POWERS[exponent // 2]
        pairs = list(zip(part[:half], part[half:], strict=True))
        plus, minus = ([(x + sign * root * y) % Q for x, y in pairs] for sign in (1, -1))
        return split(plus, exponent // 2) + split(minus, exponent // 2 + DEGREE)

    return split(polynomial, DEGREE)
