"""The sum of rows' clipped gradients, which one row can move by at most the bound.

That holds by construction, whatever the model and the loss. Each row is collated into a batch of
its own, the plan's step sees that batch and nothing else, and all that the step leaves behind is
undone before the next. A row that raises, or whose gradient is not finite, counts as zero.
"""

import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._plans.data import map_tensors, to_device
from .._plans.plan import TrainingPlan, training_loss
from .._plans.seeds import secretly_seeded
from .snapshot import Snapshot

log = logging.getLogger("secagg.training")

MOST_VALUES_AT_ONCE = 1 << 23  # of rows' gradients
LOST_IN_A_NORM = 1e-150  # above all the squares that can underflow in float64, together


@dataclass(repr=False)
class ClippedSum:
    """`gradient` is in float64. The other fields get no noise, and must stay on the node."""

    gradient: dict[str, torch.Tensor]
    rows: int = 0
    loss: float = 0.0


class RowGradients:
    def __init__(self, plan: TrainingPlan, loader: DataLoader[Any]) -> None:
        self.plan, self.loader = plan, loader
        self.parameters = {n: p for n, p in plan.model.named_parameters() if p.requires_grad}
        self.copies = 1  # of a row in its batch; some steps squeeze a batch of one away
        self._vectorized = True
        self._last_error: Exception | None = None
        self.device = next(iter(self.parameters.values())).device
        self._values = sum(each.numel() for each in self.parameters.values())

    def batch_of(self, rows: list[Any]) -> Any:
        return to_device(self.loader.collate_fn(rows), self.device)

    def gradient_of(self, batch: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The dense gradient of the plan's loss on a batch, and that loss."""
        self.plan.model.zero_grad()
        try:
            with torch.enable_grad():
                loss = training_loss(self.plan, batch)
                loss.backward()  # type: ignore[no-untyped-call]
            return {
                name: torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                for name, each in self.parameters.items()
            }, loss.detach()
        finally:
            self.plan.model.zero_grad()

    def clipped_sum(
        self, rows: Sequence[int], bound: float, check_abort: Callable[[], None]
    ) -> ClippedSum:
        total = ClippedSum(
            {name: _float64(torch.zeros_like(each)) for name, each in self.parameters.items()}
        )
        size = max(1, min(self.loader.batch_size or 1, MOST_VALUES_AT_ONCE // self._values))
        snapshot = Snapshot(self.plan)
        # Whoever knew the dropout masks could tell how one more row shifts all the later ones.
        with secretly_seeded(self.device):
            for start in range(0, len(rows), size):
                check_abort()
                batches = self._batches(rows[start : start + size], snapshot)
                for gradients, losses in self._gradients(batches, snapshot):
                    _add_clipped(total, gradients, losses, bound)
        if total.rows < len(rows):
            log.warning(
                "%d of %d rows failed or had no finite gradient, and count as zero",
                len(rows) - total.rows,
                len(rows),
                exc_info=self._last_error,
            )
            self._last_error = None
        return total

    def _batches(self, rows: Sequence[int], snapshot: Snapshot) -> list[Any]:
        batches = []
        for row in rows:
            try:
                batches.append(self.batch_of([self.loader.dataset[row]] * self.copies))
            except Exception as error:
                self._last_error = error
        snapshot.restore()
        return batches

    def _gradients(self, batches: list[Any], snapshot: Snapshot) -> Iterable[Any]:
        """Rows' gradients and losses, stacked along a first axis."""
        if self._vectorized and len(batches) > 1 and (stacked := _stacked(batches)):
            try:
                together = self._all_at_once(batches[0], stacked)
            except Exception:
                log.debug(
                    "torch.func cannot run this step; taking one row at a time", exc_info=True
                )
                self._vectorized = False
            snapshot.restore()
            if self._vectorized:
                yield together
                return
        for batch in batches:
            try:
                gradient, loss = self.gradient_of(batch)
            except Exception as error:
                self._last_error = error
                continue
            finally:
                snapshot.restore()
            yield {name: each[None] for name, each in gradient.items()}, loss.reshape(1)

    def _all_at_once(self, like: Any, stacked: list[torch.Tensor]) -> Any:
        step = _Step(self.plan)

        def loss_of(parameters: dict[str, torch.Tensor], leaves: list[torch.Tensor]) -> Any:
            remaining = iter(leaves)
            batch = map_tensors(like, lambda _: next(remaining))
            named = {f"model.{name}": each for name, each in parameters.items()}
            return torch.func.functional_call(step, named, (batch,))

        of_rows = torch.func.vmap(
            torch.func.grad_and_value(loss_of), in_dims=(None, 0), randomness="different"
        )
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("ignore", "There is a performance drop")
            detached = {name: each.detach() for name, each in self.parameters.items()}
            gradients, losses = of_rows(detached, stacked)
        if losses.requires_grad:
            raise RuntimeError("the step reaches a parameter through a reference of its own")
        return gradients, losses


class _Step(nn.Module):
    """The plan's step as a module, since only a module's parameters can be swapped."""

    def __init__(self, plan: TrainingPlan) -> None:
        super().__init__()
        self.model, self.plan = plan.model, plan

    def forward(self, batch: Any) -> torch.Tensor:
        return training_loss(self.plan, batch).reshape(())


def _stacked(batches: list[Any]) -> list[torch.Tensor]:
    """Each tensor of the batches, stacked; nothing unless they differ in tensors' values alone."""
    leaves: list[list[torch.Tensor]] = [[] for _ in batches]
    outlines = [_outline(batch, found) for batch, found in zip(batches, leaves, strict=True)]
    if any(outline != outlines[0] for outline in outlines):
        return []
    return [torch.stack(column) for column in zip(*leaves, strict=True)]


def _outline(batch: Any, leaves: list[torch.Tensor]) -> Any:
    if type(batch) is torch.Tensor and batch.layout == torch.strided and not batch.is_nested:
        leaves.append(batch)
        return batch.shape, batch.dtype, batch.device
    if isinstance(batch, dict):
        return type(batch), [(key, _outline(each, leaves)) for key, each in batch.items()]
    if isinstance(batch, tuple | list):
        return type(batch), [_outline(each, leaves) for each in batch]
    # Anything else could carry the first row's values into the others' steps.
    return None if batch is None else object()


def _add_clipped(
    total: ClippedSum, gradients: dict[str, torch.Tensor], losses: torch.Tensor, bound: float
) -> None:
    flat = {name: _float64(each).reshape(len(losses), -1) for name, each in gradients.items()}
    parts = [torch.linalg.vector_norm(each, dim=1) for each in flat.values()]
    norms = torch.linalg.vector_norm(torch.stack(parts), dim=0)
    finite = norms.isfinite()
    if not finite.all():
        flat = {name: each[finite] for name, each in flat.items()}
    factors = (bound / (norms[finite] + LOST_IN_A_NORM)).clamp(max=1)
    for name, each in flat.items():
        total.gradient[name] += (factors @ each).view(total.gradient[name].shape)
    total.rows += len(factors)
    total.loss += float(_float64(losses)[finite].sum())


def _float64(tensor: torch.Tensor) -> torch.Tensor:
    """Apple's GPUs have no such type."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
