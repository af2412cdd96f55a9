"""Bytes that wait in memory while they are few, and in a nameless temporary file beyond that."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping

from .._base.errors import StorageError
from .._native.base import Buffer

IN_MEMORY_BYTES = 2**23


class Spool:
    """Not for several threads at once."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: Buffer) -> int:
        """Return where the data start."""
        try:
            self._file.seek(0, 2)
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot keep the message in {tempfile.gettempdir()}: {error.strerror}; make room "
                "there or set TMPDIR, and add it again"
            ) from error
        return start

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class Inbox(Mapping[int, bytes]):
    """What one phase's messages hold, by roster position. Of an upload, its sealed shares."""

    def __init__(self) -> None:
        self.fingerprints: dict[int, bytes] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._spool = Spool()

    def put(self, node: int, fingerprint: bytes, content: Buffer) -> None:
        self._places[node] = self._spool.append(content), len(content)
        self.fingerprints[node] = fingerprint

    def remove(self, node: int) -> None:
        del self._places[node], self.fingerprints[node]

    def part(self, node: int, start: int, size: int) -> bytes:
        return self._spool.read(self._places[node][0] + start, size)

    def size(self, node: int) -> int:
        return self._places[node][1]

    def __getitem__(self, node: int) -> bytes:
        return self._spool.read(*self._places[node])

    def __contains__(self, node: object) -> bool:
        return node in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
