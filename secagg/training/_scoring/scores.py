"""The built-in metrics: their names, arguments and directions."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._base.checks import instance, real, whole
from ..._base.errors import UsageError
from .._failures import PlanError
from .._plans.plan import TrainingPlan

Score = tuple[float, int]  # a value, and its weight in the pooled figure
AVERAGES = ("binary", "macro", "micro", "weighted")
MAX_LABEL = 2**31
POOLED_AUC = "pooled_roc_auc"
MOST_RANKED = 100  # classes of one pooled AUC: each adds 280 kB to an upload
_LIKELY_AN_ERROR = re.compile(
    r"loss|error|distance|hausdorff|perplexity|deviance|entropy|brier"
    r"|(?<![a-z])(err|dist|hd|assd|r?msl?e|mae|s?mape|nll|ppl|[wce]er|ece|fid)(?![a-z])"
)


@dataclass
class Mean:
    """A running mean of some rows' values."""

    total: float = 0.0
    count: int = 0

    def add(self, values: Sequence[float], weight: int = 1) -> None:
        self.total += sum(values) * weight
        self.count += len(values) * weight

    @property
    def score(self) -> Score:
        return self.total / self.count if self.count else math.nan, self.count


class _MetricTraits(NamedTuple):
    higher_is_better: bool
    arguments: tuple[str, ...] = ()


_BUILT_IN = {
    "accuracy": _MetricTraits(True, ("threshold",)),
    "precision": _MetricTraits(True, ("threshold", "label", "average")),
    "recall": _MetricTraits(True, ("threshold", "label", "average")),
    "f1": _MetricTraits(True, ("threshold", "label", "average")),
    "roc_auc": _MetricTraits(True, ("label",)),
    POOLED_AUC: _MetricTraits(True, ("label", "classes")),
    "mse": _MetricTraits(False),
    "mae": _MetricTraits(False),
    "dice": _MetricTraits(True, ("threshold", "label", "regions")),
    "hausdorff95": _MetricTraits(False, ("threshold", "label", "regions", "spacing")),
}


@dataclass(frozen=True)
class Metric:
    """A built-in metric with its arguments. Several labels stand for their union."""

    kind: str
    threshold: float = 0.5
    label: tuple[int, ...] | None = None
    average: str | None = None
    spacing: tuple[float, ...] | None = None
    regions: bool = False
    classes: int = 2

    @property
    def is_by_case(self) -> bool:
        """Whether each row is an image with a score of its own."""
        return self.kind in ("dice", "hausdorff95")

    @property
    def is_regression(self) -> bool:
        return self.kind in ("mse", "mae")

    @property
    def may_average_classes(self) -> bool:
        """By default it does so only if the model has more than two."""
        is_of_one_class = self.label is not None or self.average == "binary"
        return self.kind in ("precision", "recall", "f1") and not is_of_one_class

    def ranked(self, classes: int) -> list[tuple[int, ...]]:
        """The unions of classes that an AUC ranks against the rest, each in turn."""
        if self.label:
            return [self.label]
        return [(1,)] if classes == 2 else [(each,) for each in range(classes)]

    def check_label(self, classes: int) -> None:
        if max(self.label or (0,)) >= classes:
            raise PlanError(f"a metric's label must be a class number from 0 to {classes - 1}")


def metric_direction(plan: TrainingPlan | type[TrainingPlan], name: str) -> tuple[bool, bool]:
    """Whether higher is better, and whether that had to be guessed from the name."""
    if name in plan.higher_is_better:
        return plan.higher_is_better[name], False
    if kind := _BUILT_IN.get(name.partition("(")[0]):
        return kind.higher_is_better, False
    return not _LIKELY_AN_ERROR.search(name.lower()), True


def is_built_in(name: str) -> bool:
    return name.partition("(")[0] in _BUILT_IN


def unknown_metric(name: str) -> PlanError:
    return PlanError(
        f"metric {name!r} is neither returned by testing_step, which may give NaN where it is "
        f"undefined, nor one of {', '.join(_BUILT_IN)}"
    )


def built_in_metric(name: str) -> Metric:
    """Read a name such as `f1(average='weighted')`. Its arguments are parsed, and never run."""
    if not is_built_in(name):
        raise unknown_metric(name)
    kind = name.partition("(")[0]
    if name == kind:
        return Metric(kind)
    allowed = _BUILT_IN[kind].arguments
    try:
        call = ast.parse(name, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError
        given = {str(each.arg): _literal(each.value) for each in call.keywords}
        if not given.keys() <= set(allowed):
            raise ValueError
        if {"label", "average"} <= given.keys():
            raise UsageError("give label or average, not both")
        return Metric(kind, **{key: _ARGUMENTS[key](value) for key, value in given.items()})
    except UsageError as error:
        raise PlanError(f"in the metric {name!r}, {error}") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        takes = ", ".join(f"{each}=" for each in allowed) or "no argument"
        raise PlanError(f"cannot read the metric {name!r}; {kind} takes {takes}") from None


def _literal(node: ast.expr) -> Any:
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and value else [value]


def _average(value: Any) -> Any:
    if value not in AVERAGES:
        raise UsageError(f"average must be one of {', '.join(AVERAGES)}")
    return value


def _regions(value: Any) -> Any:
    instance("regions", value, bool)
    return value


_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "threshold": lambda value: real("threshold", value, 0, 1 - 1e-15, above=True),
    "label": lambda value: tuple(whole("label", each, 0, MAX_LABEL) for each in _several(value)),
    "spacing": lambda value: tuple(real("spacing", each, above=True) for each in _several(value)),
    "average": _average,
    "regions": _regions,
    "classes": lambda value: whole("classes", value, 2, MOST_RANKED),
}
