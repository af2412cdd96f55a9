"""Patches and their proofs, from docs/reference/format.md and format-handshake.md. No secagg."""

import struct
from fractions import Fraction
from typing import NamedTuple

import change_model
import numpy as np
import round_model
import word_model
from blake3 import blake3
from message_model import FLOATS, Tensor, bitmap, blob, prefix, text, u32, u64
from word_model import Words

CHANGE, MEAN, VALUES, TIED = range(4)


class Entry(NamedTuple):
    tensor: Tensor
    form: int
    words: Words | None = None
    factor: float = 0.0
    non_negative: bool = False
    fraction_bits: int = 0
    divisor: int = 1
    tied_to: str = ""

    def to_bytes(self):
        start = self.tensor.shape_field + bytes([self.form])
        if self.form == CHANGE:
            return start + struct.pack("<Bd?", self.words.width, self.factor, self.non_negative)
        if self.form == MEAN:
            return start + struct.pack("<BBQ", self.words.width, self.fraction_bits, self.divisor)
        return start + text(self.tied_to) if self.form == TIED else start

    def values(self, base):
        """Of a tensor that is not tied."""
        dtype, numbers = change_model.numpy_dtype(self.tensor.dtype), self.words.numbers
        if self.form == CHANGE:
            start = base.get(self.tensor.name, np.zeros(self.tensor.shape, dtype)).ravel()
            values, _ = change_model.decode(numbers, self.tensor.dtype, start, self.factor)
            if self.non_negative:
                values[np.signbit(values)] = 0
        elif self.form == MEAN:
            values = np.array([self._mean(word) for word in numbers], dtype)
        else:
            values = np.array(numbers, dtype)
        return values.reshape(self.tensor.shape)

    def _mean(self, word):
        if self.tensor.dtype not in FLOATS:
            return round(Fraction(word, self.divisor))
        divisor, high = float(self.divisor) * 2.0**self.fraction_bits, float(word)
        mean = high / divisor
        if self.words.width == 16:
            remainder = float(Fraction(high) - Fraction(mean) * Fraction(divisor))
            mean += (remainder + float(word - int(high))) / divisor
        return change_model.nearest(mean, self.tensor.dtype)


def with_checksum(body):
    return body + blake3(body).digest()


def patch(base_digest, entries, proof=b""):
    listed = u32(len(entries)) + b"".join(entry.to_bytes() for entry in entries)
    words = b"".join(entry.words.to_bytes() for entry in entries if entry.words)
    start = prefix(16, 3) + blob(blob(base_digest) + listed + u64(len(proof)))
    return with_checksum(start + words + proof)


def applied(entries, base):
    model = dict(base)
    for entry in entries:
        model[entry.tensor.name] = model[entry.tied_to] if entry.tied_to else entry.values(base)
    return model


class Outcome(NamedTuple):
    """A fixed or sized round's sums, each from `round_model.added`."""

    request: round_model.Request
    counted: tuple[int, ...]
    first: tuple
    second: tuple | None = None
    non_negative: tuple[str, ...] = ()  # the tensors whose flag is 1

    def _summed_again(self):
        if self.request.is_fixed:
            return []
        second = round_model.second_sum_after(self.request, self.counted, self.first[0])
        return second.tensors(self.request)

    def _unread(self):
        """The tensors whose words in the first sum, if any, count for nothing."""
        if self.request.is_fixed:
            return set()
        sized, scales = word_model.with_a_size(self.request), round_model.scales_in(self.first[0])
        still = [tensor for tensor, scale in zip(sized, scales, strict=True) if scale == 0]
        return {tensor.name for tensor in still + self._summed_again()}

    def entries(self):
        """For each tensor that has words that count, aux vars included, or is tied to one."""
        request, unread, found = self.request, self._unread(), {}
        first = {words.name: words for words in self.first[0] if words.name not in unread}
        second = {words.name: words for words in self.second[0]} if self.second else {}
        again = {tensor.name: tensor for tensor in self._summed_again()}
        for tensor in request.tensors:
            name = tensor.name
            if tensor.tie and (tied_to := request.tensors[tensor.tie - 1].name) in found:
                found[name] = Entry(tensor, TIED, tied_to=tied_to)
            elif name in second:
                found[name] = self._entry(again[name], second[name], len(self.counted))
            elif name in first:
                found[name] = self._entry(tensor, first[name], len(request.cohort))
        return list(found.values())

    def _entry(self, tensor, padded, nodes):
        request, words = self.request, padded._replace(numbers=padded.numbers[: tensor.size])
        divisor = self.first[0][0].numbers[2] if tensor.weighted else len(self.counted)
        if request.is_fixed or tensor.dtype not in FLOATS:
            fraction_bits = request.fixed_encoding(tensor)[1]
            return Entry(tensor, MEAN, words, fraction_bits=fraction_bits, divisor=divisor)
        step = word_model.step_of(request, tensor, nodes, 0) if words.is_narrow else 2.0**-64
        return Entry(tensor, CHANGE, words, step / divisor, tensor.name in self.non_negative)

    def listed(self):
        return [entry for entry in self.entries() if not entry.tensor.name.startswith("aux/")]

    def proof(self):
        """With the aux vars, whose words must not be narrow."""
        has_aux = any(tensor.name.startswith("aux/") for tensor in self.request.tensors)
        proof = blob(self.request.message) + blob(bitmap(self.counted))
        proof += bytes([self.second is not None, has_aux])
        proof += self._sum_in_proof(*self.first, self._unread())
        return proof + self._sum_in_proof(*self.second, ()) if self.second else proof

    def _sum_in_proof(self, vector, tags, unread):
        listed = {entry.tensor.name for entry in self.listed()}
        (head, _), *parts = round_model.parts_of(vector)
        proof = b"".join(words.to_bytes() for words in head) + tags[0]
        for (part, _), tag in zip(parts, tags[1:], strict=True):
            if not (part[0].is_narrow and part[0].name in unread):
                proof += tag + b"".join(it.to_bytes() for it in part if it.name not in listed)
        return proof

    def patch(self):
        return patch(self.request.base_digest, self.listed(), self.proof())
