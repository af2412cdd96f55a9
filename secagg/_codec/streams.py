"""Reading and writing the caller's binary files, which may take or give fewer bytes than asked."""

import io
from typing import Any, Protocol

from .._base.errors import StorageError, UsageError
from .._native.base import Buffer
from .wire import as_bytes

_READ_AT_ONCE = 2**26


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Writable(Protocol):
    def write(self, data: Any, /) -> int | None: ...


def check_writable(file: object) -> None:
    try:
        usable = hasattr(file, "write") and getattr(file, "writable", lambda: True)()
    except ValueError:  # it is closed
        usable = False
    if not usable or isinstance(file, io.TextIOBase):
        raise UsageError('into= takes a binary file that is open for writing: open(path, "wb")')


def write_all(file: Writable, data: Buffer) -> None:
    # A copy, as the file may keep what it is given, and the caller goes on to reuse its buffer.
    rest = bytes(data)
    while rest:
        written = file.write(rest)
        if written is None and not isinstance(file, io.RawIOBase):
            return  # a simple writer, which takes all and says nothing
        if not written:
            raise BlockingIOError(0, "it takes no more bytes; pass a blocking file")
        rest = rest[written:]


def flush(file: Writable) -> None:
    """A simple writer has no `flush`, and needs none."""
    if hasattr(file, "flush"):
        file.flush()


def write_reply(file: Writable, reply: bytes) -> bytes:
    """For a short reply that can be made again. It returns no bytes, as the long ones do."""
    try:
        write_all(file, reply)
        flush(file)
    except OSError as error:
        raise StorageError(f"cannot write the reply: {error}; answer the ask again") from error
    return b""


def read_up_to(file: Readable, size: int) -> bytes:
    """Fewer than `size` bytes mean that the file has ended."""
    parts = []
    try:
        while size and (part := file.read(size)):
            if not isinstance(part, bytes):
                raise ValueError("it gives text")
            parts.append(part)
            size -= len(part)
    except ValueError as error:
        raise UsageError(f'pass a file that is open as open(path, "rb"): {error}') from None
    except OSError as error:
        raise StorageError(f"cannot read the message: {error}; nothing was added") from error
    return b"".join(parts)


def read_whole(source: Any) -> bytes:
    """The rest of a binary file, or a buffer's content, in memory that nobody else can change."""
    if isinstance(source, bytes):
        return source
    if not hasattr(source, "read"):
        return bytes(as_bytes(source))
    return b"".join(iter(lambda: read_up_to(source, _READ_AT_ONCE), b""))
