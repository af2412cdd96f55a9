"""Writing a round's mean or its sum, and saying how exact the written values are."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import Noise, Result
from .._base.errors import RangeError
from .._native.vectors import FLOATS
from .._values import tensors as _tensors
from .._values.tree import AUX_PREFIX, flatten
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
    arguments: Namespace, packing: ModelPacking, inputs: Sequence[str | None], *, is_sized: bool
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
    inputs: Iterable[ModelPacking] = (),
) -> dict[str, object]:
    """Write the mean, one tensor at a time, and return the summary.

    `finish` hands each tensor to its argument, and may be called twice.
    """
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
    contents = Contents(outline, feed)
    write_checkpoint(arguments.out, contents, packing, overwrite=arguments.force, inputs=inputs)
    result = results[-1]
    bounds = {}
    for name, cast_error in cast_errors.items():
        is_still_the_base = result.scales.get(name) == 0
        bounds[name] = result.error_bounds[name] + (0.0 if is_still_the_base else cast_error)
    integers = "rounded to the nearest" if len(bounds) < len(outline) else None
    return _conclude(result, bounds, integers, arguments, has_base, noise)


def write_sum(
    finish: Callable[[Sink], Result],
    packing: ModelPacking,
    arguments: Namespace,
    *,
    has_base: bool,
    noise: Noise | None,
) -> dict[str, object]:
    """As `write_result`, for the weighted sum. All of it is in memory at once."""
    names: list[str] = []
    result = finish(lambda name, _: names.append(name))
    sums, bounds = {}, {}
    for name, total in zip(names, flatten(result.sum)[0].values(), strict=True):
        sums[name] = np.asarray(total, order="C")
        if sums[name].dtype == object:
            raise RangeError(f"the sum of {name!r} is too large for int64; write the mean instead")
        if name in result.error_bounds:
            # The sum is rounded to float64 twice: as it is decoded, and as the base is added.
            cast_error = _cast_error(sums[name], "float64")
            bounds[name] = result.error_bounds[name] * result.total_weight + 2 * cast_error

    def feed(sink: Sink) -> None:
        for name, total in sums.items():
            sink(name, total)

    outline = {name: (total.dtype.name, total.shape) for name, total in sums.items()}
    write_checkpoint(arguments.out, Contents(outline, feed), packing, overwrite=arguments.force)
    integers = "exact" if len(bounds) < len(sums) else None
    return _conclude(result, bounds, integers, arguments, has_base, noise)


def _conclude(
    result: Result,
    error_bounds: dict[str, float],
    integers: str | None,
    arguments: Namespace,
    has_base: bool,
    noise: Noise | None,
) -> dict[str, object]:
    """Write the scales, and return the summary. `integers` says how exact they are, if any."""
    if result.scales or arguments.force:
        write_scales(arguments.out, result.scales, of_changes=has_base)
    bounds = [bound for name, bound in error_bounds.items() if name not in result.skipped]
    facts: dict[str, object] = {
        "wrote": arguments.out,
        "nodes": list(result.nodes),
        "total_weight": result.total_weight,
        "upload_bytes": result.upload_bytes,
    }
    if noise:  # no bound holds for a mean with noise
        facts |= {"noise_multiplier": noise.multiplier, "clip_norm": noise.clip_norm}
    elif bounds or not result.skipped:
        facts["error_bound"] = _rounded_up(max(bounds, default=0.0))
    if integers:
        facts["integers"] = "left at the base" if noise else integers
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
