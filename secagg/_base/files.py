"""Reading files, and writing them so that a crash leaves the old one or the new one, whole."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from .errors import StorageError, UsageError
from .scratch import workshop
from .system import system

PathLike = str | os.PathLike[str]

IN_USE_WAIT_SECONDS = 5.0

_IN_USE_PAUSE_SECONDS = 0.02
_ZEROS_AT_ONCE = 1 << 20

P = ParamSpec("P")
T = TypeVar("T")


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not this {type(path).__name__}")
    return Path(path)


def names_a_folder(path: str) -> bool:
    """Whether it ends in a separator. Windows has two."""
    return path.endswith(("/", os.sep))


def patiently(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Read, rename or remove a file. On Windows, wait a little for a program that has it open.

    Virus scanners and programs that synchronise folders open each new file for a moment.
    """
    deadline = time.monotonic() + IN_USE_WAIT_SECONDS
    while True:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            if not system.may_be_in_use(error):
                raise
            if time.monotonic() >= deadline:
                error.strerror = f"{error.strerror} (if another program has it open, close it)"
                raise
        time.sleep(_IN_USE_PAUSE_SECONDS)


def read_file(path: PathLike) -> bytes:
    try:
        return patiently(as_path(path).read_bytes)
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
    with _writing(path, overwrite) as target, _draft_of(target, overwrite, sync=True) as draft:
        system.make_file(draft, private=private)
        yield draft
        _sync_file(draft)


@contextmanager
def new_stream(
    path: PathLike, *, private: bool = False, overwrite: bool = False, sync: bool = True
) -> Iterator[BinaryIO]:
    """As `new_file`, with the draft open. On Linux it has no name, so a kill leaves nothing.

    Without `sync` it does not wait for the disk, so a power cut may leave the file damaged.
    """
    with _writing(path, overwrite) as target:
        descriptor = _open_unnamed(target.parent, private=private)
        if descriptor is None:
            with _draft_of(target, overwrite, sync=sync) as draft:
                system.make_file(draft, private=private)
                with patiently(draft.open, "r+b") as file:
                    yield file
                    _flush(file, sync=sync)
            return
        with open(descriptor, "r+b") as file:
            yield file
            _flush(file, sync=sync)
            with _draft_of(target, overwrite, sync=sync) as draft:
                _give_name(file, draft, private=private)


@contextmanager
def new_folder(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill with files, which then takes the name `path`."""
    with _writing(path, overwrite) as target, workshop(target.parent) as drafts:
        draft, old = drafts / "draft", drafts / "old"
        draft.mkdir()
        yield draft
        for entry in draft.rglob("*"):
            if entry.is_dir():
                system.sync_folder(entry)
            else:
                _sync_file(entry)
        system.sync_folder(draft)
        try:
            if overwrite and target.is_dir():
                patiently(target.rename, old)
            patiently(draft.rename, target)
        except BaseException:
            if old.exists() and draft.exists():
                patiently(old.rename, target)
            raise
        system.sync_folder(target.parent)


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
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            system.make_folder(folder, private=private)
    except OSError as error:
        if not os.path.isdir(folder):  # Another process may have made it.
            raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error


def remove_file(path: Path) -> None:
    try:
        patiently(path.unlink, missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot remove {path}: {error.strerror}") from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes out of the block. The lock ends with its process."""
    with ExitStack() as held:
        try:
            held.enter_context(system.locked(path))
        except OSError as error:
            raise StorageError(f"cannot lock {path}: {error.strerror}") from error
        yield


def check_writable(path: PathLike) -> None:
    """Raise now if no file can be made beside `path`. Permissions alone do not tell."""
    with _writing(path, overwrite=True) as target, workshop(target.parent):
        pass


def reserve(file: BinaryIO, size: int) -> None:
    """Take room on the disk for `size` bytes of an empty file, so that a full disk shows now."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
            return
    except OSError as error:
        if error.errno not in system.NOT_OFFERED:
            raise
    for start in range(0, size, _ZEROS_AT_ONCE):
        file.write(bytes(min(_ZEROS_AT_ONCE, size - start)))
    file.seek(0)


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
def _draft_of(target: Path, overwrite: bool, *, sync: bool) -> Iterator[Path]:
    with workshop(target.parent) as drafts:
        draft = drafts / "draft"
        yield draft
        patiently(os.replace if overwrite else system.take_free_name, draft, target)
    if sync:
        system.sync_folder(target.parent)


def _open_unnamed(folder: Path, *, private: bool) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # a named draft then meets the same fault, if there is one
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600 if private else 0o666)
    return None


def _give_name(unnamed: BinaryIO, name: Path, *, private: bool) -> None:
    descriptor = unnamed.fileno()
    try:
        # Only when it is given a descriptor does os.link follow the link under /proc.
        os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)
    except OSError:
        system.make_file(name, private=private)
        unnamed.seek(0)
        with name.open("wb") as copy:
            shutil.copyfileobj(unnamed, copy)
        _sync_file(name)


def _flush(file: BinaryIO, *, sync: bool) -> None:
    file.flush()
    if sync:
        system.sync(file.fileno())


def _sync_file(path: Path) -> None:
    with patiently(path.open, "r+b") as file:  # Windows syncs only a file that is open for writing
        system.sync(file.fileno())
