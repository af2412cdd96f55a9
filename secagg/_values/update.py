"""Checks a node's update against the request, and words the error when it is out of range.

An update must have exactly the names, shapes and dtypes of the layout, or its words would be added
to those of another tensor. Errors name a tensor and a limit, and never a value or a weight: a
runtime may pass their text on to the server.
"""

import logging
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.checks import quoted, whole
from .._base.errors import RangeError, UsageError
from .._native.vectors import FLOATS, Source
from . import tensors, tree
from .dither import HALF_FLOATS
from .layout import Layout

log = logging.getLogger("secagg")


class Update(NamedTuple):
    """The values of each tensor that travels, in their `STORAGE` dtype, and the weight.

    `spoiled` holds the words to send for some tensors in place of their values.
    """

    arrays: dict[str, NDArray[Any]]
    weight: int
    spoiled: Mapping[str, bytes] = MappingProxyType({})

    def __repr__(self) -> str:
        return "Update(...)"

    def weight_of(self, layout: Layout, name: str) -> int:
        return self.weight if layout.encodings[name].weighted else 1

    def dtype_of(self, layout: Layout, name: str) -> str:
        """The layout's, unless the node sends float32 in place of a 16-bit dtype."""
        return "float32" if self.arrays[name].dtype == np.float32 else layout.encodings[name].dtype

    def is_dithered(self, layout: Layout, name: str) -> bool:
        return bool(layout.bits) and self.dtype_of(layout, name) in HALF_FLOATS


def checked_update(layout: Layout, values: Any, aux: Any, weight: Any) -> Update:
    # Under noise every node counts once. A weight would multiply its sensitivity.
    weight = 1 if layout.noise else _checked_weight(layout, weight)
    arrays = {}
    for name, leaf in _leaves(layout, values, aux).items():
        encoding, info = layout.encodings[name], tensors.describe(name, leaf)
        if type(leaf) is int and encoding.dtype == "float64":
            info = info._replace(dtype="float64")
        # Mixed precision: a change is exact whatever the dtypes of its two ends.
        is_wider = (
            bool(layout.changes) and encoding.dtype in HALF_FLOATS and info.dtype == "float32"
        )
        if info.shape != encoding.shape or not (info.dtype == encoding.dtype or is_wider):
            raise UsageError(
                f"tensor {name!r} is {info.dtype} of shape {info.shape}, but the round's layout "
                f"has {encoding.dtype} of shape {encoding.shape}; convert it, or check the model"
            )
        arrays[name] = tensors.as_array(name, leaf, info)
    for name, encoding in layout.encodings.items():
        if encoding.tied_to is not None and name in arrays:
            not_sent = arrays.pop(name)
            _note_broken_tie(name, encoding.tied_to, not_sent, arrays[encoding.tied_to])
    return Update(arrays, weight)


def not_finite(name: str) -> RangeError:
    return RangeError(
        f"tensor {name!r} holds NaN or infinity, so nothing was sent; check the training, or sit "
        "this round out. A value that is meant to stay infinite needs a round with bits= and base="
    )


def range_error(layout: Layout, name: str, source: Source) -> RangeError:
    if not tensors.is_finite(source.values, source.dtype):
        return not_finite(name)
    return too_large(layout, name, source)


def too_large(layout: Layout, name: str, source: Source) -> RangeError:
    if clip := layout.encodings[name].clip:
        return RangeError(
            f"tensor {name!r} holds a value beyond clip={clip:g}, and nothing is clipped "
            "silently; clamp it yourself, or have the round opened with a larger clip or none"
        )
    limit = 2 ** (8 * source.word_bytes - 1 - source.fraction_bits) / source.summands
    way_out = ""
    if source.word_bytes < 16:
        wider = "bits=32" if source.dtype in FLOATS else "it as int64"
        way_out = f", or have the round opened with {wider}"
    sent = "change" if layout.changes and source.dtype in FLOATS else "value"
    return RangeError(
        f"in tensor {name!r}, abs(weight * {sent}) must stay under {limit:.4g}; scale down the "
        f"values or all nodes' weights{way_out}"
    )


def _holds_named_tuple(outline: tree.Outline) -> bool:
    kind, items, *_ = outline
    if kind == "leaf":
        return False
    return kind == "named-tuple" or any(_holds_named_tuple(child) for _, child in items)


def _note_broken_tie(name: str, first: str, own: NDArray[Any], sent: NDArray[Any]) -> None:
    """Only in the node's log: a refusal would tell the server whether two tensors are equal."""
    if own.ctypes.data != sent.ctypes.data and not np.array_equal(own, sent, equal_nan=True):
        log.warning(
            "secagg: the round ties %r to %r, so only the values of %r are sent, though they "
            "differ here. If the two are not meant to be tied, give like= a tensor for each",
            name,
            first,
            first,
        )


def _checked_weight(layout: Layout, weight: Any) -> int:
    try:
        number = whole("weight", weight)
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
    by_field = layout.changes is not None
    leaves, outline = tree.flatten(values, by_field=by_field)
    aux_leaves, aux_outline = tree.flatten(
        {} if aux is None else aux, tree.AUX_PREFIX, by_field=by_field
    )
    if not by_field and (_holds_named_tuple(outline) or _holds_named_tuple(aux_outline)):
        warnings.warn(
            "this round matches a named tuple's fields by position, so they must be in the same "
            "order as in the aggregator's like=; a round with bits= matches them by name",
            RuntimeWarning,
            stacklevel=5,
        )
    needed = (name for name, encoding in layout.encodings.items() if encoding.tied_to is None)
    missing = [name for name in needed if name not in leaves and name not in aux_leaves]
    extra = [name for name in leaves if name not in layout.encodings or name in aux_leaves]
    extra += [name for name in aux_leaves if name not in layout.encodings]
    problems = []
    if missing:
        problems.append(f"lacks {quoted(missing)}")
    if extra:
        problems.append(f"has {quoted(extra)} in excess")
    if problems:
        raise UsageError(
            f"the update does not match the round's layout: it {' and '.join(problems)}; "
            "`.encoding` lists what the round takes"
        )
    return leaves | aux_leaves
