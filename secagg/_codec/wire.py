"""The parts that every message and file is made of. docs/reference/format.md gives the whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

import numpy as np

from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import PathLike, as_path
from .._base.openssl import new_sha256
from .._native.base import Buffer, allocate
from .kinds import Kind, expect

DIGEST_BYTES = 32

T = TypeVar("T")


def sha256(*parts: Buffer) -> bytes:
    state = new_sha256()
    for part in parts:
        state.update(part)
    return state.digest()


def joined(parts: Iterable[Buffer], size: int) -> bytes:
    """`size` bytes in parts, end to end. For large ones it is far faster than `bytes.join`."""
    whole, rest = allocate(size)
    for part in parts:
        rest[: len(part)] = part
        rest = rest[len(part) :]
    return whole


def uint(number: int, size: int) -> bytes:
    return number.to_bytes(size, "little")


def blob(data: Buffer) -> bytes:
    return uint(len(data), 4) + data


def text(string: str) -> bytes:
    return blob(string.encode())


def bitmap(indices: Iterable[int]) -> bytes:
    """A set of roster positions, one bit each, up to the last one that is set."""
    listed = list(indices)
    bits = np.zeros(max(listed, default=-1) + 1, np.uint8)
    bits[listed] = 1
    return np.packbits(bits, bitorder="little").tobytes()


def positions(bits: Buffer) -> tuple[int, ...]:
    unpacked = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    return tuple(np.flatnonzero(unpacked).tolist())


def with_checksum(body: bytes) -> bytes:
    return body + sha256(body)


def checksummed(parts: Iterable[Buffer]) -> Iterator[Buffer]:
    """As `with_checksum`, for a file that passes by in parts."""
    checksum = new_sha256()
    for part in parts:
        checksum.update(part)
        yield part
    yield checksum.digest()


def as_bytes(message: Any) -> memoryview:
    try:
        view = memoryview(message)
    except TypeError:
        raise UsageError(f"a message must be bytes-like, not {type(message).__name__}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


class Reader:
    """Reads fields in order. Bytes that do not fit raise `PeerError`, and nothing else."""

    def __init__(self, data: Buffer, kind: Kind, version: int = 1) -> None:
        self._rest = memoryview(data)
        self.kind, self.version, self.label = kind, version, kind.label

    @property
    def remaining(self) -> int:
        return len(self._rest)

    def damaged(self, reason: str) -> PeerError:
        return PeerError(f"this {self.label} is damaged: {reason}; get it again from its source")

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise self.damaged("it is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def take_last(self, size: int) -> memoryview:
        self._rest, taken = self.take(max(len(self._rest) - size, 0)), self.take(size)
        return taken

    def raw(self, size: int) -> bytes:
        return bytes(self.take(size))

    def uint(self, size: int, most: int | None = None, what: str = "a number") -> int:
        number = int.from_bytes(self.take(size), "little")
        if most is not None and number > most:
            raise PeerError(
                f"{what} in this {self.label} is {number:,}, over the limit of {most:,}"
            )
        return number

    def blob(self, most: int | None = None) -> bytes:
        return self.raw(self.uint(4, most, "a field's length"))

    def text(self, most: int) -> str:
        try:
            return self.blob(most).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name is not UTF-8") from None

    def end(self) -> None:
        if self.remaining:
            raise self.damaged("it has bytes left over")

    @contextmanager
    def validating(self) -> Iterator[None]:
        """What would be the caller's mistake in an argument is the sender's in a message."""
        try:
            yield
        except UsageError as error:
            raise PeerError(f"this {self.label} is not valid: {error}") from None


def open_message(data: Buffer, *expected: Kind) -> Reader:
    """Check the prefix, and return a reader of what follows it."""
    view = as_bytes(data)
    kind, version = expect(view, *expected)
    return Reader(view[len(kind.prefix()) :], kind, version)


def open_checksummed(data: Buffer, kind: Kind) -> Reader:
    view = as_bytes(data)
    reader = open_message(view, kind)
    if reader.take_last(DIGEST_BYTES) != sha256(view[:-DIGEST_BYTES]):
        raise reader.damaged("its checksum does not match")
    return reader


def load(path: PathLike, parse: Callable[[bytes], T]) -> T:
    return load_stream(path, lambda file: parse(file.read()))


def load_stream(path: PathLike, parse: Callable[[BinaryIO], T]) -> T:
    try:
        with as_path(path).open("rb") as file:
            return parse(file)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror or error}") from error
    except PeerError as error:
        raise StorageError(f"cannot load {path}: {error}") from None
