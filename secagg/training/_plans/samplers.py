"""What a loader's sampler does: which rows it draws from, and how it would draw from fewer."""

import copy
from collections.abc import Iterator, Sequence, Sized
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..._torch.seeds import seeded
from .._failures import PlanError


def drawn_rows(loader: DataLoader[Any]) -> Sequence[Any]:
    """The indices that the loader draws from, each once, however often an epoch takes it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    all_rows = range(len(cast(Sized, loader.dataset)))
    if not isinstance(sampler, Sized):
        return all_rows
    # Any other sampler shows its rows only by drawing them. If two epochs differ, it picks at
    # random, and may reach any row.
    trial = copy.copy(sampler)
    first, second = _one_epoch(trial, 0), _one_epoch(trial, 1)
    are_indices = all(isinstance(each, int) for each in first) or all(
        isinstance(each, str) for each in first
    )
    if are_indices and first == second and len(first) <= len(all_rows):
        return sorted(first)
    return all_rows


def _one_epoch(sampler: Any, epoch: int) -> set[Any]:
    _tell_epoch(sampler, epoch)
    with seeded(epoch):
        # Some never end. The others get to run the code after their last index.
        return set(_indices(list(islice(sampler, len(sampler) + 1))))


def _indices(drawn: Any) -> Iterator[int | str | None]:
    """Those in a batch of indices, or in several. None stands for any other kind of key."""
    if isinstance(drawn, torch.Tensor | np.ndarray | np.generic):
        drawn = drawn.tolist()
    if isinstance(drawn, list | tuple | range):
        for each in drawn:
            yield from _indices(each)
    else:
        yield drawn if isinstance(drawn, int | str) else None


def narrowed(sampler: Any, rows: list[int]) -> Any:
    """A sampler that draws from `Subset(dataset, rows)` as this one does from the dataset.

    Raises:
        PlanError: Its class is not known, and so neither is what it would do with fewer rows.
    """
    kind, places = type(sampler), range(len(rows))
    if kind is SequentialSampler:
        return SequentialSampler(places)
    if kind is RandomSampler:
        draws = _fewer_draws(sampler, len(rows), len(sampler.data_source))
        return RandomSampler(places, sampler.replacement, draws, sampler.generator)
    if kind is WeightedRandomSampler:
        draws = _fewer_draws(sampler, len(rows), int(sampler.weights.count_nonzero()))
        weights = sampler.weights[rows]
        return WeightedRandomSampler(weights, draws, sampler.replacement, sampler.generator)
    if kind is SubsetRandomSampler:
        return SubsetRandomSampler(_places_of(sampler.indices, rows), sampler.generator)
    # A list of lists holds whole batches.
    if kind in (list, tuple, range, np.ndarray, torch.Tensor) and np.ndim(sampler[0]) == 0:
        return _places_of(sampler, rows)
    if kind is DistributedSampler and sampler.num_replicas == 1:
        return DistributedSampler(cast(Any, places), 1, 0, sampler.shuffle, sampler.seed)
    raise PlanError(
        f"rows cannot be held out from a DataLoader with its own sampler, a {kind.__name__}; "
        "define validation_data, or set validation_ratio to 0"
    )


def _fewer_draws(sampler: Sized, rows_left: int, rows_before: int) -> int:
    """An epoch shrinks with the rows, as it does without a sampler."""
    return max(1, round(len(sampler) * rows_left / rows_before))


def _places_of(indices: Any, rows: list[int]) -> list[int]:
    """Where each index is among `rows`, for those that are."""
    places: dict[Any, int] = {row: place for place, row in enumerate(rows)}
    return [places[index] for index in _indices(indices) if index in places]


def set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """A sampler with a `set_epoch`, as DistributedSampler has, repeats its order until told."""
    _tell_epoch(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, epoch)


def _tell_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    elif hasattr(sampler, "sampler"):  # It makes batches of another's indices.
        _tell_epoch(sampler.sampler, epoch)
