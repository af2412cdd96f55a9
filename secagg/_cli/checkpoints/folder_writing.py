"""Writing a model as a folder, in the parts and shards of the folder that it was read from."""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray

from ..._base.checks import quoted
from ..._base.errors import StorageError
from ..terminal import warn
from .checkpoint import Contents, ModelPacking
from .folder import copied_files
from .listing import SHARD_NUMBER, weights_name
from .safetensors_file import Writer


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

        def add(name: str, values: NDArray[Any]) -> None:
            file, own_name = places[name]
            writers[file].add(own_name, values)

        contents.feed(add)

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
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    (folder / first.parent / _index_name(first.name)).write_bytes(text.encode())


def _index_name(shard: str) -> str:
    name = weights_name(shard)
    if name is None:
        return "model.safetensors.index.json"
    variant = f".{name.variant}" if name.variant else ""
    return f"{name.part}.safetensors.index{variant}.json"


def _as_safetensors(file: str) -> str:
    path = PurePosixPath(file)
    return str(path.with_name(re.sub("^pytorch_model", "model", path.stem) + ".safetensors"))
