"""A sized run's scales, kept in Flower's home folder for a run that resumes from its model."""

import json
from collections.abc import Mapping
from logging import WARNING
from pathlib import Path
from typing import Any

from flwr.common import log
from flwr.supercore.utils import get_flwr_home

from ..._base.errors import StorageError
from ..._base.files import write_file
from ..._values.tree import model_digest


class Scales:
    """The file is named after the model that the scales go with, so no other run takes them."""

    def __init__(self) -> None:
        self._scales: dict[str, float] | None = None
        self._path: Path | None = None

    def before(self, model: Mapping[str, Any]) -> dict[str, float] | None:
        """Return the scales for a round that starts from `model`."""
        if self._scales is None:
            try:
                stored = json.loads(_path_for(model).read_bytes())
                return {name: float(scale) for name, scale in stored.items()}
            except (OSError, ValueError, TypeError, AttributeError):
                return None  # which costs a second sum, and nothing else
        return self._scales

    def after(self, model: Mapping[str, Any], scales: dict[str, float]) -> None:
        """Keep the scales of the round that made `model`."""
        self._scales, path = scales, _path_for(model)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, json.dumps(scales).encode(), private=True, overwrite=True)
            if self._path not in (None, path):
                self._path.unlink(missing_ok=True)
            self._path = path
        except (OSError, StorageError) as error:
            log(WARNING, "secagg: a resumed run will need a second sum: %s", error)


def _path_for(model: Mapping[str, Any]) -> Path:
    return get_flwr_home() / "secagg" / f"scales-{model_digest(model).hex()[:32]}.json"
