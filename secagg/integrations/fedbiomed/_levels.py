"""Fed-BioMed's quantization. The order of the float operations is part of its format."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._guards import CrypterPeerError, CrypterUsageError, checked, warn

WEIGHT_BITS = 17
_DEFAULT_CLIP, _DEFAULT_COUNT = 3, 2**13
_EXACT_FLOATS = 2**53
_CHUNK = 8192


def checked_weight(weight: int | None) -> int:
    return 1 if weight is None else checked(weight, "weight", 0, 2**WEIGHT_BITS - 1)


class Levels:
    """`count` even steps from `-clip` to `clip`."""

    def __init__(self, clipping_range: float | None, target_range: int | None) -> None:
        self.clip = _DEFAULT_CLIP if clipping_range is None else clipping_range
        if not isinstance(self.clip, int | float) or not 0 < self.clip <= _EXACT_FLOATS:
            raise CrypterUsageError(
                f"clipping_range must be a number above 0, up to 2^53, not {self.clip!r}"
            )
        self.count = checked(target_range or _DEFAULT_COUNT, "target_range", 2, 2**63)

    def quantize(self, params: list[float], current_round: int) -> NDArray[np.uint64]:
        if not isinstance(params, list):
            raise CrypterUsageError(f"params must be a list of floats, not {type(params).__name__}")
        levels = np.empty(len(params), np.uint64)
        clipped = False
        for start in range(0, len(params), _CHUNK):  # so that every pass stays in the cache
            values = _floats(params[start : start + _CHUNK])
            chunk = levels[start : start + _CHUNK]
            if -self.clip <= values.min() and values.max() <= self.clip:
                chunk[:] = self._scale(values)
            elif np.isfinite(values).all():
                clipped = True
                chunk[:] = self._scale(values.clip(-self.clip, self.clip))
                chunk[values > self.clip] = int(self._scale(self.clip))
            else:
                raise CrypterUsageError("params holds NaN or infinity; check the training")
            np.minimum(chunk, np.uint64(self.count - 1), out=chunk)
        if clipped:
            warn(
                f"values beyond ±{self.clip} are clipped in round {current_round}, so the mean "
                "will be wrong; raise the experiment's clipping range"
            )
        return levels

    def mean(self, sums: NDArray[Any], total_weight: int, nodes: int) -> list[float]:
        largest = int(sums.max(initial=0))
        if largest >= nodes * self.count << WEIGHT_BITS or largest // total_weight >> 64:
            raise CrypterPeerError(
                "the sum is noise: a node is missing, or used another round, secret or range"
            )
        if max(largest, total_weight) > _EXACT_FLOATS:
            sums = sums.astype(object)  # Python divides integers with one rounding
        levels = np.floor((sums / total_weight).astype(np.float64))
        values: list[float] = (levels * (2 * self.clip / (self.count - 1)) - self.clip).tolist()
        return values

    def _scale(self, values: Any) -> Any:
        return (values + self.clip) * self.count / (2 * self.clip)


def _floats(numbers: Sequence[float]) -> NDArray[np.float64]:
    try:
        # About twice as fast as NumPy's conversion, which would also read text as numbers.
        return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))
    except struct.error:
        raise CrypterUsageError("params must hold floats only") from None
