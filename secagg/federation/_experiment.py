"""A study's options, and its loop over rounds, wherever its sites are."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from .._base.checks import instance, json_object, real, text, whole
from .._base.errors import UsageError
from .._base.files import PathLike, as_path
from .._link.remote import RemoteSites
from .._protocol.session import Terms
from .._torch.seeds import derive_seed
from .._values.noise import Noise
from ..training import JointPrivacy, MetricsStream, TrainingArgs, TrainingPlan
from ..training._api import ServerPlan
from ._checkpoint import Checkpoint
from ._clock import WEEK, NodeProfile, random_profile
from ._history import RunHistory
from ._hyperparameters import Schedule
from ._network import Network
from ._preflight import check_functions, check_metrics, validation_ratio
from ._result import COLUMNS, EPSILON, ExperimentResult, build_result
from ._run import RoundLoop, RunOptions
from ._scoring import Scorer
from ._selection import Everyone, Selection
from ._settings import described
from ._simulation import SimulatedNetwork, Simulation
from ._strategies import STRATEGIES, Strategy
from ._terms import PLAIN, terms_of

log = logging.getLogger("secagg.federation")

DEFAULT_ARGS = TrainingArgs(validation_ratio=0.2)


class Experiment:
    """Trains `plan` across sites. The manual's guide to studies describes the options.

    `data` maps each site's name to its data, for a run in this process, or is a `RemoteSites`.
    `terms` are the agreed terms or their file, and stand for the options from `scheme` to `groups`.
    Unless `args` sets a validation ratio, remote sites hold out the share that their rules have.
    `budget` is a limit on the run's time, in seconds, and has nothing to do with privacy.

    Raises:
        UsageError: an option is bad, or does not go with the others or with the sites.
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
        terms: PathLike | Terms | None = None,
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
        taken = (*COLUMNS, EPSILON) if self._private else COLUMNS
        if not args.metrics or set(args.metrics) & set(taken):
            raise UsageError(f"args.metrics needs a metric, and none of {', '.join(taken)}")
        self._plan, seed = plan, whole("seed", seed)
        self._dropout = real("dropout", dropout, 0, 1)
        instance("profiles", profiles or {}, Mapping)
        self._profiles = dict(profiles or {})
        self._sites = self._checked_sites(data, scheme, seed, metrics, device)
        nodes = self._sites.names
        agreed = terms_of(
            self._sites if isinstance(self._sites, RemoteSites) else nodes,
            terms,
            {
                "scheme": scheme,
                "threshold": threshold,
                "min_nodes": min_nodes,
                "colluders": colluders,
                "groups": groups,
            },
        )
        # A checkpoint holds these two as they were given.
        self._scheme = PLAIN if scheme == PLAIN else agreed.scheme
        self._threshold = agreed.threshold if threshold is None else float(threshold)
        self._has_default_ratio = args is DEFAULT_ARGS or not args.validation_ratio
        if dropout and agreed.threshold is None:
            raise UsageError("rounds with dropouts need a threshold, such as threshold=2/3")
        _check_uploads(bits, noise, args, scheme)
        self._options = RunOptions(
            nodes=nodes,
            model_args=json_object("model_args", {} if model_args is None else model_args),
            args=replace(
                args,
                seed=seed if args.seed is None else args.seed,
                validate_global=False,  # Every node scores each new model in a request of its own.
                validate_local=False,
            ),
            strategy=_function("strategy", _by_name(strategy)),
            selection=Everyone() if selection is None else _function("selection", selection),
            hyperparameters=hyperparameters and _function("hyperparameters", hyperparameters),
            terms=agreed,
            bits=None if scheme == PLAIN else bits,
            noise=noise,
            time_limit=real("budget", budget, above=True),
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
        """Run until `rounds` are done in all, or the time limit is reached.

        A round that too few sites complete is skipped, and the model stays as it was. Under terms
        with a handshake, the sites erase their keys when this call ends, however it does.

        Raises:
            DropoutError: too few remote sites are there at the start.
            PeerError: remote sites cannot go on. Too many refuse for good, or three rounds in a
                row had no result. The message gives their reasons, and the run can be resumed.
            ResumeError: `out` holds a run with other settings.
            UsageError: the plan or the strategy is at fault, or a simulated site has failed.
        """
        rounds, options = whole("rounds", rounds), self._options
        if resume and self._out is None:
            raise UsageError("resume needs the run's folder, as out=")
        plan = ServerPlan(self._plan, options.model_args, derive_seed(options.seed, "model"))
        scorer = Scorer(plan, options.args.metrics[0], self._maximize, private=self._private)
        state = Checkpoint(
            self._settings(plan, scorer.maximize),
            RunHistory(self._history_rounds),
            plan.first_model,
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
            run, first = RoundLoop(options, plan, scorer, state, network), len(state.rows)
            if 0 < first <= rounds:
                network.resume_from(plan.first_model.with_values(state.parameters))
            if first <= rounds and isinstance(self._sites, RemoteSites):
                functions = run.rehearse(max(first, 1))
                hellos = network.connect(first)
                check_functions(hellos, functions)
                check_metrics(hellos, options.args.metrics)
                asked = options.args.validation_ratio
                ratio = validation_ratio(hellos, asked, is_default=self._has_default_ratio)
                options = replace(options, args=replace(options.args, validation_ratio=ratio))
                run = RoundLoop(options, plan, scorer, state, network)
            for number in range(first, rounds + 1):
                if not run.step(number):
                    log.info("round %d would end after the time limit; stopping", number)
                    break
                if self._out is not None:
                    state.save(self._out)
                score = state.rows[-1].get(scorer.metric, math.nan)
                bar.set_postfix_str(f"{scorer.metric} {score:.4g}", refresh=False)
                bar.update(min(number, 1))
        metrics = tuple(options.args.metrics)
        return build_result(
            state, metrics, options.time_limit, maximize=scorer.maximize, private=self._private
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
            is_plain=scheme == PLAIN,
            data={name: data[name] for name in names},
            profiles={name: random_profile(seed, name) for name in names} | self._profiles,
            dropout=self._dropout,
            seed=seed,
            metrics=metrics,
            device=device,
        )

    def _network(self) -> Network:
        terms, bits = self._options.terms, self._options.bits
        if isinstance(self._sites, RemoteSites):
            return Network(self._sites, terms, bits)
        return SimulatedNetwork(self._sites, terms, bits, self._out and self._out / "nodes")

    def _settings(self, plan: ServerPlan, maximize: bool) -> dict[str, str]:
        options, terms, args = self._options, self._options.terms, self._options.args
        return described(
            {
                "strategy": options.strategy,
                "selection": options.selection,
                "hyperparameters": options.hyperparameters,
                "plan": self._plan,
                "model": {n: [str(t.dtype), *t.shape] for n, t in plan.first_model.items()},
                "nodes": options.nodes,
                "remote": isinstance(self._sites, RemoteSites),
                "model_args": options.model_args,
                "args": replace(args, seed=None if args.seed == options.seed else args.seed),
                "seed": options.seed,
                "scheme": self._scheme,
                "threshold": self._threshold,
                "min_nodes": terms.min_nodes,
                "colluders": terms.colluders,
                "groups": terms.groups,
                "bits": options.bits,
                "noise": options.noise,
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
