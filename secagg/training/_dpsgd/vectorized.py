"""Many rows' gradients in one pass of `torch.func`, each as if the other rows were not there.

This way and plain autograd need not agree: they round differently, and a model that the server
chose can make rounding decide a gradient's direction. So no row may decide which way another
takes, nor the shape of the pass that it is in:

- Whether a row comes this way follows from its own layout, by a trial on made-up values.
- Every pass has the same number of slots. A row keeps its slot whatever the others hold, and
  slots without a row are filled with the made-up values.
- If a pass fails, each half of its rows goes again, in the same slots and with the same random
  draws. A row is given up only when it fails alone.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, default_collate

from ..._torch.seeds import forked_torch_generators, seeded
from .._plans.data import map_tensors
from .._plans.plan import TrainingPlan, training_loss
from .clipping import Gradient
from .generators import Generators
from .snapshot import PlanSnapshot, gradient_hooks

log = logging.getLogger("secagg.training")

MOST_VALUES_AT_ONCE = 1 << 23  # in a pass's gradients, and in its inputs
MOST_SLOTS = 64  # More would gain little, and a step's last pass is half empty on average.
COPIES = (1, 2)  # of a row in its batch: some steps squeeze a batch of one row away

BatchLayout = tuple[Any, ...]


def _count_slots(parameters: Gradient, loader: DataLoader[Any]) -> int:
    """How many rows a pass takes. With 1, all rows go through plain autograd."""
    # `torch.func` swaps the parameters for others, which lack their hooks.
    if any(gradient_hooks(each) for each in parameters.values()):
        return 1
    # Rows that need a collate_fn often differ in shape, and each shape would take a whole pass.
    if loader.collate_fn is not default_collate:
        return 1
    values = max(1, sum(each.numel() for each in parameters.values()))
    return max(1, min(loader.batch_size or 1, MOST_SLOTS, MOST_VALUES_AT_ONCE // values))


@dataclass(frozen=True, eq=False)
class Template:
    """How the rows of one layout are run. `filler` is a made-up batch on which that works."""

    filler: Any
    copies: int


class VectorizedGradients:
    def __init__(
        self,
        plan: TrainingPlan,
        parameters: Gradient,
        loader: DataLoader[Any],
        generators: Generators,
    ) -> None:
        self.slots = _count_slots(parameters, loader)
        self._loss = _LossModule(plan)
        self._parameters = parameters
        # A trial's result must not depend on the step in which some row first had that layout.
        self._trial_parameters: Gradient = {}
        if self.slots > 1:
            self._trial_parameters = {n: each.detach().clone() for n, each in parameters.items()}
        self._generators = generators
        self._device = next(iter(parameters.values())).device
        self._templates: dict[BatchLayout, Template | None] = {}

    def template_for(self, batch: Any, snapshot: PlanSnapshot) -> Template | None:
        """For a batch of one row. None if rows of its layout must go through plain autograd."""
        layout = _layout(batch)
        if layout is None or self.slots == 1:
            return None
        if layout not in self._templates:
            self._templates[layout] = self._find_template(batch, snapshot)
        return self._templates[layout]

    def _find_template(self, batch: Any, snapshot: PlanSnapshot) -> Template | None:
        if self.slots * sum(each.numel() for each in _tensors_of(batch)) > MOST_VALUES_AT_ONCE:
            return None
        for copies in COPIES:
            for whole in (0, 1):
                with seeded(0, self._device):
                    template = Template(_filler_like(batch, whole), copies)
                    if self._passes_trial(template, snapshot):
                        return template
        return None

    def _passes_trial(self, template: Template, snapshot: PlanSnapshot) -> bool:
        before = self._generators.fingerprint()
        try:
            self._run(self._trial_parameters, template, [template.filler] * 2)
        except (Exception, SystemExit):
            log.debug("torch.func cannot run this step on a made-up row", exc_info=True)
            return False
        finally:
            snapshot.restore()
        # Only torch's own generator draws anew for each slot. Another's draw would be shared.
        return self._generators.fingerprint() == before

    def gradients(
        self, template: Template, batches: dict[int, Any], snapshot: PlanSnapshot
    ) -> Iterator[tuple[list[int], Gradient, torch.Tensor]]:
        """Yields some of the slots in `batches`, with their rows' gradients and losses.

        The slot of a row that fails by itself is never yielded.
        """
        self._generators.reseed()
        waiting = [sorted(batches)]
        while waiting:
            slots = waiting.pop()
            filled = [template.filler] * self.slots
            for slot in slots:
                filled[slot] = batches[slot]
            try:
                with forked_torch_generators(self._device):
                    gradients, losses = self._run(self._parameters, template, filled)
            except (Exception, SystemExit):
                if len(slots) > 1:
                    middle = len(slots) // 2
                    waiting += [slots[:middle], slots[middle:]]
                continue
            finally:
                snapshot.restore()
            taken = _as_index(slots)
            yield slots, {name: each[taken] for name, each in gradients.items()}, losses[taken]

    def _run(
        self, parameters: Gradient, template: Template, batches: list[Any]
    ) -> tuple[Gradient, torch.Tensor]:
        def loss_of_row(parameters: Gradient, tensors: list[torch.Tensor]) -> Any:
            remaining = iter(tensors)
            batch = map_tensors(template.filler, lambda _: next(remaining))
            swapped = {f"model.{name}": each for name, each in parameters.items()}
            return torch.func.functional_call(self._loss, swapped, (batch,))

        columns = zip(*map(_tensors_of, batches), strict=True)
        stacked = [torch.stack(column) for column in columns]
        if template.copies > 1:  # The first axis is the slots', and the second the batch's.
            stacked = [torch.cat([each] * template.copies, dim=1) for each in stacked]
        of_all_rows = torch.func.vmap(
            torch.func.grad_and_value(loss_of_row), in_dims=(None, 0), randomness="different"
        )
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("ignore", "There is a performance drop")
            detached = {name: each.detach() for name, each in parameters.items()}
            gradients, losses = of_all_rows(detached, stacked)
        if losses.requires_grad:
            raise RuntimeError("the step reaches a parameter through a reference of its own")
        return gradients, losses


class _LossModule(nn.Module):
    """The plan's step as a module, since only a module's parameters can be swapped."""

    def __init__(self, plan: TrainingPlan) -> None:
        super().__init__()
        self.model, self.plan = plan.model, plan

    def forward(self, batch: Any) -> torch.Tensor:
        watch = _FailureWatch()
        with watch:
            loss = training_loss(self.plan, batch)
        if watch.saw_failure:
            raise RuntimeError("the step caught an error, which may be that of another row")
        return loss.reshape(())


class _FailureWatch(TorchFunctionMode):
    """Notices a failed operation even if the step catches the error.

    A step cannot branch on values under `vmap`. But one row's error is raised for all the slots,
    and an `except` that skips a bad batch would then skip the other rows too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.saw_failure = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.saw_failure = True
            raise
        # `torch.distributions` checks its arguments with this, which looks at all slots at once.
        if getattr(func, "__name__", None) == "_is_all_true" and not result:
            self.saw_failure = True
        return result


