"""`secagg train`: split, standardise, run the experiment and keep what it gave."""

import hashlib
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import noise_multiplier
from .._base.errors import RangeError, StorageError, UsageError
from .._base.files import write_file
from .._node.accounting import epsilon_of
from .._tables.cells import quoted
from .._tables.columns import Floats, Mask
from .._tables.moments import noisy_moments, secure_moments
from .._tables.recipe import FEATURES_FILE, Recipe
from .._tables.records import Records
from .._tables.scores import Figures, Scored, class_figures, number_figures
from .._tables.split import training_rows
from .._tables.sums import ExactSums, NoisySums
from ..federation import STRATEGIES, Experiment, ExperimentResult, ResumeError
from ..training import JointPrivacy, TrainingArgs, TrainingPlan
from .table_options import Notes
from .table_plans import (
    Predictor,
    SiteRows,
    TablePlan,
    load_plan,
    model_args,
    takes_table_rows,
    unscored,
)

_SCORES, _PLOT = "scores.csv", "scores.png"
_NO_TIME_LIMIT = 1e12  # simulated seconds; the default would cut a large table's run short
_ADAPTIVE_RATE = 0.1  # FedAdam's own suits deep networks and hundreds of rounds
_MAX_GRAD_NORM = 1.0
_NOISY_LIMIT = 4.0  # a noisy scale may be far too small, and one feature must not drown the rest
_DOUBTFUL_NOISE = 0.03
_OPTIONS = {"nodes": "its sites", "model": "its model", "maximize": "--task"}

Sums = ExactSums | NoisySums


def run_experiment(records: Records, arguments: Namespace, notes: Notes) -> dict[str, Any]:
    out = None if arguments.out is None else Path(arguments.out)
    for name in (FEATURES_FILE, _SCORES, _PLOT):
        if out and not arguments.resume and (out / name).exists():
            raise StorageError(f"{out / name} exists already; pass --resume, or another --out")
    plan, source = load_plan(arguments.plan) if arguments.plan else (TablePlan, b"")
    train = training_rows(records, arguments.held_out, arguments.seed)
    sites = [records.sites == number for number in range(len(records.site_names))]
    # A row is either trained on or scored, so each of the two may spend all of its privacy.
    fitting, scoring = (_sums(arguments, sites) for _ in range(2))
    recipe = _recipe(records, [own & train for own in sites], fitting, arguments, notes)
    recipe = replace(recipe, plan=plan.__name__ if arguments.plan else None)
    labels = records.labels
    if not records.classes:
        labels = (labels - recipe.label_mean) / recipe.label_scale
    data = [SiteRows(recipe.standardised(records.features[o]), labels[o], train[o]) for o in sites]

    # A run resumes on the same rows and plan only. Under noise, even their digest says too much.
    digest = {} if recipe.private else {"digest": _digest(source, records, train)}
    result = _fit(plan, data, model_args(recipe) | digest, fitting, arguments)
    model = plan(model_args(recipe) | digest)
    model.load_shared_parameters(result.parameters)
    figures = _figures(model, data, recipe, scoring, notes)
    if not recipe.private:
        result = _in_label_units(result, recipe.label_scale)
        best = {"best_round": result.best_round, f"best_{result.metric}": result.best_score}
        figures = best | figures | {result.metric: result.score}
    _judge(figures, notes)
    if out:
        write_file(out / FEATURES_FILE, recipe.to_json(), overwrite=True)
    if out and not recipe.private:
        write_file(out / _SCORES, result.table.to_csv().encode(), overwrite=True)
        result.plot(out / _PLOT, overwrite=True)
    return {
        **_about_rows(records, data, recipe),
        "strategy": arguments.strategy,
        "scheme": arguments.scheme,
        **({"bits": arguments.bits} if arguments.bits else {}),
        "rounds": int(result.table.index[-1]),
        **_about_privacy([fitting, scoring], arguments, notes),
        **figures,
    }


