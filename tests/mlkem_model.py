"""ML-KEM-768's encapsulation from given randomness (FIPS 203, algorithms 14 and 17).

`cryptography` draws its own, so it could not make the same test vectors twice. Its decapsulation
checks this model. It is slow, and its time depends on secrets.
"""

import hashlib
from functools import cache

Q, RANK, DEGREE = 3329, 3, 256
# Pair i of an element in the NTT domain is the polynomial modulo X^2 - ROOTS[i].
ROOTS = [pow(17, 2 * int(f"{i:07b}"[::-1], 2) + 1, Q) for i in range(DEGREE // 2)]


def unpack(data, bits):
    number = int.from_bytes(data, "little")
    return [number >> at & 2**bits - 1 for at in range(0, 8 * len(data), bits)]


def compressed(polynomial, bits):
    rounded = ((2**bits * x + Q // 2) // Q % 2**bits for x in polynomial)
    return sum(x << bits * i for i, x in enumerate(rounded)).to_bytes(32 * bits, "little")


@cache
def powers(root):
    return [pow(root, j, Q) for j in range(DEGREE // 2)]


def dot(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True))


def ntt(polynomial):
    return [dot(polynomial[odd::2], powers(root)) % Q for root in ROOTS for odd in (0, 1)]


def inverse_ntt(element):
    rows = zip(*(powers(pow(root, -1, Q)) for root in ROOTS), strict=True)
    scale = pow(DEGREE // 2, -1, Q)
    return [dot(element[odd::2], row) * scale % Q for row in rows for odd in (0, 1)]


def product(f, g):
    result = []
    for root, a, b, c, d in zip(ROOTS, f[::2], f[1::2], g[::2], g[1::2], strict=True):
        result += [a * c + b * d * root, a * d + b * c]
    return result


def total(polynomials):
    return [sum(column) % Q for column in zip(*polynomials, strict=True)]


def uniform(seed):
    return [x for x in unpack(hashlib.shake_128(seed).digest(840), 12) if x < Q][:DEGREE]


def small(seed, number):
    draws = unpack(hashlib.shake_256(seed + bytes([number])).digest(128), 4)
    return [(draw & 3).bit_count() - (draw >> 2).bit_count() for draw in draws]


def encapsulate(public, message):
    """Return the shared secret and the ciphertext. `message` is 32 random bytes."""
    hashed = hashlib.sha3_512(message + hashlib.sha3_256(public).digest()).digest()
    shared, seed, rho = hashed[:32], hashed[32:], public[-32:]
    y = [ntt(small(seed, i)) for i in range(RANK)]

    def noisy_product(row, number):
        return total([inverse_ntt(total(map(product, row, y))), small(seed, number)])

    ciphertext = b""
    for i in range(RANK):
        row = [uniform(rho + bytes([i, j])) for j in range(RANK)]
        ciphertext += compressed(noisy_product(row, RANK + i), 10)
    t = [unpack(public[384 * i : 384 * (i + 1)], 12) for i in range(RANK)]
    bits = [bit * (Q + 1) // 2 for bit in unpack(message, 1)]
    return shared, ciphertext + compressed(total([noisy_product(t, 2 * RANK), bits]), 4)
