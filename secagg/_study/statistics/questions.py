"""What an analysis asks of the sites, and how several ask in one sum.

Each party works out every question for itself, and all must get the same bits. So whatever leads
from a sum to the next question uses only + - * / and square roots, one at a time. A matrix product,
an `exp` or a `log` may round differently on another machine. They are fine in a site's answer and
in a final table.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..._base.errors import AnalysisError
from ..._tables.columns import Floats
from ..description import Column

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
U = TypeVar("U")

_MOST_REASONS = 10


@dataclass(frozen=True, repr=False, eq=False)
class OwnRows:
    """One site's rows. A category's values are indices into its levels, and a gap is NaN."""

    columns: Mapping[str, Floats]
    left_out: int = 0

    @property
    def count(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, column: Column) -> Floats:
        return self.columns[column.name]


@dataclass(frozen=True, eq=False)
class Question:
    """A site's `answer` is `size` numbers, and only their sums over all sites are seen.

    `given` holds the numbers from earlier sums that the answer depends on. A request is bound to
    them, so a site refuses a server that has worked out others.
    """

    size: int
    answer: Callable[[OwnRows], Any]
    given: Sequence[float] = ()


Steps = Generator[Question, Floats, T]


class Analysis(ABC):
    """Counts come first: `values` starts only once every analysis has its `counts`.

    Attributes:
        needed: the columns that a row must have.
        times: those of them that cannot be negative.
        groupings: the categories by whose levels it sums some number.
    """

    needed: tuple[Column, ...]
    times: tuple[Column, ...] = ()
    groupings: tuple[Column, ...] = ()

    @abstractmethod
    def counts(self) -> Steps[Any]:
        """One sum, of counts alone. Raises `AnalysisError` if they are too small."""

    @abstractmethod
    def values(self, counts: Any, rows: int, sites: int) -> Steps["pd.DataFrame"]:
        """The other sums, over so many rows at so many sites. It may raise `AnalysisError`.

        The table's `attrs` may list `cautions`, which the server logs and the report shows.
        """

    @abstractmethod
    def in_words(self) -> str:
        """What it computes, as a paper's methods would say."""

    @abstractmethod
    def reveals(self) -> str:
        """What the server sees beyond the table, of all sites together."""


def together(parts: Iterable[Steps[T]]) -> Steps[list[T]]:
    """Run the parts side by side, with their questions in one sum. Return their results."""
    running = dict(enumerate(parts))
    results: list[Any] = [None] * len(running)
    totals: dict[int, Any] = dict.fromkeys(running)  # A generator starts on None.
    while True:
        questions = {}
        for index, its_totals in totals.items():
            try:
                questions[index] = running[index].send(its_totals)
            except StopIteration as end:
                results[index] = end.value
        if not questions:
            return results
        joined = yield _joined(list(questions.values()))
        ends = np.cumsum([question.size for question in questions.values()])
        totals = dict(zip(questions, np.split(joined, ends[:-1]), strict=True))


def both(first: Steps[T], second: Steps[U]) -> Steps[tuple[T, U]]:
    """As `together`, for two parts whose results differ in type."""
    parts: list[Steps[Any]] = [first, second]
    one, other = yield from together(parts)
    return one, other


def attempt(steps: Steps[T]) -> Steps[T | AnalysisError]:
    """Its error is its result, so that the parts beside it go on."""
    try:
        return (yield from steps)
    except AnalysisError as error:
        return error


def all_checks(checks: Iterable[Steps[Any]]) -> Steps[list[Any]]:
    """As `together`, but an error gives every reason. Each new try needs all sites' consent."""
    results = yield from together(map(attempt, checks))
    reasons = [str(each) for each in results if isinstance(each, AnalysisError)]
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"there are {len(reasons) - _MOST_REASONS} more such"]
    if reasons:
        raise AnalysisError("; and ".join(reasons))
    return results


def _joined(questions: Sequence[Question]) -> Question:
    def answer(rows: OwnRows) -> Floats:
        return np.concatenate([np.ravel(each.answer(rows)) for each in questions], dtype=np.float64)

    given = [number for each in questions for number in each.given]
    return Question(sum(each.size for each in questions), answer, given)
