"""A study's training in plain words, for whoever must accept it, and for the report."""

import json
from dataclasses import asdict
from typing import Any

from ...training import TrainingArgs
from ...training._api import POOLED_AUC
from .course import Course


def training_in_words(course: Course) -> list[str]:
    training = course.training
    lines = [
        f"model: {_model(course)}",
        f"rounds of training: {training.rounds}, each of {_round(course)}",
        f"next model: {_strategy(course)}",
        f"scores: {_scores(course)}",
        f"noise: {_noise(course)}",
        f"retries: a site repeats a round at most {training.retries} times",
        f"the server learns, for the sites together: {_revealed(course)}",
    ]
    if course.calibrates:
        lines.append(
            "calibration: after the last round, the server learns how many held-out rows get each "
            "chance, and how many have each class in up to ten bins of at least "
            f"{course.description.min_cell} rows, for the sites together"
        )
    if not training.check_model:
        lines.append(
            "caution: the study has check_model = false, so a site trains on any model that the "
            "server sends"
        )
        if training.noise is None:
            lines[-1] += ". Without noise, a crafted one can capture a patient's record"
    return lines


def _model(course: Course) -> str:
    training = course.training
    if training.plan is None:
        model = "a linear one" if training.noise else "a linear one, beside one hidden layer"
    else:
        model = f"{training.plan[1]} in {training.plan[0]}, whose SHA-256 is {course.plan_sha256}"
    if training.model_args:
        model += f", with {json.dumps(training.model_args)}"
    if training.label is not None:
        model += f"; it predicts {training.label} from the other columns"
    return f"{model}; it starts from the seed {training.seed}"


def _round(course: Course) -> str:
    training, args = course.training, course.training.args
    if training.noise is not None and training.is_joint:
        rate = training.noise.sample_rate
        parts = [f"one step on a secret {100 * rate:g}% of the rows" if rate < 1 else "one step"]
    else:
        parts = _steps(args)
    if args.learning_rate is not None:
        parts.append(f"at a learning rate of {args.learning_rate:g}")
    if training.rate_decay != 1:
        parts.append(f"which is multiplied by {training.rate_decay:g} after each round")
    if training.bits is not None:
        parts.append(f"sent in {training.bits} bits a value")
    return ", ".join(parts)


def _steps(args: TrainingArgs) -> list[str]:
    if args.num_updates is not None:
        parts = [f"{args.num_updates} steps"]
    elif args.epochs in (None, 1):
        parts = ["one pass over the rows"]
    else:
        parts = [f"{args.epochs:g} passes over the rows"]
    if args.batch_size is not None:
        parts.append(f"in batches of {args.batch_size}")
    if args.batch_maxnum is not None:
        parts.append(f"with at most {args.batch_maxnum} batches a pass")
    if args.fedprox_mu:
        parts.append(f"with FedProx at {args.fedprox_mu:g}")
    return parts


def _strategy(course: Course) -> str:
    training = course.training
    strategy: Any = training.strategy
    options = ", ".join(f"{name}={value}" for name, value in asdict(strategy).items())
    by = f"by {training.strategy_name} ({options})" if options else f"by {training.strategy_name}"
    return f"{by}, which each site works out itself" if training.check_model else by


def _scores(course: Course) -> str:
    args = course.training.args
    if course.training.noise is not None:
        return "none, as they would have no noise"
    rows = f"the {100 * args.validation_ratio:g}% of its rows that a site holds out"
    if course.training.plan is not None:
        rows += ", or on the plan's own held-out rows"
    return f"{', '.join(args.metrics)}, after each round, on {rows}"


def _noise(course: Course) -> str:
    training, noise = course.training, course.training.noise
    if noise is None:
        return "none, so the models may reveal something about a patient"
    worst = noise.epsilon_after(course.multiplier, training.rounds * (training.retries + 1))
    return (
        f"epsilon {noise.epsilon:g} at delta {noise.delta:g} for one {noise.unit}, whose part is "
        f"clipped to {noise.clip_norm:g}. If the server used every retry it would be {worst:.3g}, "
        "unless a site's budget stopped it"
    )


def _revealed(course: Course) -> str:
    training, sums = course.training, course.rules()["sums"]
    if training.noise is not None:
        rows = ". It also learns each site's own number of rows" if training.is_joint else ""
        return f"each round's mean change, with its noise{rows}"
    revealed = ["each round's mean model", "the number of rows", "the loss", "the scores"]
    if course.preparations:
        revealed.insert(0, "each column's counts, mean and deviation")
    revealed += [f"the sums of {name}" for name in sums if name != POOLED_AUC]
    if POOLED_AUC in sums:
        revealed.append("each held-out row's score and label, but not whose they are")
    return ", ".join(revealed)
