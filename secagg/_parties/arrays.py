"""A site's update, fitted to the model that was sent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.checks import quoted
from .._base.errors import UsageError
from .._values import tensors, tree
from .._values.dither import HALF_FLOATS

Arrays = dict[str, NDArray[Any]]


def as_arrays(model: object, *, by_field: bool = False) -> Arrays:
    """Return a model's tensors by name, in NumPy, without a copy where none is needed."""
    arrays = {}
    for name, leaf in tree.flatten(model, by_field=by_field)[0].items():
        info = tensors.describe(name, leaf)
        arrays[name] = tensors.restore(tensors.as_array(name, leaf, info), info.dtype, "numpy")
    return arrays


def fitted(
    reply: object, sent: Arrays, *, is_change: bool, sums_weights: bool, has_base: bool
) -> Arrays:
    """Return the reply with the names and dtypes of `sent`. A tensor left out has not changed.

    The reply holds weights or, with `is_change`, differences. In a round that `sums_weights`, the
    differences are added to `sent`. Any other round averages them as they are.
    """
    as_change = is_change and not sums_weights
    replied = as_arrays(reply, by_field=has_base)
    if unknown := [name for name in replied if name not in sent]:
        raise UsageError(
            f"the reply has {quoted(unknown)}, which the server did not send; start the server "
            "from a model with every tensor that the sites reply with"
        )
    if sent and not replied:
        raise UsageError("the reply holds no tensors")
    update = {}
    for name, before in sent.items():
        value = replied.get(name)
        if value is None:
            update[name] = np.zeros_like(before) if as_change else before
        elif value.shape != before.shape:
            raise UsageError(
                f"tensor {name!r} has the shape {value.shape} in the reply, and {before.shape} in "
                "the model that the server sent"
            )
        else:
            after = before + value if is_change and not as_change else value
            # Against a 16-bit base, a mixed-precision trainer's float32 weights travel unrounded.
            stays_wide = has_base and before.dtype.name in HALF_FLOATS and after.dtype == np.float32
            dtype = after.dtype if stays_wide else before.dtype
            update[name] = _cast(name, np.asarray(after), dtype)
    return update


def _cast(name: str, value: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if value.dtype == dtype:
        return value
    with np.errstate(all="ignore"):  # a float that overflows is refused as infinite, later
        if dtype.kind not in "biu":
            return value.astype(dtype)
        if value.dtype.kind not in "biu" and dtype.itemsize >= 4:
            value = np.asarray(np.rint(value.astype(np.float64)))  # a counter, after arithmetic
        cast = value.astype(dtype)
    if not np.array_equal(cast, value):
        raise UsageError(f"the reply's values of {name!r} do not fit the model's {dtype}")
    return cast
