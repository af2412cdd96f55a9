"""Whole weights, which the protocol needs, in the proportions of any that a caller gives."""

import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from .._base.checks import whole
from .._base.errors import RangeError
from .._base.limits import MAX_DENOMINATOR, MAX_INTEGER
from .._values import tensors

_FINEST_TOTAL_BITS = 56  # finer than a float64, and it leaves words room for the values


class Weights(NamedTuple):
    given: dict[str, Fraction]
    sent: dict[str, int]
    factor: Fraction
    """What the given weights were multiplied by, before any rounding."""

    def share_error(self, nodes: tuple[str, ...]) -> float:
        """Times the largest value, this bounds what rounding the weights did to a mean."""
        given, sent = sum(self.given[n] for n in nodes), sum(self.sent[n] for n in nodes)
        if not sent:
            return 0.0
        errors = (abs(self.given[n] / given - Fraction(self.sent[n], sent)) for n in nodes)
        return float(sum(errors)) * (1 + 2.0**-50)

    def scaled_options(self, options: Mapping[str, Any], nodes: int) -> dict[str, Any]:
        """Those options of a round that count in weights."""
        scaled: dict[str, Any] = {}
        if self.factor == 1:
            return scaled
        if options.get("max_weight") is not None:
            most = whole("max_weight", options["max_weight"], 1) * self.factor
            if options.get("clip") is not None and self.factor > MAX_DENOMINATOR:
                raise RangeError(
                    "clip's 32-bit words have no room for weights with so many digits; round "
                    "them, give counts, or leave clip out"
                )
            scaled["max_weight"] = min(math.ceil(most), MAX_INTEGER // nodes)
        if isinstance(scales := options.get("scales"), Mapping):
            scaled["scales"] = {
                name: scale * float(self.factor) if isinstance(scale, numbers.Real) else scale
                for name, scale in scales.items()
            }
        return scaled


def whole_weights(weights: Mapping[str, Any], nodes: int) -> Weights:
    read = {name: _read(name, weight) for name, weight in weights.items()}
    given = {name: exact for name, (exact, _) in read.items()}
    limit = MAX_INTEGER // nodes
    # Shares such as 0.3, or a count over a total, are fractions with a small denominator.
    meant = {name: _simplest(*each) for name, each in read.items()}
    factor = Fraction(math.lcm(*(weight.denominator for weight in meant.values())))
    fits = max(meant.values(), default=0) * factor <= limit
    if not fits or (factor > 1 and sum(meant.values()) * factor > 2**_FINEST_TOTAL_BITS):
        total, meant = sum(given.values(), Fraction()), given
        size = total.numerator.bit_length() - total.denominator.bit_length() + 1
        factor = Fraction(2) ** (min(_FINEST_TOTAL_BITS, limit.bit_length() - 1) - size)
    return Weights(given, {name: round(weight * factor) for name, weight in meant.items()}, factor)


def _read(name: str, weight: Any) -> tuple[Fraction, int | None]:
    """Return a weight's exact value and, if it is a float, how many binary digits it has."""
    digits = None
    if tensors.is_array(weight):
        info = tensors.describe("weights", weight)
        if math.prod(info.shape) == 1:
            values = tensors.as_array("weights", weight, info)
            if info.dtype in tensors.PRECISION:
                digits = tensors.PRECISION[info.dtype][0]
                values = tensors.as_float64(values, info.dtype)
            weight = values.item()
    if isinstance(weight, numbers.Rational) and not isinstance(weight, bool):
        if (exact := Fraction(weight)) >= 0:
            return exact, None
    elif isinstance(weight, float) and 0 <= weight < math.inf:
        return Fraction(weight), digits or tensors.PRECISION["float64"][0]
    raise RangeError(f"node {name!r}: a weight must be a finite number, 0 or more")


def _simplest(weight: Fraction, digits: int | None) -> Fraction:
    if digits is not None and weight.denominator > 1:
        for most in (100, 10_000, MAX_DENOMINATOR):
            near = weight.limit_denominator(most)
            if abs(near - weight) <= weight / 2**digits:
                return near
    return weight
