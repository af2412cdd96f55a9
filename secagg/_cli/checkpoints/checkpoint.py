"""A checkpoint as it was read, and its tensors' names as another party has them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._base.system import system

# What DataParallel and torch.compile put before every name.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# What they, Opacus, FSDP, activation checkpointing and Lightning Fabric put anywhere in a name.
_WRAPPER_PARTS = frozenset(
    {"module", "_module", "_orig_mod", "_forward_module", "_original_module"}
    | {"_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


@dataclass(frozen=True)
class ModelPacking:
    """How a checkpoint lay on the disk, so that its mean can be written the same way."""

    ties: dict[str, str] = field(default_factory=dict)
    """For each further name of a tensor, its first."""
    folder: str | None = None
    shards: dict[str, str] = field(default_factory=dict)
    """In a folder, each tensor's file."""
    prefixes: dict[str, str] = field(default_factory=dict)
    """For each file outside the folder's main part, what stands before its tensors' names."""
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)
    """That of safetensors files, less the ties, by their prefix. The main part's is empty."""
    left_out: list[str] = field(default_factory=list)
    """The files of a folder, or the entries of a .pt file, that a mean does not get."""


class StoredModel(NamedTuple):
    tensors: dict[str, Any]
    """Arrays that take no memory before they are read. Only `packing` may know a tied name."""
    packing: ModelPacking


DtypesAndShapes = Mapping[str, tuple[str, tuple[int, ...]]]
Sink = Callable[[str, NDArray[Any]], object]


class Contents(NamedTuple):
    """What is to be written. Each call of `feed` hands every tensor to a sink, one at a time."""

    outline: DtypesAndShapes
    feed: Callable[[Sink], object]


def without_wrapper(model: StoredModel) -> StoredModel:
    """Take a wrapper's prefix off the names, if all have it."""
    tensors, packing = model
    for prefix in _WRAPPER_PREFIXES:
        if tensors and all(name.startswith(prefix) for name in tensors):
            ties = {
                name.removeprefix(prefix): first.removeprefix(prefix)
                for name, first in packing.ties.items()
            }
            shards = {name.removeprefix(prefix): file for name, file in packing.shards.items()}
            bare = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
            return without_wrapper(StoredModel(bare, replace(packing, ties=ties, shards=shards)))
    return model


def named_as(tensors: Mapping[str, Any], ties: Mapping[str, str], asked: Collection[str]) -> Any:
    """Return `tensors` under the names in `asked`, through wrappers and ties.

    What finds no place there keeps its name, so that the round's own check reports it.
    """
    # For each name that we can answer to, the name under which `tensors` has its values.
    held_as = {name: name for name in tensors}
    for name, first in ties.items():
        tied_names = [first, *(other for other in ties if ties[other] == first)]
        present = [each for each in tied_names if each in tensors]
        if present:
            held_as.setdefault(name, present[0])
            held_as.setdefault(first, present[0])

    # For each name that is asked for, ours. The very same name wins over one without wrappers.
    ours, theirs = _by_plain_name(held_as), _by_plain_name(asked)
    matches = {theirs[plain]: ours[plain] for plain in ours.keys() & theirs.keys()}
    matches |= {name: name for name in asked if name in held_as}

    renamed = {name: tensors[held_as[matches[name]]] for name in asked if name in matches}
    placed = {ties.get(name, name) for name in matches.values()}
    unplaced = {name: held for name, held in tensors.items() if ties.get(name, name) not in placed}
    return renamed | unplaced


def _by_plain_name(names: Iterable[str]) -> dict[str, str]:
    """The names that can still be told apart without their wrappers."""
    plain = {
        name: ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)
        for name in names
    }
    uses = Counter(plain.values())
    return {bare: name for name, bare in plain.items() if uses[bare] == 1}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # It can take a second to load, so only when a file needs it.

        if not hasattr(ml_dtypes, name):
            raise UsageError(f"tensors of {name} cannot be averaged; convert them to bfloat16")
        kind: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(kind)
    return np.dtype(name)


def check_memory(path: str, size: int) -> None:
    """A small packed file can claim any size."""
    if size > system.memory_bytes():
        raise UsageError(
            f"{path} unpacks to {size:,} bytes, more than this machine's memory; if that is "
            "meant, save it as safetensors, which is read from the disk as it is needed"
        )
