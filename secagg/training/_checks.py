"""Checks on options that users and peers supply."""

import numbers
from collections.abc import Mapping

import torch

from .._base.errors import UsageError
from .._base.limits import MAX_INTEGER

Tensors = Mapping[str, torch.Tensor]


def whole(name: str, value: object, low: int = 0, high: int = MAX_INTEGER) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number <= high:
            return number
    limit = "below 2^63" if high == MAX_INTEGER else f"at most {high}"
    raise UsageError(f"{name} must be a whole number, at least {low} and {limit}")


def real(
    name: str, value: object, low: float = 0.0, high: float = 1e12, *, above: bool = False
) -> float:
    """A number from `low` to `high`; with `above`, not `low` itself."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number: float = value  # type: ignore[assignment]
        if low <= number <= high and not (above and number == low):
            return float(number)
    raise UsageError(
        f"{name} must be a number, {'above' if above else 'at least'} {low:g} and at most {high:g}"
    )


def text(name: str, value: object, longest: int = 256) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest or not value.isprintable():
        raise UsageError(f"{name} must be 1 to {longest} printable characters")
    return value


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be a {kind.__name__}, not this {type(value).__name__}")


def tensors(name: str, value: object) -> dict[str, torch.Tensor]:
    if not isinstance(value, Mapping) or not all(
        isinstance(key, str) and isinstance(each, torch.Tensor) for key, each in value.items()
    ):
        raise UsageError(f"{name} must map names to torch tensors, as a state_dict does")
    return dict(value)


def layout_mismatch(given: Tensors, expected: Tensors) -> str | None:
    """The first difference in names, shapes or dtypes, in words."""
    if missing := expected.keys() - given.keys():
        return f"{min(missing)!r} is missing"
    if extra := given.keys() - expected.keys():
        return f"{min(extra)[:256]!r} is not expected"
    for name, tensor in expected.items():
        got, wanted = (f"{each.dtype} {list(each.shape)}" for each in (given[name], tensor))
        if got != wanted:
            return f"{name!r} is {got}, not {wanted}"
    return None
