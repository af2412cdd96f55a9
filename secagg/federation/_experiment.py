"""A whole federation in one process."""

import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import torch
from tqdm.auto import tqdm

from .._base.checks import fraction, instance, real, text, whole
from .._base.errors import DropoutError, RangeError, UsageError
from .._base.files import PathLike, as_path
from .._protocol.session import SCHEMES as SECURE_SCHEMES
from ..training import MetricsStream, TrainingArgs, TrainingPlan, TrainingRequest
from ..training._container import detached
from ..training._messages import as_json_object
from ..training._plan import build_plan, first_names, shared_trainable
from ..training._seeds import derive_seed, seeded
from ..training._tensors import layout_mismatch, tensors
from ..training._validation import REGRESSION_METRICS
from ._checkpoint import Checkpoint
from ._clock import WEEK, NodeProfile, random_profile
from ._context import RoundContext
from ._history import History
from ._hyperparameters import Schedule, scheduled
from ._network import PLAIN, Network
from ._result import COLUMNS, ExperimentResult, build_result
from ._round import Round
from ._selection import Everyone, Selection, select
from ._strategies import STRATEGIES, Strategy

log = logging.getLogger("secagg.federation")

SCHEMES = (*SECURE_SCHEMES, PLAIN)
DEFAULT_ARGS = TrainingArgs(validation_ratio=0.2)


