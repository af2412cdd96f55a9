"""A round's mean change before any cast, which is what a server's optimizer steps from."""

import warnings
from typing import Any

import torch

from ..._torch.tensors import Tensors, wide_dtype
from ..._values.advice import ErasedChangeWarning
from .._wire.packing import Packing
from .sums import Totals


def change_from_sum(totals: Totals, packing: Packing, model: Tensors) -> dict[str, torch.Tensor]:
    """For a round that summed values and not changes. It is packed, as the sum is."""
    change = {}
    for name, before in packing.pack(model, model).items():
        mean = as_float64(totals.sum[name]).cpu() / totals.total_weight
        moved = mean - before.detach().cpu().double()
        # Within the sum's own rounding nothing may have moved, and a frozen tensor must stay put.
        moved[moved.abs() <= totals.error_bounds.get(name, 0.0)] = 0
        change[name] = moved.to(before.device, wide_dtype(before))
    return change


def warn_if_erased(change: Tensors, mean: Tensors, model: Tensors) -> None:
    """As the core does in a round with a base: warn if a 16-bit mean keeps under half of it."""
    moved = kept = 0.0
    for name, before in model.items():
        if before.is_floating_point() and before.dtype != wide_dtype(before):
            cast = (mean[name].to(before.device).float() - before.detach().float()).nan_to_num(
                0.0, 0.0, 0.0
            )
            moved += float(change[name].square().sum())
            kept += float((change[name] * cast).sum())
    if kept < moved / 2:
        warnings.warn(
            "the cast to 16 bits erases most of the mean change, so plain averaging hardly moves "
            "this model. Keep the parameters in float32, and use autocast for speed",
            ErasedChangeWarning,
            stacklevel=1,
        )


def as_float64(total: Any) -> torch.Tensor:
    """Sums too wide for int64 come as Python integers in a NumPy array."""
    return total.double() if torch.is_tensor(total) else torch.as_tensor(total.astype("float64"))
