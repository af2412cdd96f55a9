"""What a request asks of a node beyond the sum itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import UsageError
from .._codec import wire
from .._native.base import Buffer
from .._protocol.identity import SIGNATURE_BYTES


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a request asks for that the core cannot see. The caller binds all of it in `model=`.

    Args:
        plan: its name, for the log.
        validation_ratio: the request's, if rows are split by one.
        states: for each node of the cohort, the `request_id` of the state that it continues.
        sums: the sums beyond the mean and the metrics that ride in this upload.
        plain_means: the tensors that are to get a plain mean, by name. The others are weighted.
        later_sum: the name of a later sum over a kept update.
        after: the `request_id` of the request that trained that update.
        reads_rows: False if the upload is a constant, which only keeps the cohort whole.
        metrics: the upload carries metrics.
        clips_rows: the caller clips each row's gradient, for joint DP-SGD.
        sample_rate: that of the caller's secret Poisson sample of rows, for joint DP-SGD.
        local_noise: the caller runs DP-SGD by itself, and calls `charge` first. For a later sum:
            it reads nothing but such an update.
        needs_whole_cohort: the node helps to finish the sum only if no other is left out of it.
        count_for_study: under terms with a study, the caller has compared the request with that,
            and gives this. It is called before a row is read, and may refuse.
    """

    plan: str = ""
    validation_ratio: float | None = None
    states: Mapping[str, str | None] | None = None
    sums: Sequence[str] = ()
    plain_means: Collection[str] | None = None
    later_sum: str | None = None
    after: str | None = None
    reads_rows: bool = True
    metrics: bool = False
    clips_rows: bool = False
    sample_rate: float = 1.0
    local_noise: bool = False
    needs_whole_cohort: bool = False
    count_for_study: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        if (self.later_sum is None) != (self.after is None):
            raise UsageError("a later sum needs both its name and the request that it follows")


def request_id(request: Buffer) -> str:
    """Names a signed request, and so the update and the state that a node makes under it."""
    return wire.sha256(wire.as_bytes(request)[:-SIGNATURE_BYTES]).hex()


def bound_after(model: Any, after: str) -> dict[str, Any]:
    """The `model=` of a later sum. Masks then cancel only among updates from the same request."""
    bound = {"after": after.encode()}
    return bound if model is None else {**bound, "model": model}
