"""The random generators that rows draw from, for dropout and augmentation.

A generator is state that rows share. If its stream were known, a row that draws more or less, or
sets a seed, would change all later rows in a way that can be foreseen. So every generator gets a
new state from the operating system before each row, whatever the last row did to it.
"""

import os
import pickle
import random
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..._torch.seeds import reseed_globals, reseed_torch
from .._plans.plan import TrainingPlan
from .snapshot import STEP_METHODS, plan_modules
from .walk import Walk, is_standard

MOST_ITEMS = 1000  # searched in each container: a longer one holds rows, not transforms

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Generators:
    """The global ones, and those that the plan, its dataset or its `collate_fn` holds."""

    def __init__(self, plan: TrainingPlan, loader: DataLoader[Any], device: torch.device) -> None:
        self._device = device
        walk = Walk(
            [("self", plan), ("dataset", loader.dataset), ("collate_fn", loader.collate_fn)],
            lambda value: value is plan or _may_hold_a_generator(value),
            methods=(*STEP_METHODS, "__getitem__"),
            own_modules=plan_modules(plan),
            most_items=MOST_ITEMS,
        )
        self._held = [
            value
            for _, value in walk.objects
            if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
        ]

    def reseed(self) -> None:
        reseed_globals(self._device)
        for generator in self._held:
            if isinstance(generator, torch.Generator):
                reseed_torch(generator)
            elif isinstance(generator, np.random.Generator):
                fresh = type(generator.bit_generator)(int.from_bytes(os.urandom(32), "big"))
                generator.bit_generator.state = fresh.state
            elif isinstance(generator, np.random.RandomState):
                generator.seed(np.frombuffer(os.urandom(32), np.uint32))
            else:
                generator.seed(os.urandom(32))

    def fingerprint(self) -> bytes:
        """Changes with a draw from any generator but torch's global ones."""
        states: list[Any] = [random.getstate(), np.random.get_state()]
        for generator in self._held:
            if isinstance(generator, torch.Generator):
                states.append(generator.get_state().tolist())
            else:
                states.append(generator)
        return pickle.dumps(states)


def _may_hold_a_generator(value: Any) -> bool:
    return not is_standard(type(value).__module__) or isinstance(value, SimpleNamespace)
