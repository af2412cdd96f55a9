"""A round's work and bytes, and what they would take on each node's machine and line."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._base.checks import real
from .._torch.seeds import derive_seed

WEEK = 7 * 24 * 3600.0
PARTS = ("download", "compute", "upload")
VALIDATION_COST = 1 / 3  # A forward pass, against a forward and a backward one.


@dataclass(frozen=True, kw_only=True)
class NodeProfile:
    """Speeds are bytes a second. `jitter` is the spread of the log of a round's time.

    Raises:
        UsageError: a setting is out of its range.
    """

    seconds_per_sample: float = 0.05
    download_speed: float = 12.5e6
    upload_speed: float = 2.5e6
    latency: float = 0.1
    jitter: float = 0.1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            real(name, value, most=10 if name == "jitter" else 1e18, above=name.endswith("speed"))


def random_profile(seed: int, node: str) -> NodeProfile:
    """The default profile, with each speed off by a log-normal factor."""
    rng = np.random.default_rng(derive_seed(seed, "profile", node))
    names = ("seconds_per_sample", "download_speed", "upload_speed")
    return NodeProfile(**{n: getattr(NodeProfile, n) * rng.lognormal(0, 0.5) for n in names})


@dataclass(frozen=True)
class Timing:
    """A round's seconds: in all, by node, and for each of the slowest node's known `PARTS`."""

    total: float
    by_node: dict[str, float]
    parts: dict[str, float]


@dataclass
class NodeWork:
    """What one node did in one round. `reported` is the real time that it says it took."""

    exchanges: int = 0
    downloaded: int = 0
    uploaded: int = 0
    samples: float = 0.0
    reported: float = 0.0

    def seconds(self, profile: NodeProfile, rng: np.random.Generator) -> dict[str, float]:
        waiting = self.exchanges * profile.latency
        parts = (
            waiting + self.downloaded / profile.download_speed,
            self.samples * profile.seconds_per_sample,
            waiting + self.uploaded / profile.upload_speed,
        )
        factor = rng.lognormal(0, profile.jitter)
        return {name: factor * part for name, part in zip(PARTS, parts, strict=True)}


@dataclass
class Costs:
    """One round's work by node, the real time that aggregating took, and the nodes' epsilons."""

    work: defaultdict[str, NodeWork] = field(default_factory=lambda: defaultdict(NodeWork))
    aggregation_seconds: float = 0.0
    epsilons: list[float] = field(default_factory=list)

    def simulated(self, profiles: Mapping[str, NodeProfile], seed: int, round: int) -> Timing:
        parts = {
            node: work.seconds(
                profiles[node], np.random.default_rng(derive_seed(seed, "jitter", node, round))
            )
            for node, work in self.work.items()
        }
        seconds = {node: sum(each.values()) for node, each in parts.items()}
        slowest = max(seconds, key=seconds.__getitem__)
        return Timing(seconds[slowest], seconds, parts[slowest])


def convergence_score(times: Sequence[float], best: Sequence[float], time_limit: float) -> float:
    """The time-average of the best score so far; `best[i]` holds from `times[i]` to the next.

    The time before the first score is left out.
    """
    spans, known = np.diff(np.minimum([*times, time_limit], time_limit)), ~np.isnan(best)
    scored = math.fsum(spans[known])
    return math.fsum((spans * best)[known]) / scored if scored else math.nan
