"""The settings of the round's checkpoint, in a file that travels beside the request.

The mean gets the server's settings, and the server never sees a site's. So each site compares its
own with these before it protects. That guards against mistakes, not against the server, which can
write any settings beside the mean. So the file is not signed.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from .._base.errors import StorageError
from .._base.files import read_file, remove_file, write_file
from .._node.task import request_id
from .checkpoints import ModelSettings


def settings_path(request_path: str) -> str:
    return f"{request_path}.settings"


def is_round_settings(path: str) -> bool:
    """Tell whether `open` wrote this file, for whichever request."""
    with suppress(StorageError):
        _read(path)
        return True
    return False


def save_round_settings(request_path: str, request: bytes, settings: ModelSettings) -> None:
    path = settings_path(request_path)
    if settings.sources:
        content = {"request": request_id(request), **asdict(settings)}
        write_file(path, json.dumps(content, indent=2).encode(), overwrite=True)
    elif is_round_settings(path):
        remove_file(Path(path))


def load_round_settings(request_path: str, request: bytes) -> ModelSettings | None:
    """None if there is no such file, or only that of an earlier request of the same name."""
    path = settings_path(request_path)
    if not os.path.exists(path):
        return None
    written_for, settings = _read(path)
    return settings if written_for == request_id(request) else None


def _read(path: str) -> tuple[str, ModelSettings]:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        content = json.loads(read_file(path))
        sources = {
            source: {key: str(value) for key, value in values.items()}
            for source, values in content["sources"].items()
        }
        return content["request"], ModelSettings(sources, dict(content["versions"]))
    raise StorageError(f"{path} is damaged; get it again from the server")
