"""How a round's results lie in its one upload. Node and aggregator both build it from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .._tensors import Tensors, prefixed
from .messages import TrainingRequest, Upload
from .packing import SMALL

# Keeps `value * rows` within what a sum can hold, so that a wild metric cannot fail the upload.
MAX_METRIC_TOTAL = 1e15
SPOILED = -1e15  # In place of a node's rows: it outweighs all other nodes' rows together.
OPTIMIZER = "optimizer/"

Measured = Mapping[str, tuple[float, int]]  # name: (the mean over some rows, how many)


@dataclass(frozen=True)
class Scores:
    """Each metric that at least one node could measure, and the rows and nodes behind it."""

    means: dict[str, float] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, int] = field(default_factory=dict)


def is_noised(request: TrainingRequest) -> bool:
    """Whether the sum gets noise. Its upload then holds the update and nothing else."""
    return request.packing.mode in ("noised", "joint")


def uploaded_model(request: TrainingRequest) -> Tensors:
    return request.parameters if request.train and request.upload_update else {}


def metric_names(request: TrainingRequest) -> list[str]:
    if is_noised(request):
        return []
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
    model = uploaded_model(request)
    values = request.packing.pack(parameters, model) if model else {}
    if request.packing.mode == "joint":  # Rounding to the model's dtype could pass the bound.
        values = {name: each.double() for name, each in values.items()}
    if is_noised(request):
        return Upload(values, 1)
    totals = _totals(request, metrics)
    # In pieces that a sized round sends exactly.
    pieces = torch.split(totals, SMALL // 3) if request.report else (totals,)
    named = {f"metrics/{i}" if i else "metrics": piece for i, piece in enumerate(pieces)}
    if not request.train:
        return Upload(values, 1, named)
    return Upload(values, samples, {**prefixed(OPTIMIZER, aux), **named})


def upload_like(request: TrainingRequest) -> Upload:
    return build_upload(request, request.parameters, request.aux, 1, {})


def read_scores(request: TrainingRequest, means: Tensors, nodes: int) -> Scores:
    """From the plain means, over `nodes` nodes, of the uploads' aux vars."""
    pieces = (each for name, each in means.items() if not name.startswith(OPTIMIZER))
    lines = [line for piece in pieces for line in piece.tolist()]
    scores = Scores()
    for name, (total, rows, *scored) in zip(metric_names(request), lines, strict=True):
        if rows:
            scores.means[name] = total / rows if rows > 0 else math.nan
        scores.rows[name] = max(round(rows * nodes), 0)
        if scored:
            scores.nodes[name] = round(scored[0] * nodes) if rows > 0 else 0
    return scores


def _totals(request: TrainingRequest, metrics: Measured) -> torch.Tensor:
    """Each metric goes as (value * rows, rows), so the ratio of their means pools all rows.

    A metric that the node lacks goes as (0, 0), and counts for nothing. One that is NaN or
    huge spoils the mean: were it left out, a model that diverges on one node would score well.
    For a report, a third column counts the nodes.
    """
    totals = torch.zeros(len(names := metric_names(request)), 3, dtype=torch.float64)
    for index, name in enumerate(names):
        value, rows = metrics.get(name, (0.0, 0))
        if not rows:
            continue
        if abs(value * rows) < MAX_METRIC_TOTAL:
            totals[index] = totals.new_tensor([value * rows, rows, 1])
        else:
            totals[index, 1] = SPOILED
    return totals if request.report else totals[:, :2].contiguous()