def explained(error: ResumeError, folder: str) -> UsageError:
    """The settings that differ, by the names that they have on the command line."""
    causes = []
    for name, (stored, given) in error.differences.items():
        if name == "model_args":
            causes.append("its rows, columns, split or plan")
        elif name == "args":
            then, now = stored[1], given[1]
            fields = sorted(key for key in {*then, *now} if then.get(key) != now.get(key))
            causes += [_option({"privacy": "epsilon", "metrics": "task"}.get(f, f)) for f in fields]
        else:
            causes.append(_OPTIONS.get(name) or _option(name))
    return UsageError(
        f"the run in {folder} differs in {'; '.join(dict.fromkeys(causes))}; "
        "resume it as it was, or choose another --out"
    )


def _option(name: str) -> str:
    return "--" + "-".join(name.split("_"))


def _sums(arguments: Namespace, sites: Sequence[Mask]) -> Sums:
    if arguments.epsilon is None:
        return ExactSums(arguments.min_nodes)
    multiplier = noise_multiplier(epsilon=arguments.epsilon, delta=arguments.delta, rounds=1)
    return NoisySums(multiplier, max(int(own.sum()) for own in sites), arguments.min_nodes)


def _recipe(
    records: Records, sites: Sequence[Mask], sums: Sums, arguments: Namespace, notes: Notes
) -> Recipe:
    """A label that is a number is standardised too, as one more column."""
    values, names = records.features, records.feature_names
    if not records.classes:
        values, names = np.column_stack([values, records.labels]), [*names, (arguments.label, None)]
    if isinstance(sums, NoisySums):
        mean, scale = _noisy_moments(values, names, sites, sums, notes)
    else:
        try:
            with np.errstate(over="ignore"):
                mean, scale = secure_moments([values[own] for own in sites], sums)
        except RangeError as error:
            column, _ = names[np.nan_to_num(np.abs(values)).max(0).argmax()]
            raise UsageError(
                f"the numbers in column {column!r} are too large to sum; rescale or --ignore it"
            ) from error
    count, private = records.features.shape[1], isinstance(sums, NoisySums)
    return Recipe(
        inputs=records.inputs,
        mean=mean[:count],
        scale=scale[:count],
        classes=records.classes,
        label_mean=0.0 if records.classes else float(mean[-1]),
        label_scale=1.0 if records.classes else float(scale[-1]),
        impute=arguments.missing == "impute",
        limit=_NOISY_LIMIT if private else None,
        private=private,
    )


def _noisy_moments(
    values: Floats,
    names: Sequence[tuple[str, str | None]],
    sites: Sequence[Mask],
    sums: NoisySums,
    notes: Notes,
) -> tuple[Floats, Floats]:
    """Categories are 0 or 1, so they are centred as if all were as common, and cost nothing."""
    columns = np.array([column for column, _ in names])
    _, which, sizes = np.unique(columns, return_inverse=True, return_counts=True)
    mean, scale = 1 / np.maximum(sizes[which], 2), np.full(len(names), 0.5)
    if (numeric := np.array([category is None for _, category in names])).any():
        rows = [values[np.ix_(own, numeric)] for own in sites]
        mean[numeric], scale[numeric], hidden = noisy_moments(rows, sums)
        if hidden.any():
            unknown = ", ".join(map(quoted, columns[numeric][hidden].tolist()))
            notes(
                f"the noise hides the size of {unknown}, so it was guessed; more rows, fewer "
                "columns or a larger --epsilon would show it"
            )
    return mean, scale


def _digest(source: bytes, records: Records, train: Mask) -> str:
    digest = hashlib.sha256(source)
    for part in (records.features, records.labels, records.sites, train):
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _fit(
    plan: type[TrainingPlan],
    data: Sequence[SiteRows],
    settings: dict[str, Any],
    sums: Sums,
    arguments: Namespace,
) -> ExperimentResult:
    args = TrainingArgs(
        batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        metrics=["mae" if settings["classes"] == 1 else "accuracy"],
    )
    if isinstance(sums, NoisySums):
        privacy = JointPrivacy(
            noise_multiplier=sums.spend(sums.left, arguments.rounds),
            max_grad_norm=_MAX_GRAD_NORM,
            max_rows=sums.max_rows,
            delta=arguments.delta,
        )
        plan, args = unscored(plan), replace(args, privacy=privacy)
    else:
        args = replace(args, epochs=1 if arguments.epochs is None else arguments.epochs)
    adaptive = arguments.strategy in ("fedadam", "fedyogi")
    experiment = Experiment(
        plan,
        {_node(number): rows for number, rows in enumerate(data)},
        model_args=settings,
        args=args,
        strategy=STRATEGIES[arguments.strategy](
            **{"learning_rate": _ADAPTIVE_RATE} if adaptive else {}
        ),
        budget=_NO_TIME_LIMIT,
        scheme=arguments.scheme,
        bits=arguments.bits,
        min_nodes=arguments.min_nodes,
        seed=arguments.seed,
        out=arguments.out,
    )
    result = experiment.run(arguments.rounds, resume=arguments.resume)
    if args.privacy is None and not math.isfinite(result.score):
        raise UsageError("the model gives no usable outputs; try a smaller --learning-rate")
    return result


