"""Scoring each new model on the sites' held-out rows, and saying what the score leaves out."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._base.errors import DropoutError, RangeError, UsageError, in_words
from ..training import TrainingRequest, TrainingResult
from ..training._api import ServerPlan
from ._network import Network

log = logging.getLogger("secagg.federation")

_NOTABLE_ERROR = 0.01  # of a pooled AUC


class Scorer:
    """`metric` is the score. A `private` run goes on without one: a budget releases no metrics."""

    def __init__(
        self, plan: ServerPlan, metric: str, maximize: bool | None, *, private: bool
    ) -> None:
        self.metric = metric
        self._has_own_rows, self._private = plan.has_validation_rows, private
        self._said: set[str] = set()
        if maximize is None:
            maximize, guessed = plan.direction(metric)
            if guessed:
                log.warning(
                    "guessed from its name that a %s %r is better; say so, or the opposite, with "
                    "Experiment(maximize=) or the plan's higher_is_better",
                    "higher" if maximize else "lower",
                    metric,
                )
        self.maximize: bool = maximize

    def is_better(self, score: float, best: float | None) -> bool:
        return best is None or (score > best if self.maximize else score < best)

    def score(
        self,
        network: Network,
        request: TrainingRequest,
        nodes: Sequence[str],
        state_ids: Mapping[str, str],
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The pooled metrics, and how many nodes and rows are behind the score."""
        try:
            opened = network.open(replace(request, train=False), nodes, state_ids)
            result = network.run(opened.collector, opened.tickets)
        except DropoutError as error:
            # A reply can get lost. But a site that fails at once would fail in every round.
            if not request.round and network.has_stopped_site:
                raise
            log.warning("round %d has no score: %s", request.round, error)
            return {}, {"scored_nodes": 0, "scored_rows": 0}
        if result.metrics_spoiled:
            self._report_spoiled(request.round)
            return {}, {"scored_nodes": 0, "scored_rows": 0}
        scores = {name.removeprefix("global/"): value for name, value in result.metrics.items()}
        errors = {n: raised for n in result.unscored if (raised := network.validation_error(n))}
        reasons = result.unscored | {node: in_words(each) for node, each in errors.items()}
        if not request.round and not self._private:
            # A score may be undefined for an untrained model, as precision is: that is no fault.
            unmeasured = [name for name in request.args.metrics if name not in scores]
            if unmeasured and set(reasons) >= set(result.nodes):
                first_error = next(iter(errors.values()), None)
                has_rows = bool(errors or scores)
                raise self._unmeasurable(unmeasured[0], reasons, has_rows) from first_error
            if math.isnan(scores.get(self.metric, 0.0)):
                raise RangeError(
                    f"the untrained model's {self.metric!r} is NaN or too large to sum on some "
                    "node; look for missing values in the data, or scale the targets down"
                )
        what = "the validation score" if len(request.args.metrics) == 1 else "some or all scores"
        for node, reason in reasons.items():
            self._say_once(f"node {node!r} is left out of {what}: {reason}")
        self._say_what_is_inexact(result, request.round)
        for name in request.args.metrics:
            if name not in scores:
                self._say_once(f"no node could measure {name!r} in some rounds")
            elif math.isnan(scores[name]):
                log.warning("round %d: %r is NaN or too large on some node", request.round, name)
        if not (scores or request.args.validation_ratio or self._has_own_rows):
            self._say_once(
                "no rows are held out, so the study has no scores, and the last model counts as "
                "the best. Set validation_ratio in the rules of every site that has them"
            )
        key = f"global/{self.metric}"
        return scores, {
            "scored_nodes": result.scored_nodes.get(key, 0),
            "scored_rows": result.scored_rows.get(key, 0),
        }

    def _say_what_is_inexact(self, result: TrainingResult, round: int) -> None:
        for key in result.unpooled:
            name = key.removeprefix("global/")
            way_out = "'pooled_roc_auc'" if "auc" in name.lower() else "a built-in metric"
            self._say_once(
                f"{name!r} is a mean of figures for single sites or batches, which may be far from "
                f"the figure for all rows together; {way_out} gives that, if all sites have "
                "release 0.3"
            )
        for key, error in result.metric_errors.items():
            starts_constant = not round and result.metrics[key] == 0.5
            if error > _NOTABLE_ERROR and not starts_constant:
                self._say_once(
                    f"{key.removeprefix('global/')!r} counts rows as tied if their log-odds are "
                    "within 0.2%, and so many are that it may be off by over 0.01, unless their "
                    "scores are truly equal"
                )

    def _report_spoiled(self, round: int) -> None:
        fact = (
            "at some site the validation failed, or gave NaN or a figure too large to sum. That "
            "counts as a failure there, and its last-failure.txt has the cause"
        )
        if not round:  # It would happen in every round, until that site reached its limit.
            raise UsageError(f"the untrained model has no score: {fact}")
        log.warning("round %d has no score: %s", round, fact)

    def _unmeasurable(self, name: str, reasons: Mapping[str, str], has_rows: bool) -> UsageError:
        fact = f"no node can measure {name!r}: {'; '.join(dict.fromkeys(reasons.values()))}"
        way_out = (
            "have the plan's validation_data return some (in a partition file, mark them 'val' in "
            "a TrainOrVal column), or drop that hook and let the rows be split"
            if self._has_own_rows
            else "hold some out with args.validation_ratio or the plan's validation_data"
        )
        return UsageError(fact if has_rows else f"{fact}. If rows are lacking, {way_out}")

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)
