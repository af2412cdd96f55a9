"""Warnings for a round whose result is right to its bounds, but may not be what its user needs.

They rest on the opened sum alone, and on a sample of each tensor, so they cost next to nothing.
"""

import warnings

import numpy as np
from numpy.typing import NDArray

from .._base.checks import quoted
from . import sizes
from .coding import Coding, Form
from .decoder import Decoded, Decoder
from .dither import HALF_FLOATS
from .layout import Layout
from .tensors import as_float64, sample

_COARSE = 0.01  # an error bound over this share of a tensor's typical value earns a warning
_JUMP = 10  # and so does a scale that is so many times what the earlier rounds had
_NAMED = 3  # tensors in one warning
_SIZED = "open the round with bits=16"


class ErasedChangeWarning(RuntimeWarning):
    """It does not concern a caller that goes on from `Result.change`."""


class Advice:
    """Call `look_at` for each float tensor of the result, and then `give`."""

    def __init__(self, decoder: Decoder, round: int) -> None:
        self._decoder, self._layout, self._round = decoder, decoder.layout, round
        self._coarse: list[str] = []
        self._stale: list[str] = []
        self._drowned: list[str] = []
        self._blurred_moments: list[str] = []
        self._jumps: dict[str, float] = {}
        # For each 16-bit tensor: its squared change, and how much of that the cast keeps.
        self._moved: dict[str, float] = {}
        self._kept: dict[str, float] = {}

    def look_at(self, name: str, decoded: Decoded) -> None:
        encoding, scale = self._layout.encodings[name], self._decoder.measured.get(name, 0.0)
        expected = sizes.scale_for(self._layout.declared[name].range)
        if expected and scale > _JUMP * expected:
            self._jumps[name] = scale / expected
        if _is_coarse(self._layout, name, decoded):
            self._coarse.append(name)
        coding = decoded.coding
        if coding is None or coding.form is not Form.CHANGE or not decoded.values.size:
            return
        words = _sampled_words(decoded, coding)
        is_narrow = bool(self._layout.bits) and coding.word_bytes <= 4
        if is_narrow and self._decoder.is_second_moment(name):
            values = as_float64(sample(decoded.values), encoding.dtype)
            if np.mean(values < coding.factor) > _COARSE:
                self._blurred_moments.append(name)
        if self._decoder.is_stale(name):
            self._stale.append(name)
        elif is_narrow and self._is_drowned(words):
            self._drowned.append(name)
        base = self._decoder.flat_base(name)
        if encoding.dtype in HALF_FLOATS and base is not None:
            old = as_float64(sample(base), encoding.dtype)
            finite, share = np.isfinite(old), decoded.values.size / old.size
            change = words[finite] * coding.factor
            cast = as_float64(sample(decoded.values), encoding.dtype)[finite] - old[finite]
            self._moved[name] = share * float(change @ change)
            self._kept[name] = share * float(change @ cast)

    def give(self) -> None:
        if self._coarse:
            way_out = "scale those values up" if self._layout.bits else _SIZED
            _warn(
                f"the error bound is large beside the mean of {quoted(self._coarse, _NAMED)}, so "
                "small values there came back inexact or as zero (see error_bounds); unless they "
                f"are truly zero, {way_out}"
            )
        if self._jumps:
            worst = sorted(self._jumps, key=self._jumps.__getitem__, reverse=True)
            _warn(
                f"in round {self._round} the nodes' changes of {quoted(worst, _NAMED)} were up to "
                f"{self._jumps[worst[0]]:,.0f} times as large as in the rounds before. Unless you "
                "have changed the training, a node may have diverged or sent garbage; score this "
                "round's model before you go on from it"
            )
        if self._stale:
            _warn(
                f"in round {self._round} the scales of {quoted(self._stale, _NAMED)} were far too "
                "large, so rounding is large beside their change. Repeat the round with this "
                "result's scales; with format_version=3, such tensors are summed again at once"
            )
        if self._drowned:
            _warn(
                f"at bits={self._layout.bits}, rounding is as large as the typical mean change of "
                f"{quoted(self._drowned, _NAMED)}. It is unbiased, but may slow training; "
                f"{_more_precision(self._layout)}"
            )
        if self._blurred_moments:
            _warn(
                f"many values of {quoted(self._blurred_moments, _NAMED)} are under one step, and "
                "may have come back as zero. If you divide by the root of such a variance or "
                "second moment, as Adam does, first add its error bound to it"
            )
        if sum(self._kept.values()) < sum(self._moved.values()) / 2:
            worst = sorted(self._moved, key=lambda name: self._kept[name] - self._moved[name])
            _warn(
                f"the cast to {self._layout.encodings[worst[0]].dtype} erases most of the mean "
                f"change, above all in {quoted(worst[:1])}, so plain averaging hardly moves this "
                "model. Keep the model in float32, or have the nodes train and send float32 "
                "weights, and add up result.change",
                ErasedChangeWarning,
            )

    def _is_drowned(self, words: NDArray[np.float64]) -> bool:
        """Each node's rounding adds about 1/6 to a word's square, where the value moved at all."""
        moved = words[words != 0]
        rounding = max(self._decoder.nodes / 6, 1)
        return bool(moved.size) and float(np.mean(moved**2)) < 2 * rounding


