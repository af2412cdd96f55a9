"""Checks on arguments. Each takes the argument's name first, then its value.

Errors about numbers leave the value out, as it may be private: a weight, for one.
"""

import json
import numbers
import operator
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from .errors import UsageError
from .limits import MAX_DENOMINATOR, MAX_INTEGER

MAX_JSON_DEPTH = 32


def whole(what: str, value: Any, least: int = 0, most: int = MAX_INTEGER) -> int:
    value = _unwrapped(value)
    try:
        is_whole_float = isinstance(value, numbers.Real) and float(value).is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except (TypeError, OverflowError):
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        limit = "2^63 - 1" if most == MAX_INTEGER else f"{most:,}"
        raise UsageError(f"{what} must be a whole number from {least} to {limit}")
    return number


def real(
    what: str, value: object, least: float = 0.0, most: float = 1e12, *, above: bool = False
) -> float:
    """A number from `least` to `most`; with `above`, not `least` itself."""
    value = _unwrapped(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number: float = value  # type: ignore[assignment]
        if least <= number <= most and not (above and number == least):
            return float(number)
    start = "above" if above else "at least"
    raise UsageError(f"{what} must be a number, {start} {least:g} and at most {most:g}")


def fraction(what: str, value: object) -> Fraction:
    """Return the fraction that `value` stands for: the float 2/3 is a little under two thirds."""
    if isinstance(value, numbers.Real) and 0 <= float(value) < 1:
        nearest = Fraction(float(value)).limit_denominator(MAX_DENOMINATOR)
        if nearest < 1:
            return nearest
    raise UsageError(f"{what} must be a fraction under 1, such as 2/3, not {value!r}")


def text(
    what: str, value: object, most: int = 256, *, in_bytes: bool = False, may_be_empty: bool = False
) -> str:
    """Printable text of up to `most` characters or, for a field of fixed size, UTF-8 bytes."""
    if not isinstance(value, str):
        raise UsageError(f"{what} must be text, not {type(value).__name__}")
    least = int(not may_be_empty)
    if not value.isprintable() or not least <= len(value.encode() if in_bytes else value) <= most:
        raise UsageError(
            f"{what} must be printable text of {least} to {most} "
            f"{'bytes' if in_bytes else 'characters'}, which {value[:40]!r} is not"
        )
    return value


def name_list(what: str, names: object) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = list(names)
        if all(isinstance(name, str) for name in listed):
            return listed
    raise UsageError(f"{what} must be a list of names")


def json_object(what: str, value: object) -> dict[str, Any]:
    """A mapping as a peer will decode it: JSON values only, and every mapping's keys sorted."""
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be of type Mapping, not {type(value).__name__}")
    try:
        with_text_keys = json.loads(json.dumps(dict(value), allow_nan=False))
        decoded: dict[str, Any] = json.loads(json.dumps(with_text_keys, sort_keys=True))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} must hold JSON values only: {error}") from None
    level: list[Any] = [decoded]
    for _ in range(MAX_JSON_DEPTH):
        level = [child for each in level for child in _children(each)]
    if level:
        raise UsageError(f"{what} must nest less than {MAX_JSON_DEPTH} deep")
    return decoded


def instance(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def quoted(names: Iterable[str], most: int = 12) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + rest


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _unwrapped(value: Any) -> object:
    """The number in an array or tensor of no dimensions."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
