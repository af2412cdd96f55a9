"""A study as its terms hold it: what the server and each site work from."""

from typing import TYPE_CHECKING

from .._base.errors import UsageError
from .._codec.container import decoding
from .._protocol.session import Terms
from .._protocol.sum_tags import has_sum_tags
from .description import Description, pins_in

if TYPE_CHECKING:
    from .statistics.analyses import Analyses
    from .training.course import Course


class AgreedStudy:
    """It has `analyses`, a `course` of training, or both. `fixes_seeds` is as in `Course`.

    Raises:
        UsageError: the terms hold no study, or one that is not valid under their options.
    """

    def __init__(self, terms: Terms, *, fixes_seeds: bool = False) -> None:
        pins = pins_in(terms)
        with decoding("the study in the terms", UsageError):
            self.description = Description.parse(pins["file"])
        self.terms, self.analyses = terms, analyses_in(self.description)
        self.course: Course | None = None
        if self.description.trains:
            from .training import course

            self.course = course.Course(terms, fixes_seeds=fixes_seeds)
        if self.analyses is not None and not (has_sum_tags(terms) and len(terms.nodes) >= 3):
            raise UsageError(
                "statistics need three sites or more, and exact sums that they can check, which "
                "the scheme lattice does not give"
            )

    @property
    def plan_file(self) -> str | None:
        """As the study names it, if it has a plan of its own."""
        plan = self.course and self.course.training.plan
        return plan[0] if plan else None

    def check_plan(self, source: bytes | None, place: object) -> None:
        if self.course is not None:
            self.course.check_plan(source, place)


def analyses_in(description: Description) -> "Analyses | None":
    if "analyses" not in description.values:
        return None
    from .statistics.analyses import Analyses

    return Analyses(description)
