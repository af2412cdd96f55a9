"""A tensor's name, dtype and shape, as requests and patches carry them."""

import math
import struct

from .._base.checks import text
from .._base.limits import MAX_TENSOR_NAME_BYTES, MAX_VALUES
from .._codec import wire
from .._native.vectors import DTYPES, MAX_DIMENSIONS

Shape = tuple[str, str, tuple[int, ...]]


def shape_field(name: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    sizes = struct.pack(f"<{len(shape)}Q", *shape)
    return wire.text(name) + bytes([DTYPES.index(dtype), len(shape)]) + sizes


def read_shape(reader: wire.Reader) -> Shape:
    """Call inside `reader.validating()`."""
    name = reader.text(MAX_TENSOR_NAME_BYTES)
    dtype = DTYPES[reader.uint(1, len(DTYPES) - 1, "a dtype's code")]
    dimensions = reader.uint(1, MAX_DIMENSIONS, "a tensor's number of dimensions")
    shape = struct.unpack(f"<{dimensions}Q", reader.take(8 * dimensions))
    # An empty tensor's other dimensions must not be absurd either.
    if math.prod(filter(None, shape)) > MAX_VALUES:
        raise reader.damaged(f"a tensor may hold at most {MAX_VALUES:,} values")
    return text("a tensor's name", name, MAX_TENSOR_NAME_BYTES, in_bytes=True), dtype, shape
