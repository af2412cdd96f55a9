"""Patches to a model that is no round's mean, such as one that a server's optimizer has moved.

There are two kinds. `make_patch` and `rounded` round the change to narrow words, and the caller
goes on from the rounded model. `exact_entries` never rounds: it finds narrow words that give a
model bit for bit, and else sends the values themselves. Steps are powers of two, so that it finds
such words again for a model that was rounded here.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .._native.vectors import FLOATS, STORAGE
from . import sizes, tensors, tree
from .base import Base, Snapshot, bytes_of
from .coding import Coding, Form, PatchEntry, tied_entry
from .dither import HALF_FLOATS
from .patch import write_patch
from .statistics import has_negative, normalisation_statistics
from .tensors import TensorInfo, as_float64

_VALUES_AT_ONCE = 2**16  # so that the doubles stay in the cache
_LEAST_EXPONENT = -1022


def make_patch(model: Any, *, base: Any, bits: int = 16) -> bytes:
    """Return a patch from `base` to `model`, with the change rounded to `bits` a value.

    Go on from `apply_patch`'s result, on the server too. Keep the unrounded model beside it, and
    make the next patch from that, so that the rounding does not add up.

    A tensor that has not changed costs nothing. Integers, tensors of up to 256 values and the
    statistics of normalisation layers are not rounded. A tensor without negative values gets none.

    Args:
        model: it has the names and shapes of `base`. Its floats may be wider than the base's.
        bits: 8, 16 or 32.

    Raises:
        UsageError: `bits` is not valid, or the two models do not have the same tensors.
    """
    start = Base(base)
    return write_patch(start.digest, list(_rounded_entries(model, start, bits)), None)


def rounded(model: Any, base: Any, bits: int) -> Any:
    """What `apply_patch` would make of `make_patch`'s patch, in the containers of `base`."""
    start = Base(base)
    arrays: dict[str, NDArray[Any]] = {}
    for entry in _rounded_entries(model, start, bits):
        first = entry.coding.tied_to
        arrays[entry.name] = arrays[first] if first else _applied(entry, start)

    def leaf(name: str) -> Any:
        info = start.infos[name]
        values = arrays[name] if name in arrays else start.array(name).copy()
        return tensors.restore(values.reshape(info.shape), info.dtype, info.library)

    return tree.rebuild(tree.flatten(base, by_field=True)[1], leaf)


def whole_entries(model: Snapshot) -> list[PatchEntry]:
    return [
        _raw(name, info, model.array(name))
        if model.first_names[name] == name
        else tied_entry(name, info.dtype, info.shape, model.first_names[name])
        for name, info in model.infos.items()
    ]


def exact_entries(
    model: Snapshot, base: Snapshot, bits: int | None, known: Mapping[str, PatchEntry]
) -> list[PatchEntry]:
    """Entries that give `model` bit for bit. It has the tensors and the ties of `base`.

    `known` entries, such as those of the last round's sum, are tried first.
    """
    entries = []
    for entry in whole_entries(model):
        name = entry.name
        if model.tensor_digest(name) == base.tensor_digest(name):
            continue
        fitting = (
            candidate
            for candidate in _narrower(entry, model, base, bits, known.get(name))
            if np.array_equal(bytes_of(_applied(candidate, base)), bytes_of(model.array(name)))
        )
        entries.append(next(fitting, entry))
    return entries


def _narrower(
    raw: PatchEntry, model: Snapshot, base: Snapshot, bits: int | None, known: PatchEntry | None
) -> Iterator[PatchEntry]:
    """The entries that are smaller than the raw one, and may give the same values."""
    width = raw.coding.word_bytes  # 0 for a tied tensor
    if known is not None:
        is_alike = (known.dtype, known.shape) == (raw.dtype, raw.shape)
        if is_alike and 0 < known.coding.word_bytes < width:
            yield known
    if bits is None or raw.dtype not in FLOATS or bits // 8 >= width:
        return
    change = _Change(raw.name, model, base)
    if (step := change.step(bits)) is not None:
        # The cast to the dtype can have made the largest change greater than its step allowed.
        for each in (step, step / 2):
            yield _mended(change.entry(bits, each), model, base)


def _mended(entry: PatchEntry, model: Snapshot, base: Snapshot) -> PatchEntry:
    """Where the nearest word misses its value, take the next one.

    Floats lie closer below a power of two than above it, so there only the further word may hit.
    """
    wanted, got = model.array(entry.name).ravel(), _applied(entry, base)
    missed = np.flatnonzero(got != wanted)
    words = np.frombuffer(entry.words(), f"<i{entry.coding.word_bytes}")
    is_low = as_float64(got[missed], entry.dtype) < as_float64(wanted[missed], entry.dtype)
    words[missed] += np.where(is_low, 1, -1).astype(words.dtype)
    return entry


