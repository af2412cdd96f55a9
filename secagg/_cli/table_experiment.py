"""`secagg train`: split, standardise, run the experiment and keep what it gave."""

import hashlib
import json
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import RangeError, StorageError, UsageError
from .._base.files import write_file
from .._tables.moments import Floats, secure_moments
from .._tables.records import Records
from ..federation import Experiment
from ..training import TrainingArgs
from .table_plans import SiteRows, TablePlan, load_plan

_FEATURES, _SCORES, _PLOT = "features.json", "scores.csv", "scores.png"


def run_experiment(records: Records, arguments: Namespace) -> dict[str, Any]:
    out = None if arguments.out is None else Path(arguments.out)
    for name in (_FEATURES, _SCORES, _PLOT):
        if out and not arguments.resume and (out / name).exists():
            raise StorageError(f"{out / name} exists already; pass --resume, or another --out")
    plan, source = load_plan(arguments.plan) if arguments.plan else (TablePlan, b"")
    # Nodes are numbered, so a site's name reaches no file name and no cell that we write.
    nodes = {f"site{n + 1}": records.sites == n for n in range(len(records.site_names))}
    train = _split(list(nodes.values()), arguments.held_out, arguments.seed)
    mean, scale = _moments(records, {node: own & train for node, own in nodes.items()}, arguments)
    features = (records.features - mean) / scale
    digest = hashlib.sha256(source)
    for part in (records.features, records.labels, records.sites, train):
        digest.update(part.tobytes())
    experiment = Experiment(
        plan,
        {n: SiteRows(features[own], records.labels[own], train[own]) for n, own in nodes.items()},
        model_args={
            "features": features.shape[1],
            "classes": len(records.classes),
            "digest": digest.hexdigest(),  # so that a run resumes on the same rows and plan only
        },
        strategy=arguments.strategy,
        scheme=arguments.scheme,
        min_nodes=arguments.min_nodes,
        seed=arguments.seed,
        out=out,
        args=TrainingArgs(
            epochs=arguments.epochs,
            batch_size=arguments.batch_size,
            learning_rate=arguments.learning_rate,
        ),
    )
    try:
        result = experiment.run(arguments.rounds, resume=arguments.resume)
    except UsageError as error:
        reworded = str(error).replace("differs in model_args", "differs in its rows, split or plan")
        raise UsageError(reworded) from error
    if not math.isfinite(result.score):
        raise UsageError("the model gives no usable outputs; try a smaller --learning-rate")

    described = [
        {"column": column, "category": category, "mean": float(centre), "scale": float(spread)}
        for (column, category), centre, spread in zip(
            records.feature_names, mean, scale, strict=True
        )
    ]
    if out:
        recipe = {"version": 1, "features": described, "classes": records.classes}
        write_file(out / _FEATURES, json.dumps(recipe, indent=1).encode(), overwrite=True)
        write_file(out / _SCORES, result.table.to_csv().encode(), overwrite=True)
        result.plot(out / _PLOT, overwrite=True)
    return {
        "sites": {
            node: {
                "name": name,
                "training_rows": int((own & train).sum()),
                "held_out_rows": int((own & ~train).sum()),
            }
            for name, (node, own) in zip(records.site_names, nodes.items(), strict=True)
        },
        "rows": len(train),
        "dropped_rows": records.dropped_rows,
        "notes": records.notes,
        "columns": list(dict.fromkeys(column for column, _ in records.feature_names)),
        "features": described,
        "classes": records.classes,
        "strategy": arguments.strategy,
        "scheme": arguments.scheme,
        "rounds": int(result.table.index[-1]),
        "best_round": result.best_round,
        "best_accuracy": result.best_score,
        "accuracy": result.score,
    }


def _split(sites: list[NDArray[np.bool_]], share: float, seed: int) -> NDArray[np.bool_]:
    """Mark the training rows. A site of two rows or more has at least one of each kind."""
    train = np.ones(len(sites[0]), bool)
    for number, own in enumerate(sites):
        rows = np.random.default_rng([seed, number]).permutation(np.flatnonzero(own))
        train[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = False
    if train.all():
        raise UsageError("each site has one row only, so none can be held out; is --site right?")
    return train


def _moments(
    records: Records, rows: dict[str, NDArray[np.bool_]], arguments: Namespace
) -> tuple[Floats, Floats]:
    try:
        return secure_moments(
            {node: records.features[own] for node, own in rows.items()},
            scheme="jl" if arguments.scheme == "jl" else "lom",
            min_nodes=arguments.min_nodes,
        )
    except RangeError as error:
        column, _ = records.feature_names[np.abs(records.features).max(0).argmax()]
        raise UsageError(
            f"the numbers in column {column!r} are too large to sum; rescale or --ignore it"
        ) from error
