"""How a round's results lie in its one upload. Node and aggregator both build it from here."""

import math
from collections.abc import Mapping

import torch

from ._messages import TrainingRequest, Upload
from ._state import prefixed, under
from ._tensors import Tensors

# Keeps `value * rows` within what a sum can hold, so that a wild metric cannot fail the upload.
MAX_METRIC_TOTAL = 1e15
SPOILED = -1e15  # In place of a node's rows: it outweighs all other nodes' rows together.

Measured = Mapping[str, tuple[float, int]]  # name: (the mean over some rows, how many)


def metric_names(request: TrainingRequest) -> list[str]:
    args = request.args
    wanted = {
        "global": args.validate_global or not request.train,
        "local": args.validate_local and request.train,
    }
    names = [f"{model}/{name}" for model in wanted if wanted[model] for name in args.metrics]
    # Differential privacy covers the update, and would not cover the loss.
    return names + ["train/loss"] * (request.train and args.privacy is None)


def build_upload(
    request: TrainingRequest, parameters: Tensors, aux: Tensors, samples: int, metrics: Measured
) -> Upload:
    """Each metric goes as (value * rows, rows), so the ratio of their means pools all rows.

    A metric that the node lacks goes as (0, 0), and counts for nothing. One that is NaN or
    huge spoils the mean: were it left out, a model that diverges on one node would score well.
    """
    totals = torch.zeros(len(names := metric_names(request)), 2, dtype=torch.float64)
    for index, name in enumerate(names):
        value, rows = metrics.get(name, (0.0, 0))
        if abs(value * rows) < MAX_METRIC_TOTAL:
            totals[index, 0], totals[index, 1] = value * rows, rows
        else:
            totals[index, 1] = SPOILED
    return Upload(
        dict(parameters) if request.train and request.upload_update else {},
        samples if request.train else 1,
        {**(prefixed("optimizer/", aux) if request.train else {}), "metrics": totals},
    )


def upload_like(request: TrainingRequest) -> Upload:
    return build_upload(request, request.parameters, request.aux, 1, {})


def read_aux(
    request: TrainingRequest, means: Tensors
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The optimizer's aux vars, and each metric that at least one node could measure."""
    totals = zip(metric_names(request), means["metrics"].tolist(), strict=True)
    return under("optimizer/", means), {
        name: total / rows if rows > 0 else math.nan for name, (total, rows) in totals if rows
    }
