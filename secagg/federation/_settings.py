"""What a resumed run must share with the first, in a form that is stable across runs."""

import json
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

# Stored only when set, as checkpoints of version 1 know none of them.
LATER_SETTINGS = frozenset({"remote", "colluders", "groups", "bits", "noise"})


def described(settings: Mapping[str, object]) -> dict[str, str]:
    return {
        name: json.dumps(value, sort_keys=True, default=_describe)
        for name, value in settings.items()
        if name not in LATER_SETTINGS or value
    }


def _describe(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, {k: v for k, v in asdict(value).items() if v is not None}]
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)
