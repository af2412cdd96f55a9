"""The random generators that rows draw from, for dropout and augmentation.

A generator is state that rows share. If its stream were known, a row that draws more or less, or
sets a seed, would change all later rows in a way that can be foreseen. So every generator gets a
new state from the operating system before each row, whatever the last row did to it.
"""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..._torch.seeds import reseed_generator, reseed_globals
from .._plans.generators import held_generators
from .._plans.plan import TrainingPlan


class Generators:
    """The global ones, and those that the plan, its dataset or its `collate_fn` holds."""

    def __init__(self, plan: TrainingPlan, loader: DataLoader[Any], device: torch.device) -> None:
        self._device = device
        self._held = held_generators(plan, loader)

    def reseed(self) -> None:
        reseed_globals(self._device)
        for generator in self._held:
            reseed_generator(generator)

    def fingerprint(self) -> bytes:
        """Changes with a draw from any generator but torch's global ones."""
        states: list[Any] = [random.getstate(), np.random.get_state()]
        for generator in self._held:
            if isinstance(generator, torch.Generator):
                states.append(generator.get_state().tolist())
            else:
                states.append(generator)
        return pickle.dumps(states)
