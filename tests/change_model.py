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


def origins(change):
    return np.zeros_like(change.values) if change.base is None else change.base


def same_bits(change):
    bits = f"u{change.values.itemsize}"
    return change.values.view(bits) == origins(change).view(bits)


def differences(change):
    values, base = numbers(change.values, change.dtype), numbers(origins(change), change.dtype)
    pairs = zip(same_bits(change), values, base, strict=True)
    return [0.0 if equal else value - origin for equal, value, origin in pairs]


def largest(change):
    sizes = [math.inf if math.isnan(d) else abs(d) for d in differences(change)]
    return max(sizes, default=0.0)


def dither_ranges(change):
    """Half the smaller gap from each value to its neighbours, within the cap."""
    bits = change.values.view(np.uint16) & 0x7FFF
    sizes, ups, downs = (
        numbers(b, change.dtype) for b in (bits, bits + 1, np.maximum(bits, 1) - 1)
    )
    cap = change.dither if change.dither > 0 else 0.0
    return [
        min((up - size) / 2, (size - down or math.inf) / 2, cap) if math.isfinite(size) else 0.0
        for size, up, down in zip(sizes, ups, downs, strict=True)
    ]


def scaled(change, position, seed):
    """What each word is before its random rounding."""
    width, count = change.word_bytes, change.values.size

    def in_range(x):
        return x if abs(x) < 2 ** (8 * width - 1) else 0.0

    if change.values.itemsize != 2:
        return [in_range(change.factor * d) for d in differences(change)]
    draws = np.frombuffer(
        stream(seed, (16 + width << 68) + position // width * 4, count * 4), "<i4"
    )
    columns = differences(change), dither_ranges(change), draws.tolist(), same_bits(change)
    results = []
    for d, a, draw, unchanged in zip(*columns, strict=True):
        x = in_range(change.factor * (d + a * ((2 * draw + 1) / 2**32)))
        if unchanged and x:
            most = math.floor(math.nextafter(a * abs(change.factor) * (1 - 2**-40), 0))
            x = max(-most, min(x, most))
        results.append(x)
    return results


def encode(changes, masks, offset, seed):
    vector = bytearray()
    for change in changes:
        width, count = change.word_bytes, change.values.size
        position, draw_bytes = offset + len(vector), max(width, 4)
        draws = stream(seed, (width << 68) + position // width * draw_bytes, count * draw_bytes)
        pads = [(stream(key, position, count * width), subtract) for key, subtract in masks]
        for i, x in enumerate(map(Fraction, scaled(change, position, seed))):
            draw = int.from_bytes(draws[i * draw_bytes : (i + 1) * draw_bytes], "little")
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
