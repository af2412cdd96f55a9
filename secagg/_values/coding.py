"""How one tensor's words become its values. A round's mean and a patch both go through here."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import changes, vectors
from .._native.base import Buffer
from .._native.vectors import STORAGE, Run
from .statistics import raise_to_zero


class Form(IntEnum):
    CHANGE = 0  # the base plus `word * factor`
    MEAN = 1  # `word / (divisor * 2^fraction_bits)`
    VALUES = 2  # the words are the values
    TIED = 3  # no words: it is the tensor `tied_to`


@dataclass(frozen=True)
class Coding:
    form: Form
    word_bytes: int = 0
    factor: float = 0.0
    fraction_bits: int = 0
    divisor: int = 1
    non_negative: bool = False  # a value below zero becomes zero
    tied_to: str = ""

    def decode(
        self, out: NDArray[Any], words: Buffer, dtype: str, base: NDArray[Any] | None
    ) -> float:
        """Fill the flat `out`, and return the greatest magnitude that a float had before its cast.

        Raises:
            RangeError: an integer does not fit its dtype.
        """
        run, peak = Run(self.word_bytes, out.size), 0.0
        if self.form is Form.CHANGE:
            peak = changes.decode(words, run, dtype, base, self.factor, out)[1]
        elif self.form is Form.MEAN:
            out[:], peak = vectors.decode(words, run, dtype, self.fraction_bits, self.divisor)
        else:
            out[:] = np.frombuffer(words, STORAGE[dtype])
        if self.non_negative:
            raise_to_zero(out)
        return peak


class PatchEntry(NamedTuple):
    """One tensor of a patch. Its words are fetched only when they are needed."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    coding: Coding
    words: Callable[[], Buffer]


def tied_entry(name: str, dtype: str, shape: tuple[int, ...], first: str) -> PatchEntry:
    return PatchEntry(name, dtype, shape, Coding(Form.TIED, tied_to=first), bytes)
