"""What a resumed run must share with the first, in a form that is stable across runs."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

# Stored only when set, as checkpoints of version 1 know none of them.
LATER_SETTINGS = frozenset({"remote", "colluders", "groups", "bits", "noise"})
# Marks a dataclass's field, in its metadata, that earlier releases lack. It too is stored only
# when set, so that their checkpoints resume.
LATER_FIELD = "secagg/later"


def described(settings: Mapping[str, object]) -> dict[str, str]:
    return {
        name: json.dumps(value, sort_keys=True, default=_describe)
        for name, value in settings.items()
        if name not in LATER_SETTINGS or value
    }


def _describe(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, {k: v for k, v in _opened(value).items() if v is not None}]
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def _opened(value: Any) -> Any:
    """As `dataclasses.asdict`, without the later fields that are not set."""
    if is_dataclass(value) and not isinstance(value, type):
        return {
            each.name: _opened(getattr(value, each.name))
            for each in fields(value)
            if LATER_FIELD not in each.metadata or getattr(value, each.name)
        }
    if isinstance(value, dict):
        return {key: _opened(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_opened(each) for each in value]
    return value
