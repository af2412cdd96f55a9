"""Everything that an experiment needs to go on, and the folder that holds it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._base.checks import instance, real, text, whole
from .._base.errors import StorageError, UsageError
from .._base.files import read_file, write_file
from ..training._container import decoding, pack_file, pack_tensors, unpack_file, unpack_tensors
from ..training._tensors import layout_mismatch, tensors
from ._history import History

CHECKPOINT_KIND = b"SAEXPCKP"
CHECKPOINT, BEST, LAST = "checkpoint.bin", "best.safetensors", "last.safetensors"
_FIELDS = ("settings", "rows", "best_round", "state_ids", "seconds")
_TENSORS = ("parameters", "best_parameters", "strategy_state")


@dataclass(repr=False, eq=False)
class Checkpoint:
    """`rows` is the table so far, from round 0. `settings` must not change on a resume."""

    settings: dict[str, str]
    history: History
    parameters: dict[str, torch.Tensor]
    best_parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    strategy_state: dict[str, torch.Tensor] = field(default_factory=dict)
    rows: list[dict[str, float]] = field(default_factory=list)
    best_round: int = 0
    state_ids: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        entries = self.history.search()
        fields: dict[str, Any] = {name: getattr(self, name) for name in _FIELDS}
        fields["history"] = [
            [each.name, each.round, each.origin, sorted(each.tags), isinstance(each.value, float)]
            for each in entries
        ]
        values = {str(index): _as_tensor(each.value) for index, each in enumerate(entries)}
        blobs = [pack_tensors(tensors(name, getattr(self, name))) for name in _TENSORS]
        parts = pack_file(CHECKPOINT_KIND, fields, *blobs, pack_tensors(values))
        write_file(folder / CHECKPOINT, *parts, overwrite=True)
        self.save_models(folder, best=self.best_round == len(self.rows) - 1)

    def save_models(self, folder: Path, *, best: bool = True) -> None:
        write_file(folder / LAST, pack_tensors(self.parameters), overwrite=True)
        if best:
            write_file(folder / BEST, pack_tensors(self.best_parameters), overwrite=True)

    def restore(self, folder: Path, *, resume: bool) -> None:
        """Take over the folder's checkpoint, if it has one."""
        path = folder / CHECKPOINT
        if not path.exists():
            if taken := [name for name in (BEST, LAST) if (folder / name).exists()]:
                raise StorageError(f"{folder / taken[0]} exists already; choose another folder")
            return
        if not resume:
            raise StorageError(f"{folder} holds a run already; resume it, or choose another folder")
        content = read_file(path)
        with decoding(str(path), StorageError):
            fields, (*blobs, values) = unpack_file(CHECKPOINT_KIND, content, len(_TENSORS) + 1)
            loaded = {name: fields[name] for name in _FIELDS}
            loaded |= dict(zip(_TENSORS, map(unpack_tensors, blobs), strict=True))
            self.history._begin(len(loaded["rows"]) - 1)
            stored = unpack_tensors(values)
            for index, (name, round, origin, tags, is_float) in enumerate(fields["history"]):
                value = stored[str(index)].item() if is_float else stored[str(index)]
                self.history.store(name, value, round=round, origin=origin, tags=tags)
            changed = [n for n, now in self.settings.items() if loaded["settings"].get(n) != now]
        if changed:
            raise UsageError(
                f"the run in {folder} differs in {' and '.join(changed)}; "
                "resume it with the settings that it had, or choose another folder"
            )
        with decoding(str(path), StorageError):
            self._check(loaded)
        # In the model's order, which a file does not keep.
        for name in ("parameters", "best_parameters"):
            loaded[name] = {key: loaded[name][key] for key in self.parameters}
        vars(self).update(loaded)
        self.save_models(folder)  # The run may have been killed between its files.

    def _check(self, loaded: dict[str, Any]) -> None:
        for name in ("parameters", "best_parameters"):
            if mismatch := layout_mismatch(loaded[name], self.parameters):
                raise UsageError(f"its model does not fit the plan: {mismatch}")
        instance("rows", loaded["rows"], list)
        whole("best_round", loaded["best_round"], 0, len(loaded["rows"]) - 1)
        for row in loaded["rows"]:
            real("time", row["time"])
            for value in (row["best"], *row.values()):
                real("a table's entry", value, -math.inf, math.inf)
        for state_id in loaded["state_ids"].values():
            text("a state's id", state_id)
        for seconds in loaded["seconds"].values():
            real("a node's time", seconds)


def _as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
