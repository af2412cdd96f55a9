"""Joye-Libert's arithmetic. Numbers lie end to end in buffers, as the header describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.errors import PeerError
from .base import Buffer, check, ffi, lib, options, pointer, thread_count
from .vectors import Run

# About half a second of one thread, at 2,048 bits, where the pads share a base.
_PADS_PER_STEP = 128


class Keys(NamedTuple):
    """Keys below 2^`bits`, laid out as `run`."""

    data: Buffer
    run: Run
    bits: int
    negate: bool = False

    def __repr__(self) -> str:
        return "Keys(...)"


def draw_keys(keys: memoryview, run: Run, bits: int) -> None:
    check(lib.secagg_jl_draw_keys(pointer(keys, run.size), run.count, run.word_bytes, bits))


class Group:
    """The units modulo N^2. The caller has decided that N is safe enough."""

    def __init__(self, modulus: int) -> None:
        self.bits = modulus.bit_length()
        self.plaintext_bytes = 8 * -(-self.bits // 64)
        self.ciphertext_bytes = 2 * self.plaintext_bytes
        self._digits = modulus.to_bytes(self.plaintext_bytes, "little")

    def count_for(self, run: Run) -> int:
        """Return the number of plaintexts that hold `run`."""
        return -(-run.count // ((self.bits - 2) // (8 * run.word_bytes)))

    def hash(self, context: bytes, count: int) -> bytearray:
        bases = bytearray(count * self.ciphertext_bytes)
        output = self._wide(bases, count)
        check(lib.secagg_jl_hash(output, count, self._modulus(), context, len(context)))
        return bases

    def make_pads(
        self, pads: memoryview, bases: Buffer, keys: Keys, progress: Callable[[int, int], object]
    ) -> None:
        """Raise each base to each key, in steps short enough for progress and Ctrl-C."""
        count, base_count = self._count(pads), self._count(bases)
        output, inputs = self._wide(pads, count), self._wide(bases, base_count)
        key_bytes = pointer(keys.data, keys.run.size)
        exponents = ffi.new(
            "secagg_jl_keys *",
            (key_bytes, keys.run.count, keys.run.word_bytes, keys.bits, keys.negate),
        )
        # A pad costs more with a longer modulus, and four times more with a base of its own.
        halvings = max(self.bits // 2048 - 1, 0) + (2 if keys.run.count == 1 else 0)
        step = (_PADS_PER_STEP >> halvings) * thread_count()
        modulus = self._modulus()
        progress(0, count or 1)
        for first in range(0, count or 1, step):
            size, start = min(step, count - first), output + first * self.ciphertext_bytes
            check(
                lib.secagg_jl_pads(
                    options(), start, size, first, modulus, inputs, base_count, exponents
                )
            )
            progress(first + size or 1, count or 1)

    def pack(self, plaintexts: memoryview, words: Buffer, run: Run) -> None:
        count = self.count_for(run)
        output, inputs = self._narrow(plaintexts, count), pointer(words, run.size)
        check(lib.secagg_jl_pack(output, count, self._modulus(), inputs, [run]))

    def unpack(self, words: memoryview, plaintexts: Buffer, run: Run) -> None:
        count = self.count_for(run)
        output, inputs = pointer(words, run.size), self._narrow(plaintexts, count)
        status = lib.secagg_jl_unpack(output, [run], self._modulus(), inputs, count)
        if status == lib.SECAGG_OUT_OF_RANGE:
            raise PeerError("the sum does not fit its words: a node encrypted values out of range")
        check(status)

    def encrypt(self, pads: memoryview, plaintexts: Buffer) -> None:
        """Turn the pads into ciphertexts."""
        count = self._count(pads)
        output, inputs = self._wide(pads, count), self._narrow(plaintexts, count)
        check(lib.secagg_jl_encrypt(options(), output, self._modulus(), inputs, count))

    def start_product(self, total: memoryview) -> None:
        """Turn zeros into ones."""
        total[:: self.ciphertext_bytes] = b"\1" * self._count(total)

    def multiply(self, total: memoryview, ciphertexts: Buffer) -> None:
        count = self._count(total)
        output, inputs = self._wide(total, count), self._wide(ciphertexts, count)
        status = lib.secagg_jl_multiply(options(), output, self._modulus(), inputs, count)
        if status == lib.SECAGG_OUT_OF_RANGE:
            raise PeerError("a ciphertext is outside the group: it must be a unit modulo N^2")
        check(status)

    def decrypt(self, plaintexts: memoryview, pads: Buffer, total: Buffer) -> None:
        count = self._count(total)
        output, inputs = self._narrow(plaintexts, count), self._wide(total, count)
        status = lib.secagg_jl_decrypt(
            options(), output, self._modulus(), self._wide(pads, count), inputs, count
        )
        if status == lib.SECAGG_NOT_AUTHENTIC:
            raise PeerError(
                "the ciphertexts do not decrypt: one is damaged or missing, or was made with "
                "another key or for another round"
            )
        check(status)

    def _modulus(self) -> Any:
        # The struct only borrows the digits, which live as long as the group.
        digits = pointer(self._digits, self.plaintext_bytes)
        return ffi.new("secagg_jl_modulus *", (digits, self.plaintext_bytes))

    def _count(self, numbers: Buffer) -> int:
        return len(numbers) // self.ciphertext_bytes

    def _wide(self, numbers: Buffer, count: int) -> Any:
        return pointer(numbers, count * self.ciphertext_bytes)

    def _narrow(self, numbers: Buffer, count: int) -> Any:
        return pointer(numbers, count * self.plaintext_bytes)
