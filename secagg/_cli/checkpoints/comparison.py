"""Whether models may be averaged, by their settings, and what of their files the mean keeps."""

import filecmp
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ..terminal import warn
from .checkpoint import ModelPacking
from .folder import copied_files
from .settings import (
    QUANTIZED,
    WHOLE,
    ModelSettings,
    is_digest,
    is_settings_file,
    is_settings_metadata,
)

# Sites differ in these with good reason: each has its own path to the base model, for one.
_MAY_DIFFER = re.compile(
    r"base_model_name_or_path|.*(dropout|_pdrop|layerdrop|drop_path).*|architectures"
    r"|tokenizer_class|(padding|truncation)_side|model_max_length"
)
# Training fills these in where a model came without them.
_MAY_BE_UNSET = re.compile(r"(pad|bos|eos)_token(_id)?|problem_type|task_type|label2id")
# Every release that knows these writes them when they are set.
_ALWAYS_WRITTEN = ("id2label", "alpha_pattern", "use_rslora")
# Without it diffusers loads an adapter at another strength, and says nothing.
_NEEDED_METADATA = "lora_adapter_metadata"
_MOST_DIFFERENCES_SHOWN = 5


def compare_settings(inputs: Mapping[str, ModelSettings]) -> None:
    """Note what differs harmlessly, or cannot be compared. The mean takes the first's settings.

    Raises UsageError, with the settings' names, if the tensors do not mean the same in all.
    """
    conflicts, not_in_all = [], []
    harmless: dict[str, list[str]] = {}
    for source in sorted({source for each in inputs.values() for source in each.sources}):
        holders = {name: each for name, each in inputs.items() if source in each.sources}
        if len(holders) < len(inputs):
            if source == QUANTIZED or source.endswith(_NEEDED_METADATA):
                conflicts.append(f"only {quoted(holders)} has {source}")
            not_in_all.append(source)
        for key in sorted({key for each in holders.values() for key in each.sources[source]}):
            values = {name: each.sources[source].get(key) for name, each in holders.items()}
            if len(set(values.values())) == 1:
                continue
            if source == QUANTIZED:
                raise UsageError(
                    f"the quantized weights {key!r} differ between {quoted(holders)}, and the mean "
                    "of their codes would be noise; dequantize the models, or average only adapters"
                )
            if pair := _conflict(key, values, holders):
                conflicts.append(_describe(source, key, {name: values[name] for name in pair}))
            else:
                harmless.setdefault(source, []).append(key)
    if conflicts:
        shown = "; ".join(conflicts[:_MOST_DIFFERENCES_SHOWN])
        rest = len(conflicts) - _MOST_DIFFERENCES_SHOWN
        if rest > 0:
            shown += f"; and {rest} more"
        raise UsageError(
            f"the models' settings differ, so their tensors do not mean the same: {shown}. Train "
            "from the same settings or, if the difference is harmless, make these files the same"
        )
    leader = next(iter(inputs))
    for source, keys in harmless.items():
        warn(f"note: {source} differs in {', '.join(keys)}; that of {leader} counts")
    if not_in_all:
        warn(f"note: not compared, as some of {quoted(inputs)} lack them: {', '.join(not_in_all)}")


def _conflict(
    key: str, values: Mapping[str, str | None], holders: Mapping[str, ModelSettings]
) -> tuple[str, str] | None:
    """Two inputs that cannot be averaged because of this key, if there are any."""
    own_name = key.rpartition(".")[2]
    if _MAY_DIFFER.fullmatch(own_name):
        return None
    stating = [name for name, value in values.items() if value is not None]
    for name in stating:
        if values[name] != values[stating[0]]:
            return stating[0], name
    if _MAY_BE_UNSET.fullmatch(own_name):
        return None
    # Another release of a library writes other keys. The same release leaves out only a default.
    for silent in (name for name, value in values.items() if value is None):
        for name in stating:
            if own_name in _ALWAYS_WRITTEN or holders[name].versions == holders[silent].versions:
                return name, silent
    return None


def _describe(source: str, key: str, values: Mapping[str, str | None]) -> str:
    setting = source if key == WHOLE else f"{key} in {source}"
    if any(value is not None and is_digest(value) for value in values.values()):
        return f"{setting} differs between {' and '.join(values)}"
    stated = (f"{value or 'not set'} in {name}" for name, value in values.items())
    return f"{setting} is {' and '.join(stated)}"


def without_own_records(packings: Sequence[ModelPacking]) -> ModelPacking:
    """The first packing, less the files and metadata that are no settings and that not all share.

    Those are one site's records, such as its log or its count of steps, and do not describe a mean.
    """
    first, *others = packings
    own_files = [
        name
        for name in copied_files(first)
        if not is_settings_file(name) and not all(_has_same(first, each, name) for each in others)
    ]
    metadata = {}
    for prefix, entries in first.metadata.items():
        metadata[prefix] = {
            key: value
            for key, value in entries.items()
            if is_settings_metadata(key)
            or all(each.metadata.get(prefix, {}).get(key) == value for each in others)
        }
    return replace(first, metadata=metadata, left_out=[*first.left_out, *own_files])


def _has_same(first: ModelPacking, other: ModelPacking, name: str) -> bool:
    if first.folder is None or other.folder is None or not Path(other.folder, name).is_file():
        return False
    return filecmp.cmp(Path(first.folder, name), Path(other.folder, name), shallow=False)


def note_left_out(result: str, inputs: Sequence[ModelPacking], kept: ModelPacking) -> None:
    """Name all that the inputs hold beside their weights, and the result does not."""
    left_out = {name for each in inputs for name in each.left_out}
    left_out |= {name for each in inputs for name in _extras(each)} - _extras(kept)
    if left_out:
        warn(f"note: left out of {result}: {quoted(sorted(left_out), len(left_out))}")


def _extras(packing: ModelPacking) -> set[str]:
    """The names of its settings and other files that can be copied, and of its metadata."""
    names = {
        f"metadata {prefix}{key}" for prefix, entries in packing.metadata.items() for key in entries
    }
    if packing.folder and Path(packing.folder).is_dir():
        names.update(copied_files(packing))
    return names
