"""How a site seeds a round, so that a seed repeats it, and other rounds and sites draw anew.

DP-SGD's steps use none of this: see `_dpsgd/generators.py`.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._torch.seeds import (
    derive_seed,
    reseed_generator,
    reseed_globals,
    secretly_seeded,
    seed_generator,
    seed_python_and_numpy,
    seeded,
)
from .._plans.generators import held_generators
from .._plans.plan import TrainingPlan
from .._wire.messages import TrainingRequest
from .resources import Resources


class Draws:
    """The caller's global generators come back when `cleanup` closes."""

    def __init__(self, request: TrainingRequest, own: Resources, cleanup: ExitStack) -> None:
        self._is_seeded = request.args.seed is not None
        self._is_secret = own.draws_in_secret and not self._is_seeded
        self._seed = derive_seed(_base_seed(request), own.name, request.round)
        self._device, self._cleanup = own.runner.device, cleanup

    def start(self) -> None:
        """Call this before any of the plan's hooks."""
        if self._is_seeded:
            self._cleanup.enter_context(seeded(self._seed, self._device))
        elif self._is_secret:
            self._cleanup.enter_context(secretly_seeded(self._device))

    def before_training(self, plan: TrainingPlan, loader: DataLoader[Any]) -> None:
        if self._is_secret:  # A hook may have set a seed that the server knows from the plan.
            reseed_globals(self._device)
            for generator in held_generators(plan, loader):
                reseed_generator(generator)
            return
        # A script sets its seed once, but a hook that sets one runs in every round. Each round
        # would then shuffle alike, and a short one would always train on the same rows.
        if self._is_seeded and torch.initial_seed() != self._seed:
            self._cleanup.enter_context(seeded(derive_seed(self._seed, "again"), self._device))
        elif self._is_seeded:  # Only torch can tell whether it has been seeded since.
            seed_python_and_numpy(self._seed)
        _seed_held(plan, loader, self._seed)


def seed_for_scoring(
    plan: TrainingPlan, loader: DataLoader[Any], request: TrainingRequest, node: str
) -> None:
    """The same in every round, so that models are compared on the same draws."""
    _seed_held(plan, loader, derive_seed(_base_seed(request), node, "scoring"))


def _base_seed(request: TrainingRequest) -> int:
    """Without one in the request, torch's: random, unless the process has set it."""
    return torch.initial_seed() if request.args.seed is None else request.args.seed


def _seed_held(plan: TrainingPlan, loader: DataLoader[Any], seed: int) -> None:
    for number, generator in enumerate(held_generators(plan, loader)):
        seed_generator(generator, derive_seed(seed, number))
