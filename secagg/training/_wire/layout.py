"""How a round's results lie in its one upload. Node and aggregator both build it from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from ..._parties.zero_words import with_zero_words, without_zero_words
from ..._torch.tensors import Tensors, prefixed
from ..._values.tree import AUX_PREFIX
from .._failures import PlanError
from .._scoring.pooling import Sums, mean_may_mislead, needs_sums, pooled_figure, sums_size
from .messages import TrainingRequest, Upload
from .packing import SMALL

# Keeps `value * rows` within what a sum can hold, so that a wild metric cannot fail the upload.
MAX_METRIC_TOTAL = 1e15
# In place of the rows of a metric that does not fit. It outweighs all other nodes' rows together.
OVERFLOW_MARK = -1e15
OPTIMIZER = "optimizer/"
# A metric with room for sums has these two parts, and each node fills in one of them.
_SUMS, _OWN = "metrics/sums/", "metrics/own/"
# In one upload. Without a limit, a few metrics' names could fill a node's memory.
_MOST_SUMS = 2**22

Measured = Mapping[str, tuple[float, int]]  # name: (the mean over some rows, how many)


@dataclass(frozen=True)
class Scores:
    """Each metric that at least one node could measure, and the rows and nodes behind it."""

    means: dict[str, float] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, int] = field(default_factory=dict)
    unpooled: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    are_spoiled: bool = False


def is_noised(request: TrainingRequest) -> bool:
    """Whether the sum gets noise. Its upload then holds the update and nothing else."""
    return request.packing.mode in ("noised", "joint")


def uploaded_model(request: TrainingRequest) -> Tensors:
    return request.parameters if request.train and request.upload_update else {}


def metric_names(request: TrainingRequest) -> list[str]:
    if is_noised(request):
        return []
    args = request.args
    names = []
    if args.validate_global or not request.train:
        names += [f"global/{name}" for name in args.metrics]
    if args.validate_local and request.train:
        names += [f"local/{name}" for name in args.metrics]
    # Differential privacy covers the update, and would not cover the loss.
    if request.train and args.privacy is None:
        names.append("train/loss")
    return names


def sum_sizes(request: TrainingRequest) -> dict[str, int]:
    """The metrics that have room for sums in the upload, and how many numbers each takes."""
    names = metric_names(request)
    if not request.pooled_metrics:
        # The server would take a mean of the nodes' own figures for the pooled one.
        if any(needs_sums(_bare(name)) for name in names):
            raise PlanError("pooled_roc_auc needs a server of release 0.3; ask for roc_auc")
        return {}
    sizes = {name: size for name in names if (size := sums_size(_bare(name)))}
    if sum(sizes.values()) > _MOST_SUMS:
        raise PlanError(f"the metrics need over {_MOST_SUMS:,} counts in an upload; ask for fewer")
    return sizes


def fits_in_sum(value: float, rows: int) -> bool:
    """False for a metric that is NaN or huge. One that is defined on no row adds nothing."""
    return not rows or abs(value * rows) < MAX_METRIC_TOTAL


def build_upload(
    request: TrainingRequest,
    parameters: Tensors,
    aux: Tensors,
    samples: int,
    metrics: Measured,
    sums: Mapping[str, Sums] | None = None,
) -> Upload:
    """`sums` are for some of the metrics in `sum_sizes`. The others get zeros."""
    model = uploaded_model(request)
    values = request.packing.pack(parameters, model) if model else {}
    if request.packing.mode == "joint":  # Rounding to the model's dtype could pass the bound.
        values = {name: each.double() for name, each in values.items()}
    if is_noised(request):
        return Upload(values, 1)
    totals, names = _totals(request, metrics), metric_names(request)
    pieces: dict[str, Sums] = {}
    for index, (name, size) in enumerate(sum_sizes(request).items()):
        line = totals[names.index(name)]
        if sums and name in sums:
            own, pooled = np.zeros(2), sums[name]
        else:
            own, pooled = np.array(line[:2].tolist()), np.zeros(size)
        pieces |= with_zero_words(f"{_OWN}{index}", own)
        pieces |= with_zero_words(f"{_SUMS}{index}", pooled)
        line[0] = 0  # The total travels in one of those parts. The table keeps only the rows.
    named = _as_tensors(request, totals)
    named |= {key: torch.from_numpy(piece) for key, piece in pieces.items()}
    if not request.train:
        return Upload(values, 1, named)
    return Upload(values, samples, {**prefixed(OPTIMIZER, aux), **named})


def upload_like(request: TrainingRequest) -> Upload:
    return build_upload(request, request.parameters, request.aux, 1, {})


def metrics_tensors(upload: Upload) -> list[str]:
    """The names, in the round, of the aux vars that hold an upload's metrics."""
    return [AUX_PREFIX + name for name in upload.aux if not name.startswith(OPTIMIZER)]


