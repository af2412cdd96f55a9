"""Lattice pads: 32-bit words that add up, nearly, as their secrets do."""

from typing import Any

from .._base.errors import UsageError
from .base import Buffer, check, ffi, lib, options, pointer, wipe
from .vectors import SEED_BYTES, Run

DEGREE: int = lib.SECAGG_LATTICE_DEGREE
SECRET = Run(word_bytes=lib.SECAGG_LATTICE_SECRET_BYTES // DEGREE, count=DEGREE)
COEFFICIENT_BYTES = 4


class Pad:
    """One message's pad. Its prepared secret is wiped by `close`, or else when it is collected.

    A node's has errors, and can only be added. The aggregator's is that of the sum of the secrets,
    has none, and can only be removed.
    """

    def __init__(self, secret: Buffer, public_seed: bytes, error_seed: Buffer | None) -> None:
        opened = ffi.new("secagg_lattice_pad **")
        errors = ffi.NULL if error_seed is None else pointer(error_seed, SEED_BYTES)
        seed = pointer(public_seed, SEED_BYTES)
        check(lib.secagg_lattice_open(opened, pointer(secret, SECRET.size), seed, errors))
        self._handle = ffi.gc(opened[0], lib.secagg_lattice_close)

    @classmethod
    def draw(cls, secret: memoryview, public_seed: bytes) -> "Pad":
        """Write a fresh secret, for the caller to mask, and return its pad."""
        error_seed = bytearray(SEED_BYTES)
        try:
            outputs = pointer(secret, SECRET.size), pointer(error_seed, SEED_BYTES)
            check(lib.secagg_lattice_draw(*outputs))
            return cls(secret, public_seed, error_seed)
        finally:
            wipe(error_seed)

    def add(self, words: memoryview, base: Buffer | None, first: int) -> None:
        """Set `words` to `base` (may be `words`; None for zeros) plus the pad from `first` on."""
        self._apply(lib.secagg_lattice_add, words, base, first)

    def remove(self, words: memoryview, base: Buffer, first: int) -> None:
        """Set `words` to `base` (may be `words`) less the pad from coefficient `first` on."""
        self._apply(lib.secagg_lattice_remove, words, base, first)

    def close(self) -> None:
        self._handle = None  # a call in another thread keeps its own reference until it ends

    def _apply(self, call: Any, words: memoryview, base: Buffer | None, first: int) -> None:
        handle = self._handle
        if handle is None:
            raise UsageError("this pad has been closed; a secret serves one message")
        count = words.nbytes // COEFFICIENT_BYTES
        size = count * COEFFICIENT_BYTES
        start = ffi.NULL if base is None else pointer(base, size)
        check(call(options(), pointer(words, size), start, count, handle, first))
