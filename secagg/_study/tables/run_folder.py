"""The files that a study on tables keeps beside its models.

A safetensors file has no checksum, so with a flipped bit it would give other predictions and no
error. features.json therefore holds the SHA-256 of each model's file, and that of its own content.
These show damage, not forgery: whoever can change a model can change them too. Release 0.2 wrote
none, and its folders are read unchecked.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._base.errors import StorageError, UsageError
from ..._base.files import read_file, write_file
from ..._base.openssl import new_sha256
from ..._tables.preprocessing import LATEST_VERSION, Preprocessing

if TYPE_CHECKING:
    from ...federation import ExperimentResult

FEATURES_FILE = "features.json"
LAST_MODEL, BEST_MODEL = "last.safetensors", "best.safetensors"
_SCORES, _PLOT = "scores.csv", "scores.png"
_POWERS = {"mae": 1, "mse": 2}  # of the label's unit, in a built-in metric
FILES = (FEATURES_FILE, _SCORES, _PLOT)
_MEND = "copy it again, or have `secagg run` or `secagg train --resume` write it again"


def check_unused(folder: Path) -> None:
    for name in FILES:
        if (folder / name).exists():
            raise StorageError(f"{folder / name} exists already; pass --resume, or another --out")


def label_factor(metric: str, scale: float) -> float:
    """The model's errors are those of a standardised label. For classes, `scale` is 1."""
    return scale ** _POWERS.get(metric, 0)


def in_label_units(result: "ExperimentResult", scale: float) -> "ExperimentResult":
    table = result.table.copy()
    for name in table.columns.intersection(list(_POWERS)):
        table[name] *= label_factor(name, scale)
    factor = label_factor(result.metric, scale)
    table["best"] *= factor
    score, best_score = result.score * factor, result.best_score * factor
    return replace(result, table=table, score=score, best_score=best_score)


def write_scores(folder: Path, result: "ExperimentResult") -> None:
    write_file(folder / _SCORES, result.table.to_csv(lineterminator="\n").encode(), overwrite=True)
    result.plot(folder / _PLOT, overwrite=True)


def write_features(folder: Path, preprocessing: Preprocessing) -> None:
    """The experiment must have written its models."""
    content = preprocessing.as_json()
    content["model_sha256"] = {name: _of_file(folder / name) for name in (LAST_MODEL, BEST_MODEL)}
    content["sha256"] = _of_content(content)
    write_file(folder / FEATURES_FILE, json.dumps(content, indent=1).encode(), overwrite=True)


def read_features(folder: Path, model: str) -> Preprocessing:
    """Return what makes the inputs for the file `model` in the folder, once both prove whole.

    Raises StorageError if either is damaged, and UsageError if the folder holds no finished run.
    """
    path = folder / FEATURES_FILE
    if not path.exists():
        raise UsageError(
            f"{folder} has no {FEATURES_FILE}; name the --out of a finished `train`, or of a `run` "
            "on tables"
        )
    damaged = StorageError(f"{path} is damaged or was edited; {_MEND}")
    try:
        content = json.loads(read_file(path))
        if content["version"] > LATEST_VERSION:
            raise StorageError(f"{path} comes from a later release of secagg; upgrade to use it")
        preprocessing = Preprocessing.from_json(content)
        # Either key is enough, so that damage to one's name cannot pass for release 0.2's file.
        if "sha256" not in content and "model_sha256" not in content:
            return preprocessing
        stored = content.pop("sha256")
        if stored != _of_content(content):
            raise damaged
        of_model = content["model_sha256"][model]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise damaged from None
    if of_model != _of_file(folder / model):
        raise StorageError(
            f"{folder / model} is not the model that {FEATURES_FILE} was written for: it is "
            f"damaged, or from another or an unfinished run; {_MEND}"
        )
    return preprocessing


def _of_file(path: Path) -> str:
    return new_sha256(read_file(path)).hexdigest()


def _of_content(content: dict[str, Any]) -> str:
    """Of the values and not the text, so that other line ends or indents do no harm."""
    return new_sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
