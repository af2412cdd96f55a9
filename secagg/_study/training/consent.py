"""What a site checks of a study's training before it accepts that."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._base.errors import PeerError, UsageError
from ..._node.disclosure import UpdateLeaves
from ..._node.site_folder import SiteFolder
from ..tables.extract import Extract, labelled_rows
from .course import Course
from .plan_source import plan_class


def roles_in_model(course: Course, plan: bytes | None) -> dict[str, Any]:
    """For the site's `Consent`. This runs the plan's file."""
    with plan_class(course.training, plan) as kind:
        built = course.build(kind)
    model = built.first_model
    roles = {"frozen": model.frozen, "buffers": model.buffers, "tied": model.tied}
    return roles | {"trainable": built.trainable}


def checked_rows(course: Course, extract: Extract, source: Path) -> Extract:
    """Those that the site would train on, with any further notes."""
    assert course.features is not None
    extract = labelled_rows(extract, course.features.label.name, source)
    noise = course.training.noise
    if noise is not None and course.training.is_joint and extract.count > noise.max_rows:
        raise UsageError(
            f"{source} has {extract.count:,} rows; the study's noise needs a higher max_rows"
        )
    notes = course.features.check_spreads(extract, by_sums=noise is None)
    return replace(extract, notes=extract.notes + notes)


def check_noise(site: SiteFolder, course: Course, *, is_new: bool) -> None:
    noise = course.training.noise
    if noise is None:
        if site.config.disclosure.update is UpdateLeaves.WITH_NOISE:
            raise UsageError(
                "this site has a privacy budget, and so joins no study without noise; have "
                "noise = { epsilon = ... } added under [training]"
            )
        return
    if not noise.epsilon_after(course.multiplier, course.training.rounds) <= noise.epsilon:
        raise UsageError("the noise in these terms is too little for the epsilon that they state")
    if is_new:  # Otherwise the ledger may hold a part of this study already.
        try:
            site.check_cost(noise.cost(course.multiplier, course.training.rounds))
        except PeerError as error:
            raise UsageError(f"this site cannot pay for the whole study: {error}") from None
