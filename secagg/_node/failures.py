"""The count of a node's failed steps, which outlives its sessions.

A step leaves a mark before it reads data, and takes it away once its upload is committed. So a
step that takes the whole process down counts as well.
"""

import hashlib
import secrets
from pathlib import Path

from .._base.errors import StorageError
from .._base.files import write_file


class Failures:
    """Shared by all of one name's node files in one folder."""

    def __init__(self, folder: Path, name: str) -> None:
        # A node's name is the user's text, so it never becomes a path.
        self._folder = folder / f"failures-{hashlib.sha256(name.encode()).hexdigest()[:16]}"

    def count(self) -> int:
        return len(self._marks())

    def mark(self, note: str) -> Path:
        make_folder(self._folder)
        path = self._folder / f"{secrets.token_hex(16)}.failure"
        write_file(path, f"{note}\n".encode(), private=True)
        return path

    def clear(self, mark: Path) -> None:
        try:
            mark.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot remove {mark}: {error.strerror}") from error

    def reset(self) -> None:
        for mark in self._marks():
            self.clear(mark)

    def _marks(self) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.suffix == ".failure"]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"cannot read {self._folder}: {error.strerror}") from error


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot create {folder}: {error.strerror}") from error
