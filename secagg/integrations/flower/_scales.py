"""A sized run's scales, kept in Flower's home folder for a run that resumes from its model."""

import json
from contextlib import suppress
from logging import WARNING
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import log
from flwr.supercore.utils import get_flwr_home

from ..._base.errors import StorageError
from ..._base.files import write_file
from ..._values.base import checksum
from ..._values.tree import model_digest


class Scales:
    """The file is named after the model that the scales go with, so no other run takes them."""

    def __init__(self) -> None:
        self._scales: dict[str, float] | None = None
        self._path: Path | None = None

    def before(self, model: ArrayRecord) -> dict[str, float] | None:
        """Return the scales for a round that starts from `model`."""
        if self._scales is not None:
            return self._scales
        for name_of in (_checksum, _name_in_release_0_2):
            with suppress(OSError, ValueError, TypeError, AttributeError):
                stored = json.loads(_path(name_of(model)).read_bytes())
                return {name: float(scale) for name, scale in stored.items()}
        return None  # which costs a second sum, and nothing else

    def after(self, model: ArrayRecord, scales: dict[str, float]) -> None:
        """Keep the scales of the round that made `model`."""
        self._scales, path = scales, _path(_checksum(model))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, json.dumps(scales).encode(), private=True, overwrite=True)
            if self._path not in (None, path):
                self._path.unlink(missing_ok=True)
            self._path = path
        except (OSError, StorageError) as error:
            log(WARNING, "secagg: a resumed run will need a second sum: %s", error)


def _checksum(model: ArrayRecord) -> bytes:
    """It is taken every round, so it must be fast. Wrong scales would only cost a second sum."""
    sums = {name: checksum(np.frombuffer(array.data, np.uint8)) for name, array in model.items()}
    return model_digest(sums)


def _name_in_release_0_2(model: ArrayRecord) -> bytes:
    return model_digest({name: array.numpy() for name, array in model.items()})


def _path(model_name: bytes) -> Path:
    return get_flwr_home() / "secagg" / f"scales-{model_name.hex()[:32]}.json"
