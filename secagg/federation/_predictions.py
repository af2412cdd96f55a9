"""The best model's outputs for new data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from .._base.checks import instance, text
from .._base.errors import StorageError, UsageError
from .._base.files import PathLike, as_path, new_file
from ..training import TrainingPlan
from ..training._api import call_hook, has_hook, predict_rows
from ._checkpoint import BEST, make_folder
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
    """
    import pandas as pd

    kind = as_path(path).suffix.lower()
    if kind not in (".csv", ".npy"):
        raise UsageError("predictions go to a .csv or a .npy file")
    _load_best(plan, run)
    rows = predict_rows(plan, inputs)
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
    """
    instance("subjects", subjects, Mapping)
    _load_best(plan, run)
    if not has_hook(plan, "write_prediction"):
        raise UsageError("the plan must define write_prediction(self, subject, data, folder)")
    for name in subjects:  # Hooks make file names of them.
        if text("a subject's name", name) in (".", "..") or set(name) & set("/\\"):
            raise UsageError(f"a subject's name must be able to name a file, and {name!r} cannot")
    make_folder(target := as_path(folder))
    if any(target.glob("*")):
        raise StorageError(f"{target} holds files already; choose another folder")
    plan.model.eval()
    for name in subjects:
        call_hook(plan, "write_prediction", name, subjects[name], target)


def _load_best(plan: TrainingPlan, run: ExperimentResult | PathLike) -> None:
    instance("plan", plan, TrainingPlan)
    if plan.local or plan.persistent:
        raise UsageError("this plan's local layers never left the nodes, so it cannot predict here")
    if isinstance(run, ExperimentResult):
        plan.load_shared_parameters(run.best_parameters)
    else:
        plan.import_model(as_path(run) / BEST)
