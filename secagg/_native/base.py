"""Options, buffers and statuses, as every call into libsecagg needs them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import SecaggError, UsageError
from .._base.openssl import OpenSSLError
from .._libsecagg import ffi, lib

__all__ = [
    "Buffer",
    "Run",
    "allocate",
    "check",
    "ffi",
    "kernel_name",
    "lib",
    "library_version",
    "options",
    "pointer",
    "secret_buffer",
    "seed_pointer",
    "wipe",
]

Buffer = bytes | bytearray | memoryview


class Run(NamedTuple):
    word_bytes: int
    count: int  # type: ignore[assignment]

    @property
    def size(self) -> int:
        return self.word_bytes * self.count


def thread_count() -> int:
    setting = os.environ.get("SECAGG_THREADS", "").strip()
    if not setting:
        return int(lib.secagg_default_threads())
    if not (setting.isdecimal() and 1 <= int(setting) <= lib.SECAGG_MAX_THREADS):
        raise UsageError(
            f"SECAGG_THREADS is {setting!r}; set it to a whole number from 1 to "
            f"{lib.SECAGG_MAX_THREADS}, or unset it"
        )
    return int(setting)


def options() -> Any:
    kernel = os.environ.get("SECAGG_KERNEL", "")
    if kernel not in ("", "portable"):
        raise UsageError(f"SECAGG_KERNEL is {kernel!r}; set it to 'portable', or unset it")
    return ffi.new("secagg_options *", (thread_count(), bool(kernel)))


def library_version() -> str:
    return str(ffi.string(lib.secagg_version()).decode())


def kernel_name() -> str:
    return str(ffi.string(lib.secagg_kernel_name(options())).decode())


def check(status: int) -> None:
    """Raise for a status that the caller has not handled itself."""
    if status == lib.SECAGG_SYSTEM_FAILURE:
        raise OpenSSLError(
            "libsecagg cannot get a cipher or a hash from the system's OpenSSL, or else the "
            "system gave it no random bytes"
        )
    if status != lib.SECAGG_OK:
        raise SecaggError(f"libsecagg: {ffi.string(lib.secagg_status_text(status)).decode()}")


def pointer(buffer: Buffer, size: int) -> Any:
    """Return the address of a buffer that C will take to hold exactly `size` bytes."""
    # Through an array, which the cycle collector ignores. CPython can crash when it
    # collects a memoryview that cffi has borrowed, as it does once a traceback holds both.
    address = ffi.from_buffer("uint8_t[]", np.frombuffer(buffer, np.uint8))
    if len(address) != size:
        raise UsageError(f"expected a buffer of {size} bytes, not {len(address)}")
    return address


def seed_pointer(seed: bytes | None) -> Any:
    """Return a seed's address, or the null that asks C to draw a fresh one."""
    return ffi.NULL if seed is None else pointer(seed, lib.SECAGG_KEY_BYTES)


def allocate(size: int) -> tuple[bytes, memoryview]:
    """Return zeroed `bytes` and a writable view of them, to fill before anyone else sees them.

    A message built this way needs no last copy, and its pages are touched only once.
    """
    try:
        owner = bytes(size)
    except MemoryError:
        raise SecaggError(f"out of memory: this round needs {size:,} more bytes") from None
    address = ffi.from_buffer("uint8_t[]", owner)
    lib.secagg_advise_large(address, size)
    return owner, memoryview(ffi.buffer(address))


def wipe(buffer: bytearray | memoryview) -> None:
    lib.secagg_wipe(pointer(buffer, len(buffer)), len(buffer))


@contextmanager
def secret_buffer(size: int) -> Iterator[memoryview]:
    """Yield zeroed bytes, and wipe them afterwards."""
    try:
        buffer = memoryview(bytearray(size))
    except MemoryError:
        raise SecaggError(f"out of memory: this step needs {size:,} more bytes") from None
    try:
        yield buffer
    finally:
        wipe(buffer)