class Experiment:
    """Trains `plan` on one node per item of `data`. docs/experiments.md describes the options."""

    def __init__(
        self,
        plan: type[TrainingPlan],
        data: Mapping[str, Any],
        *,
        model_args: Mapping[str, Any] | None = None,
        args: TrainingArgs = DEFAULT_ARGS,
        strategy: Strategy | str = "fedavg",
        selection: Selection | None = None,
        hyperparameters: Schedule | None = None,
        scheme: str = "lom",
        threshold: float | None = None,
        min_nodes: int = 3,
        dropout: float = 0.0,
        profiles: Mapping[str, NodeProfile] | None = None,
        budget: float = WEEK,
        maximize: bool | None = None,
        history_rounds: int = 3,
        seed: int = 0,
        out: PathLike | None = None,
        metrics: MetricsStream | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not (isinstance(plan, type) and issubclass(plan, TrainingPlan)):
            raise UsageError("plan must be a subclass of TrainingPlan, not an instance")
        instance("data", data, Mapping)
        instance("args", args, TrainingArgs)
        if metrics is not None:
            instance("metrics", metrics, MetricsStream)
        if scheme not in SCHEMES:
            raise UsageError(f"scheme must be one of {', '.join(SCHEMES)}")
        if isinstance(strategy, str) and strategy.lower() not in STRATEGIES:
            raise UsageError(f"strategy must be a function, or one of {', '.join(STRATEGIES)}")
        if not args.metrics or set(args.metrics) & set(COLUMNS):
            raise UsageError(f"args.metrics needs a metric, and none of {', '.join(COLUMNS)}")
        self._plan, self._metrics, self._device = plan, metrics, device
        self._data = {name: data[name] for name in sorted(text("a node's name", n) for n in data)}
        self._model_args = as_json_object({} if model_args is None else model_args)
        self._seed = whole("seed", seed)
        self._args = replace(
            args,
            seed=self._seed if args.seed is None else args.seed,
            validate_global=False,  # Every node scores each new model in a request of its own.
            validate_local=False,
        )
        self._strategy = STRATEGIES[strategy.lower()]() if isinstance(strategy, str) else strategy
        self._selection = Everyone() if selection is None else selection
        self._hyperparameters = hyperparameters
        for name, function in self._functions().items():
            if function is not None and (isinstance(function, type) or not callable(function)):
                raise UsageError(f"{name} must be a function, or an instance such as FedAvg()")
        self._scheme = scheme
        self._threshold = None if threshold is None else real("threshold", threshold, 0.5, 1)
        self._min_nodes = whole("min_nodes", min_nodes, 2)
        if len(data) < self._min_nodes:
            raise UsageError(
                f"there are {len(data)} nodes and min_nodes is {min_nodes}; add nodes, or allow "
                "min_nodes=2, where each node can work out the other's update"
            )
        self._dropout = real("dropout", dropout, 0, 1)
        if dropout and threshold is None:
            raise UsageError("rounds with dropouts need a threshold, such as threshold=2/3")
        instance("profiles", profiles or {}, Mapping)
        self._own_profiles = dict(profiles or {})
        self._profiles = {name: random_profile(self._seed, name) for name in self._data}
        for name, profile in self._own_profiles.items():
            if name not in self._profiles:
                raise UsageError(f"profiles names {name!r}, which is not a node")
            instance("a profile", profile, NodeProfile)
            self._profiles[name] = profile
        self._budget = real("budget", budget, above=True)
        self._score = args.metrics[0]
        is_error = self._score in REGRESSION_METRICS or self._score.endswith("loss")
        self._maximize = not is_error if maximize is None else maximize
        instance("maximize", self._maximize, bool)
        self._history_rounds = whole("history_rounds", history_rounds, 1)
        self._out = None if out is None else as_path(out)

    def run(self, rounds: int, *, resume: bool = False, progress: bool = True) -> ExperimentResult:
        """Run until `rounds` are done in all, or the simulated budget is spent."""
        rounds = whole("rounds", rounds)
        if resume and self._out is None:
            raise UsageError("resume needs the run's folder, as out=")
        with seeded(derive_seed(self._seed, "model")):
            plan = build_plan(self._plan, self._model_args)
        self._trainable, self._first_names = tuple(shared_trainable(plan)), first_names(plan)
        run = Checkpoint(
            self._settings(plan), History(self._history_rounds), plan.shared_parameters()
        )
        if self._out is not None:
            run.restore(self._out, resume=resume)
        with (
            self._network() as network,
            tqdm(
                total=rounds,
                initial=min(rounds, max(0, len(run.rows) - 1)),
                unit="round",
                disable=None if progress else True,
            ) as bar,
        ):
            for number in range(len(run.rows), rounds + 1):
                # The user's functions may draw from the global generators, and must resume too.
                with seeded(derive_seed(self._seed, "steering", number)):
                    in_time = self._step(number, run, network)
                if not in_time:
                    log.info("round %d would end after the time budget; stopping", number)
                    break
                if self._out is not None:
                    run.save(self._out)
                score = run.rows[-1].get(self._score, math.nan)
                bar.set_postfix_str(f"{self._score} {score:.4g}", refresh=False)
                bar.update(min(number, 1))
        return build_result(run, tuple(self._args.metrics), self._budget)

    def _step(self, number: int, run: Checkpoint, network: Network) -> bool:
        """Do one round, and record it unless it overruns the budget. Round 0 only validates."""
        network.begin_round(number)
        start = time.perf_counter()
        run.history._begin(number)
        request = TrainingRequest(
            round=number,
            plan=self._plan.__name__,
            model_args=self._model_args,
            parameters=run.parameters,
            args=self._args,
        )
        row: dict[str, float] = {}
        parameters, state_ids = run.parameters, run.state_ids
        cohort: tuple[str, ...] = ()
        if number:
            round = self._open_round(request, run, network)
            try:
                parameters = self._checked(self._strategy(round), round, run)
            except DropoutError:
                log.info("round %d is lost: too few nodes replied", number)
            else:
                assert round._trained is not None
                state_ids, cohort = round._trained.state_ids, round.cohort
                if "train/loss" in round._trained.metrics:
                    row["train_loss"] = round._trained.metrics["train/loss"]
            run.strategy_state = tensors("round.state", round.state)
        row |= self._validate(replace(request, parameters=parameters), state_ids, network)
        row = {name: value for name, value in row.items() if not math.isnan(value)}

        parts = network.costs.seconds(self._profiles, self._seed, number)
        seconds = {node: sum(each.values()) for node, each in parts.items()}
        slowest = parts[max(seconds, key=seconds.__getitem__)]
        times = {f"{part}_time": each if number else 0.0 for part, each in slowest.items()}
        elapsed = sum(times.values()) + (run.rows[-1]["time"] if number else 0.0)
        if elapsed > self._budget:
            return False

        run.parameters, run.state_ids = parameters, state_ids
        cohort_seconds = {node: seconds[node] for node in cohort}
        run.seconds.update(cohort_seconds)
        self._remember(run, row, cohort_seconds)
        work = network.costs.work.values()
        run.rows.append(
            {
                **row,
                **times,
                "best": self._keep_best(run, number, row.get(self._score)),
                "nodes": len(cohort),
                "time": elapsed,
                "round_time": sum(times.values()),
                "download_bytes": sum(each.downloaded for each in work),
                "upload_bytes": sum(each.uploaded for each in work),
                "wall_seconds": time.perf_counter() - start,
                "aggregation_seconds": network.costs.aggregation_seconds,
            }
        )
        return True

    def _open_round(self, request: TrainingRequest, run: Checkpoint, network: Network) -> Round:
        nodes = tuple(self._data)
        context = RoundContext(request.round, nodes, run.history, dict(run.seconds), self._seed)
        cohort = select(self._selection, context, self._min_nodes)
        luck = context.rng("dropout", request.round).random(len(nodes))
        needed = math.floor(fraction("threshold", self._threshold or 0) * len(cohort)) + 1
        return Round(
            context,
            network,
            replace(request, args=scheduled(self._args, self._hyperparameters, context)),
            cohort=cohort,
            dropped=frozenset(
                n for n, draw in zip(nodes, luck, strict=True) if draw < self._dropout
            ),
            quorum=max(needed, self._min_nodes),
            trainable=self._trainable,
            state=run.strategy_state,
            state_ids=run.state_ids,
        )

    def _checked(self, model: object, round: Round, run: Checkpoint) -> dict[str, torch.Tensor]:
        if round._trained is None:
            raise UsageError("a strategy must call round.train()")
        given = tensors("a strategy's result", model)
        if mismatch := layout_mismatch(given, run.parameters):
            raise UsageError(f"the strategy's result does not fit the model: {mismatch}")
        if diverged := [name for name, each in given.items() if not each.isfinite().all()]:
            raise RangeError(f"the strategy's result holds NaN or infinity in {diverged[0]!r}")
        # A strategy steps a tied weight under its first name only; the others follow it.
        return detached({name: given[self._first_names[name]] for name in run.parameters})

    def _validate(
        self, request: TrainingRequest, state_ids: Mapping[str, str], network: Network
    ) -> dict[str, float]:
        result = network.run(replace(request, train=False), tuple(self._data), state_ids)
        scores = {name.removeprefix("global/"): value for name, value in result.metrics.items()}
        if not request.round and self._score not in scores:
            raise UsageError(
                f"no node can measure {self._score!r}; hold rows out with args.validation_ratio "
                "or the plan's validation_data, or put another metric first"
            )
        if not request.round and math.isnan(scores[self._score]):
            raise RangeError(
                f"the untrained model's {self._score!r} is NaN or too large to sum on some node; "
                "look for missing values in the data, or scale the targets down"
            )
        return scores

    def _keep_best(self, run: Checkpoint, number: int, score: float | None) -> float:
        best = run.rows[-1]["best"] if number else math.nan
        if score is None or (score <= best if self._maximize else score >= best):
            return best
        run.best_round, run.best_parameters = number, run.parameters
        return score

    def _remember(
        self, run: Checkpoint, metrics: Mapping[str, float], seconds: Mapping[str, float]
    ) -> None:
        for name, tensor in run.parameters.items():
            run.history.store(name, tensor, tags="model")
        for name, value in metrics.items():
            run.history.store(name, value, tags="metric")
        for node, value in seconds.items():
            run.history.store("seconds", value, origin=node, tags="time")

    def _network(self) -> Network:
        stream = self._metrics
        return Network(
            self._plan,
            self._data,
            states=self._out and self._out / "nodes",
            scheme=self._scheme,
            session_options={"threshold": self._threshold, "min_nodes": self._min_nodes},
            node_options=lambda name: {
                "device": self._device,
                "metrics": stream and stream.sender(name),
            },
        )

    def _functions(self) -> dict[str, object]:
        return {
            "strategy": self._strategy,
            "selection": self._selection,
            "hyperparameters": self._hyperparameters,
        }

    def _settings(self, plan: TrainingPlan) -> dict[str, str]:
        """What a resumed run must share with the first, in a form that is stable across runs."""
        settings = {
            **self._functions(),
            "plan": self._plan,
            "model": {n: [str(t.dtype), *t.shape] for n, t in plan.shared_parameters().items()},
            "nodes": list(self._data),
            "model_args": self._model_args,
            "args": replace(
                self._args, seed=None if self._args.seed == self._seed else self._args.seed
            ),
            "seed": self._seed,
            "scheme": self._scheme,
            "threshold": self._threshold,
            "min_nodes": self._min_nodes,
            "dropout": self._dropout,
            "profiles": self._own_profiles,
            "maximize": self._maximize,
        }
        return {n: json.dumps(v, sort_keys=True, default=_describe) for n, v in settings.items()}


def _describe(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, {k: v for k, v in asdict(value).items() if v is not None}]
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)
