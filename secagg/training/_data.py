"""Batches and loaders: the validation split, devices and row counts."""

import copy
from collections.abc import Mapping, MutableMapping, Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from ._failures import PlanError
from ._seeds import derive_seed

DEFAULT_BATCH_SIZE = 32

Data = Dataset[Any] | DataLoader[Any]


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor of a batch, and keep the types of the containers around them."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def batch_rows(batch: Any) -> int:
    """The length of the batch's first tensor."""
    stack = [batch]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor) and item.ndim:
            return len(item)
        if isinstance(item, Mapping | tuple | list):
            stack += reversed(list(item.values() if isinstance(item, Mapping) else item))
    raise PlanError("a batch must be a tensor, or tuples, lists and dicts that hold one")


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
    if isinstance(data, DataLoader):
        if rows is None and batch_size is None:
            return data
        options, data = _options_of(data, training), data.dataset
    size = options["batch_size"] = batch_size or options["batch_size"]
    if avoid_single_row and count > size and count % size == 1:
        options["drop_last"] = True
    return DataLoader(data if rows is None else Subset(data, rows), **options)


def is_plain(loader: DataLoader[Any]) -> bool:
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
