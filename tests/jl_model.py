"""Joye and Libert's scheme in plain gmpy2, as in docs/reference/format-schemes.md."""

import hashlib
import itertools
import struct

import gmpy2


def number_bytes(modulus):
    return 8 * ((modulus.bit_length() + 63) // 64)


def key_bytes(modulus):
    return 8 * ((2 * modulus.bit_length() + 128 + 17 + 63) // 64)


def slots(modulus, word_bits):
    return (modulus.bit_length() - 2) // word_bits


def to_bytes(numbers, size, signed=False):
    return b"".join(int(number).to_bytes(size, "little", signed=signed) for number in numbers)


def from_bytes(data, size, signed=False):
    starts = range(0, len(data), size)
    return [int.from_bytes(data[at : at + size], "little", signed=signed) for at in starts]


def hash_to_group(modulus, context, block):
    size = number_bytes(modulus)
    for attempt in itertools.count():
        text = b"secagg jl hash v1" + struct.pack("<QQQ", block, attempt, size)
        digest = hashlib.shake_256(text + to_bytes([modulus], size) + context).digest(2 * size + 16)
        base = int.from_bytes(digest, "little") % modulus**2
        if gmpy2.gcd(base, modulus) == 1:
            return base
    raise AssertionError


def pack(modulus, words, word_bits):
    step = slots(modulus, word_bits)
    return [
        sum(word << (word_bits * i) for i, word in enumerate(words[at : at + step])) % modulus
        for at in range(0, len(words), step)
    ]


def encrypt_one(modulus, plaintext, base, key):
    square = modulus**2
    return int((1 + plaintext * modulus) * gmpy2.powmod(base, key, square) % square)


def encrypt(modulus, context, plaintexts, keys):
    return [
        encrypt_one(
            modulus, x, hash_to_group(modulus, context, i // len(keys)), keys[i % len(keys)]
        )
        for i, x in enumerate(plaintexts)
    ]
