"""The settings of one round of local training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._base.checks import instance, real, text, whole
from ..._base.errors import UsageError

MAX_METRICS = 256


@dataclass(frozen=True, kw_only=True)
class _RowPrivacy:
    noise_multiplier: float
    max_grad_norm: float
    delta: float = 1e-5

    def __post_init__(self) -> None:
        for name, high in (("noise_multiplier", 1e6), ("max_grad_norm", 1e12), ("delta", 1.0)):
            object.__setattr__(self, name, real(name, getattr(self, name), 0, high, above=True))
        # Near the least float, the noise would round to zero while some gradients do not.
        real("max_grad_norm", self.max_grad_norm, 1e-30, 1e12)


@dataclass(frozen=True, kw_only=True)
class DifferentialPrivacy(_RowPrivacy):
    """Local DP-SGD: a node clips each row's gradient to `max_grad_norm`, and adds all the noise.

    Its deviation is `noise_multiplier * max_grad_norm` in every step. `delta` is the one at
    which epsilon is reported; a site's budget has its own.

    Raises:
        UsageError: A number is out of its range.
    """


@dataclass(frozen=True, kw_only=True)
class JointPrivacy(_RowPrivacy):
    """Joint DP-SGD: as `DifferentialPrivacy`, but each node adds only a share of the noise.

    A round is one step, which the aggregator takes. Each row is in it with the chance
    `sample_rate`. `max_rows` is a public bound on any one site's training rows.

    Raises:
        UsageError: A number is out of its range.
    """

    max_rows: int
    sample_rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "max_rows", whole("max_rows", self.max_rows, 1))
        rate = real("sample_rate", self.sample_rate, 0, 1, above=True)
        object.__setattr__(self, "sample_rate", rate)


Privacy = DifferentialPrivacy | JointPrivacy


def privacy_from_fields(fields: Mapping[str, Any]) -> Privacy:
    return JointPrivacy(**fields) if "max_rows" in fields else DifferentialPrivacy(**fields)


# Requests are bound to these fields as encoded. A field added later must be left out of
# `TrainingRequest._settings` while it has its default, or older requests would stop matching.
@dataclass(frozen=True, kw_only=True)
class TrainingArgs:
    """How long to train, and how. With neither `epochs` nor `num_updates`, one epoch.

    Raises:
        UsageError: A value has the wrong type or range, both `epochs` and `num_updates` are given,
            or `JointPrivacy` is combined with a round's length or `fedprox_mu`.
    """

    epochs: float | None = None
    num_updates: int | None = None
    batch_maxnum: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    dry_run: bool = False
    log_interval: int = 10
    seed: int | None = None
    fedprox_mu: float = 0.0
    privacy: DifferentialPrivacy | JointPrivacy | None = None
    validation_ratio: float = 0.0
    validate_global: bool = True
    validate_local: bool = True
    metrics: Sequence[str] = ("accuracy",)

    def __post_init__(self) -> None:
        for name, check in _NUMBERS.items():
            value = getattr(self, name)
            may_be_none = getattr(TrainingArgs, name) is None  # its default
            if value is not None or not may_be_none:
                object.__setattr__(self, name, check(name, value))
        for name in ("dry_run", "validate_global", "validate_local"):
            instance(name, getattr(self, name), bool)
        if not isinstance(self.privacy, Privacy | None):
            raise UsageError("privacy must be a DifferentialPrivacy or a JointPrivacy")
        if isinstance(self.privacy, JointPrivacy):
            for name in ("epochs", "num_updates", "batch_maxnum", "fedprox_mu"):
                if getattr(self, name):
                    raise UsageError(f"under JointPrivacy a round is one step; leave {name} out")
        if self.epochs is not None and self.num_updates is not None:
            raise UsageError("give epochs or num_updates, not both")
        names = [self.metrics] if isinstance(self.metrics, str) else self.metrics
        if not isinstance(names, list | tuple) or len(names) > MAX_METRICS:
            raise UsageError(f"metrics must be a list of {MAX_METRICS} names or fewer")
        unique = dict.fromkeys(text("a metric's name", name) for name in names)
        object.__setattr__(self, "metrics", tuple(unique))


_NUMBERS: dict[str, Any] = {
    "epochs": partial(real, above=True),
    "num_updates": partial(whole, least=1),
    "batch_maxnum": partial(whole, least=1),
    "batch_size": partial(whole, least=1),
    "learning_rate": partial(real, above=True),
    "log_interval": whole,
    "seed": whole,
    "fedprox_mu": real,
    "validation_ratio": partial(real, most=1.0),
}
