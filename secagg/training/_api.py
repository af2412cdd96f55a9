"""The internal interface of this package: all that `federation` uses beside the public names."""

from ._corrections import zero_controls_like
from ._data import DEFAULT_BATCH_SIZE, to_device
from ._messages import as_json_object
from ._plan import build_plan, call_hook, first_names, has_hook, shared_trainable
from ._round import AGGREGATION_STEPS
from ._seeds import derive_seed, seeded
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
from ._validation import REGRESSION_METRICS

__all__ = [
    "AGGREGATION_STEPS",
    "DEFAULT_BATCH_SIZE",
    "REGRESSION_METRICS",
    "Parameters",
    "Tensors",
    "as_json_object",
    "build_plan",
    "call_hook",
    "cast_like",
    "derive_seed",
    "detached",
    "first_names",
    "has_hook",
    "layout_mismatch",
    "pack_tensors",
    "seeded",
    "shared_trainable",
    "tensors",
    "to_device",
    "unpack_tensors",
    "zero_controls_like",
]
