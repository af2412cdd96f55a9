"""The count of a node's failed steps, which outlives its sessions.

A step leaves a mark before it reads data, and takes it away once its upload is committed. So a
step that takes the whole process down counts as well.
"""

import secrets
from pathlib import Path

from .._base.errors import StorageError
from .._base.files import make_folder, patiently, remove_file, write_file
from .._base.openssl import new_sha256

_UNDER_WAY, _FAILED = ".running", ".failure"


class Failures:
    """Shared by all of one name's node files in one folder."""

    def __init__(self, folder: Path, name: str) -> None:
        # A node's name is the user's text, so it never becomes a path.
        self._folder = folder / f"failures-{new_sha256(name.encode()).hexdigest()[:16]}"

    def count(self) -> int:
        """The steps that have failed, have crashed or are under way."""
        return len(self._marks(_UNDER_WAY, _FAILED))

    def confirmed(self) -> int:
        """The steps that are known to have failed."""
        return len(self._marks(_FAILED))

    def begin(self, note: str) -> Path:
        """Leave the mark of a step that is under way."""
        make_folder(self._folder)
        path = self._folder / f"{secrets.token_hex(16)}{_UNDER_WAY}"
        write_file(path, f"{note}\n".encode(), private=True)
        return path

    def confirm(self, mark: Path) -> None:
        try:
            patiently(mark.rename, mark.with_suffix(_FAILED))
        except FileNotFoundError:
            pass  # The operator has reset the count since.
        except OSError as error:
            raise StorageError(f"cannot rename {mark}: {error.strerror}") from error

    def clear(self, mark: Path) -> None:
        remove_file(mark)

    def reset(self) -> None:
        for mark in self._marks(_UNDER_WAY, _FAILED):
            remove_file(mark)

    def _marks(self, *suffixes: str) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.suffix in suffixes]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"cannot read {self._folder}: {error.strerror}") from error
