"""The learning rate and the length of each round."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .._base.checks import instance, real, whole
from .._base.errors import UsageError
from ..training import TrainingArgs
from ._context import RoundContext

SMALLEST = 1e-300  # Where decay stops, short of underflowing to 0.


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """A learning rate, and exactly one of `epochs` and `batches`.

    Raises:
        UsageError: a setting is out of its range.
    """

    learning_rate: float
    epochs: float | None = None
    batches: int | None = None

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)
        if (self.epochs is None) == (self.batches is None):
            raise UsageError("give exactly one of epochs and batches")
        if self.batches is None:
            real("epochs", self.epochs, above=True)
        else:
            whole("batches", self.batches, 1)


Schedule = Callable[[RoundContext], Hyperparameters]


@dataclass(frozen=True, kw_only=True)
class Constant:
    """The same learning rate and epochs in every round."""

    learning_rate: float
    epochs: float = 1.0

    def __call__(self, context: RoundContext) -> Hyperparameters:
        return Hyperparameters(learning_rate=self.learning_rate, epochs=self.epochs)


@dataclass(frozen=True, kw_only=True)
class Decaying:
    """After each round the learning rate and the epochs are multiplied by their decays.

    Raises:
        UsageError: a setting is out of its range.
    """

    learning_rate: float
    epochs: float = 1.0
    rate_decay: float = 0.95
    epoch_decay: float = 1.0

    def __post_init__(self) -> None:
        for name in ("learning_rate", "epochs"):
            real(name, getattr(self, name), above=True)
        for name in ("rate_decay", "epoch_decay"):
            real(name, getattr(self, name), 0, 1, above=True)

    def __call__(self, context: RoundContext) -> Hyperparameters:
        done = context.round - 1
        return Hyperparameters(
            learning_rate=max(SMALLEST, self.learning_rate * self.rate_decay**done),
            epochs=max(SMALLEST, self.epochs * self.epoch_decay**done),
        )


@dataclass(frozen=True, kw_only=True)
class FixedBatches:
    """The same number of steps on every node, whatever its size."""

    learning_rate: float
    batches: int

    def __call__(self, context: RoundContext) -> Hyperparameters:
        return Hyperparameters(learning_rate=self.learning_rate, batches=self.batches)


def scheduled(args: TrainingArgs, schedule: Schedule | None, context: RoundContext) -> TrainingArgs:
    if schedule is None:
        return args
    chosen = schedule(context)
    instance("the result of the hyperparameters function", chosen, Hyperparameters)
    return replace(
        args, learning_rate=chosen.learning_rate, epochs=chosen.epochs, num_updates=chosen.batches
    )
