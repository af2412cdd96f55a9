"""The report: one page that needs no other file, and runs no script.

The template escapes every text, and each figure is an image of its own. So nothing that a user
wrote can become markup.
"""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from ..result import RunOutcome
from .sections import Section, analysis_section, calibration_section, training_section


def page(outcome: RunOutcome, *, is_rehearsal: bool) -> str:
    study, findings = outcome.study, outcome.findings
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        description=study.description,
        is_rehearsal=is_rehearsal,
        sites=[node.name for node in study.terms.nodes],
        flow=findings and findings.flow,
        needed=[column.name for column in study.analyses.needed] if study.analyses else [],
        sections=_sections(outcome),
        analyses=study.analyses.by_name if study.analyses else {},
        training=_training_in_words(outcome),
        scheme=study.terms.scheme,
        fingerprint=study.terms.fingerprint,
    )


def _sections(outcome: RunOutcome) -> list[Section]:
    study, findings, sections = outcome.study, outcome.findings, []
    if study.analyses is not None and findings is not None:
        for name, analysis in study.analyses.by_name.items():
            if name in findings.failures:
                sections.append(Section(name, f"It has no result: {findings.failures[name]}."))
            else:
                table = findings.tables[name]
                section = analysis_section(name, analysis, table, study.description.min_cell)
                sections.append(section._replace(cautions=table.attrs.get("cautions", ())))
    if outcome.training is not None:
        sections.append(training_section(outcome.training))
    if outcome.calibration is not None:
        sections.append(calibration_section(outcome.calibration, study.description.min_cell))
    elif outcome.why_no_calibration:
        sections.append(Section("Calibration", f"There is none: {outcome.why_no_calibration}."))
    return sections


def _training_in_words(outcome: RunOutcome) -> list[str]:
    if outcome.study.course is None or outcome.training is None:
        return []
    from ..training.words import training_in_words

    return training_in_words(outcome.study.course)