def _node(number: int) -> str:
    """Nodes are numbered, so a site's name reaches no file name and no cell that we write."""
    return f"site{number + 1}"


def _figures(
    model: TrainingPlan, data: Sequence[SiteRows], recipe: Recipe, sums: Sums, notes: Notes
) -> Figures:
    if not takes_table_rows(model):
        notes("the plan has its own held-out rows or layers, so it gets no pooled figures")
        return {}
    try:
        predictor = Predictor(model, recipe, notes)
    except UsageError as error:
        notes(f"no pooled figures: {error}")
        return {}
    held_out = [[each.numpy() for each in rows.held_out.tensors] for rows in data]
    sites = [Scored(predictor(features), labels.ravel()) for features, labels in held_out]
    if recipe.classes:
        figures, noise = class_figures(sites, sums, predictor.made_up)
    else:
        figures, noise = number_figures(sites, sums, recipe.label_scale)
    if max(noise.get("auc") or 0, noise.get("accuracy") or 0) > _DOUBTFUL_NOISE:
        notes("the held-out rows are few for this --epsilon: read each figure with its noise")
    return figures | {f"{name}_noise": each for name, each in noise.items() if each is not None}


def _judge(figures: Figures, notes: Notes) -> None:
    accuracy, baseline = figures.get("accuracy"), figures.get("baseline_accuracy")
    if accuracy is not None and baseline is not None and accuracy <= baseline + 1e-9:
        notes("always naming the commonest class is as accurate as this model; judge it by auc")
    if "auc" in figures and figures["auc"] is None:
        notes("too few held-out rows are outside the commonest class to give an auc")
    mae, baseline = figures.get("mae"), figures.get("baseline_mae")
    if mae is not None and baseline is not None and mae >= baseline:
        notes("always giving the label's mean is as close as this model")


def _in_label_units(result: ExperimentResult, scale: float) -> ExperimentResult:
    table = result.table.copy()
    table[[result.metric, "best"]] *= scale
    best = result.best_score * scale
    return replace(result, table=table, score=result.score * scale, best_score=best)


def _about_rows(records: Records, data: Sequence[SiteRows], recipe: Recipe) -> dict[str, Any]:
    sites = enumerate(zip(records.site_names, data, strict=True))
    return {
        "sites": {
            _node(n): {"name": name, "training_rows": len(own), "held_out_rows": len(own.held_out)}
            for n, (name, own) in sites
        },
        "rows": len(records.labels),
        "dropped_rows": records.dropped_rows,
        "dropped_rows_by_site": records.dropped_by_site,
        "columns": [each.column for each in records.inputs],
        "features": recipe.described(),
        "task": "classification" if records.classes else "regression",
        **({"classes": records.classes} if records.classes else {}),
    }


def _about_privacy(spent: Sequence[Sums], arguments: Namespace, notes: Notes) -> dict[str, float]:
    costs = [sums.costs for sums in spent if isinstance(sums, NoisySums)]
    if not costs:
        return {}
    notes(
        "epsilon covers the result and --out, but not these notes; the columns, their categories, "
        "the classes and each site's number of rows count as public"
    )
    if arguments.group is not None:
        notes(f"epsilon is for one row; a {quoted(arguments.group)} with several is less protected")
    epsilon = max(epsilon_of(each, arguments.delta) for each in costs)
    return {"epsilon": epsilon, "delta": arguments.delta}
