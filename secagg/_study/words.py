"""A study in plain words, for whoever must accept it. It covers all that a site computes."""

from typing import TYPE_CHECKING

from .agreed import AgreedStudy
from .description import MIN_CELL

if TYPE_CHECKING:
    from .statistics.analyses import Analyses


def study_in_words(study: AgreedStudy) -> list[str]:
    description = study.description
    lines = [f"study: {description.title}"]
    if description.summary:
        lines.append(f"  {description.summary}")
    if description.columns:
        lines.append("it reads these columns, and no others:")
        lines += [f"  {column.name}: {column.in_words()}" for column in description.columns]
    if study.analyses is not None:
        lines += _analyses(study.analyses, description.min_cell)
    if study.course is not None:
        from .training.words import training_in_words

        lines += training_in_words(study.course)
    if unbounded := [each.name for each in description.columns if not (each.levels or each.range)]:
        lines.append(
            f"caution: without a range, another unit goes unnoticed in {', '.join(unbounded)}"
        )
    if description.min_cell < MIN_CELL:
        lines.append(
            f"caution: min_cell is under the usual {MIN_CELL}, so a result may be of very few "
            "patients"
        )
    return lines


def _analyses(analyses: "Analyses", min_cell: int) -> list[str]:
    lines = []
    for name, analysis in analyses.by_name.items():
        lines.append(f"analysis {name}: {analysis.in_words()}")
        lines.append(f"  the server also sees, for the sites together: {analysis.reveals()}")
    if analyses.needed:
        needed = ", ".join(column.name for column in analyses.needed)
        lines.append(f"rows: only those that have all of {needed}")
    lines.append(
        f"min_cell: values leave a site only for cells with {min_cell} rows or more at all sites "
        "together, and every sum needs every site. There is no noise"
    )
    return lines
