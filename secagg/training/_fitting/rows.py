"""A round's rows: read through the plan or, where a budget hides that this failed, stood in for."""

from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, Dataset

from .._dpsgd.statistics import withholding_statistics
from .._failures import PlanError
from .._plans.data import DEFAULT_BATCH_SIZE, make_loader, row_count, split_rows
from .._plans.plan import TrainingPlan, call_hook, has_batch_norm, has_hook
from .._tensors import Tensors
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
    rows: tuple[list[int] | None, list[int] | None] = None, []
    with withholding_statistics(plan) if private else nullcontext():
        given = held_out = call_hook(plan, "training_data", data)
        if has_hook(plan, "validation_data"):
            held_out, rows = call_hook(plan, "validation_data", data), (None, None)
    if args.validation_ratio and not has_hook(plan, "validation_data"):
        rows = split_rows(row_count(given), args.validation_ratio, node)
    batch_norm = has_batch_norm(plan.model)  # It may fail on a last batch of one row.
    training = make_loader(
        given, args.batch_size, training=True, rows=rows[0], avoid_single_row=batch_norm
    )
    is_loader = isinstance(given, DataLoader)
    counts = {
        "rows": row_count(training),
        "batch_size": (is_loader and given.batch_size) or DEFAULT_BATCH_SIZE,
        "drop_last": is_loader and given.drop_last,
    }
    return Rows(
        training,
        make_loader(held_out, args.batch_size, training=False, rows=rows[1]),
        {name: torch.tensor(int(count)) for name, count in counts.items()},
    )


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
