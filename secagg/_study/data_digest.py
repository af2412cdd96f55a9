"""The SHA-256 of a site's data, and a quick way to see that they are as they were."""

import os
from pathlib import Path
from typing import NamedTuple

from .._base.errors import StorageError
from .._base.openssl import new_sha256
from .._base.system import system
from .._codec import wire

_BYTES_AT_ONCE = 2**20


class DataDigest(NamedTuple):
    """`stamp` covers the files' names, sizes and times. While it holds, nothing is read again."""

    sha256: str
    stamp: str


def digest_data(path: Path, known: DataDigest | None = None) -> DataDigest:
    """Of a file, or of the names and contents of all files in a folder."""
    try:
        files = _files_in(path) if path.is_dir() else [path]
        names = [wire.blob(os.fsencode(file.relative_to(path).as_posix())) for file in files]
        stamp = wire.sha256(*names, *map(_stamp_of, files)).hex()
        if known is not None and known.stamp == stamp:
            return known
        digests = [_sha256_of(file) for file in files]
    except OSError as error:
        raise StorageError(f"cannot read {error.filename or path}: {error.strerror}") from error
    whole = digests[0] if files == [path] else wire.sha256(*names, *digests)
    return DataDigest(whole.hex(), stamp)


def _files_in(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    # A plan reads through links, so what lies behind them counts.
    walked = os.walk(folder, onerror=fail, followlinks=True)
    files = (Path(parent, name) for parent, _, names in walked for name in names)
    return sorted(files, key=lambda file: file.parts)  # Windows would ignore the letters' case.


def _stamp_of(file: Path) -> bytes:
    """A program can set the time of the last write back, so the time of change counts too."""
    found = file.stat()
    return f"{found.st_size} {found.st_mtime_ns} {system.changed_at(file, found)};".encode()


def _sha256_of(file: Path) -> bytes:
    digest = new_sha256()
    with file.open("rb") as stream:
        while part := stream.read(_BYTES_AT_ONCE):
            digest.update(part)
    return digest.digest()
