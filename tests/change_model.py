"""A slow, plain model of the calls on changes. The C code must give the same bytes."""

import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def stream(seed, position, size):
    """Bytes of AES-256 over 128-bit big-endian counters, from any position."""
    first, skip = divmod(position, 16)
    counters = b"".join((first + i).to_bytes(16, "big") for i in range((skip + size) // 16 + 1))
    return Cipher(algorithms.AES(seed), modes.ECB()).encryptor().update(counters)[skip:][:size]


def numbers(array, dtype):
    with np.errstate(invalid="ignore"):
        return array.view(numpy_dtype(dtype)).astype(np.float64).tolist()


def differences(change):
    values = change.values
    base = np.zeros_like(values) if change.base is None else change.base
    same = values.view(f"u{values.itemsize}") == base.view(f"u{values.itemsize}")
    pairs = zip(same, numbers(values, change.dtype), numbers(base, change.dtype), strict=True)
    return [0.0 if equal else value - origin for equal, value, origin in pairs]


def largest(change):
    sizes = [math.inf if math.isnan(d) else abs(d) for d in differences(change)]
    return max(sizes, default=0.0)


def encode(changes, masks, offset, seed):
    vector = bytearray()
    for change in changes:
        width, count = change.word_bytes, change.values.size
        position, draw_bytes = offset + len(vector), max(width, 4)
        draws = stream(seed, (width << 68) + position // width * draw_bytes, count * draw_bytes)
        pads = [(stream(key, position, count * width), subtract) for key, subtract in masks]
        for i, d in enumerate(differences(change)):
            draw = int.from_bytes(draws[i * draw_bytes : (i + 1) * draw_bytes], "little")
            x = change.factor * d
            x = Fraction(x if abs(x) < 2 ** (8 * width - 1) else 0)
            word = draw if change.random else math.floor(x + Fraction(draw % 2**32, 2**32))
            for pad, subtract in pads:
                word += (-1) ** subtract * int.from_bytes(pad[i * width :][:width], "little")
            vector += (word % 256**width).to_bytes(width, "little")
    return bytes(vector)


def nearest(value, dtype):
    """One rounding of a double, ties to even, that stops at the greatest finite value."""
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    step = Fraction(2) ** (max(math.frexp(value)[1] - 1, info.minexp) - info.nmant)
    rounded = min(round(abs(Fraction(value)) / step) * step, Fraction(float(info.max)))
    return math.copysign(float(rounded), value)


def decode(words, dtype, base, factor):
    """`words` are integers, and `base` is an array."""
    values, peak = base.copy(), 0.0
    for i, (word, origin) in enumerate(zip(words, numbers(base, dtype), strict=True)):
        if math.isfinite(origin):
            value = origin + float(word) * factor
            value = math.copysign(min(abs(value), sys.float_info.max), value)
            peak = max(peak, abs(value))
            if word:
                values.view(numpy_dtype(dtype))[i] = nearest(value, dtype)
    return values, peak
