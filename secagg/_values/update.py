"""Checks a node's update against the request, and words the error when it is out of range."""

from typing import Any

import numpy as np

from .._base.checks import quoted, whole
from .._base.errors import RangeError, UsageError
from .._base.limits import MAX_INTEGER
from .._native.vectors import FLOATS, Source
from .._schemes.scheme import HEAD
from . import encoding as _encoding
from . import tensors as _tensors
from . import tree
from .layout import Layout


def sources(layout: Layout, values: Any, aux: Any, weight: Any) -> list[Source]:
    """Return the head, then each tensor in the vector's order."""
    weight = _checked_weight(layout, weight)
    leaves = _leaves(layout, values, aux)
    head = np.array([0, 0, weight], np.int64)
    found = [Source(head, "int64", HEAD.word_bytes, 0, 1, layout.nodes)]
    for name in layout.offsets:
        encoding, leaf = layout.encodings[name], leaves[name]
        info = _tensors.describe(name, leaf)
        if type(leaf) is int and encoding.dtype == "float64":
            info = info._replace(dtype="float64")
        if (info.dtype, info.shape) != (encoding.dtype, encoding.shape):
            raise UsageError(
                f"tensor {name!r} is {info.dtype} of shape {info.shape}, but the round's layout "
                f"has {encoding.dtype} of shape {encoding.shape}; convert it, or check the model"
            )
        source = Source(
            _tensors.as_array(name, leaf, info),
            encoding.dtype,
            encoding.word_bits // 8,
            encoding.fraction_bits,
            weight if encoding.weighted else 1,
            _encoding.summands(encoding, layout.nodes),
            _encoding.admitted(encoding.clip, encoding.dtype) if encoding.clip else 0.0,
        )
        found.append(source)
    return found


def range_error(layout: Layout, found: list[Source], index: int) -> RangeError:
    name, source = list(layout.offsets)[index - 1], found[index]
    if not _tensors.is_finite(source.values, source.dtype):
        return RangeError(
            f"tensor {name!r} holds NaN or infinity, so nothing was sent; check the training, or "
            "sit this round out"
        )
    if clip := layout.encodings[name].clip:
        return RangeError(
            f"tensor {name!r} holds a value beyond clip={clip:g}, and nothing is clipped "
            "silently; clamp it yourself, or have the round opened with a larger clip or none"
        )
    limit = 2 ** (8 * source.word_bytes - 1 - source.fraction_bits) / source.summands
    wider = "float64" if source.dtype in FLOATS else "int64"
    way_out = f", or have the round opened with it as {wider}" if source.word_bytes < 16 else ""
    return RangeError(
        f"in tensor {name!r}, abs(weight * value) must stay under {limit:.4g}; scale down the "
        f"values or all nodes' weights{way_out}"
    )


def _checked_weight(layout: Layout, weight: Any) -> int:
    try:
        number = whole("weight", weight, 0, MAX_INTEGER)
    except UsageError as error:
        raise RangeError(f"{error}, such as a count of samples") from None
    limit = layout.max_weight or layout.weight_limit
    if number > limit:
        raise RangeError(
            f"the weight is over this round's max_weight of {limit:,}; have the round opened with "
            "a larger one, or scale down all nodes' weights"
        )
    return number


def _leaves(layout: Layout, values: Any, aux: Any) -> dict[str, Any]:
    leaves = tree.flatten(values)[0]
    aux_leaves = {} if aux is None else tree.flatten(aux, tree.AUX_PREFIX)[0]
    missing = [name for name in layout.encodings if name not in leaves and name not in aux_leaves]
    extra = [name for name in leaves if name not in layout.encodings or name in aux_leaves]
    extra += [name for name in aux_leaves if name not in layout.encodings]
    problems = [f"lacks {quoted(missing)}"] * bool(missing)
    problems += [f"has {quoted(extra)} in excess"] * bool(extra)
    if problems:
        raise UsageError(
            f"the update does not match the round's layout: it {' and '.join(problems)}; "
            "`.encoding` lists what the round takes"
        )
    return leaves | aux_leaves
