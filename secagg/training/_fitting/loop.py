"""The training loop."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from ..._torch.tensors import Tensors
from .._dpsgd.clipping import ClippedSum
from .._failures import AbortError, PlanError
from .._plans.data import batch_count, counted_batches, to_device
from .._plans.modes import start_training
from .._plans.plan import TrainingPlan, training_loss
from .._plans.samplers import set_epoch
from .._streaming.stream import MetricsSender
from .._wire.args import TrainingArgs
from .corrections import Correction
from .optimizer import Stepper

log = logging.getLogger("secagg.training")


@dataclass(frozen=True)
class Runner:
    """Where batches run, who hears of their progress, and what stops them."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    metrics: MetricsSender | None = None
    abort: threading.Event | None = None

    def check_abort(self, *progress: int) -> None:
        if self.abort is not None and self.abort.is_set():
            raise AbortError("the task was aborted on the node")

    def batches(self, loader: DataLoader[Any]) -> Iterator[tuple[Any, int]]:
        """Each batch on the device, and its number of rows."""
        for batch, rows in counted_batches(loader):
            self.check_abort()
            yield to_device(batch, self.device), rows

    def report(self, tag: str, value: float, step: int) -> None:
        if self.metrics is not None:
            self.metrics.send(tag, value, step=step)


@dataclass(frozen=True, repr=False)
class Trained:
    """`kept` is the optimizer's state for the next round, if the plan keeps it."""

    samples_seen: int
    updates: int
    mean_loss: float
    kept: dict[str, torch.Tensor]
    trains_outside_model: bool


class NoisedGradients(Protocol):
    def noised_mean(self, runner: Runner) -> ClippedSum: ...


def train(
    plan: TrainingPlan,
    loader: DataLoader[Any],
    args: TrainingArgs,
    runner: Runner,
    *,
    corrections: Sequence[Correction] = (),
    privacy: NoisedGradients | None = None,
    first_step: int = 0,
    round_number: int = 1,
    kept: Tensors | None = None,
) -> Trained:
    # DP-SGD draws its own batches, and its cost was worked out from the loader's length.
    batches = batch_count(loader) if privacy is None else len(loader)
    per_epoch, updates = round_length(batches, args)
    kept = kept if plan.keep_optimizer else None
    stepper = Stepper(plan, args.learning_rate, updates, corrections=corrections, kept=kept)
    if privacy is None:
        start_training(plan.model)
        first_epoch = max(0, round_number - 1) * math.ceil(updates / per_epoch)
        limit = per_epoch if per_epoch < batches else None
        steps = _plain_steps(plan, _epochs(loader, first_epoch, limit, runner), stepper)
        planned = _planned_samples(loader, per_epoch, updates)
    else:
        steps, planned = _private_steps(privacy, stepper, runner), None
    seen, loss_sum = 0, 0.0
    for done, (rows, loss) in enumerate(islice(steps, updates), 1):
        seen += rows
        if rows:  # The loss of an empty sample is NaN.
            loss_sum += loss * rows
        if args.log_interval and (done % args.log_interval == 0 or done == updates):
            share = f"{seen}/{planned} ({seen / planned:.0%})" if planned else f"{seen}"
            epoch = (done - 1) // per_epoch + 1
            log.info(
                "epoch %d, update %d/%d, samples %s, loss %.6g", epoch, done, updates, share, loss
            )
            runner.report("train/batch_loss", loss, first_step + done)
    mean_loss = loss_sum / seen if seen else math.nan
    to_keep = stepper.kept() if plan.keep_optimizer else {}
    return Trained(seen, updates, mean_loss, to_keep, stepper.trains_outside_model())


def _plain_steps(
    plan: TrainingPlan, batches: Iterator[tuple[Any, int]], stepper: Stepper
) -> Iterator[tuple[int, float]]:
    for batch, rows in batches:
        yield rows, stepper.step_on_loss(partial(training_loss, plan, batch))


def _private_steps(
    privacy: NoisedGradients, stepper: Stepper, runner: Runner
) -> Iterator[tuple[int, float]]:
    while True:
        runner.check_abort()
        mean = privacy.noised_mean(runner)
        stepper.step_on_gradient(mean.gradient)
        yield mean.rows, mean.loss / mean.rows if mean.rows else math.nan


def round_length(batches: int, args: TrainingArgs) -> tuple[int, int]:
    """How many batches make an epoch, and how many updates the round."""
    if not batches:
        raise PlanError("the loader gives no batch; lower batch_size or turn drop_last off")
    if args.dry_run:
        return batches, 1
    if args.num_updates is not None:
        return batches, args.num_updates
    per_epoch = min(batches, args.batch_maxnum or batches)
    # Rounded first, so that 0.7 epochs of 10 batches are 7 updates whatever the float's last bit.
    return per_epoch, max(1, math.ceil(round((args.epochs or 1) * per_epoch, 9)))


def _epochs(
    loader: DataLoader[Any], first: int, limit: int | None, runner: Runner
) -> Iterator[tuple[Any, int]]:
    """Without a `limit` each pass runs to its end, where a loader or a sampler may do something."""
    for epoch in count(first):
        set_epoch(loader, epoch)
        is_empty = True
        for batch in islice(runner.batches(loader), limit):
            is_empty = False
            yield batch
        if is_empty:
            raise PlanError("the loader gives no batch on a new pass over the data")


def _planned_samples(loader: DataLoader[Any], per_epoch: int, updates: int) -> int | None:
    """None where batch sizes are not known beforehand."""
    if loader.batch_size is None or not isinstance(loader.sampler, Sized):
        return None
    if per_epoch > len(loader):  # It repeats its batches.
        return None
    epochs, rest = divmod(updates, per_epoch)
    rows_per_epoch = min(per_epoch * loader.batch_size, len(loader.sampler))
    return epochs * rows_per_epoch + rest * loader.batch_size
