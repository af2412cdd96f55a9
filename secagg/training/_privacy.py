"""DP-SGD through Opacus."""

import secrets
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ._args import DifferentialPrivacy
from ._extras import MissingExtraError, require
from ._failures import PlanError

CPU_STATE_BYTES = 5056
TWISTER_WORDS = slice(24, 24 + 624 * 8)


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
        from opacus.data_loader import DPDataLoader
        from opacus.optimizers import DPOptimizer
        from opacus.validators import ModuleValidator

        if ModuleValidator.validate(model, strict=False):
            raise PlanError(
                "the model has layers that differential privacy cannot cover, such as BatchNorm; "
                "return opacus.validators.ModuleValidator.fix(model) from init_model"
            )
        self._hooks = GradSampleModule(model)
        # Never the request's seed: whoever sent it could replay the noise and subtract it.
        sampled = DPDataLoader.from_data_loader(loader, generator=_unpredictable("cpu"))
        private = DPOptimizer(
            optimizer,
            noise_multiplier=self._privacy.noise_multiplier,
            max_grad_norm=self._privacy.max_grad_norm,
            expected_batch_size=max(1, int(len(sampled.dataset) * sampled.sample_rate)),
            generator=_unpredictable(next(model.parameters()).device),
            secure_mode=True,
        )
        private.attach_step_hook(self._accountant.get_optimizer_hook_fn(sampled.sample_rate))
        return private, sampled

    def detach(self) -> None:
        self._hooks.to_standard_module()

    def history(self) -> torch.Tensor:
        return torch.tensor(self._accountant.history, dtype=torch.float64)

    def epsilon(self) -> float:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Optimal order"
            )  # The bound is loose then, but holds.
            return float(self._accountant.get_epsilon(self._privacy.delta))


def _unpredictable(device: torch.device | str) -> torch.Generator:
    generator = torch.Generator(device)
    generator.manual_seed(secrets.randbits(63))
    state = generator.get_state()
    if len(state) == CPU_STATE_BYTES:
        # The CPU generator keeps 32 bits of a seed, few enough to try; fill its whole state.
        words = bytearray(secrets.token_bytes(TWISTER_WORDS.stop - TWISTER_WORDS.start))
        state[TWISTER_WORDS] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    return generator
