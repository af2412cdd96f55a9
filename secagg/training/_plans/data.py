"""Batches and loaders: the validation split, devices and row counts."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Sized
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
    get_worker_info,
)

from ..._torch.seeds import derive_seed
from .._failures import PlanError
from .samplers import drawn_rows, narrowed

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
        size, rows, repeats = loader.batch_size, len(loader.sampler), _repeats(loader)
        for number, batch in enumerate(loader):
            left = rows - number // repeats * size
            yield batch, min(size, left) if left > 0 else size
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


def batch_count(loader: DataLoader[Any]) -> int:
    """How many batches one pass gives."""
    try:
        return len(loader) * _repeats(loader)
    except TypeError as error:
        raise PlanError(
            "the loader's sampler has no length, so an epoch has none; give it a __len__"
        ) from error


def _repeats(loader: DataLoader[Any]) -> int:
    """MONAI's ThreadDataLoader may give each batch several times, which its length leaves out."""
    is_threaded = any(kind.__name__ == "ThreadDataLoader" for kind in type(loader).__mro__)
    return getattr(loader, "repeats", 1) if is_threaded else 1


def _with_count(collate: Callable[[list[Any]], Any], rows: list[Any]) -> tuple[Any, int]:
    return collate(rows), len(rows)


def _guessed_rows(batch: Any) -> int:
    found: list[torch.Tensor] = []
    map_tensors(batch, found.append)
    return next((len(each) for each in found if each.ndim), 1)


def row_count(data: Data | None) -> int:
    return 0 if data is None else len(row_indices(data))


def row_indices(data: Data) -> Sequence[int]:
    """The dataset's rows, less those that a loader's sampler never draws."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise PlanError(
            "the plan's dataset must have a length, and rows that can be indexed; in place of an "
            "IterableDataset, return a Dataset with __len__ and __getitem__"
        )
    return drawn_rows(data) if isinstance(data, DataLoader) else range(len(dataset))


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
    """A loader over `rows` of the data (default: all), or None if there are none.

    Raises:
        PlanError: The plan's loader cannot be given other rows, or another batch size.
    """
    if not (row_count(data) if rows is None else rows):
        return None
    if not isinstance(data, DataLoader):
        data = DataLoader(data, DEFAULT_BATCH_SIZE, shuffle=training)
    elif rows is None and batch_size is None:
        return data
    sampler, size, drop_last = _batching_of(data, batch_size)
    dataset: Any = data.dataset if rows is None else Subset(data.dataset, rows)
    if not training and (rows is not None or is_plain(data)):
        sampler = SequentialSampler(dataset)
    elif rows is not None:
        sampler = narrowed(sampler, rows)
    if avoid_single_row and size and isinstance(sampler, Sized):
        drop_last = drop_last or (len(sampler) > size and len(sampler) % size == 1)
    drop_last = training and drop_last

    # A copy keeps the loader's class and every other setting. Torch bars assigning to these.
    loader = copy.copy(data)
    vars(loader).update(
        dataset=dataset,
        sampler=sampler,
        batch_size=size,
        drop_last=drop_last,
        batch_sampler=None if size is None else BatchSampler(sampler, size, drop_last),
        _iterator=None,  # Persistent workers would go on with the old rows.
    )
    if not training and _repeats(loader) > 1:
        vars(loader).update(repeats=1)
    if rows is not None and data.worker_init_fn is not None:
        loader.worker_init_fn = partial(_start_worker, data.worker_init_fn, data.dataset)
    return loader


def _batching_of(loader: DataLoader[Any], batch_size: int | None) -> tuple[Any, int | None, bool]:
    """Its sampler of single rows, the batch size that it is to have, and its `drop_last`."""
    batches = loader.batch_sampler
    if any(isinstance(each, DataLoader) for each in vars(loader).values()):
        cause = "wraps another"
    elif type(batches) is BatchSampler:
        return batches.sampler, batch_size or batches.batch_size, batches.drop_last
    elif batches is not None or isinstance(loader.sampler, BatchSampler):
        cause = "makes its batches with its own sampler"
    elif batch_size is not None:
        raise PlanError("a DataLoader with batch_size=None cannot be given one; leave it out")
    else:
        return loader.sampler, None, False
    raise PlanError(
        f"a DataLoader that {cause} can be neither split nor given a batch_size; leave "
        "batch_size out, and define validation_data"
    )


def _start_worker(start: Callable[[int], None], dataset: Dataset[Any], worker: int) -> None:
    """The plan's `worker_init_fn` must find its own dataset, and not the `Subset` around it."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    start(worker)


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
