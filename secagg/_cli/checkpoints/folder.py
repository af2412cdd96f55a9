"""A model's folder: one or more sets of weights, whole or in shards, beside their settings.

A set of weights is a part. The tensors of the main part keep their names, so that a folder matches
a single file. Those of any other get the part's name before theirs, as in 'adapter_model/...'.
"""

import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..._base.checks import quoted
from ..._base.errors import StorageError, UsageError
from ..._base.files import read_file
from ..terminal import warn
from .checkpoint import Contents, ModelPacking, StoredModel, without_wrapper
from .listing import SHARD_NUMBER, Listing, list_folder, weights_name
from .safetensors_file import Writer, packing_from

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


def check_replaceable(path: str, packing: ModelPacking) -> None:
    """Replacing a folder removes all that it holds, so it may hold only what would be written."""
    copied = set(copied_files(packing))
    parts = {_part_of(file) for file in packing.shards.values()} or {("model", "")}
    kept = []
    for each in sorted(Path(path).rglob("*")):
        name = each.relative_to(path).as_posix()
        is_plain_folder = each.is_dir() and not each.is_symlink()
        if not is_plain_folder and name not in copied and _part_of(name) not in parts:
            kept.append(name)
    if kept:
        raise StorageError(f"replacing {path} would remove {quoted(kept)}; choose another folder")


def _part_of(file: str) -> tuple[str, str]:
    """With its variant: model.best.safetensors is no earlier form of model.safetensors."""
    path = PurePosixPath(file)
    name = weights_name(path.name)
    return (str(path.parent / name.part), name.variant) if name else (file, "")


def can_tie(name: str, packing: ModelPacking) -> bool:
    """transformers ties a model's weights again as it loads them. PEFT and diffusers do not."""
    file, _ = _place(name, packing)
    return not PurePosixPath(file).name.startswith(("adapter_model", "diffusion_pytorch_model"))


def write(folder: Path, contents: Contents, ties: Mapping[str, str], packing: ModelPacking) -> None:
    if packing.folder is None:
        warn("note: the round's checkpoint was no folder, so there is no config.json to copy")
    else:
        for name in copied_files(packing):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(packing.folder, name), folder / name)

    # Where each tensor goes: its file, and its name in that file.
    places = {name: _place(name, packing) for name in contents.outline}
    names_in: dict[str, list[str]] = {}
    for name, (file, _) in places.items():
        names_in.setdefault(file, []).append(name)
    with ExitStack() as stack:
        writers = {}
        for file, names in names_in.items():
            prefix = packing.prefixes.get(file, "")
            outline = {name.removeprefix(prefix): contents.outline[name] for name in names}
            own_ties = {
                name.removeprefix(prefix): first.removeprefix(prefix)
                for name, first in ties.items()
                if first in places and places[first][0] == file
            }
            target = folder / _as_safetensors(file)
            target.parent.mkdir(parents=True, exist_ok=True)
            stream = stack.enter_context(target.open("xb"))
            writers[file] = Writer(stream, outline, own_ties, packing.metadata.get(prefix, {}))
        contents.feed(lambda name, values: writers[places[name][0]].add(places[name][1], values))

    for prefix in {packing.prefixes.get(file, "") for file in writers}:
        own = {file: w for file, w in writers.items() if packing.prefixes.get(file, "") == prefix}
        _write_index(folder, own)


def _place(name: str, packing: ModelPacking) -> tuple[str, str]:
    """A name that the folder did not store goes beside its tie, or else to the main part."""
    file = packing.shards.get(name) or packing.shards.get(packing.ties.get(name, name))
    if file is None:
        main = [file for file in packing.shards.values() if file not in packing.prefixes]
        file = min(main, default="model.safetensors")
    return file, name.removeprefix(packing.prefixes.get(file, ""))


def _write_index(folder: Path, writers: Mapping[str, Writer]) -> None:
    """For one part's files, if they are shards."""
    first = PurePosixPath(_as_safetensors(min(writers)))
    if len(writers) == 1 and not SHARD_NUMBER.search(first.name):
        return
    weight_map = {
        name: PurePosixPath(_as_safetensors(file)).name
        for file, writer in writers.items()
        for name in writer.names
    }
    size = sum(writer.size for writer in writers.values())
    metadata: dict[str, object] = {"total_size": size}
    for writer in writers.values():
        metadata |= writer.metadata  # huggingface_hub looks for ties here
    index = {"metadata": metadata, "weight_map": weight_map}
    name = weights_name(first.name)
    words = [name.part, "safetensors.index", name.variant] if name else ["model.safetensors.index"]
    file_name = ".".join(word for word in words if word) + ".json"
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    (folder / first.parent / file_name).write_text(text)


def _as_safetensors(file: str) -> str:
    path = PurePosixPath(file)
    return str(path.with_name(re.sub("^pytorch_model", "model", path.stem) + ".safetensors"))
