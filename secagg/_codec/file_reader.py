"""A reader for checksummed files that are too large to hold twice."""

import os
from typing import BinaryIO

from .._base.openssl import new_sha256
from .._native.base import allocate
from . import wire
from .kinds import TELLING_BYTES, Kind, expect

_READ_AT_ONCE = 2**20


class FileReader(wire.Reader):
    """Checks the whole file first. Each field is then read straight into memory of its own."""

    def __init__(self, file: BinaryIO, kind: Kind) -> None:
        super().__init__(b"", *expect(file.read(TELLING_BYTES), kind))
        self._file, self._end = file, file.seek(0, os.SEEK_END) - wire.DIGEST_BYTES
        if self._end < len(kind.prefix()):
            raise self.damaged("it is cut short")
        file.seek(0)
        checksum = new_sha256()
        while part := file.read(min(_READ_AT_ONCE, self.remaining)):
            checksum.update(part)
        if file.read() != checksum.digest():
            raise self.damaged("its checksum does not match")
        file.seek(len(kind.prefix()))

    @property
    def remaining(self) -> int:
        return self._end - self._file.tell()

    def take(self, size: int) -> memoryview:
        if size > self.remaining:
            raise self.damaged("it is cut short")
        field = allocate(size)[1] if size > _READ_AT_ONCE else memoryview(bytearray(size))
        if self._file.readinto(field) != size:  # type: ignore[attr-defined]
            raise self.damaged("it is cut short")
        return field
