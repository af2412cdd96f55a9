"""Reading a model's folder: sets of weights, whole or in shards, beside their settings.

A set of weights is a part. The tensors of the main part keep their names, so that a folder matches
a single file. Those of any other get the part's name before theirs, as in 'adapter_model/...'.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..._base.checks import quoted
from ..._base.errors import StorageError, UsageError
from ..._base.files import read_file
from .checkpoint import ModelPacking, StoredModel, without_wrapper
from .listing import SHARD_NUMBER, Listing, list_folder, weights_name
from .safetensors_file import packing_from

ReadFile = Callable[[str], StoredModel]


def is_folder(path: str) -> bool:
    """An index stands for its folder, with no other part."""
    return Path(path).is_dir() or (Path(path).is_file() and _is_index(path))


def _is_index(path: str) -> bool:
    name = weights_name(Path(path).name)
    return name is not None and name.is_index


def read(path: str, read_one: ReadFile) -> StoredModel:
    folder, listing = _locate(path)
    tensors = {}
    packing = ModelPacking(folder=str(folder.absolute()))
    for number, (part, start) in enumerate(listing.parts.items()):
        is_main = number == 0 and "/" not in part
        prefix = "" if is_main else f"{part}/"
        stored = without_wrapper(_read_part(folder, start, read_one))
        for name, tensor in stored.tensors.items():
            file = stored.packing.shards[name]
            tensors[prefix + name] = tensor
            packing.shards[prefix + name] = file
            if prefix:
                packing.prefixes[file] = prefix
        for name, first in stored.packing.ties.items():
            packing.ties[prefix + name] = prefix + first
        if stored.packing.metadata:
            packing.metadata[prefix] = stored.packing.metadata[""]
    shards = set(packing.shards.values())
    packing.left_out.extend(name for name in listing.others if name not in shards)
    return StoredModel(tensors, packing)


def weights_files(path: str) -> list[Path]:
    """The files that `read` takes tensors from, found without opening them."""
    folder, listing = _locate(path)
    return [folder / file for start in listing.parts.values() for file in _files_of(folder, start)]


def _locate(path: str) -> tuple[Path, Listing]:
    given = Path(path)
    folder = given if given.is_dir() else given.parent
    listing = list_folder(folder)
    if given != folder:
        unread = {*listing.others, *listing.parts.values()} - {given.name}
        listing = Listing({"model": given.name}, listing.copied, sorted(unread))
    if not listing.parts:
        raise UsageError(f"{folder} has no model.safetensors or index; {_way_out(folder, listing)}")
    # An index may give its shards any names, even those of a part.
    for index in filter(_is_index, list(listing.parts.values())):
        shards = _files_of(folder, index)
        listing.parts = {part: file for part, file in listing.parts.items() if file not in shards}
    return folder, listing


def _way_out(folder: Path, listing: Listing) -> str:
    if any(folder.glob("*.distcp")) or any(folder.glob("*/*.distcp")):
        return (
            "it is a distributed checkpoint, in which each GPU wrote its own slices. Join them "
            "with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`"
        )
    if "zero_to_fp32.py" in listing.copied:
        return "it is a DeepSpeed checkpoint, whose slices its zero_to_fp32.py joins"
    if listing.others:
        return f"name the checkpoint's own file or folder, if it is among {quoted(listing.others)}"
    return "name the checkpoint's own file or folder"


def _files_of(folder: Path, start: str) -> list[str]:
    """A part's files. `start` is its index, or its one file."""
    if _is_index(start):
        return sorted(set(_read_index(folder, start)[0].values()))
    if SHARD_NUMBER.search(PurePosixPath(start).name):
        raise StorageError(
            f"{folder} has no model.safetensors or index for the shard {start}; copy the folder "
            "again or, if each GPU wrote its own slices, join them first"
        )
    return [start]


def _read_part(folder: Path, start: str, read_one: ReadFile) -> StoredModel:
    listed, metadata = _read_index(folder, start) if _is_index(start) else ({}, {})
    tensors, shards = {}, {}
    ties: dict[str, str] = {}
    for file in _files_of(folder, start):
        shard = read_one(str(folder / file))
        ties |= shard.packing.ties
        metadata |= shard.packing.metadata.get("", {})
        for name, tensor in shard.tensors.items():
            if listed.get(name, file) == file:
                tensors[name], shards[name] = tensor, file
    if lost := sorted(listed.keys() - tensors.keys()):
        raise StorageError(
            f"{folder / start} lists {quoted(lost)}, which the shards lack; copy it again"
        )
    packing = packing_from(metadata, tensors)
    return StoredModel(tensors, replace(packing, ties=packing.ties | ties, shards=shards))


def _read_index(folder: Path, start: str) -> tuple[dict[str, str], dict[str, str]]:
    """Each tensor's file, and the metadata less its counts."""
    index, place = folder / start, PurePosixPath(start).parent
    try:
        content = json.loads(read_file(index))
        listed, metadata = dict(content["weight_map"]), dict(content.get("metadata") or {})
        if listed and all(_is_plain_name(file) for file in listed.values()):
            texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
            return {name: str(place / file) for name, file in listed.items()}, texts
    except (ValueError, TypeError, LookupError, RecursionError):
        pass
    raise StorageError(f"{index} is damaged: its weight_map must name files that lie beside it")


def _is_plain_name(file: str) -> bool:
    """Tell whether a file's name stays within its folder."""
    return file == Path(file).name and file != ".."


def copied_files(packing: ModelPacking) -> list[str]:
    """The files that go unchanged from the packing's folder to a folder that is written."""
    if packing.folder is None:
        return []
    if not Path(packing.folder).is_dir():
        raise StorageError(
            f"the settings to copy were in {packing.folder}, which is gone; put it back, or write "
            "a .safetensors file"
        )
    listing = list_folder(Path(packing.folder))
    subfolders = tuple(name for name in packing.left_out if name.endswith("/"))
    return [
        name
        for name in listing.copied
        if name not in packing.left_out and not name.startswith(subfolders)
    ]


def without_spare_adapters(model: StoredModel, asked: Collection[str]) -> StoredModel:
    """Leave out each adapter in a subfolder that the round does not ask for.

    PEFT saves a named adapter just as a site saves a copy of its best one.
    """
    tensors, packing = model
    spare = tuple(
        prefix
        for prefix in sorted(set(packing.prefixes.values()))
        if prefix.endswith("/adapter_model/") and not any(name.startswith(prefix) for name in asked)
    )
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(spare)}
    if not spare or not kept:
        return model
    packing = replace(
        packing,
        ties={name: first for name, first in packing.ties.items() if first in kept},
        shards={name: packing.shards[name] for name in kept},
        prefixes={file: each for file, each in packing.prefixes.items() if each not in spare},
        metadata={each: rest for each, rest in packing.metadata.items() if each not in spare},
        left_out=[*packing.left_out, *(each.removesuffix("adapter_model/") for each in spare)],
    )
    return StoredModel(kept, packing)