def unused_parts(
    request: TrainingRequest, upload: Upload, metrics: Measured, sums: Mapping[str, Sums]
) -> list[str]:
    """Of `metrics_tensors`, the part of each measured metric that the node does not fill in.

    Which one that is can depend on the model, as `testing_step` may leave a metric out. With zeros
    there, a server could make one node choose unlike all others, and read its part.
    """
    prefixes = tuple(
        f"{_OWN if name in sums else _SUMS}{index}/"
        for index, name in enumerate(sum_sizes(request))
        if name in metrics
    )
    return [AUX_PREFIX + name for name in upload.aux if name.startswith(prefixes)]


def read_scores(request: TrainingRequest, means: Tensors, nodes: int) -> Scores:
    """From the plain means, over `nodes` nodes, of the uploads' aux vars."""
    if request.spoilable_metrics:
        totals = without_zero_words("metrics", _totals(request, {}).numpy(), means)
        if totals is None:
            return Scores(are_spoiled=True)
        lines = totals.tolist()
    else:
        others = OPTIMIZER, _SUMS, _OWN
        pieces = (each for name, each in means.items() if not name.startswith(others))
        lines = [line for piece in pieces for line in piece.tolist()]
    scores = Scores()
    for name, (total, rows, *scored) in zip(metric_names(request), lines, strict=True):
        if rows:
            scores.means[name] = total / rows if rows > 0 else math.nan
        scores.rows[name] = max(round(rows * nodes), 0)
        if scored:
            scores.nodes[name] = round(scored[0] * nodes) if rows > 0 else 0

    are_exact = set()
    for index, (name, size) in enumerate(sum_sizes(request).items()):
        if not scores.rows[name]:
            continue
        own, sums = _part(f"{_OWN}{index}", 2, means), _part(f"{_SUMS}{index}", size, means)
        # Rows are lacking if nodes with rules differ in the part that they have filled in.
        has_all_rows = round((own[1] + sums[0]) * nodes) == scores.rows[name]
        pooled = pooled_figure(_bare(name), own, sums) if has_all_rows else None
        if pooled is None:
            del scores.means[name]
            continue
        scores.means[name] = pooled.value
        if pooled.is_exact:
            are_exact.add(name)
        if pooled.most_error:
            scores.errors[name] = pooled.most_error
    for name, mean in scores.means.items():
        if name not in are_exact and not math.isnan(mean) and mean_may_mislead(_bare(name)):
            scores.unpooled.append(name)
    return scores


def _part(name: str, size: int, means: Tensors) -> Sums:
    """Zeros if a node has sent random words for it, as for one of its `unused_parts`."""
    numbers = without_zero_words(name, np.zeros(size), means)
    return np.zeros(size) if numbers is None else numbers


def _bare(name: str) -> str:
    """Without its "global/" or "local/"."""
    return name.partition("/")[2]


def _as_tensors(request: TrainingRequest, totals: torch.Tensor) -> dict[str, torch.Tensor]:
    """The table of totals, in pieces that a sized round sends exactly."""
    if request.spoilable_metrics:
        pieces = with_zero_words("metrics", totals.numpy())
        return {name: torch.from_numpy(piece) for name, piece in pieces.items()}
    if not request.report:
        return {"metrics": totals}
    first, *others = torch.split(totals, SMALL // 3)
    return {"metrics": first} | {f"metrics/{i}": each for i, each in enumerate(others, start=1)}


def _totals(request: TrainingRequest, metrics: Measured) -> torch.Tensor:
    """Each metric goes as (value * rows, rows), so the ratio of their means pools all rows.

    A metric that the node lacks goes as (0, 0), and counts for nothing. One that is NaN or
    huge is marked, and makes the mean NaN: were it left out, a model that diverges on one node
    would score well. A node with rules never sends that mark, but spoils or fails. For a report, a
    third column counts the nodes.
    """
    names = metric_names(request)
    totals = torch.zeros(len(names), 3, dtype=torch.float64)
    for index, name in enumerate(names):
        value, rows = metrics.get(name, (0.0, 0))
        if not rows:
            continue
        if fits_in_sum(value, rows):
            totals[index] = totals.new_tensor([value * rows, rows, 1])
        else:
            totals[index, 1] = OVERFLOW_MARK
    return totals if request.report else totals[:, :2].contiguous()
