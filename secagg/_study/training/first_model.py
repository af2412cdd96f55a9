"""A site's comparison of the server's first model with its own build from the plan and the seed.

Two machines may round a random draw differently, so the two need not be equal. But a model that
could capture a patient's record differs from a true draw by far more than its last two bits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._base.errors import RuleError
from ..._native.vectors import FLOATS
from ..._values.base import Snapshot
from ..._values.tensors import as_float64

MOST_UNITS_APART = 4  # in the last place


def check_first_model(given: Snapshot, own: Snapshot) -> None:
    for name in sorted(given.infos.keys() | own.infos.keys()):
        infos = [model.infos[name][:2] for model in (given, own) if name in model]
        is_alike = len(infos) == 2 and infos[0] == infos[1]
        if not is_alike or not _is_close(given.array(name), own.array(name), infos[0][0]):
            raise RuleError(
                f"the first model is not what the plan and the seed give here: {name[:256]!r} "
                "differs. All parties need the same versions of torch and of any pretrained "
                "weights. Across operating systems or kinds of CPU, the plan must also draw its "
                "weights from torch.rand, as the guide to the study file shows"
            )


def _is_close(given: NDArray[Any], own: NDArray[Any], dtype: str) -> bool:
    if dtype not in FLOATS:
        return np.array_equal(given, own)
    # Neighbouring floats of one sign have neighbouring bit patterns.
    one, other = (each.ravel().view(f"u{each.itemsize}") for each in (given, own))
    places = np.flatnonzero(one != other)
    distance = np.maximum(one[places], other[places]) - np.minimum(one[places], other[places])
    values = as_float64(np.concatenate([given.ravel()[places], own.ravel()[places]]), dtype)
    are_ordinary = np.isfinite(values).all() and values.all()
    return bool(are_ordinary and (distance <= MOST_UNITS_APART).all())
