"""Joye-Libert in a session: fresh keys travel under LOM masks, ahead of their ciphertexts."""

from collections.abc import Sequence

from ..._native import vectors
from ..._native.base import Buffer, allocate, wipe
from ..._native.jl import draw_keys, secret_buffer
from ..._native.vectors import Mask, Run, Source
from ..scheme import HEAD, Progress
from .cipher import VectorCipher

# Part of the wire format. More keys would lengthen the upload, and save under 5% of the work.
KEYS_PER_BASE = 128


class JoyeLibert:
    # Without it, whoever saw every upload would learn the sum of the keys, and so of the values.
    masks_with_aggregator = True
    checks_range_first = True

    def __init__(self, modulus: int, digest: bytes, runs: Sequence[Run]) -> None:
        self._cipher = VectorCipher(modulus, b"round" + digest, runs[1:], max_keys=KEYS_PER_BASE)
        self._plain_size = vectors.size_of(runs)
        self.masked_runs = (HEAD, self._cipher.key_run)
        self._masked_size = vectors.size_of(self.masked_runs)
        self.payload_size = self._masked_size + self._cipher.size

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        masked, pads = payload[: self._masked_size], payload[self._masked_size :]
        keys = masked[HEAD.size :]
        try:
            draw_keys(keys, self._cipher.key_run, self._cipher.key_bits)
            self._cipher.make_pads(pads, keys, progress)
            vectors.apply_masks(masked, masked, self.masked_runs, masks)
        except BaseException:
            wipe(payload)
            raise

    def protect(
        self,
        payload: memoryview,
        sources: Sequence[Source],
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        with secret_buffer(self._plain_size) as plain:
            vectors.encode(plain, sources)  # first, so that a bad value costs no exponentiations
            if not precomputed:
                self.precompute(payload, masks, progress)
            vectors.add(payload[: HEAD.size], plain[: HEAD.size], [HEAD])
            self._cipher.encrypt(payload[self._masked_size :], plain[HEAD.size :])
        if precomputed:
            progress(1, 1)

    def start_total(self, total: memoryview) -> None:
        self._cipher.group.start_product(total[self._masked_size :])

    def add(self, total: memoryview, payload: Buffer) -> None:
        split, parts = self._masked_size, memoryview(payload)
        self._cipher.group.multiply(total[split:], parts[split:])  # first: only this can refuse
        vectors.add(total[:split], parts[:split], self.masked_runs)

    def open(self, total: Buffer, unmasked: Buffer, progress: Progress) -> Buffer:
        plain, view = allocate(self._plain_size)
        opened = memoryview(unmasked)
        view[: HEAD.size] = opened[: HEAD.size]
        product = memoryview(total)[self._masked_size :]
        self._cipher.decrypt(view[HEAD.size :], product, opened[HEAD.size :], progress)
        return plain
