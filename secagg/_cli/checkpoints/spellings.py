"""One spelling for the settings that libraries have written in several ways.

A model from the Hub was saved by an older release than the sites use. Without this, a renamed
setting could not be compared, and a respelled one would seem to differ.
"""

import re
from typing import Any

_CLASS_PATH = re.compile(r"sentence_transformers\.[\w.]+")
_OLD_POOLING_KEY = re.compile(r"pooling_mode_(?:(cls|max|mean|weightedmean)_tokens?|(\w+))")


def is_unset(key: str, value: Any) -> bool:
    """Whether a value means what an absent key does."""
    if key == "id2label" and isinstance(value, dict):
        return all(label == f"LABEL_{number}" for number, label in value.items())
    return value in (None, {}, []) or (key == "use_rslora" and not value)


def with_todays_keys(config: dict[str, Any]) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    pooling_modes = []
    for key, value in config.items():
        if old_pooling := _OLD_POOLING_KEY.fullmatch(key):
            if value:
                pooling_modes.append(old_pooling[1] or old_pooling[2])
        elif key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            renamed |= {f"rope_{name.removeprefix('rope_')}": each for name, each in value.items()}
        elif key in ("size", "crop_size") and _is_one_length(value):
            # Older image processors give the number alone.
            renamed |= {key: next(iter(value.values())), f"{key}_of": sorted(value)}
        else:
            renamed[key] = value
    if len(pooling_modes) == 1:
        renamed["pooling_mode"] = pooling_modes[0]
    elif pooling_modes:
        renamed["pooling_mode"] = pooling_modes
    return renamed


def _is_one_length(size: Any) -> bool:
    return isinstance(size, dict) and len({str(length) for length in size.values()}) == 1


def in_one_spelling(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get("content"), str) and "lstrip" in value:  # a special token
            return value["content"]
        return {key: in_one_spelling(each) for key, each in value.items()}
    if isinstance(value, list):
        return [in_one_spelling(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and _CLASS_PATH.fullmatch(value):
        return value.rpartition(".")[2]  # its classes have moved between modules
    return value
