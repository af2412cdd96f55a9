"""From the arguments of `open_round` to a layout."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._base.checks import instance, name_list, quoted, real
from .._base.errors import UsageError
from .._native.vectors import FLOATS
from . import advice, sizes, tensors, tree
from .base import Base
from .layout import Changes, Declared, Layout
from .noise import Noise
from .result import ResultForm
from .statistics import normalisation_statistics
from .tree import AUX_PREFIX


def asked_changes(bits: Any, noise: Any, default_bits: int | None, **others: Any) -> Changes | None:
    """Check that the options go together. `others` are `base`, `scales` and `clip`."""
    given = {name for name, value in others.items() if value is not None}
    if noise is not None:
        instance("noise", noise, Noise)
        unwanted = sorted(given - {"base"})
        if bits is not None:
            unwanted.append("bits")
        if unwanted:
            raise UsageError(
                f"with noise= the words follow from its clip_norm alone; leave {unwanted[0]}= out"
            )
        return Changes(noise=noise)
    bits = default_bits if bits is None else bits
    if bits is None:
        if unwanted := sorted(given - {"clip"}):
            raise UsageError(f"{unwanted[0]}= belongs to a sized round; also pass bits=16")
        return None
    bits = sizes.checked_bits(bits)
    if "clip" in given:
        raise UsageError("a sized round finds each tensor's range itself; leave clip= out")
    return Changes(bits)


def plan(
    like: Any,
    aux_like: Any,
    *,
    aux_weighted: bool | Iterable[str],
    clip: float | Mapping[str, float] | None,
    max_weight: int | None,
    nodes: int,
    changes: Changes | None,
    base: Base,
    scales: Mapping[str, float] | None,
) -> tuple[Layout, ResultForm]:
    by_field = changes is not None
    leaves, outline = tree.flatten(like, by_field=by_field)
    aux, aux_outline = (
        ({}, None) if aux_like is None else tree.flatten(aux_like, AUX_PREFIX, by_field=by_field)
    )
    infos = [(name, tensors.describe(name, leaf)) for name, leaf in (*leaves.items(), *aux.items())]
    names = {name for name, _ in infos}
    if clip is not None and max_weight is None:
        raise UsageError("clip needs max_weight, the greatest weight that a node may have")
    clips = clip if isinstance(clip, Mapping) else dict.fromkeys(names, clip)
    if unknown := [name for name in clips if name not in names]:
        raise UsageError(f"clip names {quoted(unknown)}, but there is no such tensor")
    ranges = _ranges(scales, names)
    ties = _ties(leaves, base) if changes else {}
    statistics = set()
    if changes and changes.bits:
        statistics = normalisation_statistics(dict(infos), base.get)
    exact = statistics if changes and changes.version >= 3 else set()
    weighted = {*leaves, *_weighted_aux(aux, aux_weighted)}
    declared = [
        Declared(
            name,
            *info[:2],
            name in weighted,
            clips.get(name),
            ranges.get(name, 0.0),
            ties.get(name),
            name in exact,
        )
        for name, info in infos
    ]
    layout = Layout(declared, max_weight, nodes, changes)
    _check_base(base, leaves, layout)
    advice.warn_if_sums_split(layout)
    advice.warn_if_statistics_are_rounded(layout, statistics - exact)
    return layout, ResultForm(outline, aux_outline, {name: info.library for name, info in infos})


def _ranges(scales: Mapping[str, float] | None, names: set[str]) -> dict[str, float]:
    """A scale is only a hint, so those of tensors that this round lacks do no harm."""
    if scales is None:
        return {}
    instance("scales", scales, Mapping)
    return {
        name: sizes.range_for(real(f"the scale of {name!r}", scale, 0, sizes.MAX_RANGE))
        for name, scale in scales.items()
        if name in names
    }


def _ties(leaves: Mapping[str, Any], base: Base) -> dict[str, str]:
    """For each tensor that shares its storage with an earlier one, the first of them."""
    return {
        name: first
        for name, first in tensors.first_names(leaves).items()
        if first != name and base.same(first, name)
    }


def _check_base(base: Base, names: Iterable[str], layout: Layout) -> None:
    if base.is_given:
        missing = [name for name in names if name not in base]
        mismatch = f"it lacks {quoted(missing)}" if missing else base.mismatch(layout.declared)
        if mismatch:
            raise UsageError(f"base must have the names, shapes and dtypes of like: {mismatch}")
    if layout.noise:
        integers = (name for name, each in layout.declared.items() if each.dtype not in FLOATS)
        if baseless := [name for name in integers if name not in base]:
            raise UsageError(
                f"with noise, integers stay at their base, and {quoted(baseless)} has none; pass "
                "base=, or leave it out of the round"
            )


def _weighted_aux(aux: Iterable[str], aux_weighted: bool | Iterable[str]) -> set[str]:
    if isinstance(aux_weighted, bool):
        return set(aux) if aux_weighted else set()
    weighted = set()
    for key in name_list("aux_weighted, unless it is True or False,", aux_weighted):
        matches = {name for name in aux if f"{name}/".startswith(f"{AUX_PREFIX}{key}/")}
        if not matches:
            raise UsageError(f"aux_weighted names {key!r}, but aux_like has no such entry")
        weighted |= matches
    return weighted
