"""`secagg inspect`: what a file is, and never what it hides."""

import os
from argparse import Namespace

from .._base.errors import StorageError
from .._inspect import describe
from .arguments import Commands, add_command
from .checkpoints import is_checkpoint, read_checkpoint
from .terminal import show

# Files from outside the protocol: kind, and the bytes of the version that follows the mark.
# They are told by their marks alone, since reading most of them takes torch.
_MARKS = {
    b"SAJK": ("Joye-Libert key", 2),
    b"SAJM": ("Joye-Libert message", 2),
    b"SATRNREQ": ("training request", 1),
    b"SATRNREP": ("training reply", 1),
    b"SATRNUPL": ("training upload", 1),
    b"SATRNSTA": ("training state", 1),
    b"SAEXPCKP": ("experiment checkpoint", 1),
}
_SQLITE_USER_VERSION, _SQLITE_APPLICATION_ID = slice(60, 64), slice(68, 72)


def declare_inspect(commands: Commands) -> None:
    parser = add_command(commands, "inspect", _inspect, "describe a file, without its secrets")
    parser.add_argument("file", help="any file or message of secagg's, or a checkpoint")
    parser.add_key()
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _inspect(arguments: Namespace) -> None:
    show(_facts(arguments.file, arguments.key), as_json=arguments.json)


def _facts(path: str, key: str | None) -> dict[str, object]:
    try:
        with open(path, "rb") as file:
            head = file.read(_SQLITE_APPLICATION_ID.stop)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    for mark, (kind, size) in _MARKS.items():
        if head.startswith(mark):
            version = int.from_bytes(head[len(mark) :][:size], "little")
            return {"kind": kind, "format_version": version, "bytes": os.path.getsize(path)}
    if head.startswith(b"SQLite") and head[_SQLITE_APPLICATION_ID] == b"SAPL":
        version = int.from_bytes(head[_SQLITE_USER_VERSION], "big")
        return {"kind": "plan registry", "format_version": version, "bytes": os.path.getsize(path)}
    if head.startswith(b"SECAGG") or not is_checkpoint(head):
        return describe(path)
    arrays = read_checkpoint(path, key=key)
    return {
        "kind": "checkpoint",
        "values": sum(array.size for array in arrays.values()),
        "tensors": {n: {"dtype": a.dtype.name, "shape": a.shape} for n, a in arrays.items()},
    }
