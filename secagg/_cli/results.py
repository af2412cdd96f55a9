"""Writing a round's mean one tensor at a time, and saying how exact the written values are."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import Noise, Result
from .._native.vectors import FLOATS
from .._values import tensors as _tensors
from .._values.tree import AUX_PREFIX
from .checkpoints import (
    Contents,
    DtypesAndShapes,
    ModelPacking,
    Sink,
    check_destination,
    write_checkpoint,
)
from .outputs import check_output
from .round_options import scales_path, write_scales
from .terminal import warn


def check_result(
    arguments: Namespace, packing: ModelPacking, inputs: list[str | None], *, is_sized: bool
) -> None:
    check_destination(arguments.out, packing, force=arguments.force, inputs=inputs)
    if is_sized:
        check_output(scales_path(arguments.out), force=arguments.force, inputs=inputs)


def write_result(
    finish: Callable[[Sink], Result],
    outline: DtypesAndShapes,
    packing: ModelPacking,
    arguments: Namespace,
    *,
    has_base: bool,
    noise: Noise | None,
) -> dict[str, object]:
    """Return the summary. `finish` hands each tensor to its argument, and may be called twice."""
    cast_errors: dict[str, float] = {}  # of the float tensors
    results: list[Result] = []

    def feed(sink: Sink) -> None:
        def take(name: str, tensor: Any) -> None:
            info = _tensors.describe(name, tensor)
            values = np.asarray(_tensors.as_array(name, tensor, info), order="C")
            if info.dtype in FLOATS:
                cast_errors[name] = _cast_error(values, info.dtype)
            sink(name, _tensors.restore(values, info.dtype, "numpy"))

        results.clear()  # only the last is kept
        results.append(finish(take))

    if any(name.startswith(AUX_PREFIX) for name in outline):  # aux vars are no part of it
        held: list[str] = []
        finish(lambda name, _: held.append(name))
        outline = {name: outline[name] for name in held}
    write_checkpoint(arguments.out, Contents(outline, feed), packing, overwrite=arguments.force)
    result = results[-1]
    if result.scales or arguments.force:
        write_scales(arguments.out, result.scales, of_changes=has_base)
    return _summary(result, outline, cast_errors, noise, arguments.out)


def _summary(
    result: Result,
    outline: DtypesAndShapes,
    cast_errors: dict[str, float],
    noise: Noise | None,
    path: str,
) -> dict[str, object]:
    bounds = []
    for name, cast_error in cast_errors.items():
        if name in result.skipped:
            continue
        is_still_the_base = result.scales.get(name) == 0
        bounds.append(result.error_bounds[name] + (0.0 if is_still_the_base else cast_error))
    facts: dict[str, object] = {
        "wrote": path,
        "nodes": list(result.nodes),
        "total_weight": result.total_weight,
        "upload_bytes": result.upload_bytes,
    }
    if noise:  # no bound holds for a mean with noise
        facts |= {"noise_multiplier": noise.multiplier, "clip_norm": noise.clip_norm}
    elif bounds or not result.skipped:
        facts["error_bound"] = _rounded_up(max(bounds, default=0.0))
    if len(cast_errors) < len(outline):
        facts["integers"] = "left at the base" if noise else "rounded to the nearest"
    if result.skipped:
        facts["skipped"] = list(result.skipped)
        warn(f"note: {len(result.skipped)} tensors were left at the base, and are no mean")
    return facts


def _cast_error(values: NDArray[Any], dtype: str) -> float:
    """Half the gap above the largest value: the most that rounding to the dtype can have cost."""
    peak = _tensors.largest_finite(values, dtype)
    digits, least_exponent = _tensors.PRECISION[dtype]
    gap_exponent = least_exponent
    if peak:
        gap_exponent = max(math.frexp(peak)[1] - digits, least_exponent)
    return max(math.ldexp(1.0, gap_exponent - 1), math.ulp(0.0))


def _rounded_up(bound: float) -> float:
    """To three digits, and never down."""
    rounded = float(f"{bound:.3g}")
    if rounded > bound or bound == 0:
        return rounded
    # Rounding to three digits takes off 0.5% at most, so this lands above the bound.
    return float(f"{bound * 1.006:.3g}")
