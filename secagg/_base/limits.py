"""Limits, set above real use, and the checks of arguments that several classes share."""

import numbers
import operator
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from .errors import UsageError

MAX_NODES = 100_000
MAX_DENSE_NODES = 200  # with a threshold, each upload carries n^2 shares
MAX_TENSORS = 100_000
MAX_VALUES = 2**34
MAX_NESTING = 32
MAX_NAME_BYTES = 128  # of parties and tags
MAX_TENSOR_NAME_BYTES = 1024
MAX_INTEGER = 2**63 - 1  # of round numbers and total weights
MAX_DENOMINATOR = 10**6


def whole_number(value: Any, what: str, least: int, most: int) -> int:
    """The error leaves the value out, as a weight is private."""
    try:
        is_whole_float = isinstance(value, numbers.Real) and float(value).is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except (TypeError, OverflowError):
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        raise UsageError(f"{what} must be a whole number from {least} to {most:,}")
    return number


def fraction(value: object, what: str) -> Fraction:
    """Return the fraction that `value` stands for: the float 2/3 is a little under two thirds."""
    if isinstance(value, numbers.Real) and 0 <= float(value) < 1:
        nearest = Fraction(float(value)).limit_denominator(MAX_DENOMINATOR)
        if nearest < 1:
            return nearest
    raise UsageError(f"{what} must be a fraction under 1, such as 2/3, not {value!r}")


def printable(text: object, what: str, most_bytes: int, *, may_be_empty: bool = False) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{what} must be text, not {type(text).__name__}")
    if not text.isprintable() or len(text.encode()) > most_bytes or not (text or may_be_empty):
        raise UsageError(
            f"{what} must be printable text of {int(not may_be_empty)} to {most_bytes} bytes, "
            f"which {text[:40]!r} is not"
        )
    return text


def name_list(names: object, what: str) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = list(names)
        if all(isinstance(name, str) for name in listed):
            return listed
    raise UsageError(f"{what} must be a list of names")


def quoted(names: Iterable[str], most: int = 12) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + rest


def instance(value: object, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
