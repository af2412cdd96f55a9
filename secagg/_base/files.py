"""Reading files, and writing them so that a crash leaves the old one or the new one, whole."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import StorageError, UsageError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not this {type(path).__name__}")
    return Path(path)


def read_file(path: PathLike) -> bytes:
    try:
        return as_path(path).read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror or error}") from error


@contextmanager
def new_file(path: PathLike, *, private: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty draft to fill, which then takes the name `path` in one step."""
    target = as_path(path)
    in_the_way = StorageError(f"{path} exists already; choose another name or remove it")
    if not overwrite and os.path.lexists(target):
        raise in_the_way
    draft = target.parent / f".secagg-{secrets.token_hex(8)}.tmp"
    try:
        draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
        try:
            yield draft
            _sync(draft)
            (os.replace if overwrite else _take_free_name)(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)
    except FileExistsError:
        raise in_the_way from None
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


def write_file(
    path: PathLike, *parts: bytes | memoryview, private: bool = False, overwrite: bool = False
) -> None:
    with new_file(path, private=private, overwrite=overwrite) as draft, draft.open("wb") as file:
        file.writelines(parts)


def _take_free_name(draft: Path, target: Path) -> None:
    """Unlike a rename, both ways fail if the name was taken in the meantime."""
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        target.touch(exist_ok=False)  # FAT and some network shares have no links
        os.replace(draft, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
