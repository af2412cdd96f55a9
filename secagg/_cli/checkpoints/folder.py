"""Hugging Face folders: weights in one file or in shards with an index, beside their settings."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from ..._base.checks import quoted
from ..._base.errors import StorageError, UsageError
from ..._base.files import read_file
from ..terminal import warn
from .checkpoint import Contents, ModelPacking, StoredModel
from .safetensors_file import Writer

INDEX_SUFFIX = ".index.json"
# In the order in which transformers, PEFT and diffusers look for them.
_WEIGHTS = [
    f"{stem}{suffix}{index}"
    for suffix in (".safetensors", ".bin")
    for stem in ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
    for index in ("", INDEX_SUFFIX)
]
_SETTINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".codes", ".py")
_OF_ONE_SITE = re.compile(r"trainer_state\.json|.*_results\.json")  # its losses and row counts
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")


def read(path: str, read_one: Callable[[str], StoredModel]) -> StoredModel:
    """`path` is the folder, or an index in it."""
    start = Path(path) if Path(path).is_file() else _weights_in(Path(path))
    listed = _read_index(start) if start.name.endswith(INDEX_SUFFIX) else {}
    tensors, shards = {}, {}
    ties: dict[str, str] = {}
    for file in sorted(set(listed.values())) or [start.name]:
        shard = read_one(str(start.parent / file))
        ties |= shard.packing.ties
        for name, tensor in shard.tensors.items():
            if listed.get(name, file) == file:
                tensors[name], shards[name] = tensor, file
    if lost := sorted(listed.keys() - tensors.keys()):
        raise StorageError(f"{start} lists {quoted(lost)}, which the shards lack; copy it again")
    return StoredModel(tensors, ModelPacking(ties, str(start.parent.absolute()), shards))


def _weights_in(folder: Path) -> Path:
    usual = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
    if usual:
        found = [usual[0]]
    else:
        found = list(folder.glob(f"*{INDEX_SUFFIX}")) or list(folder.glob("*.safetensors"))
    if len(found) != 1:
        raise UsageError(f"{folder} has no model.safetensors or index; name the checkpoint's file")
    if _SHARD_NUMBER.search(found[0].name):
        raise StorageError(f"{folder} holds a shard but no index; copy the folder again")
    return found[0]


def _read_index(index: Path) -> dict[str, str]:
    try:
        listed = dict(json.loads(read_file(index))["weight_map"])
        if listed and all(_is_plain_name(file) for file in listed.values()):
            return listed
    except (ValueError, TypeError, LookupError, RecursionError):
        pass
    raise StorageError(f"{index} is damaged: its weight_map must name files that lie beside it")


def _is_plain_name(file: str) -> bool:
    """Tell whether a file's name stays within its folder."""
    return file == Path(file).name and file != ".."


def check_replaceable(path: str, packing: ModelPacking) -> None:
    """Replacing a folder removes all that it holds, so it may hold only what would be written."""
    settings = {file.name for file in _settings(packing)}
    kept = []
    for each in sorted(Path(path).iterdir()):
        is_weights = _SHARD_NUMBER.sub("", each.name) in _WEIGHTS
        if each.is_dir() or not (is_weights or each.name in settings):
            kept.append(each.name)
    if kept:
        raise StorageError(f"replacing {path} would remove {quoted(kept)}; choose another folder")


def _settings(packing: ModelPacking) -> list[Path]:
    if packing.folder is None:
        return []
    if not Path(packing.folder).is_dir():
        raise StorageError(
            f"the settings to copy were in {packing.folder}, which is gone; put it back, or write "
            "a .safetensors file"
        )
    return [
        file
        for file in sorted(Path(packing.folder).iterdir())
        if file.is_file()
        and file.suffix in _SETTINGS
        and not (file.name.endswith(INDEX_SUFFIX) or _OF_ONE_SITE.fullmatch(file.name))
    ]


def write(folder: Path, contents: Contents, ties: Mapping[str, str], packing: ModelPacking) -> None:
    for file in _settings(packing):
        shutil.copyfile(file, folder / file.name)
    if packing.folder is None:
        warn("note: the round's checkpoint was no folder, so there is no config.json to copy")
    default = min(packing.shards.values(), default="model.safetensors")
    files = {name: _as_safetensors(packing.shards.get(name, default)) for name in contents.outline}
    shards: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {}
    for name, file_name in files.items():
        shards.setdefault(file_name, {})[name] = contents.outline[name]
    with ExitStack() as stack:
        writers = {
            file_name: Writer(
                stack.enter_context((folder / file_name).open("xb")),
                outline,
                {name: first for name, first in ties.items() if first in outline},
            )
            for file_name, outline in shards.items()
        }
        contents.feed(lambda name, values: writers[files[name]].add(name, values))
    if len(shards) > 1 or _SHARD_NUMBER.search(default):
        size = sum(writer.size for writer in writers.values())
        index = {"metadata": {"total_size": size}, "weight_map": files}
        name = _SHARD_NUMBER.sub("", _as_safetensors(default)) + INDEX_SUFFIX
        (folder / name).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _as_safetensors(file_name: str) -> str:
    return re.sub("^pytorch_model", "model", Path(file_name).stem) + ".safetensors"
