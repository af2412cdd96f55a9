"""What each file of a model's folder is for, told from its name and place.

The names are those of transformers, PEFT, diffusers, sentence-transformers and accelerate. A file
that none of them loads with the model is left out, so that the commands can name it in a note.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..._base.files import read_file

SHARD_NUMBER = re.compile(r"-\d+-of-\d+")

# The first of these in the top folder is the model's main part.
_USUAL_PARTS = (
    "model",
    "adapter_model",
    "diffusion_pytorch_model",
    "pytorch_lora_weights",
    "learned_embeds",
)
_FURTHER_MODEL = re.compile(r"model_\d+")  # accelerate numbers all but the first
_WEIGHTS_FORMATS = ("safetensors", "bin")
_COPIED_SUFFIXES = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes", ".py")
_OF_ONE_SITE = re.compile(r"trainer_state\.json|.*_results\.json")  # its losses and row counts
_TRAINERS_CHECKPOINT = re.compile(r"checkpoint-\d+")


class WeightsName(NamedTuple):
    """A name such as model.fp16-00001-of-00002.safetensors, taken apart."""

    part: str
    variant: str
    is_safetensors: bool
    is_index: bool
    is_shard: bool


def weights_name(file_name: str) -> WeightsName | None:
    stem, *words = SHARD_NUMBER.sub("", file_name).split(".")
    is_index = "index" in words and words[-1] == "json"
    if not stem or not words or not (is_index or words[-1] in _WEIGHTS_FORMATS):
        return None
    variant = [word for word in words if word not in (*_WEIGHTS_FORMATS, "index", "json")]
    return WeightsName(
        part=re.sub("^pytorch_model", "model", stem),
        variant=".".join(variant),
        is_safetensors="safetensors" in words,
        is_index=is_index,
        is_shard=bool(SHARD_NUMBER.search(file_name)),
    )


@dataclass
class Listing:
    """Paths are relative to the folder, with '/'. A subfolder that is left out ends in one."""

    parts: dict[str, str] = field(default_factory=dict)
    """For each set of weights, such as 'model' or 'unet/model', its one file or its index."""
    copied: list[str] = field(default_factory=list)
    """Settings, tokenizers and code."""
    others: list[str] = field(default_factory=list)
    """All the rest. Only an index can tell which of these are a part's shards."""


def list_folder(folder: Path) -> Listing:
    listing = Listing()
    _walk(folder, PurePosixPath(), listing)
    if not listing.parts:
        # No library's names, so every safetensors file is the model's. A .bin could be anything.
        names = [name for name in listing.others if "/" not in name]
        for part, file in _weights_among(names).items():
            if not file.endswith(".bin"):
                listing.parts[part] = file
    listing.others = [name for name in listing.others if name not in listing.parts.values()]
    return listing


def _walk(folder: Path, place: PurePosixPath, listing: Listing) -> None:
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)  # the same on every system
    files = [entry.name for entry in entries if not entry.is_dir()]
    weights = _weights_among(files)
    usual = [part for part in _USUAL_PARTS if part in weights]
    usual += [part for part in weights if _FURTHER_MODEL.fullmatch(part)]
    for part in usual:
        listing.parts[str(place / part)] = str(place / weights[part])
    for name in files:
        if _is_copied(name):
            listing.copied.append(str(place / name))
        else:
            listing.others.append(str(place / name))
    components = _components(folder)
    for entry in entries:
        if not entry.is_dir():
            continue
        if entry.name in components or _is_loaded_with_its_parent(entry):
            _walk(entry, place / entry.name, listing)
        else:
            listing.others.append(f"{place / entry.name}/")


def config_beside(file: Path) -> Path | None:
    """The settings of a weights file that was named in place of its folder."""
    name = weights_name(file.name)
    if name is None or name.part not in _USUAL_PARTS:
        return None
    config = file.with_name(
        "adapter_config.json" if name.part == "adapter_model" else "config.json"
    )
    return config if config.is_file() else None


def _weights_among(files: list[str]) -> dict[str, str]:
    """For each part, the file that the libraries would load if it is there in several forms."""
    ranked = []
    for file in files:
        if name := weights_name(file):
            rank = (name.is_shard, name.variant, not name.is_safetensors, name.is_index)
            ranked.append((name.part, rank, file))
    best: dict[str, str] = {}
    for part, _, file in sorted(ranked):
        best.setdefault(part, file)
    return best


def _is_copied(name: str) -> bool:
    if name.startswith(".") or weights_name(name) or _OF_ONE_SITE.fullmatch(name):
        return False
    return name.endswith(_COPIED_SUFFIXES)


def _components(folder: Path) -> set[str]:
    """The subfolders that a diffusers pipeline or a sentence-transformers model lists."""
    names: set[str] = set()
    for file in ("model_index.json", "modules.json", "router_config.json"):
        if not (folder / file).is_file():
            continue
        # A list that cannot be read names nothing, and the subfolders are then noted as left out.
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            content = json.loads(read_file(folder / file))
            if file == "model_index.json":
                names.update(content)
            elif file == "modules.json":
                names.update(module["path"] for module in content)
            else:
                names.update(content["types"])
    return names


def _is_loaded_with_its_parent(subfolder: Path) -> bool:
    """A named PEFT adapter, a processor's further tokenizer, or further chat templates."""
    if _TRAINERS_CHECKPOINT.fullmatch(subfolder.name) or subfolder.name.startswith("."):
        return False
    if subfolder.name == "additional_chat_templates" or subfolder.name.endswith("_tokenizer"):
        return True
    is_adapter = (subfolder / "adapter_config.json").is_file()
    return is_adapter and not (subfolder / "trainer_state.json").exists()
