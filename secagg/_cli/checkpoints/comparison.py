"""Whether models may be averaged, by their settings."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from itertools import combinations

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ..terminal import warn
from .settings import (
    CODES,
    WHOLE,
    ModelSettings,
    is_digest,
)

_MAY_DIFFER = re.compile(
    # Each site has its own paths, and may train in its own way.
    r".*_(path|dir)|.*(dropout|_pdrop|layerdrop|drop_path).*|seed|lr|learning_rate|batch_size"
    # Trainers and their scripts set these to suit the task and the tokenizer.
    r"|(pad|bos|eos)_token_id|pad_token|(padding|truncation)_side|model_max_length"
    # These repeat what other settings and the tensors' names say.
    r"|architectures|tokenizer_class|model_specific_special_tokens"
)
# Training fills these in where a model came without them.
_MAY_BE_UNSET = re.compile(r"(bos|eos)_token|problem_type|task_type|label2id")
# Every release that knows these writes them when they are set.
_ALWAYS_WRITTEN = ("id2label", "alpha_pattern", "use_rslora")
# Each release of transformers builds these anew.
_REBUILT = ("pre_tokenizer", "post_processor")
# Without it diffusers loads an adapter at another strength, and says nothing.
_NEEDED_METADATA = "lora_adapter_metadata"
_MOST_CONFLICTS_SHOWN = 5


class _Difference(Enum):
    HARMLESS = auto()
    OF_RELEASES = auto()  # or real: there is no telling
    CONFLICT = auto()


def compare_settings(inputs: Mapping[str, ModelSettings]) -> None:
    """Note what differs harmlessly, or cannot be compared. The mean takes the first's settings.

    Raises UsageError, with the settings' names, if the tensors do not mean the same in all.
    """
    found: dict[_Difference, list[str]] = {kind: [] for kind in _Difference}
    not_in_all = []
    for source in sorted({source for each in inputs.values() for source in each.sources}):
        holders = {name: each for name, each in inputs.items() if source in each.sources}
        if len(holders) < len(inputs):
            not_in_all.append(source)
            if source == CODES or source.endswith(_NEEDED_METADATA):
                found[_Difference.CONFLICT].append(f"only {quoted(holders)} has {source}")
        for key in sorted({key for each in holders.values() for key in each.sources[source]}):
            if difference := _gravest_difference(source, key, holders):
                kind, description = difference
                found[kind].append(description)

    if conflicts := found[_Difference.CONFLICT]:
        shown = "; ".join(conflicts[:_MOST_CONFLICTS_SHOWN])
        if len(conflicts) > _MOST_CONFLICTS_SHOWN:
            shown += f"; and {len(conflicts) - _MOST_CONFLICTS_SHOWN} more"
        raise UsageError(
            f"the models' settings differ, so their tensors do not mean the same: {shown}. Train "
            "from the same settings or, if the difference is harmless, make these files the same"
        )
    if harmless := found[_Difference.HARMLESS]:
        leader = next(iter(inputs))
        warn(f"note: these differ, and the mean has those of {leader}: {', '.join(harmless)}")
    if unknown := found[_Difference.OF_RELEASES]:
        warn(
            "note: different releases of a library wrote these models, so some settings are not "
            "compared. To compare all, load and save the round's model with the sites' release. "
            f"Not compared: {', '.join(unknown)}"
        )
    if not_in_all:
        warn(f"note: not compared, as some of {quoted(inputs)} lack them: {', '.join(not_in_all)}")


def _gravest_difference(
    source: str, key: str, holders: Mapping[str, ModelSettings]
) -> tuple[_Difference, str] | None:
    """Its kind and its description, or None if all agree."""
    values = {name: each.sources[source].get(key) for name, each in holders.items()}
    kinds = set()
    for one, other in combinations(values, 2):
        if values[one] == values[other]:
            continue
        if source == CODES:
            raise UsageError(
                f"{key!r} differs between {one} and {other}. It holds {CODES}, whose mean would "
                "be noise; save the full float weights, or average only adapters"
            )
        is_unset = None in (values[one], values[other])
        kind = _kind(key, is_unset, holders[one].versions == holders[other].versions)
        if kind is _Difference.CONFLICT:
            return kind, _describe(source, key, {one: values[one], other: values[other]})
        kinds.add(kind)
    for kind in (_Difference.OF_RELEASES, _Difference.HARMLESS):
        if kind in kinds:
            return kind, f"{key} in {source}"
    return None


def _kind(key: str, is_unset_in_one: bool, same_release: bool) -> _Difference:
    name = key.rpartition(".")[2]
    if _MAY_DIFFER.fullmatch(name) or (is_unset_in_one and _MAY_BE_UNSET.fullmatch(name)):
        return _Difference.HARMLESS
    # The same release leaves out only a default, but another may not know the key at all.
    may_be_unknown = is_unset_in_one and name not in _ALWAYS_WRITTEN
    if not same_release and (may_be_unknown or name in _REBUILT):
        return _Difference.OF_RELEASES
    return _Difference.CONFLICT


def _describe(source: str, key: str, values: Mapping[str, str | None]) -> str:
    setting = source if key == WHOLE else f"{key} in {source}"
    if any(value is not None and is_digest(value) for value in values.values()):
        return f"{setting} differs between {' and '.join(values)}"
    stated = (f"{value or 'not set'} in {name}" for name, value in values.items())
    return f"{setting} is {' and '.join(stated)}"
