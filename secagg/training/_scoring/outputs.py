"""A plan's outputs, and whether they are logits or probabilities if the plan does not say."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._plans.plan import TrainingPlan, call_hook

log = logging.getLogger("secagg.training")

# The torch functions that give probabilities, and those that give their logarithms.
SQUASHING = ("sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax")
LOGARITHMIC = ("log_sigmoid", "log_softmax", "special_log_softmax")
REMEMBERED = 64  # of their results: all of a large model's would fill the memory


class Outputs:
    """Runs `predict`. The first batch settles what kind of outputs it gives."""

    def __init__(self, plan: TrainingPlan, *, has_classes: bool) -> None:
        self.are_probabilities = plan.output_kind == "probabilities"
        self._plan = plan
        self._must_guess = has_classes and plan.output_kind is None
        self._are_logarithms = False
        self._is_unsure = False
        self._has_fractions = False

    def of(self, inputs: Any, target: torch.Tensor) -> torch.Tensor:
        """In float64, on the CPU."""
        if self._must_guess:
            with _Remembering() as remembered:
                output = self._predict(inputs)
            self._guess(output, remembered, is_single=output.numel() == target.numel())
        else:
            output = self._predict(inputs)
        if self._are_logarithms:
            output = output.exp()
        if not _in_unit_range(output):  # Only a value outside [0, 1] settles it.
            self._is_unsure = False
        if self._is_unsure and (output != output.round()).any():
            self._has_fractions = True
        return output

    def tell_guess(self) -> str | None:
        """Log a guess that could be wrong. Return its words if it may well be."""
        if not self._is_unsure:
            return None
        kind = "probabilities" if self.are_probabilities else "logits, though all lie in [0, 1]"
        words = (
            f"guessed that {type(self._plan).__name__}.predict gives {kind}; say so with "
            'output_kind = "probabilities" or "logits"'
        )
        log.warning("%s", words)
        # Outputs of only 0 and 1 give the same classes either way.
        return words if self._has_fractions and not self.are_probabilities else None

    def _predict(self, inputs: Any) -> torch.Tensor:
        return with_an_axis(call_hook(self._plan, "predict", inputs).cpu().double())

    def _guess(self, output: torch.Tensor, remembered: "_Remembering", *, is_single: bool) -> None:
        self._must_guess = False
        if not is_single:
            self._is_unsure = self.are_probabilities = _sums_to_one(output)
        elif output.max() <= 0 and remembered.cover(output, LOGARITHMIC):
            # Taken for a logit, a lone log-probability would never give class 1.
            self._are_logarithms = self.are_probabilities = True
        else:
            self.are_probabilities = _in_unit_range(output) and remembered.cover(output, SQUASHING)
            self._is_unsure = True


class _Remembering(TorchFunctionMode):
    """Remembers the results of sigmoids and softmaxes.

    The range cannot tell a probability from a logit: a few logits may well lie in [0, 1].
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: deque[tuple[str, torch.Tensor]] = deque(maxlen=REMEMBERED)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in SQUASHING or name in LOGARITHMIC:
            self._results.append((name, result))
        return result

    def cover(self, output: torch.Tensor, functions: tuple[str, ...]) -> bool:
        """Whether one call of these functions gave all of the output's values."""
        latest_first = (result for name, result in reversed(self._results) if name in functions)
        return any(torch.isin(output, each.cpu().double()).all() for each in latest_first)


def with_an_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor[None]


def _in_unit_range(output: torch.Tensor) -> bool:
    return bool(((output >= 0) & (output <= 1)).all())


def _sums_to_one(output: torch.Tensor) -> bool:
    return output.ndim > 1 and bool(output.min() >= 0 and (output.sum(1) - 1).abs().max() <= 1e-2)
