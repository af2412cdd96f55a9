"""A round's rows: read through the plan or, where a budget hides that this failed, stood in for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, Dataset

from ..._torch.seeds import derive_seed, secretly_seeded, seeded
from ..._torch.tensors import Tensors
from .._dpsgd.statistics import withholding_statistics
from .._failures import PlanError
from .._plans.data import (
    DEFAULT_BATCH_SIZE,
    Data,
    is_plain,
    make_loader,
    row_count,
    row_indices,
    split_rows,
    without_sampler,
)
from .._plans.modes import mixing_batch_norms
from .._plans.plan import TrainingPlan, call_hook, has_hook
from .._wire.args import TrainingArgs


class Rows(NamedTuple):
    """`counts` is what a budget takes as public: all that DP-SGD's noise and cost follow from."""

    training: DataLoader[Any] | None
    held_out: DataLoader[Any] | None
    counts: Tensors


def read_rows(
    plan: TrainingPlan,
    data: Any,
    args: TrainingArgs,
    node: str,
    private: bool,
    *,
    hides_failures: bool = False,
) -> Rows:
    """Call the plan's data hooks, and split off the held-out rows. `private` means DP-SGD.

    Under DP-SGD with `hides_failures`, a statistic that a hook stores is undone and a loader's
    sampler is ignored, where they would otherwise be refused. The log tells of both.

    Raises:
        PlanError: A hook returns nothing that can be loaded as asked, or stores a statistic.
        Exception: Whatever the plan's hooks, or its dataset's length, raise.
    """
    has_own_split = has_hook(plan, "validation_data")
    watch: AbstractContextManager[set[int]] = nullcontext(set())
    draws: AbstractContextManager[None] = nullcontext()
    if private:
        watch = withholding_statistics(plan, hides_failures=hides_failures)
        # The server must not know what the hooks draw, such as a dataset's seed.
        draws = secretly_seeded()
    elif has_own_split or args.validation_ratio:
        # If a hook split or shuffled anew in each round, held-out rows would have been trained on.
        draws = seeded(derive_seed("data", node))
    with watch as row_counts, draws:
        given = call_hook(plan, "training_data", data)
        held_out = call_hook(plan, "validation_data", data) if has_own_split else None
        if private and hides_failures:
            given, held_out = _ignoring_a_sampler(given), _ignoring_a_sampler(held_out)
        row_counts.update(row_count(each) for each in (given, held_out) if each is not None)

    training_rows, held_out_rows = None, None  # None stands for all of them.
    if args.validation_ratio and not has_own_split:
        held_out = given
        indices = row_indices(given)
        kept, apart = split_rows(len(indices), args.validation_ratio, node)
        training_rows, held_out_rows = [indices[n] for n in kept], [indices[n] for n in apart]
    training = make_loader(
        given,
        args.batch_size,
        training=True,
        rows=training_rows,
        # BatchNorm may fail on a last batch of one row.
        avoid_single_row=not private and bool(mixing_batch_norms(plan.model)),
    )
    if held_out is not None:
        held_out = make_loader(held_out, args.batch_size, training=False, rows=held_out_rows)
    return Rows(training, held_out, _counts(given, training))


def _ignoring_a_sampler(data: Any) -> Any:
    if isinstance(data, DataLoader) and not is_plain(data):
        return without_sampler(data)
    return data


def _counts(given: Data, training: DataLoader[Any] | None) -> Tensors:
    batch_size, drop_last = DEFAULT_BATCH_SIZE, False
    if isinstance(given, DataLoader):
        batch_size, drop_last = given.batch_size or DEFAULT_BATCH_SIZE, given.drop_last
    counts = {"rows": row_count(training), "batch_size": batch_size, "drop_last": drop_last}
    return {name: torch.tensor(int(count)) for name, count in counts.items()}


def stand_in(counts: Tensors, args: TrainingArgs) -> Rows:
    """As many rows as were last read, each of which fails, and so counts as zero under DP-SGD."""
    rows, size, drop_last = (int(counts[name]) for name in ("rows", "batch_size", "drop_last"))
    loader = DataLoader(_Unreadable(rows), size, drop_last=bool(drop_last))
    return Rows(make_loader(loader, args.batch_size, training=True), None, counts)


class _Unreadable(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> NoReturn:
        raise PlanError("the plan could not read the node's data")
