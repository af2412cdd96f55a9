"""`secagg inspect`: what a file is, and never what it hides."""

import math
import os
from argparse import Namespace

from .._base.errors import StorageError
from .._codec.kinds import TELLING_BYTES, Kind, identify
from .._inspect import describe
from .arguments import Commands, add_command
from .checkpoints import is_checkpoint, read_checkpoint
from .patches import open_patch
from .terminal import show


def declare_inspect(commands: Commands) -> None:
    parser = add_command(commands, "inspect", _inspect, "describe a file, without its secrets")
    parser.add_argument("file", help="any file or message of secagg's, or a checkpoint")
    parser.add_key()
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _inspect(arguments: Namespace) -> None:
    show(_facts(arguments.file, arguments.key), as_json=arguments.json)


def kind_of(path: str) -> Kind | None:
    found = identify(_start(path))
    return found and found[0]


def _start(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(TELLING_BYTES)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def _patch_facts(path: str) -> dict[str, object]:
    with open_patch(path) as patch:
        listed = patch.listed
    tensors: dict[str, object] = {}
    values = 0
    for name, (dtype, shape, coding, _) in listed.items():
        if coding.tied_to:
            tensors[name] = {"tied_to": coding.tied_to}
        else:
            tensors[name] = {"dtype": dtype, "shape": shape, "bits": 8 * coding.word_bytes}
            values += math.prod(shape)
    return {"values": values, "tensors": tensors}


def _facts(path: str, key: str | None) -> dict[str, object]:
    start = b"" if os.path.isdir(path) else _start(path)
    if start and kind_of(path) is Kind.PATCH:
        return describe(path) | _patch_facts(path)
    if identify(start) or not is_checkpoint(path):
        return describe(path)
    tensors, packing = read_checkpoint(path, key=key, values=False)
    facts: dict[str, object] = {
        "kind": "checkpoint",
        "values": sum(math.prod(tensor.shape) for tensor in tensors.values()),
        "tensors": {n: {"dtype": t.dtype.name, "shape": t.shape} for n, t in tensors.items()},
    }
    if packing.ties:
        facts["tied"] = packing.ties
    if packing.shards:
        facts["files"] = sorted(set(packing.shards.values()))
    if packing.left_out:
        facts["left_out"] = packing.left_out
    return facts
