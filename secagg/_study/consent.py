"""What a site checks before it accepts a study, and what it stores when it does."""

from pathlib import Path
from typing import Any

from .._base.checks import quoted
from .._base.errors import UsageError
from .._node.disclosure import UpdateLeaves
from .._node.site_folder import SiteFolder
from .._tables.reader import FileOptions
from .agreed import AgreedStudy
from .data_digest import digest_data
from .record import Consent, StudyRecord
from .tables.extract import read_extract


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
        study: AgreedStudy,
        data: Path | None,
        file_options: FileOptions,
        plan: bytes | None,
    ) -> None:
        self._site, self._study, self._options, self._plan = site, study, file_options, plan
        site.check_acceptable(study.terms)
        self._record = StudyRecord(site.state, study.terms.fingerprint)
        earlier = self._record.consent()
        if study.analyses is not None and site.config.disclosure.update is UpdateLeaves.WITH_NOISE:
            raise UsageError(
                "this site has a privacy budget, and so joins no study with analyses, which are "
                "exact; for those it needs a configuration without one"
            )
        if study.course is not None:
            from .training.consent import check_noise

            check_noise(site, study.course, is_new=earlier is None)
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
        roles: dict[str, Any] = {}
        rules: dict[str, Any] = {}
        if (course := self._study.course) is not None:
            from .training.consent import roles_in_model

            roles, rules = roles_in_model(course, self._plan), course.rules()
        consent = Consent(
            data=None if self._data is None else str(self._data),
            digest=self._digest,
            file_options=self._options,
            roles=roles,
        )
        self._site.runs.prepare()
        with self._record.locked():
            self._record.keep_consent(consent, self._plan)
        return self._site.accept(self._study.terms, **rules)

    def _look_at(self, data: Path) -> list[str]:
        assert self._digest is not None
        found = [f"SHA-256: {self._digest.sha256}"]
        if self._site.state.resolve().is_relative_to(data.resolve()):
            raise UsageError(
                f"{data} holds the site's state, which changes; give the data a folder"
            )
        if self.replaces_data:
            found.append(
                "caution: this site has accepted these terms with other data. A sum over the new "
                "less a sum over the old can show the patients who were added or changed"
            )
        return found + self._look_at_table(data) if self._study.description.columns else found

    def _look_at_table(self, data: Path) -> list[str]:
        analyses, course = self._study.analyses, self._study.course
        columns = self._study.description.columns if analyses is None else analyses.columns
        whole = extract = read_extract(data, columns, self._options)
        notes = []
        if analyses is not None:
            extract = analyses.kept(whole)
            if left_out := whole.count - extract.count:
                lacking = [c.name for c in analyses.needed if whole.columns[c.name].gaps.any()]
                notes.append(
                    f"{left_out:,} of {whole.count:,} rows have a gap in {quoted(lacking)}, and "
                    "are left out of the whole study"
                )
        if course is not None:
            from .training.consent import checked_rows

            extract = checked_rows(course, extract, data)
        self.notes = extract.notes + notes
        return [f"rows: {extract.count:,}", *(extract if extract.count else whole).in_words()]
