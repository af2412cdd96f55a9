"""What `open` knew of the round's checkpoint, kept beside the collector for `aggregate`."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from .._base.errors import StorageError
from .._base.files import read_file, write_file
from .checkpoints import ModelPacking


def notes_path(collector: str) -> str:
    return f"{collector}.notes"


def _has_valid_extras(packing: dict[str, Any]) -> bool:
    """The notes of release 0.2 have none of these."""
    kinds = {"prefixes": dict, "metadata": dict, "left_out": list}
    return all(isinstance(packing.get(name, kind()), kind) for name, kind in kinds.items())


@dataclass(frozen=True)
class RoundNotes:
    """A round on a plain file of tensors, with no base, needs none, and gets no file."""

    base: str | None = None
    key: str | None = None
    packing: ModelPacking = field(default_factory=ModelPacking)

    def save(self, collector: str) -> None:
        path = notes_path(collector)
        if self != RoundNotes(key=self.key):
            write_file(path, json.dumps(asdict(self)).encode(), private=True, overwrite=True)
        elif os.path.isfile(path):
            os.remove(path)  # an earlier round's

    @classmethod
    def load(cls, collector: str) -> "RoundNotes":
        path = notes_path(collector)
        if not os.path.exists(path):
            return cls()
        try:
            match json.loads(read_file(path)):
                case {
                    "base": str() | None as base,
                    "key": str() | None as key,
                    "packing": {
                        "ties": dict(),
                        "folder": str() | None,
                        "shards": dict(),
                    } as packing,
                } if _has_valid_extras(packing):
                    return cls(base, key, ModelPacking(**packing))
        except (ValueError, TypeError, RecursionError):
            pass
        raise StorageError(
            f"{path} is damaged; remove it, and pass the round's --base if it has one"
        )
