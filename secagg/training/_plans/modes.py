"""Which parts of a model train in train mode, and which stay in eval mode.

A plan has no loop of its own in which to say so. A part that it has put in eval mode therefore
stays there, as a pretrained backbone's BatchNorm must. But loaders of checkpoints also return their
models in eval mode, which is no choice of the plan's, and those are switched.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..._base.checks import quoted
from .wrappers import unwrapped

log = logging.getLogger("secagg.training")

BatchNorm = nn.modules.batchnorm._BatchNorm


def start_training(model: nn.Module) -> None:
    """Call this once the parameters that do not train are frozen."""
    staying = staying_in_eval(model)
    model.train()
    _set_modes({each: each.training and each not in staying for each in model.modules()})
    if names := [name for name, each in model.named_modules() if each in staying]:
        log.info("%s stay in eval mode, as the plan left them", quoted(names, 3))


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Through `train`, which a module may override. It sets the children too, so they go later."""
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)


def staying_in_eval(model: nn.Module) -> set[nn.Module]:
    """The modules that `start_training` leaves in eval mode."""
    loaded = [unwrapped(model)]
    for module in model.modules():
        if hasattr(type(module), "from_pretrained") and not _is_frozen(module):
            loaded.append(unwrapped(module))
    switched = {part for whole in loaded if not whole.training for part in whole.modules()}
    # Nobody who freezes a BatchNorm that is in eval mode wants its statistics to move.
    switched -= {each for each in switched if isinstance(each, BatchNorm) and _is_frozen(each)}
    return {each for each in model.modules() if not each.training and each not in switched}


def mixing_batch_norms(model: nn.Module) -> list[str]:
    """The names of those that will use a batch's statistics, and not stored ones."""
    staying = staying_in_eval(model)
    return [
        name
        for name, each in model.named_modules()
        if isinstance(each, BatchNorm) and not (each in staying and each.track_running_stats)
    ]


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(each.requires_grad for each in parameters)


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Goes around scoring, whose `eval()` would erase what the plan has chosen."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        _set_modes(modes)
