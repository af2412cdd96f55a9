"""Local and joint DP-SGD, with noise and samples drawn from the operating system.

Torch's generators are not cryptographic, and the request's seed is known to whoever sent it.
Whatever can be refused is refused when these objects are made. After that no row can make a
round fail, as a failure would show that the row exists. The exception is an index out of range on
CUDA, after which the process cannot use the device at all.

With `hides_failures`, no row can cause a refusal either: only the count of rows, which is public.
Call `check_private_model` before reading any row, or its refusals reach only the node's log.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..._node.accounting import Cost
from .._failures import PlanError
from .._fitting.loop import Runner, round_length
from .._plans.data import is_plain, row_count, without_sampler
from .._plans.modes import start_training
from .._plans.plan import TrainingPlan, shared_trainable
from .._wire.args import DifferentialPrivacy, JointPrivacy, Privacy, TrainingArgs
from .clipping import ClippedSum
from .gradients import RowGradients
from .probe import probe
from .refusals import check_private_model, private_optimizer

__all__ = ["JointStep", "PrivateTraining", "check_private_model"]

log = logging.getLogger("secagg.training")

# A sum of four draws hides the gaps between floats that one shows (Holohan and Braghin 2021).
DRAWS = 4


def local_cost(loader: DataLoader[Any], args: TrainingArgs) -> Cost:
    """What a round of local DP-SGD spends. Only the loader's length is used, and no row is read.

    Raises:
        PlanError: `args.privacy` is no `DifferentialPrivacy`, or the loader has no batch.
    """
    privacy = _local_privacy(args)
    batches = len(loader)
    _, updates = round_length(batches, args)
    return Cost("local", privacy.noise_multiplier, updates, 1 / batches)


def _local_privacy(args: TrainingArgs) -> DifferentialPrivacy:
    if not isinstance(args.privacy, DifferentialPrivacy):
        raise PlanError("local DP-SGD needs args.privacy to be a DifferentialPrivacy")
    return args.privacy


class PrivateTraining:
    """Local DP-SGD for one round. Its `cost` is known before any step is taken.

    A step adds Gaussian noise of deviation `noise_multiplier * max_grad_norm` to a sum that one
    row moves by at most `max_grad_norm`, over a Poisson sample (Abadi et al. 2016).

    Raises:
        PlanError: The loader has no batch. Without `hides_failures`, also if the plan or its
            loader does not suit DP-SGD.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        loader: DataLoader[Any],
        args: TrainingArgs,
        *,
        hides_failures: bool = False,
    ) -> None:
        self._privacy = _local_privacy(args)
        loader = _drawable(loader, hides_failures)
        self._gradients = _row_gradients(plan, loader, self._privacy, hides_failures)
        self.cost = local_cost(loader, args)
        self._rows = row_count(loader)
        self._expected_rows = max(1, self._rows // len(loader))

    def noised_mean(self, runner: Runner) -> ClippedSum:
        """One step's gradient. It is divided by the expected count, as the real one is secret."""
        bound = self._privacy.max_grad_norm
        sample = poisson_sample(self._rows, self.cost.sample_rate)
        total = self._gradients.clipped_sum(sample, bound, runner.check_abort)
        deviation = self._privacy.noise_multiplier * bound
        for each in total.gradient.values():
            each += deviation * gaussian(each.shape).to(each.device)
            each /= self._expected_rows
        return total


class JointStep:
    """A node's part of one step of joint DP-SGD, but for the noise, which the sum adds.

    One row moves the result by at most `max_grad_norm`.

    Raises:
        PlanError: There are more than `max_rows` rows. Without `hides_failures`, also if the
            plan or its loader does not suit DP-SGD.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        loader: DataLoader[Any],
        privacy: JointPrivacy,
        *,
        hides_failures: bool = False,
    ) -> None:
        loader = _drawable(loader, hides_failures)
        self.rows = row_count(loader)
        if self.rows > privacy.max_rows:
            raise PlanError(f"the node has more than max_rows={privacy.max_rows} rows; raise it")
        self._privacy, self._shared = privacy, shared_trainable(plan)
        self._gradients = _row_gradients(plan, loader, privacy, hides_failures)

    def clipped_sum(self, runner: Runner) -> dict[str, torch.Tensor]:
        """In float64, for each parameter that was trainable when the plan was built."""
        sample = poisson_sample(self.rows, self._privacy.sample_rate)
        total = self._gradients.clipped_sum(sample, self._privacy.max_grad_norm, runner.check_abort)
        # A hook may have given a parameter another name in the `state_dict`.
        found = {id(each): total.gradient[n] for n, each in self._gradients.parameters.items()}
        sums = {}
        for name, parameter in self._shared.items():
            if id(parameter) in found:
                sums[name] = found[id(parameter)].cpu()
            else:  # The optimizer leaves it out.
                sums[name] = torch.zeros(parameter.shape, dtype=torch.float64)
        return sums


def gaussian(shape: torch.Size) -> torch.Tensor:
    """Standard normal values, in float64."""
    total = torch.zeros(shape.numel(), dtype=torch.float64)
    for _ in range(DRAWS):
        # The middles of 2^52 equal parts of (0, 1), which are exact floats and never 0 or 1.
        uniform = (_random_words(len(total)) + 0.5) / 2**52
        total += torch.special.ndtri(torch.from_numpy(uniform))  # the normal quantile function
    return total.view(shape) / math.sqrt(DRAWS)


def poisson_sample(rows: int, rate: float) -> list[int]:
    """Each row by itself, with a chance that is never above `rate`."""
    is_chosen = _random_words(rows) < math.floor(rate * 2**52)
    chosen: list[int] = np.flatnonzero(is_chosen).tolist()
    return chosen


def _random_words(count: int) -> Any:
    """Of 52 bits each."""
    return np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)


def _drawable(loader: DataLoader[Any], hides_failures: bool) -> DataLoader[Any]:
    """A loader over the whole dataset, from which DP-SGD draws its own batches."""
    if is_plain(loader):
        return loader
    if hides_failures:
        return without_sampler(loader)
    raise PlanError(
        "differential privacy draws its own batches from the whole dataset; "
        "return a Dataset, or a DataLoader without a sampler of its own"
    )


def _row_gradients(
    plan: TrainingPlan, loader: DataLoader[Any], privacy: Privacy, hides_failures: bool
) -> RowGradients:
    if type(loader).__iter__ is not DataLoader.__iter__:
        log.warning("differential privacy uses the loader's dataset and collate_fn, not __iter__")
    with _only_logging() if hides_failures else nullcontext():
        check_private_model(plan, privacy)
        private_optimizer(plan)
    start_training(plan.model)
    gradients = RowGradients(plan, loader)
    with _only_logging() if hides_failures else nullcontext():
        probe(gradients)
    return gradients


@contextmanager
def _only_logging() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit):
        log.exception(
            "the plan does not suit DP-SGD, and may learn little or nothing. A refusal could show "
            "the server something of the rows, so training goes on; a row that fails counts as zero"
        )
