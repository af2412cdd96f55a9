"""A model's settings, in a form that can be compared with another model's.

The same numbers are another model under another `lora_alpha`, order of labels or vocabulary. So a
setting is kept unless it is known to be harmless, as the path that it was loaded from is.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..._base.files import read_file
from ..._base.openssl import new_sha256
from .checkpoint import StoredModel
from .folder import copied_files
from .listing import config_beside
from .spellings import in_one_spelling, is_unset, with_todays_keys

CODES = "quantized weights or indices"
WHOLE = ""  # the one key of a source that is compared as a whole

_CONFIG_FILE = re.compile(
    r"((adapter|generation|tokenizer|(video_)?(pre)?processor|scheduler|router|open_clip"
    r"|quantize|sentence_\w+)_)?config\.json"
    r"|(config_sentence_transformers|model_index|special_tokens_map)\.json"
)
_OTHER_SETTINGS_FILE = re.compile(
    r"(modules|tokenizer|added_tokens|chat_template)\.json"
    r"|(vocab|merges|labels|label_map|id2label|label2id|classes|class_names)\..*"
    r"|.*\.(model|spm|jinja|tiktoken|codes)"
    r"|(modeling|configuration|tokenization|(image_)?processing)_.*\.py"
)
_CONFIG_METADATA = re.compile(r"((model|adapter|quantization)_)?config|lora_adapter_metadata")

_VERSION = re.compile(r"(transformers|peft|_diffusers)_version|__version__")
_IGNORED = re.compile(
    # Where a model was loaded from, and how.
    r"_(?!class_name).*|name_or_path|is_local|local_files_only|auto_mapping"
    # What training or the last call left switched on.
    r"|use_cache|gradient_checkpointing|inference_mode"
    # What the tensors' own names and dtypes show.
    r"|(torch_)?dtype|(target|exclude)_modules|target_parameters|modules_to_save"
)
# A tokenizer saves its own paths, and the arguments of its last call, among its settings.
_IGNORED_IN_TOKENIZERS = re.compile(
    r".*_file|max_length|stride|truncation_strategy|pad_to_multiple_of|pad_token_type_id"
)
# A tensor that bitsandbytes, GPTQ, AWQ, HQQ, quanto and their like keep beside a layer's codes.
_SIGN_OF_CODES = re.compile(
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


def settings_of(path: str, model: StoredModel) -> ModelSettings:
    """`model` is what was read from `path`."""
    packing, settings = model.packing, ModelSettings()
    if packing.folder is None and (config := config_beside(Path(path))):
        _add(settings, config.name, read_file(config))
    for name in filter(is_settings_file, copied_files(packing)):
        _add(settings, name, read_file(Path(packing.folder or "", name)))
    for prefix, metadata in packing.metadata.items():
        for key in filter(is_settings_metadata, metadata):
            _add(settings, prefix + key, metadata[key].encode())
    if codes := _codes(model, settings):
        settings.sources[CODES] = codes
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
    for key, value in with_todays_keys(config).items():
        own_name = key.rpartition(".")[2]  # diffusers writes 'unet.lora_alpha'
        is_ignored = _IGNORED.fullmatch(own_name) or (
            is_tokenizers and _IGNORED_IN_TOKENIZERS.fullmatch(own_name)
        )
        if _VERSION.fullmatch(own_name):
            versions[own_name] = _text(value)
        elif is_ignored or is_unset(own_name, value):
            continue
        elif key.endswith("config") and isinstance(value, dict):
            inner = _config_values(value, {}, is_tokenizers)
            values |= {f"{key}.{name}": text for name, text in inner.items()}
        elif own_name.endswith("_modules") and isinstance(value, list):  # PEFT's sets
            values[key] = _text(sorted(value, key=str))
        else:
            values[key] = _text(value)
    return values


def _tokenizer_values(tokenizer: dict[str, Any]) -> dict[str, str]:
    """What decides a text's token ids. The rest records the tokenizer's last call."""
    model = tokenizer["model"]
    # Newer releases write a merge as a pair, older ones as text.
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges", [])]
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return {
        "vocab": _digest(json.dumps(model["vocab"], sort_keys=True).encode()),
        "merges": _digest(json.dumps(merges).encode()),
        "added_tokens": _text(added),
        "normalizer": _text(tokenizer.get("normalizer")),
        "pre_tokenizer": _text(tokenizer.get("pre_tokenizer")),
        "post_processor": _text(tokenizer.get("post_processor")),
    }


def _text(value: Any) -> str:
    text = json.dumps(in_one_spelling(value), sort_keys=True)
    return text if len(text) <= _LONGEST_SHOWN else _digest(text.encode())


def _codes(model: StoredModel, settings: ModelSettings) -> dict[str, str]:
    """Integers that stand for something else. Their mean stands for nothing, so they must agree."""
    keys = (key for values in settings.sources.values() for key in values)
    is_quantized = any(key.startswith("quantization") for key in keys) or any(
        _SIGN_OF_CODES.fullmatch(name) for name in model.tensors
    )
    codes = {}
    for name, tensor in model.tensors.items():
        # A single integer is a count, such as BatchNorm's.
        if (
            tensor.dtype.kind in "iu"
            and tensor.shape
            and (is_quantized or name.endswith("_indices"))
        ):
            codes[name] = _digest(np.ascontiguousarray(tensor).data)
    return codes


def _digest(content: bytes | memoryview) -> str:
    return _DIGEST_MARK + new_sha256(content).hexdigest()
