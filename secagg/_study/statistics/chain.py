"""A study's states, for a stage of it that is only a series of sums.

A state holds the checked sums so far, and nothing that is worked out from them. To learn the next
question, a party runs the analyses from their start on those sums. So it keeps nothing in memory
between messages, and a restart asks for no sum again that a site has checked.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from ..._codec import wire
from ..._tables.columns import Floats
from ..._values.base import Snapshot
from ..state import StudyState
from .questions import Question, Steps

T = TypeVar("T")

TOTALS = "totals"  # the one tensor of each sum


class Chain(Generic[T]):
    """`stage` names this stage of the study, and `facts` are all else that its sums depend on."""

    def __init__(
        self, stage: str, steps: Callable[[], Steps[T]], facts: Mapping[str, Any] | None = None
    ) -> None:
        self.stage, self._steps, self._facts = stage, steps, {"stage": stage, **(facts or {})}
        self.first = self._state([])

    def next(self, state: StudyState) -> Question | T:
        """The question that this state calls for or, after the last sum, the result.

        Raises:
            AnalysisError: the sums so far allow no further one.
        """
        steps = self._steps()
        try:
            question = next(steps)
            for totals in _sums_in(state):
                question = steps.send(totals)
        except StopIteration as end:
            result: T = end.value
            return result
        return question

    def after(self, state: StudyState, sums: Mapping[str, Floats]) -> StudyState:
        return self._state([*_sums_in(state), sums[TOTALS]])

    def earlier(self, state: StudyState, step: int) -> StudyState:
        return self._state(_sums_in(state)[:step])

    def _state(self, sums: list[Floats]) -> StudyState:
        arrays = {str(step): totals for step, totals in enumerate(sums)}
        return StudyState.of(
            len(sums), self._facts, {TOTALS: Snapshot.copy_of(arrays)} if sums else {}
        )


def like(question: Question) -> dict[str, Floats]:
    """Float64 values travel in exact words of 128 bits, 64 of them after the point."""
    return {TOTALS: np.zeros(question.size)}


def digest_of_given(question: Question) -> bytes:
    return wire.sha256(np.array(question.given, "<f8").tobytes())


def _sums_in(state: StudyState) -> list[Floats]:
    return [state.arrays.array(f"{TOTALS}/{step}") for step in range(state.step)]