def _layout(batch: Any) -> BatchLayout | None:
    """All of a batch but its tensors' values. None if it holds any other value.

    The step gets one batch for all slots, so such a value would be carried to the other rows.
    """
    if type(batch) is torch.Tensor and batch.layout == torch.strided and not batch.is_nested:
        return batch.shape, batch.dtype, batch.device
    if isinstance(batch, dict):
        keys, parts = tuple(batch), tuple(map(_layout, batch.values()))
    elif isinstance(batch, tuple | list):
        keys, parts = (), tuple(map(_layout, batch))
    else:
        return None
    has_attributes = bool(getattr(batch, "__dict__", None))
    if None in parts or has_attributes:
        return None
    return type(batch), keys, parts


def _tensors_of(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [tensor for part in parts for tensor in _tensors_of(part)]


def _filler_like(batch: Any, whole: int) -> Any:
    """The same layout, with fractions for its floats and `whole` for its integers."""

    def made_up(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.rand(tensor.shape).to(tensor.device, tensor.dtype)
        return torch.full(tensor.shape, whole, dtype=tensor.dtype, device=tensor.device)

    return map_tensors(batch, made_up)


def _as_index(slots: list[int]) -> slice | list[int]:
    """A slice where the sorted slots have no gap, since it copies nothing."""
    if slots[-1] - slots[0] + 1 == len(slots):
        return slice(slots[0], slots[-1] + 1)
    return slots
