"""The table `[training]` of a study's file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, get_args

from ..._base.checks import instance, json_object, real, text, whole
from ..._base.errors import UsageError
from ..._node.accounting import Cost, Unit, checked_delta, epsilon_of, noise_multiplier
from ..._tables.names import column_key
from ..._values.sizes import checked_bits
from ...federation import STRATEGIES
from ...federation._result import COLUMNS, EPSILON
from ...federation._strategies import Strategy
from ...training import JointPrivacy, TrainingArgs
from ..description import Column, Description, check_keys, inside

MEAN_STRATEGIES = ("fedavg", "fedavgm", "fedadam", "fedyogi")  # They need no other sum.
CHECKED_STRATEGIES = (*MEAN_STRATEGIES, "scaffold")  # A site can work their step out.
_KEYS = (
    *("label", "plan", "model_args", "rounds", "strategy", "strategy_args", "bits", "seed"),
    *("args", "rate_decay", "retries", "check_model", "noise"),
)
_ARGS = (
    *("epochs", "num_updates", "batch_maxnum", "batch_size", "learning_rate", "fedprox_mu"),
    *("validation_ratio", "metrics"),
)
_TABLE_RATE = 0.1  # FedAdam's own suits deep networks and hundreds of rounds
_MOST_ROUNDS, _MOST_RETRIES = 100_000, 1000


@dataclass(frozen=True, kw_only=True)
class StudyNoise:
    """For a "row", joint DP-SGD. For a "site", noise on its whole update."""

    epsilon: float
    delta: float = 1e-5
    unit: Unit = "row"
    clip_norm: float = 1.0
    sample_rate: float = 1.0
    max_rows: int = 100_000

    @classmethod
    def parse(cls, values: Any) -> "StudyNoise":
        keys = ["delta", "unit", "clip_norm"]
        if isinstance(values, Mapping) and values.get("unit") != "site":
            keys += ["sample_rate", "max_rows"]
        check_keys(values, required=["epsilon"], optional=keys)
        given = cls(**values)
        if given.unit not in get_args(Unit):
            raise UsageError('unit must be "row" or "site"')
        return cls(
            epsilon=real("epsilon", given.epsilon, 0, 1000, above=True),
            delta=checked_delta(given.delta),
            unit=given.unit,
            clip_norm=real("clip_norm", given.clip_norm, 1e-30),
            sample_rate=real("sample_rate", given.sample_rate, 0, 1, above=True),
            max_rows=whole("max_rows", given.max_rows, 1, 2**32),
        )

    def multiplier(self, rounds: int) -> float:
        return noise_multiplier(
            epsilon=self.epsilon, delta=self.delta, rounds=rounds, sample_rate=self.sample_rate
        )

    def joint(self, multiplier: float) -> JointPrivacy:
        return JointPrivacy(
            noise_multiplier=multiplier,
            max_grad_norm=self.clip_norm,
            delta=self.delta,
            max_rows=self.max_rows,
            sample_rate=self.sample_rate,
        )

    def cost(self, multiplier: float, sums: int) -> Cost:
        return Cost("joint" if self.unit == "row" else "update", multiplier, sums, self.sample_rate)

    def epsilon_after(self, multiplier: float, sums: int) -> float:
        return epsilon_of([self.cost(multiplier, sums)], self.delta, self.unit)


@dataclass(frozen=True, kw_only=True)
class Training:
    """Checked values, with the defaults filled in. `plan` is a file's path and a class's name."""

    label: str | None
    plan: tuple[str, str] | None
    model_args: Mapping[str, Any]
    rounds: int
    strategy_name: str
    strategy: Strategy
    bits: int | None
    seed: int
    args: TrainingArgs
    rate_decay: float
    retries: int
    check_model: bool
    noise: StudyNoise | None

    @classmethod
    def of(cls, description: Description) -> "Training":
        with inside("[training]"):
            training = cls._parse(description.values["training"], description.columns)
            training._check(description.columns)
        return training

    @property
    def is_joint(self) -> bool:
        return self.noise is not None and self.noise.unit == "row"

    @classmethod
    def _parse(cls, values: Any, columns: tuple[Column, ...]) -> "Training":
        check_keys(values, optional=_KEYS)
        label = _label(values.get("label"), columns)
        with inside("noise"):
            noise = StudyNoise.parse(values["noise"]) if "noise" in values else None
        if noise and "bits" in values:
            raise UsageError("with noise, that sets the size of uploads; leave bits out")
        with inside("args"):
            args = _args(values.get("args", {}), label, has_noise=noise is not None)
        name = text("strategy", values.get("strategy", "fedavg")).lower()
        check_model = values.get("check_model", True)
        instance("check_model", check_model, bool)
        return cls(
            label=label.name if label else None,
            plan=_plan(values["plan"]) if "plan" in values else None,
            model_args=json_object("model_args", values.get("model_args", {})),
            rounds=whole("rounds", values.get("rounds", 20), 1, _MOST_ROUNDS),
            strategy_name=name,
            strategy=strategy_for(name, values.get("strategy_args", {}), on_tables=bool(columns)),
            bits=None if noise else checked_bits(values.get("bits", 16)),
            seed=whole("seed", values.get("seed", 0)),
            args=args,
            rate_decay=real("rate_decay", values.get("rate_decay", 1), 0, 1, above=True),
            retries=whole("retries", values.get("retries", 3), 0, _MOST_RETRIES),
            check_model=check_model,
            noise=noise,
        )

    def _check(self, columns: tuple[Column, ...]) -> None:
        if self.plan is None and self.label is None:
            raise UsageError('name a label among the [columns], or a plan = "plan.py:Class"')
        if self.plan is None and self.model_args:
            raise UsageError("the built-in model takes no model_args; name a plan of your own")
        if columns and (taken := self.model_args.keys() & {"features", "classes", "private"}):
            raise UsageError(f"the columns set model_args' {min(taken)!r}; leave it out")
        if self.rate_decay != 1 and (self.args.learning_rate is None or self.is_joint):
            raise UsageError("rate_decay needs args.learning_rate, and no noise for a row")
        if self.noise is not None:
            self._check_noise(columns)
        if self.check_model and (self.is_joint or self.strategy_name not in CHECKED_STRATEGIES):
            what = "noise for a row, which is joint DP-SGD" if self.is_joint else self.strategy_name
            raise UsageError(
                f"under {what}, the sites cannot work out the next model, so they would take it on "
                "trust; if all agree to that, write check_model = false"
            )

    def _check_noise(self, columns: tuple[Column, ...]) -> None:
        if self.strategy_name not in MEAN_STRATEGIES:
            raise UsageError(f"with noise, strategy is one of {', '.join(MEAN_STRATEGIES)}")
        for column in columns:
            if not (column.levels or column.range):
                raise UsageError(
                    f"with noise, numbers are scaled by their ranges, and {column.name!r} has none"
                )
        if self.is_joint:
            for name in ("epochs", "num_updates", "batch_maxnum", "batch_size", "fedprox_mu"):
                if getattr(self.args, name):
                    raise UsageError(f"with noise for a row, a round is one step; leave {name} out")


def strategy_for(name: str, options: Any, *, on_tables: bool) -> Strategy:
    if name not in STRATEGIES:
        raise UsageError(f"strategy must be one of {', '.join(STRATEGIES)}")
    kind: Any = STRATEGIES[name]
    with inside("strategy_args"):
        check_keys(options, optional=[each.name for each in fields(kind)])
        if on_tables and name in ("fedadam", "fedyogi"):
            options = {"learning_rate": _TABLE_RATE, **options}
        strategy: Strategy = kind(**options)
    return strategy


def default_metric(*, has_classes: bool) -> str:
    return "accuracy" if has_classes else "mae"


def _label(name: object, columns: tuple[Column, ...]) -> Column | None:
    if name is None and not columns:
        return None
    key = column_key(name) if isinstance(name, str) else None
    found = [column for column in columns if column_key(column.name) == key]
    if not found or len(columns) < 2:
        raise UsageError("label must name one of the [columns], and they need at least one more")
    return found[0]


def _plan(place: object) -> tuple[str, str]:
    path, _, name = text("plan", place, 1024).rpartition(":")
    if not path or not name.isidentifier():
        raise UsageError('plan must name a file and a class, as in "plan.py:Classifier"')
    return path, name


def _args(values: Any, label: Column | None, *, has_noise: bool) -> TrainingArgs:
    check_keys(values, optional=_ARGS)
    if has_noise and (scoring := values.keys() & {"validation_ratio", "metrics"}):
        raise UsageError(
            f"scores get no noise, so a study with it has none; leave {min(scoring)} out"
        )
    defaults: dict[str, Any] = {
        "validation_ratio": 0.0 if has_noise else 0.2,
        "metrics": [default_metric(has_classes=label is None or bool(label.levels))],
    }
    # Every site scores each new model in a request of its own.
    args = TrainingArgs(**defaults | dict(values), validate_global=False, validate_local=False)
    if not args.metrics or set(args.metrics) & {*COLUMNS, EPSILON}:
        raise UsageError(f"metrics needs a metric, and none of {', '.join((*COLUMNS, EPSILON))}")
    if args.validation_ratio == 1:
        raise UsageError("validation_ratio must leave rows to train on")
    return args
