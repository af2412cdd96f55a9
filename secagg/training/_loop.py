"""The training loop."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from ._args import TrainingArgs
from ._data import batch_rows, row_count, to_device
from ._failures import AbortError, PlanError
from ._metrics import MetricsSender
from ._plan import TrainingPlan, call_hook
from ._privacy import PrivateTraining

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

    def batches(self, source: Iterator[Any] | DataLoader[Any]) -> Iterator[Any]:
        for batch in source:
            self.check_abort()
            yield to_device(batch, self.device)

    def report(self, tag: str, value: float, step: int) -> None:
        if self.metrics is not None:
            self.metrics.send(tag, value, step=step)


@dataclass(frozen=True, repr=False)
class Trained:
    samples_seen: int
    updates: int
    mean_loss: float


def train(
    plan: TrainingPlan,
    loader: DataLoader[Any],
    args: TrainingArgs,
    runner: Runner,
    *,
    corrections: Sequence[Callable[[], None]] = (),
    privacy: PrivateTraining | None = None,
    first_step: int = 0,
) -> Trained:
    plan.model.train()
    optimizer = _optimizer(plan, args.learning_rate, corrections)
    per_epoch, updates = _schedule(len(loader), args)
    if privacy is not None:
        optimizer, loader = privacy.attach(plan.model, optimizer, loader)
    planned = _planned_samples(loader, per_epoch, updates)
    seen, loss_sum = 0, 0.0
    for done, batch in enumerate(runner.batches(islice(_epochs(loader, per_epoch), updates)), 1):
        optimizer.zero_grad()
        loss = _loss(plan, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        rows, value = batch_rows(batch), loss.item()
        seen += rows
        loss_sum += value * rows if rows else 0.0  # Opacus draws empty batches too.
        if args.log_interval and (done % args.log_interval == 0 or done == updates):
            share = f"{seen}/{planned} ({seen / planned:.0%})" if planned else f"{seen}"
            epoch = (done - 1) // per_epoch + 1
            log.info(
                "epoch %d, update %d/%d, samples %s, loss %.6g", epoch, done, updates, share, value
            )
            runner.report("train/batch_loss", value, first_step + done)
    if privacy is not None:
        privacy.detach()
    return Trained(seen, updates, loss_sum / seen if seen else math.nan)


def _optimizer(
    plan: TrainingPlan, learning_rate: float | None, corrections: Sequence[Callable[[], None]]
) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = call_hook(plan, "init_optimizer")
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not any(id(each) in stepped for each in plan.model.parameters()):
        raise PlanError("init_optimizer must optimize self.model.parameters(), not another model's")
    # Gradients that no optimizer clears or noises would pile up in SCAFFOLD's control variates.
    for parameter in plan.model.parameters():
        if id(parameter) not in stepped:
            parameter.requires_grad_(False)
    if learning_rate is not None:
        # Groups keep their ratios; the fastest one gets the given rate.
        fastest = max(group["lr"] for group in optimizer.param_groups)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * (group["lr"] / fastest if fastest else 1)
    for correction in corrections:
        optimizer.register_step_pre_hook(lambda *_, correct=correction: correct())
    return optimizer


def _loss(plan: TrainingPlan, batch: Any) -> torch.Tensor:
    loss: torch.Tensor = call_hook(plan, "training_step", batch)
    if loss.numel() != 1 or not loss.requires_grad:
        raise PlanError("training_step must return one loss that still has its gradient")
    return loss


def _schedule(batches: int, args: TrainingArgs) -> tuple[int, int]:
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


def _epochs(loader: DataLoader[Any], per_epoch: int) -> Iterator[Any]:
    while True:
        count = 0
        for batch in islice(loader, per_epoch):
            count += 1
            yield batch
        if not count:
            raise PlanError("the loader gives no batch on a new pass over the data")


def _planned_samples(loader: DataLoader[Any], per_epoch: int, updates: int) -> int | None:
    """None where batch sizes are not known beforehand, as under Poisson sampling."""
    if loader.batch_size is None:
        return None
    epochs, rest = divmod(updates, per_epoch)
    return epochs * min(per_epoch * loader.batch_size, row_count(loader)) + rest * loader.batch_size
