"""A node's plain vector in each encoding, from docs/reference/format.md. It uses no secagg.

`draws` gives the node's random bytes by name and size. `notes` is a dict that gets the values on
the way, for whoever compares their own.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import change_model
import noise_model
import numpy as np
import reference
import size_model
from message_model import FLOATS
from tag_model import integers

UNSIZED_VALUES = 256


class Words(NamedTuple):
    """The head, the sizes or one tensor, as the integers that its words stand for."""

    name: str
    width: int
    numbers: list[int]
    is_narrow: bool = False
    is_random: bool = False

    def to_bytes(self):
        return reference.masked([(self.width, number) for number in self.numbers], [])


class Change(NamedTuple):
    values: Any
    base: Any
    dtype: str
    word_bytes: int = 0
    factor: float = 0.0
    random: bool = False
    dither: float = 0.0


class Update(NamedTuple):
    values: dict
    weight: int
    base: dict | None = None

    def weight_of(self, tensor):
        return self.weight if tensor.weighted else 1

    def change(self, tensor):
        values, start = self.values[tensor.name].ravel(), (self.base or {}).get(tensor.name)
        origin = None if start is None else start.ravel().astype(values.dtype)
        return Change(values, origin, values.dtype.name)


def head(weight):
    return Words("the head", 16, [0, 0, weight])


def widest_first(tensors):
    return sorted(tensors, key=lambda words: -words.width)


def fixed_words(request, tensor, update):
    bits, fraction_bits = request.fixed_encoding(tensor)
    words = reference.quantize(update.values[tensor.name], update.weight_of(tensor), fraction_bits)
    return Words(tensor.name, bits // 8, words)


def fixed_vector(request, update):
    tensors = (fixed_words(request, tensor, update) for tensor in request.tensors)
    return [head(update.weight), *widest_first(tensors)]


def with_a_size(request):
    return [each for each in request.tensors if each.size > UNSIZED_VALUES and not each.tie]


def step_of(request, tensor, nodes, slack):
    return tensor.range / (2 ** (request.bits - 1) - 1 - nodes - slack)


def largest_change(change):
    if change.dtype in FLOATS:
        return change_model.largest(change)
    pairs = zip(change.values.tolist(), change_model.origins(change).tolist(), strict=True)
    return float(max(abs(value - origin) for value, origin in pairs))


def sizes_of(request, update, draws, notes):
    sizes = {}
    for index, tensor in enumerate(with_a_size(request)):
        change = update.change(tensor)
        largest, peak = largest_change(change), largest_change(change._replace(base=None))
        least = size_model.least_size(change.dtype, largest, peak, update.weight_of(tensor))
        sizes[tensor.name] = size_model.blurred(least, draws("size_seed", 32), index)
        notes.setdefault("sizes", {})[tensor.name] = {
            "largest_change": largest,
            "allowance": size_model.allowance(change.dtype, largest, peak),
            "least_size": least.to_bytes(64, "little"),
            "scale": size_model.scale_of(sizes[tensor.name]),
        }
    return sizes


def sized_vector(request, update, sizes, draws, notes):
    start = [head(update.weight), Words("the sizes", 64, list(sizes.values()))]
    tensors = [each for each in request.tensors if not each.tie]
    nodes = len(request.cohort)
    return sized_words(request, start, tensors, nodes, request.slack, update, sizes, draws, notes)


def sized_words(request, start, tensors, nodes, slack, update, sizes, draws, notes):
    """Return `start`, and then the words of `tensors` for a sum over `nodes`."""
    exact, narrow, exact_changes = [], [], 0
    for tensor in tensors:
        if tensor.name in sizes and not tensor.range:
            continue
        if tensor.dtype not in FLOATS:
            exact.append(fixed_words(request, tensor, update))
        elif tensor.name in sizes and not tensor.exact:
            narrow.append(tensor)
        else:
            change, seed = update.change(tensor), draws("exact_seed", 32)
            words = size_model.exact_words(change, update.weight_of(tensor), seed, exact_changes)
            exact.append(Words(tensor.name, 16, words))
            exact_changes += tensor.size

    vector = [*start, *widest_first(exact)]
    for tensor in narrow:
        step, change = step_of(request, tensor, nodes, slack), update.change(tensor)
        change = change._replace(
            word_bytes=request.bits // 8,
            factor=update.weight_of(tensor) / step,
            random=sizes[tensor.name] > Fraction(tensor.range) * size_model.SIZE_UNITS,
            dither=change_model.largest(change),
        )
        facts = {"step": step, "factor": change.factor, "random": change.random}
        notes.setdefault("narrow", {})[tensor.name] = facts
        vector.append(rounded(tensor.name, change, vector, draws))
    return vector


def rounded(name, change, before, draws):
    """A change's words with their padding, which follow the words of `before`."""
    width, offset = change.word_bytes, sum(each.width * len(each.numbers) for each in before)
    zeros = np.zeros(-change.values.size * width % 4 // width, change.values.dtype)
    padding = change._replace(values=zeros, base=None, dither=0.0)
    words = change_model.encode([change, padding], [], offset, draws("rounding_seed", 32))
    return Words(name, width, integers(words, width), width <= 4, change.random)


def noise_plan(request):
    """Return the bits of a word, the steps `U` in the clip norm, and the variance `V`."""
    noise, n, rows = request.noise, len(request.cohort), request.noise.max_rows or 1
    values = sum(each.size for each in request.tensors if each.dtype in FLOATS and not each.tie)
    root = math.isqrt(values - 1) + 1

    def finest(bits):
        for steps in (2**exponent for exponent in range(40, -1, -1)):
            variance = (Fraction(noise.multiplier) * (steps + root)) ** 2 / noise.honest
            room = 2 ** (bits - 1) - 1 - n * (rows * steps + 1) - request.slack
            fits = room >= 0 and 12**2 * n * variance <= room**2
            if fits and steps * rows <= 2**40 and variance <= 2**80:
                return steps, variance
        return 0, 0

    steps, variance = finest(32)
    if steps >= 100 * root and variance >= 16:
        return 32, steps, variance
    return 64, *finest(64)


def noisy_vector(request, update, draws, notes):
    bits, steps, variance = noise_plan(request)
    rows, width = request.noise.max_rows or 1, bits // 8
    tensors = [each for each in request.tensors if each.dtype in FLOATS and not each.tie]
    differences = [d for each in tensors for d in change_model.differences(update.change(each))]
    norm = math.hypot(*differences) if all(map(math.isfinite, differences)) else math.inf
    factor = steps * rows / max(norm, rows * request.noise.clip_norm)

    used = float(variance)
    if used < variance:
        used = math.nextafter(used, math.inf)
    assert len(differences) <= noise_model.BATCH
    noise = noise_model.batch(noise_model.tables(used), draws("noise_seed", 32), width, 0)
    notes["noise"] = {"word_bits": bits, "steps": steps, "variance": used, "factor": factor}
    notes["noise"]["samples"] = noise[: len(differences)]

    vector, samples = [head(1)], iter(noise)
    for tensor in tensors:
        change = update.change(tensor)._replace(word_bytes=width, factor=factor)
        words = rounded(tensor.name, change, vector, draws)
        vector.append(words._replace(numbers=[word + next(samples) for word in words.numbers]))
    return vector
