"""A trained plan as a function from features to log-odds, whatever kind of outputs it gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._tables.columns import Floats
from ..._tables.preprocessing import Preprocessing
from ...training import TrainingPlan

_BATCH_ROWS = 4096
_MADE_UP_ROWS = 256


class Predictor:
    """Gives each row's log-odds for each class, or its standardised number.

    What kind of outputs a plan gives is found from made-up rows, so that no real row sways it.
    `made_up` holds the results for those. Raises UsageError if the plan cannot predict from them.
    """

    def __init__(
        self, plan: TrainingPlan, preprocessing: Preprocessing, note: Callable[[str], None]
    ) -> None:
        self._plan = plan
        self._classes = len(preprocessing.classes)
        rows = np.random.default_rng(0).normal(size=(_MADE_UP_ROWS, len(preprocessing.mean)))
        try:
            outputs = self._outputs(rows)
        except Exception as error:
            raise UsageError(
                f"the plan's predict fails on a batch of features ({type(error).__name__}: {error})"
            ) from error
        width = outputs.shape[1]
        self._gives_second_class_only = width == 1 and self._classes == 2
        if width != preprocessing.outputs and not self._gives_second_class_only:
            raise UsageError(f"the plan gives {width} outputs, and not {preprocessing.outputs}")
        self._gives_probabilities = plan.output_kind == "probabilities"
        if self._classes and plan.output_kind is None and _look_like_probabilities(outputs):
            self._gives_probabilities = True
            note("guessed that the plan gives probabilities; say so with its output_kind")
        self.made_up = self(rows)

    def __call__(self, features: NDArray[Any]) -> Floats:
        if not len(features):
            return np.zeros((0, self._classes or 1))
        outputs = self._outputs(features)
        if not self._classes:
            return outputs
        if self._gives_second_class_only:
            first_class = 1 - outputs if self._gives_probabilities else np.zeros_like(outputs)
            outputs = np.hstack([first_class, outputs])
        with np.errstate(all="ignore"):
            logits = np.log(outputs) if self._gives_probabilities else outputs
            weights = np.exp(logits - logits.max(1, keepdims=True))
            # Summed without the class itself: a subtraction would lose what is left of the rest.
            of_other_classes = weights @ (1 - np.eye(self._classes))
            return np.asarray(np.log(weights / of_other_classes))

    @torch.no_grad()
    def _outputs(self, features: NDArray[Any]) -> Floats:
        self._plan.model.eval()
        outputs = []
        for rows in torch.split(torch.tensor(features, dtype=torch.float32), _BATCH_ROWS):
            output = self._plan.predict(rows)
            if not isinstance(output, torch.Tensor):
                raise UsageError(f"predict must return a Tensor, not {type(output).__name__}")
            outputs.append(output.reshape(len(rows), -1))
        return torch.cat(outputs).double().numpy()


def _look_like_probabilities(outputs: Floats) -> bool:
    if not (outputs.min() >= 0 and outputs.max() <= 1):
        return False
    return outputs.shape[1] == 1 or np.allclose(outputs.sum(1), 1, atol=0.01)
