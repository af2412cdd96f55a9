"""Reading files, and writing them so that a crash leaves the old one or the new one, whole."""

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import StorageError, UsageError

PathLike = str | os.PathLike[str]

_WORKSHOP = re.compile(r"\.secagg-[0-9a-f]{16}\.draft")
# What network shares, FAT and FUSE answer to a call that they do not offer.
_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_ZEROS_AT_ONCE = 1 << 20


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not this {type(path).__name__}")
    return Path(path)


def read_file(path: PathLike) -> bytes:
    try:
        return as_path(path).read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror or error}") from error


def starts_with(path: PathLike, *starts: bytes) -> bool:
    """Whether the file begins with one of these. False if it cannot be read."""
    try:
        with as_path(path).open("rb") as file:
            return file.read(max(map(len, starts))).startswith(starts)
    except OSError:
        return False


@contextmanager
def new_file(path: PathLike, *, private: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty draft to fill, which then takes the name `path` in one step."""
    with _writing(path, overwrite) as target, _draft_of(target, overwrite) as draft:
        draft.touch(mode=_mode(private), exist_ok=False)
        yield draft
        _sync_path(draft)


@contextmanager
def new_stream(
    path: PathLike, *, private: bool = False, overwrite: bool = False, sync: bool = True
) -> Iterator[BinaryIO]:
    """As `new_file`, with the draft open. On Linux it has no name, so a kill leaves nothing.

    Without `sync` it does not wait for the disk, so a power cut may leave the file damaged.
    """
    with _writing(path, overwrite) as target:
        descriptor = _open_unnamed(target.parent, _mode(private))
        if descriptor is None:
            with (
                new_file(path, private=private, overwrite=overwrite) as draft,
                draft.open("r+b") as file,
            ):
                yield file
            return
        with open(descriptor, "r+b") as file:
            yield file
            file.flush()
            if sync:
                _sync(descriptor)
            with _draft_of(target, overwrite, sync=sync) as draft:
                _give_name(file, draft, _mode(private))


@contextmanager
def new_folder(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill with files, which then takes the name `path`."""
    with _writing(path, overwrite) as target, _workshop(target.parent) as workshop:
        draft, old = workshop / "draft", workshop / "old"
        draft.mkdir()
        yield draft
        for entry in draft.rglob("*"):
            if entry.is_dir():
                _sync_folder(entry)
            else:
                _sync_path(entry)
        _sync_folder(draft)
        try:
            if overwrite and target.is_dir():
                target.rename(old)
            draft.rename(target)
        except BaseException:
            if old.exists() and draft.exists():
                old.rename(target)
            raise
        _sync_folder(target.parent)


def write_file(
    path: PathLike, *parts: bytes | memoryview, private: bool = False, overwrite: bool = False
) -> None:
    with new_stream(path, private=private, overwrite=overwrite) as file:
        file.writelines(parts)


def write_once(path: Path, content: bytes) -> None:
    """Write a private file, unless it is there or another process writes it first."""
    try:
        if not path.exists():
            write_file(path, content, private=True)
    except StorageError:
        if not path.exists():
            raise


def make_folder(folder: Path, *, private: bool = True) -> None:
    """Make a folder, unless it is there."""
    try:
        folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error


def remove_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot remove {path}: {error.strerror}") from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes out of the block. The lock ends with its process."""
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StorageError(f"cannot open {path}: {error.strerror}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not do: a process that was forked inside the block shares the lock.
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def check_writable(path: PathLike) -> None:
    """Raise now if no file can be made beside `path`. Permissions alone do not tell."""
    with _writing(path, overwrite=True) as target, _workshop(target.parent):
        pass


def reserve(file: BinaryIO, size: int) -> None:
    """Take room on the disk for `size` bytes of an empty file, so that a full disk shows now."""
    try:
        if hasattr(os, "posix_fallocate"):
            return os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
    for start in range(0, size, _ZEROS_AT_ONCE):
        file.write(bytes(min(_ZEROS_AT_ONCE, size - start)))
    file.seek(0)
    return None


def _mode(private: bool) -> int:
    return 0o600 if private else 0o666


@contextmanager
def _writing(path: PathLike, overwrite: bool) -> Iterator[Path]:
    target = as_path(path)
    in_the_way = StorageError(f"{path} exists already; choose another name or remove it")
    if not overwrite and os.path.lexists(target):
        raise in_the_way
    try:
        yield target
    except FileExistsError:
        raise in_the_way from None
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _draft_of(target: Path, overwrite: bool, *, sync: bool = True) -> Iterator[Path]:
    with _workshop(target.parent) as workshop:
        yield workshop / "draft"
        (os.replace if overwrite else _take_free_name)(workshop / "draft", target)
    if sync:
        _sync_folder(target.parent)


@contextmanager
def _workshop(parent: Path) -> Iterator[Path]:
    """A hidden folder for drafts, locked while its process lives. The next writer clears others."""
    _clear_abandoned(parent)
    while True:
        folder = parent / f".secagg-{secrets.token_hex(8)}.draft"
        lock = None
        try:
            folder.mkdir()
            with suppress(FileNotFoundError):
                lock = _open_lock(folder)
                with suppress(OSError):  # where there are no locks, nobody clears either
                    fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / "lock").exists():  # else it was cleared before we had locked it
                yield folder
                return
        finally:
            if lock is not None:
                os.close(lock)  # first, as NFS cannot remove a folder that holds an open file
            shutil.rmtree(folder, ignore_errors=True)


def _open_lock(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _clear_abandoned(parent: Path) -> None:
    names = []
    with suppress(OSError):
        names = os.listdir(parent)
    for folder in (parent / name for name in filter(_WORKSHOP.fullmatch, names)):
        with suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            lock = _open_lock(folder)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Under another name, its maker can no longer take it for its own.
                cleared = folder.rename(parent / f".secagg-{secrets.token_hex(8)}.draft")
            finally:
                os.close(lock)
            shutil.rmtree(cleared, ignore_errors=True)


def _open_unnamed(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # a named draft then meets the same fault, if there is one
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _give_name(unnamed: BinaryIO, name: Path, mode: int) -> None:
    descriptor = unnamed.fileno()
    try:
        # Only when it is given a descriptor does os.link follow the link under /proc.
        os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)
    except OSError:
        name.touch(mode=mode, exist_ok=False)
        unnamed.seek(0)
        with name.open("wb") as copy:
            shutil.copyfileobj(unnamed, copy)
        _sync_path(name)


def _take_free_name(draft: Path, target: Path) -> None:
    """Unlike a rename, both ways fail if the name was taken in the meantime."""
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, *_NOT_OFFERED):
            raise
        target.touch(exist_ok=False)  # FAT and some network shares have no links
        os.replace(draft, target)


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS: fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    try:
        _sync_path(folder)
    except OSError as error:
        if error.errno not in (errno.EACCES, *_NOT_OFFERED):  # EACCES: a drop box, for writing only
            raise
