"""Metrics tensors that end with a zero word, so that the server can tell when they are spoiled.

A site that spoils its metrics sends random words for all of them, the last one included. So if that
word's sum is not zero, the rest of the tensor is noise, and the metrics are missing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# With its zero word a piece has 256 values, the most that a sized round still sums exactly.
_PIECE = 255

Numbers = NDArray[np.float64]


def with_zero_words(name: str, numbers: Numbers) -> dict[str, Numbers]:
    """Cut the numbers into pieces named `name/0`, `name/1` and so on, and end each with a zero."""
    flat = numbers.ravel()
    starts = range(0, flat.size, _PIECE)
    return {
        f"{name}/{index}": np.append(flat[start : start + _PIECE], 0.0)
        for index, start in enumerate(starts)
    }


def without_zero_words(name: str, like: Numbers, means: Mapping[str, Any]) -> Numbers | None:
    """Undo `with_zero_words` on the pieces' means. None if some site has spoiled them."""
    pieces = [np.asarray(means[key]) for key in with_zero_words(name, like)]
    if any(piece[-1] != 0 for piece in pieces):
        return None
    numbers = [number for piece in pieces for number in piece[:-1]]
    return np.array(numbers, np.float64).reshape(like.shape)
