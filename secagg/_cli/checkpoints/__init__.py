"""Checkpoints as arrays by name. No file is ever run as code, and only .pt needs torch."""

import math
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._base.checks import quoted
from ..._base.errors import SecaggError, StorageError, UsageError
from ..._base.files import check_writable, names_a_folder, new_folder, new_stream
from ..._base.openssl import new_sha256
from ..outputs import check_output
from . import folder, folder_writing, npz_file, safetensors_file, torch_file
from .checkpoint import (
    Contents,
    DtypesAndShapes,
    ModelPacking,
    Sink,
    StoredModel,
    named_as,
    without_wrapper,
)
from .comparison import compare_settings
from .extras import note_left_out, without_own_records
from .folder import without_spare_adapters
from .settings import ModelSettings, settings_of

__all__ = [
    "Contents",
    "DtypesAndShapes",
    "ModelPacking",
    "ModelSettings",
    "Sink",
    "StoredModel",
    "check_destination",
    "compare_settings",
    "is_checkpoint",
    "named_as",
    "note_left_out",
    "read_checkpoint",
    "settings_of",
    "weights_files",
    "without_own_records",
    "without_spare_adapters",
    "write_checkpoint",
]

_ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
_FORMATS = {".safetensors": "safetensors", ".npz": "npz", ".pt": "torch", ".pth": "torch"}


def read_checkpoint(path: str, *, key: str | None = None, values: bool = True) -> StoredModel:
    """Read a checkpoint, whatever it is called. `key` picks one of several state dicts.

    Without `values` the caller wants only names, dtypes and shapes, so no size is too large.
    Raises StorageError for a file that is missing or damaged, and UsageError for any other that
    is no checkpoint.
    """
    if folder.is_folder(path):
        model = folder.read(path, lambda file: _read_file(file, key, values))
    else:
        model = without_wrapper(_read_file(path, key, values))
    if not model.tensors:
        raise UsageError(f"{path} holds no tensors")
    if not any(math.prod(tensor.shape) for tensor in model.tensors.values()):
        raise UsageError(
            f"all tensors in {path} are empty, as when a model is saved while its weights are "
            "spread over several GPUs; gather them first"
        )
    return model


def weights_files(*paths: str | None) -> list[str]:
    """The files that `read_checkpoint` takes tensors from, for those paths that are given."""
    files = []
    for path in filter(None, paths):
        if folder.is_folder(path):
            files += [str(file) for file in folder.weights_files(path)]
        else:
            files.append(path)
    return files


def is_checkpoint(path: str) -> bool:
    """Tell from a file's first bytes: a zip, safetensors' JSON, or torch's pickle before 1.6."""
    if folder.is_folder(path):
        return True
    head = _head(path)
    return head.startswith((*_ZIP_MARKS, b"\x80")) or head[8:] == b"{"


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(9)


