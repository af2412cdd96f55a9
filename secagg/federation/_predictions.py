"""The best model's outputs for new data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from .._base.checks import instance, text
from .._base.errors import StorageError, UsageError
from .._base.files import PathLike, as_path, make_folder, new_file
from ..training import TrainingPlan
from ..training._api import TrainedPlan
from ._checkpoint import BEST
from ._result import ExperimentResult


@torch.no_grad()
def write_predictions(
    plan: TrainingPlan,
    run: ExperimentResult | PathLike,
    inputs: NDArray[Any] | torch.Tensor | Dataset[Any] | DataLoader[Any] | Sequence[Any],
    path: PathLike,
    *,
    overwrite: bool = False,
) -> NDArray[Any]:
    """Load the best model of a result, or of a run's folder, into `plan`, and save its outputs.

    `inputs` has one row per case, as the plan's `predict` takes them. The file is .csv or .npy.

    Raises:
        UsageError: the plan has layers that stay on the nodes, or does not fit the model or inputs.
        StorageError: the run's model cannot be read, or the file exists or cannot be written.
    """
    import pandas as pd

    kind = as_path(path).suffix.lower()
    if kind not in (".csv", ".npy"):
        raise UsageError("predictions go to a .csv or a .npy file")
    rows = _with_best_model(plan, run).outputs(inputs)
    outputs = rows.to(torch.promote_types(rows.dtype, torch.float32)).numpy()
    with new_file(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        if kind == ".npy":
            np.save(file, outputs, allow_pickle=False)
        else:
            table = pd.DataFrame(outputs.reshape(len(outputs), -1)).add_prefix("output_")
            if outputs.ndim == 2 and outputs.shape[1] > 1:
                table.insert(0, "argmax", outputs.argmax(1))
            table.to_csv(file, index_label="row")
    return outputs


@torch.no_grad()
def write_subject_predictions(
    plan: TrainingPlan,
    run: ExperimentResult | PathLike,
    subjects: Mapping[str, Any],
    folder: PathLike,
) -> None:
    """Load the best model into `plan`, and call its `write_prediction` hook for each subject.

    `subjects` maps each subject's name to whatever the hook needs. `folder` must be new or empty.

    Raises:
        UsageError: the plan lacks the hook or does not fit the model, or a name could be a path.
        StorageError: the run's model cannot be read, or `folder` holds files.
    """
    instance("subjects", subjects, Mapping)
    predictor = _with_best_model(plan, run)
    if not predictor.writes_subjects:
        raise UsageError("the plan must define write_prediction(self, subject, data, folder)")
    for name in subjects:  # Hooks make file names of them.
        if text("a subject's name", name) in (".", "..") or set(name) & set("/\\"):
            raise UsageError(f"a subject's name must be able to name a file, and {name!r} cannot")
    target = as_path(folder)
    make_folder(target, private=False)
    if any(target.glob("*")):
        raise StorageError(f"{target} holds files already; choose another folder")
    for name in subjects:
        predictor.write_subject(name, subjects[name], target)


def _with_best_model(plan: TrainingPlan, run: ExperimentResult | PathLike) -> TrainedPlan:
    if isinstance(run, ExperimentResult):
        return TrainedPlan(plan, run.best_parameters)
    return TrainedPlan(plan, as_path(run) / BEST)
