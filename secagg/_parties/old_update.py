"""The update that release 0.2 kept for a second sum. A site may be upgraded between the two."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .._base.errors import StorageError
from .._values import tensors
from .arrays import Arrays
from .responder import Recalled


def read_old_update(path: Path) -> Recalled | None:
    """Return None if it is no such file. That is a safetensors file, which also holds the base."""
    parts: dict[str, Arrays] = {"values": {}, "aux": {}, "base": {}}
    try:
        with safe_open(path, "numpy") as file:
            narrow = set(json.loads(file.metadata()["bfloat16"]))
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                part, _, name = key.partition("/")
                array = file.get_tensor(key)
                if key in narrow:
                    array = tensors.restore(array, "bfloat16", "numpy")
                parts[part][name] = array
    except SafetensorError:
        return None
    except OSError as error:
        raise StorageError(f"cannot read the update kept in {path}: {error}") from None
    return Recalled(parts["values"], parts["aux"] or None, parts["base"])
