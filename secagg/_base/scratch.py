"""Throwaway folders. A killed run cannot remove its own, so the next run does."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import StorageError
from .system import system

MEMORY_FOLDER = Path("/dev/shm")

_WORKSHOP = re.compile(r"\.secagg-[0-9a-f]{16}\.draft")


@contextmanager
def scratch_folder(*, in_memory: bool = False) -> Iterator[Path]:
    """An empty, private folder among the system's temporary files."""
    with ExitStack() as cleanup:
        try:
            parent = MEMORY_FOLDER if in_memory and _has_memory() else tempfile.gettempdir()
            folder = cleanup.enter_context(workshop(Path(parent), private=True)) / "scratch"
            folder.mkdir()
        except OSError as error:
            raise StorageError(f"cannot make a temporary folder: {error}; set TMPDIR") from error
        yield folder


@contextmanager
def workshop(parent: Path, *, private: bool = False) -> Iterator[Path]:
    """A hidden folder, held while its process lives. Making one clears those that nobody holds."""
    _clear_abandoned(parent)
    while True:
        folder, hold = _new_name(parent), None
        try:
            system.make_folder(folder, private=private)
            with suppress(FileNotFoundError):
                hold = system.hold_folder(folder)
            if (folder / "lock").exists():  # else it was cleared before we held it
                yield folder
                return
        finally:
            if hold is not None:
                os.close(hold)  # first, as NFS and Windows cannot remove an open file's folder
            shutil.rmtree(folder, ignore_errors=True)


def _new_name(parent: Path) -> Path:
    return parent / f".secagg-{secrets.token_hex(8)}.draft"


def _clear_abandoned(parent: Path) -> None:
    names = []
    with suppress(OSError):
        names = os.listdir(parent)
    for name in filter(_WORKSHOP.fullmatch, names):
        with suppress(OSError):
            system.remove_unless_held(parent / name, _new_name(parent))


def _has_memory() -> bool:
    # On Windows the path is not absolute, and any folder of that name would be on a disk.
    if not (MEMORY_FOLDER.is_absolute() and os.access(MEMORY_FOLDER, os.W_OK)):
        return False
    return shutil.disk_usage(MEMORY_FOLDER).free > 2**30
