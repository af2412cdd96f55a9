"""A study's options, and its loop over rounds, wherever its sites are."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import Noise
from .._base.checks import instance, real, text, whole
from .._base.errors import UsageError
from .._base.files import PathLike, as_path
from ..training import JointPrivacy, MetricsStream, TrainingArgs, TrainingPlan
from ..training._api import as_json_object, build_plan, derive_seed, seeded
from ._checkpoint import Checkpoint
from ._clock import WEEK, NodeProfile, random_profile
from ._history import RunHistory
from ._hyperparameters import Schedule
from ._network import Network
from ._policy import PLAIN, Policy
from ._remote import RemoteSites
from ._result import COLUMNS, EPSILON, ExperimentResult, build_result
from ._run import Recipe, Run
from ._scoring import Scorer
from ._selection import Everyone, Selection
from ._settings import described
from ._simulation import SimulatedNetwork, Simulation
from ._strategies import STRATEGIES, Strategy

log = logging.getLogger("secagg.federation")

DEFAULT_ARGS = TrainingArgs(validation_ratio=0.2)


class Experiment:
    """Trains `plan` across sites. docs/experiments.md describes the options.

    `data` maps each site's name to its data, for a run in this process, or is a `RemoteSites`.
    """

    def __init__(
        self,
        plan: type[TrainingPlan],
        data: Mapping[str, Any] | RemoteSites,
        *,
        model_args: Mapping[str, Any] | None = None,
        args: TrainingArgs = DEFAULT_ARGS,
        strategy: Strategy | str = "fedavg",
        selection: Selection | None = None,
        hyperparameters: Schedule | None = None,
        scheme: str = "lom",
        threshold: float | None = None,
        min_nodes: int = 3,
        colluders: int = 0,
        groups: Iterable[Iterable[str]] | None = None,
        bits: int | None = None,
        noise: Noise | None = None,
        dropout: float = 0.0,
        profiles: Mapping[str, NodeProfile] | None = None,
        budget: float = WEEK,
        maximize: bool | None = None,
        history_rounds: int | None = 3,
        seed: int = 0,
        out: PathLike | None = None,
        metrics: MetricsStream | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not (isinstance(plan, type) and issubclass(plan, TrainingPlan)):
            raise UsageError("plan must be a subclass of TrainingPlan, not an instance")
        instance("args", args, TrainingArgs)
        self._private = noise is not None or args.privacy is not None
        taken = (*COLUMNS, *[EPSILON] * self._private)
        if not args.metrics or set(args.metrics) & set(taken):
            raise UsageError(f"args.metrics needs a metric, and none of {', '.join(taken)}")
        self._plan, seed = plan, whole("seed", seed)
        self._dropout = real("dropout", dropout, 0, 1)
        instance("profiles", profiles or {}, Mapping)
        self._profiles = dict(profiles or {})
        self._sites = self._checked_sites(data, scheme, seed, metrics, device)
        nodes = self._sites.names
        self._policy = Policy.checked(nodes, scheme, threshold, min_nodes, colluders, groups)
        if dropout and threshold is None:
            raise UsageError("rounds with dropouts need a threshold, such as threshold=2/3")
        _check_uploads(bits, noise, args, scheme)
        self._recipe = Recipe(
            nodes=nodes,
            model_args=as_json_object({} if model_args is None else model_args),
            args=replace(
                args,
                seed=seed if args.seed is None else args.seed,
                validate_global=False,  # Every node scores each new model in a request of its own.
                validate_local=False,
            ),
            strategy=_function("strategy", _by_name(strategy)),
            selection=Everyone() if selection is None else _function("selection", selection),
            hyperparameters=hyperparameters and _function("hyperparameters", hyperparameters),
            policy=self._policy,
            bits=None if scheme == PLAIN else bits,
            noise=noise,
            budget=real("budget", budget, above=True),
            seed=seed,
        )
        if maximize is not None:
            instance("maximize", maximize, bool)
        self._maximize = maximize
        self._history_rounds = (
            None if history_rounds is None else whole("history_rounds", history_rounds, 1)
        )
        self._out = None if out is None else as_path(out)

    def run(self, rounds: int, *, resume: bool = False, progress: bool = True) -> ExperimentResult:
        """Run until `rounds` are done in all, or the time budget is spent."""
        rounds, recipe = whole("rounds", rounds), self._recipe
        if resume and self._out is None:
            raise UsageError("resume needs the run's folder, as out=")
        with seeded(derive_seed(recipe.seed, "model")):
            plan = build_plan(self._plan, recipe.model_args)
        scorer = Scorer(plan, recipe.args.metrics[0], self._maximize, private=self._private)
        state = Checkpoint(
            self._settings(plan, scorer.maximize),
            RunHistory(self._history_rounds),
            plan.shared_parameters(),
        )
        if self._out is not None:
            state.restore(self._out, resume=resume)
        with (
            self._network() as network,
            tqdm(
                total=rounds,
                initial=min(rounds, max(0, len(state.rows) - 1)),
                unit="round",
                disable=None if progress else True,
            ) as bar,
        ):
            run, first = Run(recipe, plan, scorer, state, network), len(state.rows)
            if first <= rounds and isinstance(self._sites, RemoteSites):
                network.connect(first, run.rehearse(max(first, 1)))
            for number in range(first, rounds + 1):
                if not run.step(number):
                    log.info("round %d would end after the time budget; stopping", number)
                    break
                if self._out is not None:
                    state.save(self._out)
                score = state.rows[-1].get(scorer.metric, math.nan)
                bar.set_postfix_str(f"{scorer.metric} {score:.4g}", refresh=False)
                bar.update(min(number, 1))
        metrics = tuple(recipe.args.metrics)
        return build_result(
            state, metrics, recipe.budget, maximize=scorer.maximize, private=self._private
        )

    def _checked_sites(
        self,
        data: object,
        scheme: str,
        seed: int,
        metrics: MetricsStream | None,
        device: torch.device | str,
    ) -> RemoteSites | Simulation:
        if isinstance(data, RemoteSites):
            if self._dropout or self._profiles:
                raise UsageError("remote sites have real times; leave dropout and profiles out")
            if metrics is not None or str(device) != "cpu":
                raise UsageError("each remote site has its own metrics and device: see StudySite")
            if scheme == PLAIN:
                raise UsageError("remote sites send nothing in the clear; choose another scheme")
            return data
        if not isinstance(data, Mapping):
            raise UsageError("data must map each site's name to its data, or be a RemoteSites")
        if metrics is not None:
            instance("metrics", metrics, MetricsStream)
        names = sorted(text("a node's name", name) for name in data)
        for name, profile in self._profiles.items():
            if name not in names:
                raise UsageError(f"profiles names {name!r}, which is not a node")
            instance("a profile", profile, NodeProfile)
        return Simulation(
            plan=self._plan,
            data={name: data[name] for name in names},
            profiles={name: random_profile(seed, name) for name in names} | self._profiles,
            dropout=self._dropout,
            seed=seed,
            metrics=metrics,
            device=device,
        )

    def _network(self) -> AbstractContextManager[Network]:
        if isinstance(self._sites, RemoteSites):
            return nullcontext(Network(self._sites, self._policy))
        return SimulatedNetwork(self._sites, self._policy, self._out and self._out / "nodes")

    def _settings(self, plan: TrainingPlan, maximize: bool) -> dict[str, str]:
        recipe, policy, args = self._recipe, self._policy, self._recipe.args
        return described(
            {
                "strategy": recipe.strategy,
                "selection": recipe.selection,
                "hyperparameters": recipe.hyperparameters,
                "plan": self._plan,
                "model": {n: [str(t.dtype), *t.shape] for n, t in plan.shared_parameters().items()},
                "nodes": recipe.nodes,
                "remote": isinstance(self._sites, RemoteSites),
                "model_args": recipe.model_args,
                "args": replace(args, seed=None if args.seed == recipe.seed else args.seed),
                "seed": recipe.seed,
                "scheme": policy.scheme,
                "threshold": policy.threshold,
                "min_nodes": policy.min_nodes,
                "colluders": policy.colluders,
                "groups": policy.groups,
                "bits": recipe.bits,
                "noise": recipe.noise,
                "dropout": self._dropout,
                "profiles": self._profiles,
                "maximize": maximize,
            }
        )


def _by_name(strategy: Strategy | str) -> Strategy:
    if not isinstance(strategy, str):
        return strategy
    if strategy.lower() not in STRATEGIES:
        raise UsageError(f"strategy must be a function, or one of {', '.join(STRATEGIES)}")
    return STRATEGIES[strategy.lower()]()


def _function(name: str, function: Any) -> Any:
    if isinstance(function, type) or not callable(function):
        raise UsageError(f"{name} must be a function, or an instance such as FedAvg()")
    return function


def _check_uploads(bits: object, noise: object, args: TrainingArgs, scheme: str) -> None:
    if bits not in (None, 8, 16, 32):
        raise UsageError("bits must be 8, 16 or 32")
    if noise is not None:
        instance("noise", noise, Noise)
    if noise is not None or isinstance(args.privacy, JointPrivacy):
        if bits is not None:
            raise UsageError("rounds with noise inside the sum are never sized; leave bits out")
        if scheme == PLAIN:
            raise UsageError("noise inside the sum needs a secure scheme, and not 'plain'")
