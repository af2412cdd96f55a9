"""Batches and loaders: the validation split, devices and row counts."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from ..._torch.seeds import derive_seed
from .._failures import PlanError

log = logging.getLogger("secagg.training")

DEFAULT_BATCH_SIZE = 32

Data = Dataset[Any] | DataLoader[Any]


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Change all that is no container, and keep the types of the containers around it."""
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        changed.update({key: map_leaves(value, change) for key, value in batch.items()})
        return changed
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if not hasattr(batch, "to") and (is_dataclass(batch) or isinstance(batch, SimpleNamespace)):
        names = [each.name for each in fields(batch)] if is_dataclass(batch) else vars(batch)
        record = copy.copy(batch)
        for name in names:
            object.__setattr__(record, name, map_leaves(getattr(batch, name), change))
        return record
    return change(batch)


def map_tensors(batch: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(batch, lambda leaf: change(leaf) if torch.is_tensor(leaf) else leaf)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor, and whatever else has a `to` for it, as a graph has."""

    def moved(leaf: Any) -> Any:
        if not callable(getattr(leaf, "to", None)):
            return leaf
        result = leaf.to(device)
        return leaf if result is None else result

    return map_leaves(batch, moved)


def counted_batches(loader: DataLoader[Any]) -> Iterator[tuple[Any, int]]:
    """One pass: each batch, and how many of the dataset's rows the loader put into it."""
    if loader.batch_size is not None and isinstance(loader.sampler, Sized):
        left = len(loader.sampler)
        for batch in loader:
            yield batch, min(loader.batch_size, left) if left > 0 else loader.batch_size
            left -= loader.batch_size
    elif loader.batch_sampler is not None and type(loader).__iter__ is DataLoader.__iter__:
        counting = copy.copy(loader)
        counting.collate_fn = partial(_with_count, loader.collate_fn)
        yield from counting
    else:
        log.warning(
            "the plan's loader does not say how many rows its batches have; guessing that it is "
            "the length of each one's first tensor. Give it a batch_size or a batch_sampler"
        )
        yield from ((batch, _guessed_rows(batch)) for batch in loader)


def _with_count(collate: Callable[[list[Any]], Any], rows: list[Any]) -> tuple[Any, int]:
    return collate(rows), len(rows)


def _guessed_rows(batch: Any) -> int:
    found: list[torch.Tensor] = []
    map_tensors(batch, found.append)
    return next((len(each) for each in found if each.ndim), 1)


def row_count(data: Data | None) -> int:
    if data is None:
        return 0
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise PlanError("the plan's dataset must have a length, and rows that can be indexed")
    if isinstance(data, DataLoader) and not is_plain(data) and isinstance(data.sampler, Sized):
        return len(data.sampler)
    return len(dataset)


def split_rows(count: int, ratio: float, node: str) -> tuple[list[int], list[int]]:
    """Training and validation rows. They depend on neither the round nor the request's seed."""
    held_out = round(count * ratio)
    if 0 < ratio < 1 and count > 1:
        held_out = min(max(held_out, 1), count - 1)
    # A key per row, so that rows appended later leave the order of the others as it was.
    keys = np.random.default_rng(derive_seed("split", node)).random(count)
    order = np.argsort(keys, kind="stable").tolist()
    return sorted(order[held_out:]), sorted(order[:held_out])


def make_loader(
    data: Data,
    batch_size: int | None,
    *,
    training: bool,
    rows: list[int] | None = None,
    avoid_single_row: bool = False,
) -> DataLoader[Any] | None:
    """A loader over `rows` of the data (default: all), or None if there are none."""
    count = row_count(data) if rows is None else len(rows)
    if not count:
        return None
    options: dict[str, Any] = {"batch_size": DEFAULT_BATCH_SIZE, "shuffle": training}
    own = data if isinstance(data, DataLoader) else None
    if own is not None:
        if rows is None and batch_size is None:
            return own
        options, data = _options_of(own, training), own.dataset
    size = options["batch_size"] = batch_size or options["batch_size"]
    if avoid_single_row and count > size and count % size == 1:
        options["drop_last"] = True
    dataset = cast(Dataset[Any], data)
    loader = DataLoader(dataset if rows is None else Subset(dataset, rows), **options)
    if own is None:
        return loader
    # Of the plan's own class, which may change each batch on its way out.
    rebuilt = copy.copy(own)
    vars(rebuilt).update(vars(loader))
    return rebuilt


def without_sampler(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader over all of the same dataset, for DP-SGD where a sampler may not be refused."""
    log.warning(
        "differential privacy draws its own batches from the whole dataset, so the loader's "
        "sampler is ignored; to leave rows out, return a Subset"
    )
    batch_size = loader.batch_size or DEFAULT_BATCH_SIZE
    return DataLoader(
        loader.dataset, batch_size, collate_fn=loader.collate_fn, drop_last=loader.drop_last
    )


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it takes each row of its dataset once, in batches of one size."""
    return (
        loader.batch_size is not None
        and type(loader.batch_sampler) is BatchSampler
        and type(loader.sampler) in (RandomSampler, SequentialSampler)
        and len(cast(Sized, loader.sampler)) == len(cast(Sized, loader.dataset))
    )


def _options_of(loader: DataLoader[Any], training: bool) -> dict[str, Any]:
    if not is_plain(loader):
        raise PlanError(
            "a DataLoader with its own sampler can be neither split nor given a batch_size; "
            "leave those out, and define validation_data"
        )
    kept = ("batch_size", "collate_fn", "num_workers", "pin_memory", "worker_init_fn")
    return {
        **{name: getattr(loader, name) for name in kept},
        "shuffle": training and isinstance(loader.sampler, RandomSampler),
        "drop_last": training and loader.drop_last,
    }
