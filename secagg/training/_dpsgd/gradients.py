"""The sum of rows' clipped gradients, which one row can move by at most the bound.

That holds if what is computed for a row depends on that row alone, whatever the model and the
loss. These are the ways in which another row could reach it, and what closes each:

- The batch. Each row is collated by itself, and the plan's step sees nothing else.
- Choices. Whether a row takes `torch.func` or plain autograd, and how many copies of it make its
  batch, is decided for each row from that row. See `vectorized`.
- State. What loading a row or stepping on it leaves in the plan is undone. See `snapshot`.
- Random draws. The generators are seeded anew for each row. See `generators`.
- Failure. A row that raises, or whose gradient is not finite, counts as zero.

A dataset whose items depend on each other breaks the bound, and that cannot be seen from here.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..._torch.seeds import secretly_seeded
from .._plans.data import to_device
from .._plans.plan import TrainingPlan, training_loss
from .clipping import ClippedSum, Gradient
from .generators import Generators
from .snapshot import PlanSnapshot
from .vectorized import COPIES, Template, VectorizedGradients

log = logging.getLogger("secagg.training")

# Some rows' gradients and their losses, each stacked along a first axis.
StackedRows = tuple[Gradient, torch.Tensor]


class RowGradients:
    def __init__(self, plan: TrainingPlan, loader: DataLoader[Any]) -> None:
        self.plan, self.loader = plan, loader
        self.parameters: Gradient = {
            name: each for name, each in plan.model.named_parameters() if each.requires_grad
        }
        self.device = next(iter(self.parameters.values())).device
        self._shapes = {name: each.shape for name, each in self.parameters.items()}
        self.generators = Generators(plan, loader, self.device)
        self._vectorized = VectorizedGradients(plan, self.parameters, loader, self.generators)
        self._loading_runs_code = _runs_code(loader)
        self._last_error: BaseException | None = None

    def batch_of(self, rows: list[Any]) -> Any:
        return to_device(self.loader.collate_fn(rows), self.device)

    def gradient_of(self, batch: Any) -> tuple[Gradient, torch.Tensor]:
        """The dense gradient of the plan's loss on a batch, and that loss."""
        self.plan.model.zero_grad()
        try:
            with torch.enable_grad():
                loss = training_loss(self.plan, batch)
                loss.backward()  # type: ignore[no-untyped-call]
            gradient = {}
            for name, each in self.parameters.items():
                dense = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                # A step that resizes a parameter fails here, and not later in the sum.
                gradient[name] = dense.detach().reshape(self._shapes[name])
            return gradient, loss.detach()
        finally:
            self.plan.model.zero_grad()

    def clipped_sum(
        self, rows: Sequence[int], bound: float, check_abort: Callable[[], None]
    ) -> ClippedSum:
        """Of the dataset's rows with these indices. Raises only what `check_abort` raises."""
        total = ClippedSum.of_no_rows(self.parameters)
        snapshot = PlanSnapshot(self.plan, follows_step=True)
        slots = self._vectorized.slots
        with secretly_seeded(self.device):
            for start in range(0, len(rows), slots):
                check_abort()
                for gradients, losses in self._of_chunk(rows[start : start + slots], snapshot):
                    total.add(gradients, losses, bound)
        if total.rows < len(rows):
            log.warning(
                "%d of %d rows failed or had no finite gradient, and count as zero",
                len(rows) - total.rows,
                len(rows),
                exc_info=self._last_error,
            )
        self._last_error = None
        return total

    def _of_chunk(self, indices: Sequence[int], snapshot: PlanSnapshot) -> Iterator[StackedRows]:
        """Yields each row's gradient at most once. A row's slot is its place in `indices`."""
        groups: dict[Template, dict[int, Any]] = {}  # batches of one row, by slot
        in_groups: dict[int, Any] = {}  # those rows, until they have a gradient
        for slot, index in enumerate(indices):
            loaded = self._load(index, snapshot)
            if loaded is None:
                continue
            row, batch = loaded
            if template := self._vectorized.template_for(batch, snapshot):
                groups.setdefault(template, {})[slot] = batch
                in_groups[slot] = row
            else:
                yield from self._by_autograd(row, snapshot)
        for template, batches in groups.items():
            for slots, gradients, losses in self._vectorized.gradients(template, batches, snapshot):
                for slot in slots:
                    del in_groups[slot]
                yield gradients, losses
        for row in in_groups.values():
            yield from self._by_autograd(row, snapshot)

    def _load(self, index: int, snapshot: PlanSnapshot) -> tuple[Any, Any] | None:
        """The row and, if it may be vectorized, a batch of it alone. None if that fails."""
        if self._loading_runs_code:
            self.generators.reseed()
        try:
            row = self.loader.dataset[index]
            return row, (self.batch_of([row]) if self._vectorized.slots > 1 else None)
        except (Exception, SystemExit) as error:
            self._last_error = error
            return None
        finally:
            if self._loading_runs_code:
                snapshot.restore()

    def _by_autograd(self, row: Any, snapshot: PlanSnapshot) -> Iterator[StackedRows]:
        """Yields the row's gradient with the fewest copies that the step takes, or nothing."""
        self.generators.reseed()
        for copies in COPIES:
            try:
                gradient, loss = self.gradient_of(self.batch_of([row] * copies))
            except (Exception, SystemExit) as error:
                self._last_error = error
                continue
            finally:
                snapshot.restore()
            yield {name: each[None] for name, each in gradient.items()}, loss.reshape(1)
            return


def _runs_code(loader: DataLoader[Any]) -> bool:
    """Whether loading a row may run the plan's code, which could draw or store something."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is not TensorDataset or loader.collate_fn is not default_collate
