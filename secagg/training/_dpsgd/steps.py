"""Local and joint DP-SGD, with noise and samples drawn from the operating system.

Torch's generators are not cryptographic, and the request's seed is known to whoever sent it.
Whatever can be refused is refused when these objects are made. After that no row can make a
round fail, as a failure would show that the row exists. With `hides_failures`, no row can cause a
refusal either.
"""

import logging
import math
import os
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..._base.checks import quoted
from ..._node.accounting import Cost
from .._failures import PlanError
from .._fitting.loop import Runner, round_length
from .._fitting.optimizer import checked_optimizer, needs_closure
from .._plans.data import is_plain, row_count
from .._plans.plan import TrainingPlan, batch_norms, shared_trainable, tagged
from .._wire.args import DifferentialPrivacy, JointPrivacy, Privacy, TrainingArgs
from .gradients import ClippedSum, RowGradients
from .probe import RealRowError, probe

log = logging.getLogger("secagg.training")

# A sum of four draws hides the gaps between floats that one shows (Holohan and Braghin 2021).
DRAWS = 4


def local_cost(loader: DataLoader[Any], args: TrainingArgs) -> Cost:
    """What a round of local DP-SGD spends. Only the loader's length is used, and no row is read.

    Raises:
        PlanError: `args.privacy` is no `DifferentialPrivacy`, or the loader has no batch.
    """
    if not isinstance(args.privacy, DifferentialPrivacy):
        raise PlanError("local DP-SGD needs args.privacy to be a DifferentialPrivacy")
    batches = len(loader)
    _, updates = round_length(batches, args)
    return Cost("local", args.privacy.noise_multiplier, updates, 1 / batches)


class PrivateTraining:
    """Local DP-SGD for one round. Its `cost` is known before any step is taken."""

    def __init__(
        self,
        plan: TrainingPlan,
        loader: DataLoader[Any],
        args: TrainingArgs,
        *,
        hides_failures: bool = False,
    ) -> None:
        if args.privacy is None or isinstance(args.privacy, JointPrivacy):
            raise PlanError("local DP-SGD needs args.privacy to be a DifferentialPrivacy")
        self._privacy = args.privacy
        self._gradients = _row_gradients(plan, loader, args.privacy, hides_failures)
        self.cost = local_cost(loader, args)
        self._rows = row_count(loader)
        self._expected_rows = max(1, self._rows // len(loader))

    def noised_mean(self, runner: Runner) -> ClippedSum:
        """One step's gradient. It is divided by the expected count, as the real one is secret."""
        bound = self._privacy.max_grad_norm
        sample = poisson_sample(self._rows, self.cost.sample_rate)
        total = self._gradients.clipped_sum(sample, bound, runner.check_abort)
        for each in total.gradient.values():
            each += self._privacy.noise_multiplier * bound * gaussian(each.shape).to(each.device)
            each /= self._expected_rows
        return total


class JointStep:
    """A node's part of one step of joint DP-SGD, but for the noise, which the sum adds."""

    def __init__(
        self,
        plan: TrainingPlan,
        loader: DataLoader[Any],
        privacy: JointPrivacy,
        *,
        hides_failures: bool = False,
    ) -> None:
        self.rows = row_count(loader)
        if self.rows > privacy.max_rows:
            raise PlanError(f"the node has more than max_rows={privacy.max_rows} rows; raise it")
        self._privacy, self._shared = privacy, shared_trainable(plan)
        self._gradients = _row_gradients(plan, loader, privacy, hides_failures)

    def clipped_sum(self, runner: Runner) -> dict[str, torch.Tensor]:
        """In float64, for each parameter that was trainable when the plan was built."""
        sample = poisson_sample(self.rows, self._privacy.sample_rate)
        total = self._gradients.clipped_sum(sample, self._privacy.max_grad_norm, runner.check_abort)
        return {
            name: total.gradient.get(name, torch.zeros(each.shape, dtype=torch.float64)).cpu()
            for name, each in self._shared.items()
        }


def check_private_model(plan: TrainingPlan, privacy: Privacy) -> None:
    """Refuse what the model's layers alone rule out. No data is read."""
    if mixing := batch_norms(plan.model):
        raise PlanError(
            f"the BatchNorm at {quoted(mixing, 3)} mixes the rows of a batch, which differential "
            "privacy cannot cover; use GroupNorm or LayerNorm"
        )
    for name, layer in plan.model.named_modules():
        for setting in ("track_running_stats", "max_norm"):
            if getattr(layer, setting, None) and type(layer).__module__.startswith("torch.nn"):
                raise PlanError(
                    f"with {setting}, the layer {name!r} learns from its inputs in a way that "
                    f"would get no noise; differential privacy needs it without {setting}"
                )
    if isinstance(privacy, JointPrivacy):
        own = {**tagged(plan, "local"), **tagged(plan, "persistent")}
        if own:
            raise PlanError(
                f"joint DP-SGD trains one model for all nodes, and {quoted(own, 3)} would stay on "
                "each; leave out the plan's local and persistent, or use DifferentialPrivacy"
            )


def gaussian(shape: torch.Size) -> torch.Tensor:
    """Standard normal values, in float64."""
    total = torch.zeros(shape.numel(), dtype=torch.float64)
    for _ in range(DRAWS):
        # The middles of 2^52 equal parts of (0, 1), which are exact floats and never 0 or 1.
        total += torch.special.ndtri(torch.from_numpy((_words(len(total)) + 0.5) / 2**52))
    return total.view(shape) / math.sqrt(DRAWS)


def poisson_sample(rows: int, rate: float) -> list[int]:
    """Each row by itself, with a chance that is never above `rate`."""
    chosen: list[int] = np.flatnonzero(_words(rows) < math.floor(rate * 2**52)).tolist()
    return chosen


def _words(count: int) -> Any:
    """Of 52 bits each."""
    return np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)


def _row_gradients(
    plan: TrainingPlan, loader: DataLoader[Any], privacy: Privacy, hides_failures: bool
) -> RowGradients:
    check_private_model(plan, privacy)
    if not is_plain(loader):
        raise PlanError(
            "differential privacy draws its own batches from the whole dataset; "
            "return a Dataset, or a DataLoader without a sampler of its own"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        log.warning("differential privacy uses the loader's dataset and collate_fn, not __iter__")
    _check_optimizer(plan)
    plan.model.train()
    gradients = RowGradients(plan, loader)
    try:
        probe(gradients)
    except RealRowError:
        if not hides_failures:
            raise
        log.exception("the plan fails on the node's first row; each row that fails counts as zero")
        gradients.copies = 1
    return gradients


def _check_optimizer(plan: TrainingPlan) -> None:
    optimizer = checked_optimizer(plan)
    if needs_closure(optimizer):
        raise PlanError(
            f"{type(optimizer).__name__} reads the loss, which gets no noise; under differential "
            "privacy use an optimizer that needs gradients only, such as SGD or Adam"
        )
    inside = {id(each) for each in plan.model.parameters()}
    if any(id(each) not in inside for group in optimizer.param_groups for each in group["params"]):
        raise PlanError(
            "differential privacy covers the model's parameters, and the optimizer has others; "
            "make them part of the model"
        )
    if not any(each.requires_grad for each in plan.model.parameters()):
        raise PlanError("the model has no parameter left to train")
    for name, each in plan.model.named_parameters():
        if each.requires_grad and each.is_complex():
            raise PlanError(f"differential privacy needs real parameters, and {name!r} is complex")
