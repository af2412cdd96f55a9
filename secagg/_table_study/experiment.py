"""One run on a study's records: split, standardise, train, score, and keep what it gave."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._base.errors import UsageError
from .._base.openssl import new_sha256
from .._node.accounting import noise_multiplier
from .._study.tables import run_folder
from .._study.tables.plans import SiteRows, TablePlan, model_args_for, site_rows, unscored
from .._study.training.settings import default_metric, strategy_for
from .._tables.columns import Booleans
from .._tables.records import Records
from .._tables.roles import Roles
from .._tables.scaling import fit_preprocessing
from .._tables.split import training_rows
from .._tables.sums import ExactSums, NoisySums
from ..federation import Experiment, ExperimentResult
from ..training import JointPrivacy, TrainingArgs, TrainingPlan
from . import report
from .plan_file import load_plan
from .settings import OnNote, TableSettings, node_name

_NO_TIME_LIMIT = 1e12  # simulated seconds; the default would cut a large table's run short
_MAX_GRAD_NORM = 1.0


def run_experiment(
    records: Records, roles: Roles, settings: TableSettings, note: OnNote
) -> dict[str, Any]:
    """Raises ResumeError if `settings.out` holds a run on other rows or with other settings."""
    if settings.out and not settings.resume:
        run_folder.check_unused(settings.out)
    plan: type[TrainingPlan] = TablePlan
    plan_source = b""
    if settings.plan:
        plan, plan_source = load_plan(settings.plan)

    is_training = training_rows(records, settings.held_out, settings.seed)
    sites = [records.sites == number for number in range(len(records.site_names))]
    # A row is either trained on or scored, so each of the two may spend all of its privacy.
    training_sums, scoring_sums = _new_sums(settings, sites), _new_sums(settings, sites)

    training_sites = [own & is_training for own in sites]
    preprocessing = fit_preprocessing(records, roles, training_sites, training_sums, note)
    if settings.plan:
        preprocessing = replace(preprocessing, plan=plan.__name__)
    data = [
        site_rows(records.features[own], records.labels[own], is_training[own], preprocessing)
        for own in sites
    ]

    model_args = model_args_for(preprocessing)
    if not settings.is_private:
        # A run resumes on the same rows and plan only. Under noise, even this digest says too much.
        model_args["digest"] = _digest(plan_source, records, is_training)
    result = _train(plan, data, model_args, training_sums, settings)

    model = plan(model_args)
    model.load_shared_parameters(result.parameters)
    figures = report.pooled_figures(model, data, preprocessing, scoring_sums, note)
    if not settings.is_private:  # the rounds of a private run have no scores
        result = run_folder.in_label_units(result, preprocessing.label_scale)
        best = {"best_round": result.best_round, f"best_{result.metric}": result.best_score}
        figures = best | figures | {result.metric: result.score}
    report.note_weak_figures(figures, note)

    if settings.out:
        run_folder.write_features(settings.out, preprocessing)
        if not settings.is_private:
            run_folder.write_scores(settings.out, result)
    return {
        **report.about_rows(records, data, preprocessing),
        **report.about_training(settings, result),
        **report.about_privacy([training_sums, scoring_sums], roles, settings, note),
        **figures,
    }


def _new_sums(settings: TableSettings, sites: Sequence[Booleans]) -> ExactSums | NoisySums:
    if settings.epsilon is None:
        return ExactSums(settings.min_nodes)
    delta = settings.delta_or_default
    multiplier = noise_multiplier(epsilon=settings.epsilon, delta=delta, rounds=1)
    max_rows = max(int(own.sum()) for own in sites)
    return NoisySums(multiplier, max_rows, settings.min_nodes)


def _digest(plan_source: bytes, records: Records, is_training: Booleans) -> str:
    digest = new_sha256(plan_source)
    for part in (records.features, records.labels, records.sites, is_training):
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _train(
    plan: type[TrainingPlan],
    data: Sequence[SiteRows],
    model_args: dict[str, Any],
    sums: ExactSums | NoisySums,
    settings: TableSettings,
) -> ExperimentResult:
    args = TrainingArgs(
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        metrics=[default_metric(has_classes=model_args["classes"] > 1)],
    )
    if isinstance(sums, NoisySums):
        privacy = JointPrivacy(
            noise_multiplier=sums.spend(sums.left, settings.rounds),
            max_grad_norm=_MAX_GRAD_NORM,
            max_rows=sums.max_rows,
            delta=settings.delta_or_default,
        )
        plan = unscored(plan)
        args = replace(args, privacy=privacy)
    else:
        args = replace(args, epochs=1 if settings.epochs is None else settings.epochs)
    experiment = Experiment(
        plan,
        {node_name(number): rows for number, rows in enumerate(data)},
        model_args=model_args,
        args=args,
        strategy=strategy_for(settings.strategy, {}, on_tables=True),
        budget=_NO_TIME_LIMIT,
        scheme=settings.scheme,
        bits=settings.bits,
        min_nodes=settings.min_nodes,
        seed=settings.seed,
        out=settings.out,
    )
    result = experiment.run(settings.rounds, resume=settings.resume)
    if not settings.is_private and not math.isfinite(result.score):
        raise UsageError("the model gives no usable outputs; try a smaller --learning-rate")
    return result