def _rounded_entries(model: Any, base: Base, bits: int) -> Iterator[PatchEntry]:
    bits, target = sizes.checked_bits(bits), Base(model)
    _check_alike(target, base)
    statistics = normalisation_statistics(base.infos, base.get)
    listed = set()
    for name, info in base.infos.items():
        first = base.first_names[name]
        if first != name and target.same(first, name):
            if first in listed:
                yield tied_entry(name, info.dtype, info.shape, first)
        elif entry := _rounded_entry(name, target, base, bits, is_exact=name in statistics):
            listed.add(name)
            yield entry


def _rounded_entry(
    name: str, model: Base, base: Base, bits: int, *, is_exact: bool
) -> PatchEntry | None:
    """None if the tensor stays as it is."""
    info, old = base.infos[name], base.array(name)
    values = tensors.cast(model.array(name), model.infos[name].dtype, info.dtype)
    if np.array_equal(bytes_of(values), bytes_of(old)):
        return None
    is_narrowed = info.dtype in FLOATS and old.size > sizes.UNSIZED_VALUES and not is_exact
    if is_narrowed and bits // 8 < old.itemsize:
        change = _Change(name, model, base)
        if (step := change.step(bits)) is not None:
            return change.entry(bits, step)
    return _raw(name, info, values)


class _Change:
    """One float tensor of a model, less its base."""

    def __init__(self, name: str, model: Base, base: Base) -> None:
        self._name, self._info, self._new_dtype = name, base.infos[name], model.infos[name].dtype
        self._new, self._old = model.array(name).ravel(), base.array(name).ravel()

    def step(self, bits: int) -> float | None:
        """The least power of two that serves, or None if no words can hold the change."""
        largest = float(np.max([np.abs(part).max() for _, part in self._parts()], initial=0))
        if not 0 < largest < math.inf:
            return None
        fraction, exponent = math.frexp(largest / (2 ** (bits - 1) - 1))
        if fraction == 0.5:
            exponent -= 1
        return math.ldexp(1.0, exponent) if fraction and exponent > _LEAST_EXPONENT else None

    def entry(self, bits: int, step: float) -> PatchEntry:
        words, most = np.empty(self._old.size, f"<i{bits // 8}"), 2 ** (bits - 1) - 1
        for where, part in self._parts():
            words[where] = np.clip(np.rint(part / step), -most, most)
        coding = Coding(Form.CHANGE, bits // 8, step, non_negative=not has_negative(self._new))
        return PatchEntry(self._name, *self._info[:2], coding, lambda: bytes_of(words).data)

    def _parts(self) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        for start in range(0, self._old.size, _VALUES_AT_ONCE):
            where = slice(start, start + _VALUES_AT_ONCE)
            new = as_float64(self._new[where], self._new_dtype)
            old = as_float64(self._old[where], self._info.dtype)
            with np.errstate(all="ignore"):
                change = new - old
            # An infinity or a NaN that stays as it was is no change.
            if np.isnan(change).any():
                change[(new == old) | (np.isnan(new) & np.isnan(old))] = 0
            yield where, change


def _raw(name: str, info: TensorInfo, values: NDArray[Any]) -> PatchEntry:
    coding = Coding(Form.VALUES, values.itemsize)
    return PatchEntry(name, info.dtype, info.shape, coding, lambda: bytes_of(values).data)


def _applied(entry: PatchEntry, base: Base) -> NDArray[Any]:
    values = np.empty(math.prod(entry.shape), STORAGE[entry.dtype])
    entry.coding.decode(values, entry.words(), entry.dtype, base.array(entry.name).ravel())
    return values


def _check_alike(model: Base, base: Base) -> None:
    if not base.is_given:
        raise UsageError("a patch needs a base: the model that the sites hold")
    if odd := model.infos.keys() ^ base.infos.keys():
        raise UsageError(f"only one of the model and the base has {min(odd)!r}; both need it")
    for name, old in base.infos.items():
        new = model.infos[name]
        is_wider = old.dtype in FLOATS and new.dtype in FLOATS and new.dtype not in HALF_FLOATS
        if new.shape != old.shape or not (new.dtype == old.dtype or is_wider):
            raise UsageError(
                f"tensor {name!r} is {new.dtype} of shape {new.shape} in the model, but "
                f"{old.dtype} of shape {old.shape} in the base; convert it"
            )
