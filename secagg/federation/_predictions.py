"""The best model's outputs for new data."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from .._base.checks import instance
from .._base.errors import UsageError
from .._base.files import PathLike, as_path, new_file
from ..training import TrainingPlan
from ..training._data import DEFAULT_BATCH_SIZE, to_device
from ..training._plan import call_hook
from ._checkpoint import BEST
from ._result import ExperimentResult


@torch.no_grad()
def write_predictions(
    plan: TrainingPlan,
    run: ExperimentResult | PathLike,
    inputs: NDArray[Any] | torch.Tensor | Dataset[Any],
    path: PathLike,
    *,
    overwrite: bool = False,
) -> NDArray[Any]:
    """Load the best model of a result, or of a run's folder, into `plan`, and save its outputs.

    `inputs` has one row per case, without targets. The file is .csv or .npy.
    """
    instance("plan", plan, TrainingPlan)
    kind = as_path(path).suffix.lower()
    if kind not in (".csv", ".npy"):
        raise UsageError("predictions go to a .csv or a .npy file")
    if plan.local or plan.persistent:
        raise UsageError("this plan's local layers never left the nodes, so it cannot predict here")
    if isinstance(run, ExperimentResult):
        plan.load_shared_parameters(run.best_parameters)
    else:
        plan.import_model(as_path(run) / BEST)
    outputs = _predict(plan, inputs)
    with new_file(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        if kind == ".npy":
            np.save(file, outputs, allow_pickle=False)
        else:
            table = pd.DataFrame(outputs.reshape(len(outputs), -1)).add_prefix("output_")
            if outputs.ndim == 2 and outputs.shape[1] > 1:
                table.insert(0, "argmax", outputs.argmax(1))
            table.to_csv(file, index_label="row")
    return outputs


def _predict(plan: TrainingPlan, inputs: Any) -> NDArray[Any]:
    if not isinstance(inputs, np.ndarray | torch.Tensor | Dataset):
        raise UsageError("inputs must be an array, a tensor or a Dataset")
    weight = next(plan.model.parameters())
    plan.model.eval()
    outputs = []
    for batch in DataLoader(inputs, DEFAULT_BATCH_SIZE):  # type: ignore[arg-type]
        if isinstance(batch, list) and len(batch) == 1:  # As a TensorDataset gives it.
            batch = batch[0]
        if isinstance(batch, torch.Tensor) and batch.is_floating_point():
            batch = batch.to(weight.dtype)
        outputs.append(call_hook(plan, "predict", to_device(batch, weight.device)).cpu())
    if not outputs:
        raise UsageError("inputs has no rows")
    joined = torch.cat(outputs)
    return joined.to(torch.promote_types(joined.dtype, torch.float32)).numpy()
