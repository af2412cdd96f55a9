"""The facts and figures that a study on tables reports."""

from collections.abc import Sequence
from typing import Any

from .._base.errors import UsageError
from .._node.accounting import epsilon_of
from .._study.tables.plans import SiteRows, takes_table_rows
from .._study.tables.predictor import Predictor
from .._tables.cells import quoted
from .._tables.preprocessing import Preprocessing
from .._tables.records import Records
from .._tables.roles import Roles
from .._tables.scores import Figures, Scored, class_figures, number_figures
from .._tables.sums import ExactSums, NoisySums
from ..federation import ExperimentResult
from ..training import TrainingPlan
from .settings import OnNote, TableSettings, node_name

_DOUBTFUL_NOISE = 0.03


def pooled_figures(
    model: TrainingPlan,
    data: Sequence[SiteRows],
    preprocessing: Preprocessing,
    sums: ExactSums | NoisySums,
    note: OnNote,
) -> Figures:
    """The figures over all held-out rows, and as `<name>_noise` the deviation of any noise."""
    if not takes_table_rows(model):
        note("the plan has its own held-out rows or layers, so it gets no pooled figures")
        return {}
    try:
        predictor = Predictor(model, preprocessing, note)
    except UsageError as error:
        note(f"no pooled figures: {error}")
        return {}
    sites = []
    for rows in data:
        features, labels = rows.held_out.tensors
        sites.append(Scored(predictor(features.numpy()), labels.numpy().ravel()))
    if preprocessing.classes:
        figures, noise = class_figures(sites, sums, predictor.made_up)
    else:
        figures, noise = number_figures(sites, sums, preprocessing.label_scale)
    if max(noise.get("auc") or 0, noise.get("accuracy") or 0) > _DOUBTFUL_NOISE:
        note("the held-out rows are few for this --epsilon: read each figure with its noise")
    return figures | {f"{name}_noise": each for name, each in noise.items() if each is not None}


def note_weak_figures(figures: Figures, note: OnNote) -> None:
    accuracy, baseline = figures.get("accuracy"), figures.get("baseline_accuracy")
    if accuracy is not None and baseline is not None and accuracy <= baseline + 1e-9:
        note("always naming the commonest class is as accurate as this model; judge it by auc")
    if "auc" in figures and figures["auc"] is None:
        note("too few held-out rows are outside the commonest class to give an auc")
    mae, baseline = figures.get("mae"), figures.get("baseline_mae")
    if mae is not None and baseline is not None and mae >= baseline:
        note("always giving the label's mean is as close as this model")


def about_rows(
    records: Records, data: Sequence[SiteRows], preprocessing: Preprocessing
) -> dict[str, Any]:
    sites = {}
    for number, (name, rows) in enumerate(zip(records.site_names, data, strict=True)):
        counts = {"training_rows": len(rows), "held_out_rows": len(rows.held_out)}
        sites[node_name(number)] = {"name": name, **counts}
    facts = {
        "sites": sites,
        "rows": len(records.labels),
        "dropped_rows": records.dropped_rows,
        "dropped_rows_by_site": records.dropped_by_site,
        "columns": [each.column for each in records.inputs],
        "features": preprocessing.described(),
        "task": "classification" if records.classes else "regression",
    }
    if records.classes:
        facts["classes"] = records.classes
    return facts


def about_training(settings: TableSettings, result: ExperimentResult) -> dict[str, Any]:
    facts: dict[str, Any] = {"strategy": settings.strategy, "scheme": settings.scheme}
    if settings.bits:
        facts["bits"] = settings.bits
    facts["rounds"] = int(result.table.index[-1])
    return facts


def about_privacy(
    spent: Sequence[ExactSums | NoisySums], roles: Roles, settings: TableSettings, note: OnNote
) -> dict[str, float]:
    """Each of `spent` is over other rows, so the run's epsilon is the largest of theirs."""
    if not settings.is_private:
        return {}
    note(
        "epsilon covers the result and --out, but not these notes; the columns, their categories, "
        "the classes and each site's number of rows count as public"
    )
    if roles.group is not None:
        note(f"epsilon is for one row; a {quoted(roles.group)} with several is less protected")
    delta = settings.delta_or_default
    epsilon = max(epsilon_of(sums.costs, delta) for sums in spent if isinstance(sums, NoisySums))
    return {"epsilon": epsilon, "delta": delta}
