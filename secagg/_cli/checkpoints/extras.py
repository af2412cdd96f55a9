"""Which files and metadata go with a mean, and the note on those that do not."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..._base.checks import quoted
from ..terminal import warn
from .checkpoint import ModelPacking
from .folder import copied_files
from .settings import is_settings_file, is_settings_metadata


def without_own_records(packings: Sequence[ModelPacking]) -> ModelPacking:
    """The first packing, less the files and metadata that are no settings and that not all share.

    Those are one site's records, such as its log or its count of steps, and do not describe a mean.
    """
    first, *others = packings
    own_files = [
        name
        for name in copied_files(first)
        if not is_settings_file(name)
        and not all(_is_file_in(other, first, name) for other in others)
    ]
    metadata = {}
    for prefix, entries in first.metadata.items():
        metadata[prefix] = {
            key: value
            for key, value in entries.items()
            if is_settings_metadata(key)
            or all(other.metadata.get(prefix, {}).get(key) == value for other in others)
        }
    return replace(first, metadata=metadata, left_out=[*first.left_out, *own_files])


def note_left_out(result: str, inputs: Sequence[ModelPacking], kept: ModelPacking) -> None:
    """Name all that the inputs hold beside their weights, and that `kept` does not hold.

    Settings need only be there, as they have been compared.
    """
    kept_files, left_out = _files_of(kept), set()
    for packing in inputs:
        left_out.update(packing.left_out)
        for name in _files_of(packing):
            is_there = name in kept_files
            if not (is_there and (is_settings_file(name) or _is_file_in(kept, packing, name))):
                left_out.add(name)
        for prefix, entries in packing.metadata.items():
            kept_entries = kept.metadata.get(prefix, {})
            for key, value in entries.items():
                is_there = key in kept_entries
                if not (is_there and (is_settings_metadata(key) or kept_entries[key] == value)):
                    left_out.add(f"metadata {prefix}{key}")
    if left_out:
        warn(f"note: left out of {result}: {quoted(sorted(left_out), len(left_out))}")


def _files_of(packing: ModelPacking) -> list[str]:
    """A round's folder may be gone by its end, which matters only if a folder is to be written."""
    return copied_files(packing) if packing.folder and Path(packing.folder).is_dir() else []


def _is_file_in(other: ModelPacking, owner: ModelPacking, name: str) -> bool:
    """Whether the other folder has the owner's file, byte for byte."""
    if owner.folder is None or other.folder is None or not Path(other.folder, name).is_file():
        return False
    return filecmp.cmp(Path(owner.folder, name), Path(other.folder, name), shallow=False)
