"""Naming outputs, and finding out before the work whether they can be written."""

import os
from collections.abc import Iterable
from pathlib import Path

from .._base.errors import StorageError, UsageError
from .._base.files import PathLike, check_writable
from .._base.system import system

_LONGEST_STEM = 200  # most file systems stop at 255 bytes


def check_output(
    path: PathLike, *, force: bool, inputs: Iterable[PathLike | None] = (), folder: bool = False
) -> None:
    target, real = Path(path), Path(os.path.realpath(path))
    needed = [Path(os.path.realpath(other)) for other in inputs if other]
    in_an_input = real.exists() and Path(os.path.realpath(target.parent)) in needed
    if in_an_input or any(real == other or (folder and real in other.parents) for other in needed):
        raise UsageError(f"this command needs {path} for something else; choose another output")
    try:
        target.lstat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    else:
        if folder and not target.is_dir():
            raise StorageError(f"{path} is not a folder; name a folder to write")
        if not folder and not target.is_file():
            raise StorageError(f"{path} is not a plain file; name a file to write")
        if not force and not (folder and not any(target.iterdir())):
            raise StorageError(f"{path} exists already; choose another name, or pass --force")
    check_writable(path)


def file_stem(name: str) -> str:
    """Return a party's name with all but letters, digits, '_' and inner '-' or '.' as %XX."""
    stem = "".join(
        char
        if char.isalnum() or char == "_" or (index and char in "-.")
        else "".join(f"%{byte:02X}" for byte in char.encode())
        for index, char in enumerate(name)
    )
    if system.is_device_name(stem):  # such as AUX, on Windows
        stem = f"%{ord(stem[0]):02X}{stem[1:]}"
    return stem.encode()[:_LONGEST_STEM].decode(errors="ignore")
