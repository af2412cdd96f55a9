"""The internal interface of this package: all that `federation` uses beside the public names."""

from ._fitting.corrections import zero_controls_like
from ._fitting.optimizer import apply_gradient
from ._plans.plan import build_plan, call_hook, has_hook, shared_trainable
from ._plans.seeds import derive_seed, seeded
from ._scoring.scores import metric_direction
from ._scoring.validation import predict_rows
from ._site.round import AGGREGATION_STEPS
from ._tensors import (
    Parameters,
    Tensors,
    cast_like,
    detached,
    layout_mismatch,
    pack_tensors,
    tensors,
    unpack_tensors,
)
from ._wire.messages import as_json_object

__all__ = [
    "AGGREGATION_STEPS",
    "Parameters",
    "Tensors",
    "apply_gradient",
    "as_json_object",
    "build_plan",
    "call_hook",
    "cast_like",
    "derive_seed",
    "detached",
    "has_hook",
    "layout_mismatch",
    "metric_direction",
    "pack_tensors",
    "predict_rows",
    "seeded",
    "shared_trainable",
    "tensors",
    "unpack_tensors",
    "zero_controls_like",
]
