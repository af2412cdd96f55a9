"""What says what a model's tensors mean, in a form in which two models' can be compared.

The same numbers are another model under another `lora_alpha`, order of labels or vocabulary. So a
setting counts unless it is known not to. What only records how a file came to be is dropped here.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..._base.files import read_file
from .checkpoint import StoredModel
from .folder import copied_files

QUANTIZED = "quantized weights"
WHOLE = ""  # the one key of a source that is compared as a whole

_CONFIG_FILE = re.compile(
    r"((adapter|generation|tokenizer|(video_)?(pre)?processor|scheduler|router|open_clip"
    r"|quantize|sentence_\w+)_)?config\.json"
    r"|(config_sentence_transformers|model_index|special_tokens_map)\.json"
)
_OTHER_SETTINGS_FILE = re.compile(
    r"(modules|tokenizer|added_tokens|chat_template)\.json|(vocab|merges|labels|classes)\..*"
    r"|.*\.(model|spm|jinja|tiktoken|codes)"
    r"|(modeling|configuration|tokenization|(image_)?processing)_.*\.py"
)
_CONFIG_METADATA = re.compile(r"(.*_)?config|lora_adapter_metadata")

_VERSION = re.compile(r".*_version|__version__")
_IGNORED = re.compile(
    # Where a model was loaded from, and how.
    r"_(?!class_name).*|name_or_path|.*_file|is_local|local_files_only|auto_mapping"
    # What training or the last call left switched on.
    r"|use_cache|gradient_checkpointing|inference_mode"
    # What the tensors' own names and dtypes show. PEFT writes these lists in any order.
    r"|(torch_)?dtype|(target|exclude)_modules|target_parameters|modules_to_save"
)
# A tokenizer saves the arguments of its last call among its settings.
_LAST_CALL = re.compile(
    r"max_length|stride|truncation_strategy|pad_to_multiple_of|pad_token_type_id"
)
_CLASS_PATH = re.compile(r"sentence_transformers\.[\w.]+")
# A tensor that bitsandbytes, GPTQ, AWQ, HQQ, quanto and their like keep beside a layer's codes.
_QUANTIZED_LAYER = re.compile(
    r"(.*\.)?(weight\.absmax|weight\._scale|weight_scale|SCB|qweight|W_q|\w+_proj_scales)"
)
_LONGEST_SHOWN = 100
_DIGEST_MARK = "sha256:"


@dataclass(frozen=True)
class ModelSettings:
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each file or entry of metadata, its values by key: as JSON or, if long, as a digest."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of the libraries that wrote them."""


def is_settings_file(name: str) -> bool:
    file_name = PurePosixPath(name).name
    return bool(_CONFIG_FILE.fullmatch(file_name) or _OTHER_SETTINGS_FILE.fullmatch(file_name))


def is_settings_metadata(key: str) -> bool:
    return bool(_CONFIG_METADATA.fullmatch(key))


def is_digest(value: str) -> bool:
    return value.startswith(_DIGEST_MARK)


def settings_of(model: StoredModel) -> ModelSettings:
    packing, settings = model.packing, ModelSettings()
    for name in filter(is_settings_file, copied_files(packing)):
        _add(settings, name, read_file(Path(packing.folder or "", name)))
    for prefix, metadata in packing.metadata.items():
        for key in filter(is_settings_metadata, metadata):
            _add(settings, prefix + key, metadata[key].encode())
    if codes := _quantized_codes(model):
        settings.sources[QUANTIZED] = codes
    return settings


def _add(settings: ModelSettings, source: str, content: bytes) -> None:
    name = PurePosixPath(source).name
    try:
        parsed = json.loads(content)
        if name == "tokenizer.json":
            values = _tokenizer_values(parsed)
        elif _CONFIG_FILE.fullmatch(name) or is_settings_metadata(name):
            values = _config_values(parsed, settings.versions, name == "tokenizer_config.json")
        else:
            values = {WHOLE: _text(parsed)}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # Not JSON, or not in its library's form. Git on Windows changes the ends of lines.
        values = {WHOLE: _digest(content.replace(b"\r\n", b"\n"))}
    settings.sources[source] = values


def _config_values(
    config: dict[str, Any], versions: dict[str, str], is_tokenizers: bool
) -> dict[str, str]:
    values: dict[str, str] = {}
    for key, value in config.items():
        own_name = key.rpartition(".")[2]  # diffusers writes 'unet.lora_alpha'
        is_last_call = is_tokenizers and _LAST_CALL.fullmatch(own_name)
        if _VERSION.fullmatch(own_name):
            versions[own_name] = _text(value)
        elif _IGNORED.fullmatch(own_name) or is_last_call or _is_unset(own_name, value):
            continue
        elif key.endswith("config") and isinstance(value, dict):
            inner = _config_values(value, {}, is_tokenizers)
            values |= {f"{key}.{name}": text for name, text in inner.items()}
        else:
            values[key] = _text(value)
    return values


def _is_unset(key: str, value: Any) -> bool:
    """Whether a value means what an absent key does."""
    if key == "id2label" and isinstance(value, dict):
        return all(label == f"LABEL_{number}" for number, label in value.items())
    return value in (None, {}, []) or (key == "use_rslora" and not value)


def _tokenizer_values(tokenizer: dict[str, Any]) -> dict[str, str]:
    """What decides a text's token ids. The rest varies with the library and its last call."""
    model = tokenizer["model"]
    # Newer releases write a merge as a pair, older ones as text.
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges", [])]
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return {
        "vocab": _digest(json.dumps(model["vocab"], sort_keys=True).encode()),
        "merges": _digest(json.dumps(merges).encode()),
        "added_tokens": _text(added),
        "normalizer": _text(tokenizer.get("normalizer")),
    }


def _text(value: Any) -> str:
    text = json.dumps(_plain(value), sort_keys=True)
    return text if len(text) <= _LONGEST_SHOWN else _digest(text.encode())


def _plain(value: Any) -> Any:
    """One spelling of what libraries write in several ways."""
    if isinstance(value, dict):
        if isinstance(value.get("content"), str) and "lstrip" in value:  # a special token
            return value["content"]
        if value.keys() == {"shortest_edge"}:  # an image's size, which once was a number
            return value["shortest_edge"]
        if value.keys() == {"height", "width"} and value["height"] == value["width"]:
            return value["height"]
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and _CLASS_PATH.fullmatch(value):
        return value.rpartition(".")[2]  # its classes have moved between modules
    return value


def _quantized_codes(model: StoredModel) -> dict[str, str]:
    """The mean of two codes stands for no mean of their weights, so codes must be the same."""
    matches = (_QUANTIZED_LAYER.fullmatch(name) for name in model.tensors)
    layers = tuple({match[1] or "" for match in matches if match})
    return {
        name: _digest(np.ascontiguousarray(tensor).data)
        for name, tensor in model.tensors.items()
        if tensor.dtype.kind in "iu" and name.startswith(layers)
    }


def _digest(content: bytes | memoryview) -> str:
    return _DIGEST_MARK + hashlib.sha256(content).hexdigest()
