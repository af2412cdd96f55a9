"""Everything that an experiment needs to go on, and the folder that holds it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._base.checks import instance, name_list, real, text, whole
from .._base.errors import StorageError, UsageError
from .._base.files import make_folder, read_file, write_file
from .._base.limits import MAX_INTEGER
from .._codec.container import decoding, pack_file, unpack_file
from .._codec.kinds import Kind
from .._torch.tensors import layout_mismatch, pack_tensors, tensors, unpack_tensors
from ._history import RunHistory
from ._round import REMAINDER
from ._settings import LATER_SETTINGS

CHECKPOINT, BEST, LAST = "checkpoint.bin", "best.safetensors", "last.safetensors"
_FIELDS = ("settings", "rows", "best_round", "state_ids", "seconds")
_TENSORS = ("parameters", "best_parameters", "strategy_state")


class ResumeError(UsageError):
    """A folder's run had other settings. `differences` maps each to (as stored, as given now)."""

    def __init__(self, message: str, differences: Mapping[str, tuple[Any, Any]] | None = None):
        super().__init__(message)
        self.differences = dict(differences or {})


@dataclass(repr=False, eq=False)
class Checkpoint:
    """`rows` is the table so far, from round 0. `settings` must not change on a resume."""

    settings: dict[str, str]
    history: RunHistory
    parameters: dict[str, torch.Tensor]
    best_parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    strategy_state: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, torch.Tensor] = field(default_factory=dict)
    rows: list[dict[str, float]] = field(default_factory=list)
    best_round: int = 0
    state_ids: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    cohorts: dict[int, tuple[str, ...]] = field(default_factory=dict)
    scales: dict[str, dict[str, float]] = field(default_factory=dict)

    def move_on_to(self, later: "Checkpoint") -> None:
        """Take over all that a round's training has changed."""
        self.parameters, self.scales = later.parameters, later.scales
        self.strategy_state, self.optimizer_state = later.strategy_state, later.optimizer_state
        self.state_ids, self.cohorts = later.state_ids, later.cohorts

    def save(self, folder: Path) -> None:
        entries = self.history.search()
        fields: dict[str, Any] = {name: getattr(self, name) for name in _FIELDS}
        fields["history"] = [
            [each.name, each.round, each.origin, sorted(each.tags), isinstance(each.value, float)]
            for each in entries
        ]
        fields |= {"cohorts": sorted(self.cohorts.items()), "scales": self.scales}
        values = {str(index): _as_tensor(each.value) for index, each in enumerate(entries)}
        blobs = [pack_tensors(tensors(name, getattr(self, name))) for name in _TENSORS]
        blobs.append(pack_tensors(values))
        # A reader of version 1 would pass over these, and go on with another run.
        is_later = self.settings.keys() & LATER_SETTINGS or self.scales or self.optimizer_state
        version = 2 if is_later or not all("best" in row for row in self.rows) else 1
        # Release 0.2 would send SCAFFOLD's remainders to the sites as control variates.
        if any(name.startswith(REMAINDER) for name in self.strategy_state):
            version = 3
        if version >= 2:
            blobs.append(pack_tensors(self.optimizer_state))
        parts = pack_file(Kind.EXPERIMENT_CHECKPOINT, fields, *blobs, version=version)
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
            make_folder(folder, private=False)
            return
        if not resume:
            raise StorageError(f"{folder} holds a run already; resume it, or choose another folder")
        content = read_file(path)
        with decoding(str(path), StorageError):
            fields, blobs = unpack_file(Kind.EXPERIMENT_CHECKPOINT, content)
            loaded = {name: fields[name] for name in _FIELDS}
            loaded |= dict(zip(_TENSORS, map(unpack_tensors, blobs[:3]), strict=True))
            stored, *optimizer_state = map(unpack_tensors, blobs[3:])
            (loaded["optimizer_state"],) = optimizer_state or [{}]
            loaded["scales"] = fields.get("scales", {})
            loaded["cohorts"] = {
                whole("a round", round): tuple(name_list("a cohort", cohort))
                for round, cohort in fields.get("cohorts", ())
            }
            self.history.begin(len(loaded["rows"]) - 1)
            for index, (name, round, origin, tags, is_float) in enumerate(fields["history"]):
                value = stored[str(index)].item() if is_float else stored[str(index)]
                self.history.store(name, value, round=round, origin=origin, tags=tags)
            changed = _differences(loaded["settings"], self.settings)
        if changed:
            raise ResumeError(
                f"the run in {folder} differs in {' and '.join(changed)}; "
                "resume it with the settings that it had, or choose another folder",
                changed,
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
            for value in row.values():
                most = MAX_INTEGER if isinstance(value, int) else math.inf  # as a column can hold
                real("a table's entry", value, -most, most)
        for state_id in loaded["state_ids"].values():
            text("a state's id", state_id)
        for seconds in loaded["seconds"].values():
            real("a node's time", seconds)
        for scales in loaded["scales"].values():
            for scale in scales.values():
                real("a scale", scale, 0, math.inf)


def _differences(stored: Mapping[str, str], given: Mapping[str, str]) -> dict[str, tuple[Any, Any]]:
    pairs = {
        name: (stored.get(name, "null"), given.get(name, "null")) for name in {**given, **stored}
    }
    return {
        n: (json.loads(then), json.loads(now)) for n, (then, now) in pairs.items() if then != now
    }


def _as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
