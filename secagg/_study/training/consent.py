"""What a site checks before it accepts a study, and what it stores when it does."""

from pathlib import Path

from ..._base.errors import PeerError, UsageError
from ..._node.disclosure import UpdateLeaves
from ..._node.site_folder import SiteFolder
from ..._tables.reader import FileOptions
from ..data_digest import digest_data
from ..record import Consent, StudyRecord
from .course import Course
from .plan_source import plan_class
from .rows import extract_for


class Acceptance:
    """Checks the site's data and plan against the study. Nothing is run or stored until `accept`.

    Attributes:
        findings: what the operator should see of the data, a line each. It stays at the site.
        notes: what was skipped or guessed in reading the file.
        replaces_data: whether the site has accepted these terms before, with other data.

    Raises:
        UsageError: the data, the plan or the site's budget do not fit the study.
    """

    def __init__(
        self,
        site: SiteFolder,
        course: Course,
        data: Path | None,
        file_options: FileOptions,
        plan: bytes | None,
    ) -> None:
        self._site, self._course, self._options, self._plan = site, course, file_options, plan
        site.check_acceptable(course.terms)
        earlier = StudyRecord(site.state, course.terms.fingerprint).consent()
        _check_noise(site, course, is_new=earlier is None)
        self._data = None if data is None else data.absolute()
        # Before the rows are read, so that a change in between stops the site.
        self._digest = None if data is None else digest_data(data)
        self.replaces_data = False
        if earlier is not None and earlier.digest is not None and self._digest is not None:
            # Another sheet of the same file is other data too.
            before = earlier.digest.sha256, earlier.file_options
            self.replaces_data = before != (self._digest.sha256, file_options)
        self.notes: list[str] = []
        self.findings = [] if data is None else self._look_at(data)

    def accept(self) -> SiteFolder:
        """This runs the plan's file. The caller has compared it with the terms."""
        course = self._course
        with plan_class(course.training, self._plan) as kind:
            built = course.build(kind)
        model = built.first_model
        roles = {"frozen": model.frozen, "buffers": model.buffers, "tied": model.tied}
        consent = Consent(
            data=None if self._data is None else str(self._data),
            digest=self._digest,
            file_options=self._options,
            roles=roles | {"trainable": built.trainable},
        )
        self._site.runs.prepare()
        record = StudyRecord(self._site.state, course.terms.fingerprint)
        with record.locked():
            record.keep_consent(consent, self._plan)
        return self._site.accept(course.terms, **course.rules())

    def _look_at(self, data: Path) -> list[str]:
        assert self._digest is not None
        course, found = self._course, [f"SHA-256: {self._digest.sha256}"]
        if self._site.state.resolve().is_relative_to(data.resolve()):
            raise UsageError(
                f"{data} holds the site's state, which changes; give the data a folder"
            )
        if self.replaces_data:
            found.append(
                "caution: this site has accepted these terms with other data. A sum over the new "
                "less a sum over the old can show the patients who were added or changed"
            )
        if course.features is None:
            return found
        extract = extract_for(course, data, self._options)
        rows, noise = len(extract.columns[course.features.label.name].values), course.training.noise
        if noise is not None and course.training.is_joint and rows > noise.max_rows:
            raise UsageError(f"{data} has {rows:,} rows; the study's noise needs a higher max_rows")
        self.notes = extract.notes + course.features.check_spreads(extract, by_sums=noise is None)
        return [*found, f"rows: {rows:,}", *extract.in_words()]


def _check_noise(site: SiteFolder, course: Course, *, is_new: bool) -> None:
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
