"""One round of a study, from choosing its cohort to its row in the table."""

import copy
import logging
import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._base.errors import DropoutError, RangeError, UsageError
from .._protocol.graph import whole_groups
from .._protocol.session import Terms
from .._torch.seeds import derive_seed, seeded
from .._torch.tensors import detached, layout_mismatch, tensors
from .._values.noise import Noise
from ..training import TrainingArgs, TrainingRequest
from ..training._api import ServerPlan
from ._checkpoint import Checkpoint
from ._clock import PARTS
from ._context import RoundContext
from ._history import History
from ._hyperparameters import Schedule, scheduled
from ._network import ClosureError, Network
from ._result import EPSILON
from ._round import Round, Steps
from ._scoring import Scorer
from ._selection import Selection, select
from ._steps import Rehearsal, SiteSteps
from ._strategies import Strategy

log = logging.getLogger("secagg.federation")


@dataclass(frozen=True, kw_only=True, eq=False)
class RunOptions:
    """The checked options that shape a round."""

    nodes: tuple[str, ...]
    model_args: Mapping[str, Any]
    args: TrainingArgs
    strategy: Strategy
    selection: Selection
    hyperparameters: Schedule | None
    terms: Terms
    bits: int | None
    noise: Noise | None
    time_limit: float  # in seconds
    seed: int


