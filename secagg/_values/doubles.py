"""Floats of any dtype, as doubles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_doubles(values: NDArray[Any], dtype: str) -> NDArray[np.float64]:
    """A flat copy of values that are in their `STORAGE` dtype."""
    if dtype == "bfloat16":
        values = (values.ravel().astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.ravel().astype(np.float64)
