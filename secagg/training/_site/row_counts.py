"""The count of a node's rows, for a DP-SGD round in which the plan could not read them.

DP-SGD's reply and its cost follow from the count. A node that hides its failures must therefore
give the same count as if the rows had been read.
"""

from collections.abc import Sized
from typing import Any

import torch

from ..._torch.tensors import Tensors
from .._plans.data import DEFAULT_BATCH_SIZE, split_rows
from .._plans.plan import TrainingPlan, has_hook
from .._wire.args import TrainingArgs


def likely_counts(plan: TrainingPlan, data: Any, args: TrainingArgs, node: str) -> Tensors | None:
    """What `read_rows` counts for a plan that makes one row of each item of its data.

    This serves only until the plan has read the rows once. None if the data has no such items.
    """
    if isinstance(data, tuple) and data:  # such as (inputs, labels)
        data = data[0]
    if not isinstance(data, Sized) or isinstance(data, str | bytes | dict):
        return None
    rows = len(data)
    if args.validation_ratio and not has_hook(plan, "validation_data"):
        rows = len(split_rows(rows, args.validation_ratio, node)[0])
    counts = {"rows": rows, "batch_size": DEFAULT_BATCH_SIZE, "drop_last": 0}
    return {name: torch.tensor(count) for name, count in counts.items()}
