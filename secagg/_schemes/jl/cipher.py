"""Joye-Libert on a vector of words, under keys that the caller supplies.

Words are packed into plaintexts x modulo N. A ciphertext is `(1 + x*N) * base^key` modulo N^2,
where the base is a hash of a public context. Multiplying ciphertexts adds both their plaintexts and
their keys, so the sum of the keys opens the sum of the plaintexts, but no single one.

Two ciphertexts with the same key and base would reveal their difference. Within a vector no such
pair repeats. Between vectors, the caller must change the keys or the context.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..._native.base import Buffer, secret_buffer
from ..._native.jl import Group, Keys
from ..._native.vectors import Run
from ..scheme import Progress

# A key's word has this much room above the key, for the sum of all the nodes' keys.
_SUM_BITS = 17
MAX_NODES = 2**_SUM_BITS


def key_bits(modulus: int) -> int:
    """A key this long is within 2^-128 of uniform modulo the order of the group."""
    return 2 * modulus.bit_length() + 128


def key_bytes(modulus: int) -> int:
    """The size of a key's word, in whole limbs of 64 bits."""
    return 8 * math.ceil((key_bits(modulus) + _SUM_BITS) / 64)


class VectorCipher:
    """Ciphertext i takes key i mod K and the base H(context, i div K), so no pair repeats."""

    def __init__(self, modulus: int, context: bytes, runs: Sequence[Run], *, max_keys: int) -> None:
        self.group = Group(modulus)
        self._context = context
        self._runs = runs
        self._count = sum(map(self.group.count_for, runs))
        self.key_bits = key_bits(modulus)
        self.key_run = Run(key_bytes(modulus), min(max_keys, self._count))
        self.size = self._count * self.group.ciphertext_bytes

    def make_pads(self, pads: memoryview, keys: Buffer, progress: Progress) -> None:
        self._raise_bases(pads, Keys(keys, self.key_run, self.key_bits), progress)

    def pack(self, plaintexts: memoryview, words: memoryview) -> None:
        for run, packed in zip(self._runs, self.split(plaintexts), strict=True):
            self.group.pack(packed, words[: run.size], run)
            words = words[run.size :]

    def decrypt(
        self, plaintexts: memoryview, total: Buffer, key_sums: Buffer, progress: Progress
    ) -> None:
        keys = Keys(key_sums, self.key_run, self.key_bits + _SUM_BITS, negate=True)
        with secret_buffer(self.size) as pads:
            self._raise_bases(pads, keys, progress)
            self.group.decrypt(plaintexts, pads, total)

    def split(self, plaintexts: memoryview) -> list[memoryview]:
        """Each run starts a new plaintext, so no plaintext mixes word widths."""
        sizes = (self.group.count_for(run) * self.group.plaintext_bytes for run in self._runs)
        return [plaintexts[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _raise_bases(self, pads: memoryview, keys: Keys, progress: Progress) -> None:
        base_count = math.ceil(self._count / max(self.key_run.count, 1))
        self.group.make_pads(pads, self.group.hash(self._context, base_count), keys, progress)
