"""Joye-Libert in a session: fresh keys travel under LOM masks, ahead of their ciphertexts.

The product of the nodes' ciphertexts is an encryption of the sum of their words, under the sum of
their keys. The published scheme needs a dealer to give the aggregator that sum. Here each node
draws its own keys for each message, and the LOM masks reveal only their sum. So there is no dealer,
no key serves twice, and dropouts are handled as for LOM.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from ..._native import digits, vectors
from ..._native.base import Buffer, allocate, secret_buffer, wipe
from ..._native.jl import draw_keys
from ..._native.vectors import Mask, Run
from ..lom import unmasked
from ..scheme import Opened, Progress
from ..vector import NARROW_ALIGNMENT, Vector, Words
from .cipher import VectorCipher

# Part of the wire format. More keys would lengthen the upload, and save under 5% of the work.
KEYS_PER_BASE = 128


class JoyeLibert:
    """A `Scheme`. Its payload is the head and the keys, both masked, and then the ciphertexts."""

    # Without it, whoever saw every upload would learn the sum of the keys, and so of the values.
    masks_with_aggregator = True
    checks_range_first = True
    exact_words_wrap = False  # words share a plaintext, so a carry runs into the next one

    def __init__(self, vector: Vector, digest: bytes, modulus: int) -> None:
        self._vector, self._modulus = vector, modulus
        # Each narrow tensor has plaintexts of its own, so a sum that wraps spoils no other.
        folded = (Run(NARROW_ALIGNMENT, run.size // NARROW_ALIGNMENT) for run in vector.narrow)
        self._runs = (*vector.exact, *folded)
        self._cipher = VectorCipher(modulus, b"round" + digest, self._runs, max_keys=KEYS_PER_BASE)
        self._masked_runs = (*vector.head, self._cipher.key_run)
        self._masked_size = vectors.size_of(self._masked_runs)
        self.payload_size = self._masked_size + self._cipher.size
        self.windows = [slice(0, self.payload_size)]

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        masked, pads = payload[: self._masked_size], payload[self._masked_size :]
        keys = masked[self._vector.head_size :]
        try:
            draw_keys(keys, self._cipher.key_run, self._cipher.key_bits)
            self._cipher.make_pads(pads, keys, progress)
            vectors.apply_masks(masked, masked, self._masked_runs, masks)
        except BaseException:
            wipe(payload)
            raise

    def protect(
        self,
        payload: memoryview,
        words: Words,
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        vector, cipher = self._vector, self._cipher
        with secret_buffer(vector.size) as plain, secret_buffer(cipher.size // 2) as plaintexts:
            words.write(plain, 0)  # first, so that a bad value costs no exponentiations
            if not precomputed:
                self.precompute(payload, masks, progress)
            vectors.add(payload[: vector.head_size], plain[: vector.head_size], vector.head)
            if vector.narrow:
                digits.fold(plain[vector.narrow_start :], vector.narrow[0].word_bytes)
            cipher.pack(plaintexts, plain[vector.head_size :])
            narrow = cipher.split(plaintexts)[len(vector.exact) :]
            for packed, is_random in zip(narrow, words.random, strict=True):
                self._randomize_if(is_random, packed)
            cipher.group.encrypt(payload[self._masked_size :], plaintexts)
        if precomputed:
            progress(1, 1)

    def stream(
        self, words: Words, masks: Sequence[Mask], progress: Progress
    ) -> Iterator[memoryview]:
        """In one part: a model that this scheme can handle in time fits in memory."""
        with secret_buffer(self.payload_size) as payload:
            self.protect(payload, words, masks, progress, precomputed=False)
            yield payload

    def start_total(self, total: memoryview) -> None:
        self._cipher.group.start_product(total[self._masked_size :])

    def add(self, total: memoryview, part: Buffer, start: int = 0) -> None:
        split, payload = self._masked_size, memoryview(part)
        self._cipher.group.multiply(total[split:], payload[split:])  # first: only this can refuse
        vectors.add(total[:split], payload[:split], self._masked_runs)

    def open(self, total: memoryview, masks: Sequence[Mask], progress: Progress) -> Opened:
        vector, cipher = self._vector, self._cipher
        opened = unmasked(total, self._masked_runs, masks, 0, self._masked_size)
        plain, plaintexts = allocate(vector.size)[1], allocate(cipher.size // 2)[1]
        plain[: vector.head_size] = opened[: vector.head_size]
        cipher.decrypt(plaintexts, total[self._masked_size :], opened[vector.head_size :], progress)
        starts = accumulate((run.size for run in self._runs), initial=vector.head_size)
        # Narrow tensors are unpacked only on demand, as one whose sum wrapped must not be read.
        narrow = {}
        for start, run, packed in zip(starts, self._runs, cipher.split(plaintexts), strict=False):
            if start < vector.narrow_start:
                cipher.group.unpack(plain[start : start + run.size], packed, run)
            else:
                narrow[start] = run, packed

        def read(start: int, size: int) -> Buffer:
            if start < vector.narrow_start or not size:
                return plain[start : start + size]
            run, packed = narrow[start]
            words = allocate(size)[1]
            cipher.group.unpack(words, packed, run)
            digits.unfold(words, vector.narrow[0].word_bytes)
            return words

        return read

    def _randomize_if(self, wanted: bool, plaintexts: memoryview) -> None:
        """Plaintexts add modulo N, so only one that is uniform modulo N hides the others' sum.

        Random words would not: the carry out of the highest would show. The draw is made and
        blended in either way, so that the time taken does not tell.
        """
        size = self._cipher.group.plaintext_bytes
        drawn = (secrets.randbelow(self._modulus) for _ in range(len(plaintexts) // size))
        uniform = np.frombuffer(b"".join(each.to_bytes(size, "little") for each in drawn), np.uint8)
        packed = np.frombuffer(plaintexts, np.uint8)
        selector = np.uint8(0xFF if wanted else 0)
        packed ^= (packed ^ uniform) & selector  # `uniform` where the selector's bits are set
