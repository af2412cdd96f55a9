"""Writing a round's mean, and saying how exact the written values are."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import Result
from .._native.vectors import FLOATS
from .._values import tensors as _tensors
from .._values import tree
from .checkpoints import Contents, Packing, write_checkpoint
from .terminal import show

Outline = Mapping[str, tuple[str, tuple[int, ...]]]


def write_result(result: Result, outline: Outline, packing: Packing, arguments: Namespace) -> None:
    casts: dict[str, float] = {}

    def stream() -> Iterator[tuple[str, NDArray[Any]]]:
        for name, tensor in tree.flatten(result.mean)[0].items():
            info = _tensors.describe(name, tensor)
            values = np.asarray(_tensors.as_array(name, tensor, info), order="C")
            if info.dtype in FLOATS:
                casts[name] = _cast_error(values, info.dtype)
            yield name, _tensors.restore(values, info.dtype, "numpy")
            del tensor, values  # before the next is made

    write_checkpoint(arguments.out, Contents(outline, stream), packing, overwrite=arguments.force)
    bounds = [result.error_bounds[name] + cast for name, cast in casts.items()]
    facts: dict[str, object] = {
        "wrote": arguments.out,
        "nodes": list(result.nodes),
        "total_weight": result.total_weight,
        "error_bound": _rounded_up(max(bounds, default=0.0)),
    }
    if len(casts) < len(outline):
        facts["integers"] = "rounded to the nearest"
    show(facts, as_json=arguments.json)


def _cast_error(values: NDArray[Any], dtype: str) -> float:
    """Half the gap above the largest value: the most that rounding to the dtype can have cost."""
    peak = _tensors.largest_finite(values, dtype)
    digits, least_exponent = _tensors.PRECISION[dtype]
    gap = max(math.frexp(peak)[1] - digits, least_exponent) if peak else least_exponent
    return math.ldexp(1.0, max(gap - 1, -1074))


def _rounded_up(bound: float) -> float:
    """To three digits, and never down."""
    rounded = float(f"{bound:.3g}")
    return rounded if rounded > bound or not bound else float(f"{bound * 1.006:.3g}")