def warn_if_sums_split(layout: Layout) -> None:
    """Fixed words are exact, so they carry no dither. See `dither.py` for why that matters."""
    if layout.changes is not None:
        return
    if halves := [name for name, each in layout.encodings.items() if each.dtype in HALF_FLOATS]:
        _warn(
            f"an exact sum of 16-bit floats, as in {quoted(halves, _NAMED)}, can be split into "
            f"each node's values; {_SIZED}, which dithers them, or train and send float32"
        )


def warn_that_dither_adds_up(names: list[str]) -> None:
    """For an optimizer that adds up the sized changes of these 16-bit tensors."""
    if names:
        _warn(
            f"the server's optimizer adds up the changes of {quoted(names, _NAMED)}, which are "
            "16-bit floats. Sites that train in 16 bits dither them, so weights drift that no "
            "site has moved; keep the parameters in float32, and use autocast for speed"
        )


def warn_if_statistics_are_rounded(layout: Layout, names: set[str]) -> None:
    if names := names.intersection(layout.sized):
        _warn(
            f"format 2 rounds the normalisation statistics {quoted(sorted(names), _NAMED)}, which "
            "can change the model's outputs; once every node has release 0.3, open the round with "
            "format_version=3, which keeps them exact"
        )


def _more_precision(layout: Layout) -> str:
    return "use more bits" if layout.bits != 32 else "check that the nodes' changes do not cancel"


def _sampled_words(decoded: Decoded, coding: Coding) -> NDArray[np.float64]:
    words = sample(np.frombuffer(decoded.words, f"V{coding.word_bytes}"))
    numbers = np.empty(words.size)
    Coding(Form.CHANGE, coding.word_bytes, 1.0).decode(numbers, words.tobytes(), "float64", None)
    return numbers


def _is_coarse(layout: Layout, name: str, decoded: Decoded) -> bool:
    """Whether exact words were too coarse for the typical value that is not zero."""
    encoding = layout.encodings[name]
    if not encoding.fraction_bits or not decoded.values.size:
        return False
    if not decoded.peak:
        return encoding.word_bits < 128  # small tensors of true zeros are too common
    if encoding.word_bits == 128:
        return decoded.bound > _COARSE * decoded.peak
    some = np.abs(as_float64(sample(decoded.values), encoding.dtype))
    typical = float(np.median(some[some > 0])) if some.any() else decoded.peak
    return decoded.bound > _COARSE * typical


def _warn(message: str, kind: type[Warning] = RuntimeWarning) -> None:
    # These come through many layers, so no depth of the stack is the user's own line.
    warnings.warn(message, kind, stacklevel=1)
