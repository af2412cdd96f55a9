"""DP-SGD through Opacus, with noise and batches drawn from the operating system.

Torch's generators are not cryptographic, and the request's seed is known to whoever sent it.
"""

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from .._base.extras import MissingExtraError, require
from ._args import DifferentialPrivacy
from ._data import is_plain, row_count
from ._failures import PlanError
from ._plan import has_batch_norm

# As in Opacus's secure mode: a sum of four draws hides the gaps between floats that one shows.
DRAWS = 4


class PrivateTraining:
    """Hooks Opacus into a model. `history` holds the (noise, rate, steps) of earlier rounds."""

    def __init__(self, privacy: DifferentialPrivacy, history: torch.Tensor | None) -> None:
        try:
            require("dp", "opacus")
        except MissingExtraError as error:
            raise PlanError(f"differential privacy: {error}") from error
        from opacus.accountants import RDPAccountant

        self._privacy = privacy
        self._accountant = RDPAccountant()
        rows = [] if history is None else history.tolist()
        self._accountant.history = [(noise, rate, int(steps)) for noise, rate, steps in rows]

    def attach(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Any]
    ) -> tuple[torch.optim.Optimizer, DataLoader[Any]]:
        from opacus import GradSampleModule
        from opacus.optimizers import DPOptimizer
        from opacus.validators import ModuleValidator

        class SystemNoiseOptimizer(DPOptimizer):  # type: ignore[misc]
            def add_noise(self) -> None:
                deviation = self.noise_multiplier * self.max_grad_norm
                for each in self.params:
                    noised = each.summed_grad.cpu().double() + deviation * gaussian(each.shape)
                    each.grad = noised.to(each)

        # Opacus looks at trainable layers only, but a frozen BatchNorm mixes rows too.
        if has_batch_norm(model) or ModuleValidator.validate(model, strict=False):
            raise PlanError(
                "the model has layers that differential privacy cannot cover, such as BatchNorm; "
                "use GroupNorm, or return opacus.validators.ModuleValidator.fix(model) from "
                "init_model"
            )
        sampled = _poisson_loader(loader)
        self._model, self._hooks = model, GradSampleModule(model)
        self._buffers = {name: each.clone() for name, each in model.named_buffers()}
        private = SystemNoiseOptimizer(
            optimizer,
            noise_multiplier=self._privacy.noise_multiplier,
            max_grad_norm=self._privacy.max_grad_norm,
            expected_batch_size=max(1, row_count(loader) // len(loader)),
        )
        private.attach_step_hook(self._accountant.get_optimizer_hook_fn(1 / len(loader)))
        return private, sampled

    def detach(self) -> None:
        self._hooks.to_standard_module()
        state = self._model.state_dict()
        for name, before in self._buffers.items():
            if name in state and not torch.equal(before, state[name]):
                raise PlanError(
                    f"training changes the buffer {name!r}, which would get no noise; "
                    "differential privacy needs a model without running statistics"
                )

    def history(self) -> torch.Tensor:
        return torch.tensor(self._accountant.history, dtype=torch.float64)

    def epsilon(self) -> float:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimal order")  # The bound is loose, but holds.
            return float(self._accountant.get_epsilon(self._privacy.delta))


def gaussian(shape: torch.Size) -> torch.Tensor:
    """Standard normal values, in float64."""
    total = torch.zeros(shape.numel(), dtype=torch.float64)
    for _ in range(DRAWS):
        total += torch.special.ndtri(_uniform(len(total)))
    return total.view(shape) / math.sqrt(DRAWS)


def _uniform(count: int) -> torch.Tensor:
    """The middles of 2^52 equal parts of (0, 1), which are exact floats and never 0 or 1."""
    words = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((words + 0.5) / 2**52)


@dataclass(frozen=True, repr=False)
class _PoissonBatches:
    """Each row joins each batch with the chance 1 / `batches`, as the accountant assumes."""

    rows: int
    batches: int

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.batches):
            yield (_uniform(self.rows) < 1 / self.batches).nonzero().ravel().tolist()


def _poisson_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    from opacus.data_loader import DPDataLoader

    if not is_plain(loader):
        raise PlanError(
            "differential privacy draws its own batches from the whole dataset; "
            "return a Dataset, or a DataLoader without a sampler of its own"
        )
    collate = DPDataLoader.from_data_loader(loader).collate_fn
    collate([loader.dataset[0]])  # Opacus shapes its empty batches like the first that it saw.
    return DataLoader(
        loader.dataset,
        batch_sampler=_PoissonBatches(row_count(loader), len(loader)),
        collate_fn=collate,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
    )
