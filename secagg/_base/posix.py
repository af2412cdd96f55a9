"""Files on Linux and macOS. The docstrings here also hold for `windows`."""

import errno
import fcntl
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

assert sys.platform != "win32"  # which tells a type checker to skip the rest there

# What network shares, FAT and FUSE answer to a call that they do not offer.
NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)

JOURNAL_MODE = "DELETE"  # SQLite commits by removing its journal, and then syncs the folder


def make_file(path: Path, *, private: bool) -> None:
    """Make a new, empty file. A private one is its owner's alone from the start."""
    path.touch(mode=0o600 if private else 0o666, exist_ok=False)


def make_folder(path: Path, *, private: bool) -> None:
    """Make a new folder. Nobody but its owner can read what is made in a private one."""
    path.mkdir(mode=0o700 if private else 0o777)


def is_private(path: Path) -> bool:
    return path.stat().st_mode & 0o077 == 0


def prepare_journal(path: Path) -> None:
    """See to it that the journal which SQLite is about to write is as private as its database."""
    # Nothing to do here: SQLite gives it the database's mode.


def temporary_file(folder: Path) -> IO[bytes]:
    """A file that no other program can open. It goes once it is neither open nor mapped."""
    return tempfile.TemporaryFile(dir=folder)


def load(path: Path) -> memoryview:
    """A writable copy of the file's bytes, which lets the file be replaced or removed."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def take_free_name(draft: Path, target: Path) -> None:
    """Give a file the name `target`, or raise FileExistsError. The old name may stay too."""
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, *NOT_OFFERED):
            raise
        target.touch(exist_ok=False)  # FAT and some network shares have no links
        os.replace(draft, target)


def may_be_in_use(error: OSError) -> bool:
    """Whether a call may have failed only because another program has the file open."""
    return False


def sync(descriptor: int) -> None:
    """Wait until an open file is on the disk."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS: fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Wait until the names in it are on the disk, where the file system offers that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, *NOT_OFFERED):  # EACCES: a drop box, for writing only
            raise


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock, and hold it for the block. It ends with its process."""
    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not do: a process that was forked inside the block shares the lock.
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def hold_folder(folder: Path) -> int:
    """Protect a new folder from `remove_unless_held`, until the returned descriptor is closed.

    Another process may have removed it first. The caller tells that by its missing file "lock".
    """
    lock = _open_lock(folder)
    with suppress(OSError):  # where there are no locks, nobody removes it either
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def remove_unless_held(folder: Path, free_name: Path) -> None:
    """Raises OSError if it is held. `free_name` is one that the folder may take meanwhile."""
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        return
    lock = _open_lock(folder)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.rename(free_name)  # Under another name, its maker cannot take it for its own.
    finally:
        os.close(lock)
    shutil.rmtree(free_name, ignore_errors=True)


def _open_lock(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def changed_at(path: Path, found: os.stat_result) -> int:
    """The time of the last change, in ns. It moves even if a program sets `st_mtime` back.

    `found` is the path's `stat`, which the caller has already.
    """
    return found.st_ctime_ns


def for_long_names(folder: Path) -> Path:
    """The same folder, in a form that lets the paths of its files be of any length."""
    return folder


def is_device_name(stem: str) -> bool:
    """Whether a file of that name, with any suffix, would be a device in every folder."""
    return False


def expand_wildcards(paths: list[str]) -> list[str]:
    """Replace each pattern, such as `*.pub`, with the files that match it, if any do."""
    return paths  # The shell has done it.


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