class RoundLoop:
    """Moves a checkpoint on, one round at a time."""

    def __init__(
        self,
        options: RunOptions,
        plan: ServerPlan,
        scorer: Scorer,
        state: Checkpoint,
        network: Network,
    ) -> None:
        self._options, self._plan, self._scorer = options, plan, scorer
        self._state, self._network = state, network
        self._model = plan.first_model

    def rehearse(self, number: int) -> list[str]:
        """The node functions that the strategy calls for, learnt before any site has trained."""
        history, steps = copy.copy(self._state.history), Rehearsal(self._options.nodes)
        history.begin(number)
        request, context = self._request(number, self._state), self._context(number, history)
        try:
            with seeded(0), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about made-up sums.
                round = self._round(context, steps, request, self._options.nodes)
                copy.deepcopy(self._options.strategy)(round)
        except ClosureError:
            raise
        except Exception:  # Made-up sums may well trip it. A real fault shows in the real round.
            log.debug("the strategy's rehearsal ended early", exc_info=True)
        return steps.functions

    def step(self, number: int) -> bool:
        """Do one round, and record it if it ends within the time limit. Round 0 only scores."""
        start, network, options = time.perf_counter(), self._network, self._options
        network.begin_round(number)
        self._state.history.begin(number)
        after, row = self._state, dict[str, float]()
        if number:
            # The user's functions may draw from the global generators, and must resume too.
            with seeded(derive_seed(options.seed, "steering", number)):
                after, row = self._train(number)
        cohort = after.cohorts.get(number, ())
        request = self._request(number, after)
        scores, counts = self._scorer.score(network, request, options.nodes, after.state_ids)
        row = {name: value for name, value in (row | scores).items() if not math.isnan(value)}

        timing, costs = network.timing(number), network.costs
        times = {f"{part}_time": timing.parts[part] for part in PARTS if part in timing.parts}
        times["round_time"] = timing.total
        if number:
            times["time"] = after.rows[-1]["time"] + timing.total
        else:  # The clock starts with the first training.
            times = dict.fromkeys([*times, "time"], 0.0)
        if times["time"] > options.time_limit:
            return False

        self._state.move_on_to(after)
        self._remember(row, {node: timing.by_node[node] for node in cohort})
        self._state.rows.append(
            {
                **row,
                **counts,
                **times,
                **self._keep_best(number, row.get(self._scorer.metric)),
                **self._spent(),
                "nodes": len(cohort),
                "download_bytes": sum(each.downloaded for each in costs.work.values()),
                "upload_bytes": sum(each.uploaded for each in costs.work.values()),
                "wall_seconds": time.perf_counter() - start,
                "aggregation_seconds": costs.aggregation_seconds,
            }
        )
        log.info("round %d: %d nodes counted; %s", number, len(cohort), row)
        return True

    def _train(self, number: int) -> tuple[Checkpoint, dict[str, float]]:
        """Run the strategy. Return the state that follows, and the round's training metrics."""
        options, state = self._options, self._state
        context = self._context(number, state.history)
        cohort = select(options.selection, context, options.terms.min_nodes)
        if split := set(cohort).difference(whole_groups(options.terms, cohort)):
            raise UsageError(
                f"round {number} selects {min(split)!r} without the rest of its group; select "
                "whole groups, as FixedGroups(groups) does"
            )
        args = self._args(context)
        steps = SiteSteps(self._network, cohort, state, self._plan, options.bits, options.noise)
        round = self._round(
            context, steps, replace(self._request(number, state), args=args), cohort
        )
        try:
            model = options.strategy(round)
        except DropoutError as error:
            self._network.round_lost(number, error)
            # Between its sums, a strategy's state may be half-way to a model that never came.
            kept = state.strategy_state if steps.trained else tensors("round.state", round.state)
            return replace(state, strategy_state=kept, cohorts={**state.cohorts, number: ()}), {}
        if (trained := steps.trained) is None:
            raise UsageError("a strategy must call round.train()")
        self._network.round_trained(trained.nodes)
        loss = trained.metrics.get("train/loss", math.nan)
        return replace(
            state,
            parameters=self._checked(model),
            strategy_state=tensors("round.state", round.state),
            optimizer_state=steps.optimizer_state,
            state_ids=trained.state_ids,
            cohorts={**state.cohorts, number: trained.nodes},
            scales=steps.scales,
        ), {"train_loss": loss}

    def _args(self, context: RoundContext) -> TrainingArgs:
        return scheduled(self._options.args, self._options.hyperparameters, context)

    def _request(self, number: int, state: Checkpoint) -> TrainingRequest:
        return TrainingRequest(
            round=number,
            plan=self._plan.name,
            model_args=self._options.model_args,
            parameters=self._model.with_values(state.parameters),
            args=self._options.args,
            report=True,
        )

    def _context(self, number: int, history: History) -> RoundContext:
        state, options = self._state, self._options
        return RoundContext(
            number,
            options.nodes,
            history,
            dict(state.seconds),
            options.seed,
            dict(state.cohorts),
            self._network.absent(),
        )

    def _round(
        self, context: RoundContext, steps: Steps, request: TrainingRequest, cohort: tuple[str, ...]
    ) -> Round:
        state = detached(self._state.strategy_state)
        return Round(
            context,
            steps,
            request,
            cohort=cohort,
            trainable=self._plan.trainable,
            state=state,
            bits=self._options.bits,
        )

    def _checked(self, model: object) -> dict[str, torch.Tensor]:
        given, previous = tensors("a strategy's result", model), self._state.parameters
        if mismatch := layout_mismatch(given, previous):
            raise UsageError(f"the strategy's result does not fit the model: {mismatch}")
        given = detached({name: given[self._model.tied.get(name, name)] for name in previous})
        for name, each in given.items():
            # A mask's infinities, or an unused buffer's NaNs, were there before.
            was_there = (each == previous[name]) | (each.isnan() & previous[name].isnan())
            if not (each.isfinite() | was_there).all():
                raise RangeError(f"the strategy's result holds NaN or infinity in {name!r}")
        return given

    def _keep_best(self, number: int, score: float | None) -> dict[str, float]:
        """Until some round has a score, the latest model counts as the best."""
        state = self._state
        best = state.rows[-1].get("best") if number else None
        if best is None or (score is not None and self._scorer.is_better(score, best)):
            state.best_round, state.best_parameters, best = number, state.parameters, score
        return {} if best is None else {"best": best}

    def _spent(self) -> dict[str, float]:
        """The most that any node says it has spent. It never falls."""
        known = [row[EPSILON] for row in self._state.rows[-1:] if EPSILON in row]
        known += self._network.costs.epsilons
        is_private = self._options.noise is not None or self._options.args.privacy is not None
        return {EPSILON: max(known)} if known and is_private else {}

    def _remember(self, metrics: Mapping[str, float], seconds: Mapping[str, float]) -> None:
        history = self._state.history
        self._state.seconds.update(seconds)
        for name, tensor in self._state.parameters.items():
            history.store(name, tensor, tags="model")
        for name, value in metrics.items():
            history.store(name, value, tags="metric")
        for node, value in seconds.items():
            history.store("seconds", value, origin=node, tags="time")
