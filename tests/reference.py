"""A slow, plain model of the encoding and of LOM. The C code must give the same bytes."""

import hashlib
import hmac
from fractions import Fraction

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def exact(array):
    """The values of an array as fractions, in row-major order."""
    is_float = array.dtype.kind not in "biu"
    return [Fraction(float(x) if is_float else int(x)) for x in array.reshape(-1)]


def quantize(array, weight, fraction_bits):
    return [round(weight * value * 2**fraction_bits) for value in exact(array)]


def stream(seed, size):
    """AES-256 of the counters 0, 1, 2, ... as 128-bit big-endian blocks."""
    counters = b"".join(block.to_bytes(16, "big") for block in range(size // 16 + 1))
    return Cipher(algorithms.AES(seed), modes.ECB()).encryptor().update(counters)[:size]


def masked(words, masks):
    """`words` are (width in bytes, integer) pairs, and `masks` (seed, subtract) pairs."""
    size = sum(width for width, _ in words)
    streams = [(stream(seed, size), -1 if subtract else 1) for seed, subtract in masks]
    vector = bytearray()
    for width, word in words:
        at = len(vector)
        word += sum(sign * int.from_bytes(pad[at : at + width], "little") for pad, sign in streams)
        vector += (word % 256**width).to_bytes(width, "little")
    return bytes(vector)


def pair_seed(pair_secret, request_digest, first, second):
    """HKDF-SHA256, spelt out."""
    info = b"secagg mask" + first.to_bytes(4, "little") + second.to_bytes(4, "little")
    key = hmac.digest(request_digest, pair_secret, hashlib.sha256)
    return hmac.digest(key, info + b"\x01", hashlib.sha256)


def weighted_mean(arrays, weights):
    columns = zip(*map(exact, arrays), strict=True)
    return [
        sum(weight * value for weight, value in zip(weights, column, strict=True)) / sum(weights)
        for column in columns
    ]


def gf_multiply(a, b):
    product = 0
    for bit in range(8):
        product ^= (a << bit) * (b >> bit & 1)
    for bit in range(14, 7, -1):
        product ^= (0x11B << (bit - 8)) * (product >> bit & 1)
    return product


def shamir_share(coefficients, point):
    """`coefficients` are byte strings, the secret first."""
    share = bytes(len(coefficients[0]))
    for row in reversed(coefficients):
        share = bytes(gf_multiply(a, point) ^ b for a, b in zip(share, row, strict=True))
    return share