def _read_file(path: str, key: str | None, values: bool) -> StoredModel:
    try:
        head = _head(path)
        if head.startswith(_ZIP_MARKS):
            with zipfile.ZipFile(path) as archive:
                pickled = any(name.endswith("/data.pkl") for name in archive.namelist())
            if pickled:
                return torch_file.read(path, key, zipped=True)
            return npz_file.read(path, values=values)
        if head[8:] == b"{":
            return safetensors_file.read(path)
        if head.startswith(b"\x80"):
            return torch_file.read(path, key, zipped=False)
    except (SecaggError, MemoryError):
        raise
    except Exception as error:  # three foreign parsers, each with errors of its own
        first_sentence = str(error).split("\n")[0].split(". ")[0]
        reason = getattr(error, "strerror", None) or first_sentence
        raise StorageError(f"cannot read {path}: {reason or 'it is cut short'}") from error
    if head == b"version h":
        raise UsageError(f"{path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
    raise UsageError(f"{path} is not a safetensors, .npz or .pt checkpoint")


def check_destination(
    path: str, packing: ModelPacking, *, force: bool, inputs: Iterable[str | None]
) -> None:
    """Raise unless `write_checkpoint` can write there, in the format that the name asks for."""
    form = _format(path, packing)
    if form == "torch":
        torch_file.import_torch(path)
    if form != "folder" and packing.prefixes:
        raise UsageError(
            f"the model has weights in {quoted(sorted(packing.prefixes))}, and {path} cannot keep "
            "them apart; name a folder as the output, or one weights file as each input"
        )
    check_output(path, force=force, inputs=inputs, folder=form == "folder")
    if form == "folder" and os.path.isdir(path):
        folder_writing.check_replaceable(path, packing)
        check_writable(os.path.realpath(path))


def _format(path: str, packing: ModelPacking) -> str:
    suffix = Path(path).suffix.lower()
    if names_a_folder(path) or (packing.folder and suffix not in _FORMATS):
        return "folder"
    if suffix not in _FORMATS:
        raise UsageError(
            f"cannot tell a format from {path}; end it in .safetensors, .npz, .pt or, for a "
            f"Hugging Face folder, {os.sep}"
        )
    return _FORMATS[suffix]


def write_checkpoint(
    path: str,
    contents: Contents,
    packing: ModelPacking,
    *,
    overwrite: bool,
    inputs: Iterable[ModelPacking] = (),
) -> None:
    """Write it as `packing` says, and name in a note what it lacks of that and of the `inputs`.

    Raises UsageError for what the format cannot hold, and StorageError if the write fails.
    """
    form = _format(path, packing)
    _write(path, form, contents, packing, overwrite)
    if form == "folder":
        kept = packing
    elif form == "safetensors":
        kept = ModelPacking(metadata=packing.metadata)
    else:
        kept = ModelPacking()
    note_left_out(path, [packing, *inputs], kept)


def _write(
    path: str, form: str, contents: Contents, packing: ModelPacking, overwrite: bool
) -> None:
    ties = _lasting_ties(contents, packing.ties)
    # The names under which each tensor is written: none, if it is tied to one that is.
    names = {name: [] if name in ties else [name] for name in contents.outline}
    for name, first in list(ties.items()):
        if form == "npz" or (form == "folder" and not folder_writing.can_tie(first, packing)):
            names[first].append(name)
            del ties[name]
    once = _copies(contents, names)
    if form == "folder":
        is_empty = os.path.isdir(path) and not os.listdir(path)
        with new_folder(os.path.realpath(path), overwrite=overwrite or is_empty) as draft:
            folder_writing.write(draft, once, ties, packing)
        return
    with new_stream(path, overwrite=overwrite) as file:
        if form == "torch":
            torch_file.write(file, once, ties)
        elif form == "npz":
            npz_file.write(file, once)
        else:
            metadata = packing.metadata.get("", {})
            once.feed(safetensors_file.Writer(file, once.outline, ties, metadata).add)


def _lasting_ties(contents: Contents, ties: Mapping[str, str]) -> dict[str, str]:
    """Nodes may have trained apart what the round's checkpoint had tied."""
    ties = {name: first for name, first in ties.items() if first in contents.outline}
    compared: set[str] = set()
    for name, first in ties.items():
        if name in contents.outline:
            compared.update((name, first))
    digests = {}

    def note(name: str, values: NDArray[Any]) -> None:
        if name in compared:
            digests[name] = new_sha256(values.reshape(-1).view(np.uint8).data).digest()

    if compared:
        contents.feed(note)
    return {
        name: first
        for name, first in ties.items()
        if name not in digests or digests[name] == digests[first]
    }


def _copies(contents: Contents, names: Mapping[str, list[str]]) -> Contents:
    """The contents with each tensor under the names that are listed for it, which may be none."""

    def feed(sink: Sink) -> None:
        def copy(name: str, values: NDArray[Any]) -> None:
            for each in names[name]:
                sink(each, values)

        contents.feed(copy)

    outline = {each: contents.outline[name] for name, copies in names.items() for each in copies}
    return Contents(outline, feed)
