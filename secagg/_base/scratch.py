"""Throwaway folders. A killed run cannot remove its own, so the next run does."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import StorageError

MEMORY_FOLDER = "/dev/shm"
IN_USE = ".secagg-scratch"


@contextmanager
def scratch_folder(*, in_memory: bool = False) -> Iterator[Path]:
    """A private folder, locked while it is in use. The system drops a dead process's locks."""
    with ExitStack() as cleanup:
        try:
            parent = MEMORY_FOLDER if in_memory and _has_memory() else tempfile.gettempdir()
            _remove_abandoned(Path(parent))
            folder = Path(tempfile.mkdtemp(prefix="secagg-", dir=parent))
        except OSError as error:
            raise StorageError(f"cannot make a temporary folder: {error}; set TMPDIR") from error
        # Named only once it is locked, so that no other run takes it for abandoned.
        with suppress(OSError):
            cleanup.enter_context(_locked(folder))
            folder = folder.rename(folder.with_suffix(IN_USE))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"secagg-*{IN_USE}"):
        with suppress(OSError), _locked(folder):
            if folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _has_memory() -> bool:
    return os.access(MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(MEMORY_FOLDER).free > 2**30
