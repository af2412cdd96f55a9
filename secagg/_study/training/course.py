"""What follows from a study's terms, for the server and the sites alike.

A study on tables starts with one sum, which scales its columns. Each further step is a round of
training. A state's facts and parts are these:

| fact or part | holds                                                                  |
| ------------ | ---------------------------------------------------------------------- |
| `scaling`    | the means and deviations of a table's columns                          |
| `scales`     | for each sum, the scales from which its next ranges follow             |
| `counted`    | for each site, the id of its own state after the last round it counted |
| `model/`     | the global model                                                       |
| `strategy/`  | the strategy's tensors, with what the model's rounding has left over   |
| `optimizer/` | under joint DP-SGD, the state of the plan's optimizer                  |

With `check_model = false` the sites share only the scaling, and take that on trust.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..._base.checks import real
from ..._base.errors import PeerError, UsageError
from ..._codec.container import decoding
from ..._protocol.pinned_study import PinnedStudy
from ..._protocol.session import Terms
from ..._protocol.sum_tags import has_sum_tags
from ..._schemes.registry import SCHEMES
from ..._tables.preprocessing import Preprocessing
from ..._torch.seeds import derive_seed
from ..._torch.tensors import Parameters, Tensors
from ..._values.base import Snapshot
from ..._values.noise import Noise
from ...training import TrainingArgs, TrainingPlan
from ...training._api import POOLED_AUC, ServerPlan, needs_sums
from ...training._site.state import common_id
from ..description import Description, pins_in
from ..state import StudyState
from ..tables.plans import TablePlan, table_model_args
from ..tables.scaling import Features
from .plan_source import plan_class, plan_digest
from .settings import MEAN_STRATEGIES, Training

PREPARE_TAG = "prepare"
NO_MORE_SCORES = "the study can go on without this score"  # ends the reason of such a refusal
MODEL, STRATEGY, OPTIMIZER = "model", "strategy", "optimizer"
_SMALLEST_RATE = 1e-300


class Recipe:
    """All that a study's file says of its model. No terms are needed for it."""

    def __init__(self, description: Description) -> None:
        self.description, self.training = description, Training.of(description)
        label, is_private = self.training.label, self.training.noise is not None
        self.features = None if label is None else Features(description.columns, label)
        self.model_args = dict(self.training.model_args)
        if self.features is not None:
            classes = len(self.features.label.levels)
            self.model_args |= table_model_args(self.features.count, classes, is_private)

    def build(self, kind: type[TrainingPlan]) -> ServerPlan:
        return ServerPlan(kind, self.model_args, derive_seed(self.training.seed, "model"))

    def pin(self, source: bytes | None) -> PinnedStudy:
        """Add to the file what another machine might work out differently."""
        training, first_model = self.training, None
        multiplier = training.noise and training.noise.multiplier(training.rounds)
        with plan_class(training, source) as kind:
            built = self.build(kind)  # Even if it is not pinned, so that a bad plan shows now.
            if training.noise and multiplier and training.is_joint:
                built.check_private(training.noise.joint(multiplier))
        if training.check_model:
            first_model = snapshot_of(built.first_model).digest.hex()
        pins = {
            "file": self.description.values,
            "plan_sha256": None if source is None else plan_digest(source),
            "first_model": first_model,
            "noise_multiplier": multiplier,
        }
        return PinnedStudy(json.dumps(pins))


class Course(Recipe):
    """With `fixes_seeds`, as in a rehearsal, the sites' draws follow from the study's seed.

    Raises:
        UsageError: the terms hold no study, or one that is not valid under their options.
    """

    def __init__(self, terms: Terms, *, fixes_seeds: bool = False) -> None:
        pins = pins_in(terms)
        with decoding("the study in the terms", UsageError):
            super().__init__(Description.parse(pins["file"]))
            self.plan_sha256: str | None = pins["plan_sha256"]
            self.first_model: str | None = pins["first_model"]
            self.multiplier = 0.0
            if self.training.noise is not None:
                self.multiplier = real("its noise", pins["noise_multiplier"], 0, 1e6, above=True)
        self.terms, self._fixes_seeds, training = terms, fixes_seeds, self.training
        if training.check_model and not has_sum_tags(terms):
            raise UsageError(
                f"{terms.scheme} sums cannot be checked; choose another scheme or, if all agree "
                "to take the models on trust, write check_model = false under [training]"
            )
        self.plan_name = TablePlan.__name__ if training.plan is None else training.plan[1]
        self.preparations = int(self.features is not None and training.noise is None)

    @property
    def calibrates(self) -> bool:
        """Whether the sites hold a checked classifier at the end, and rows to try it on."""
        training = self.training
        is_classifier = self.features is not None and bool(self.features.label.levels)
        return is_classifier and training.check_model and training.args.validation_ratio > 0

    @property
    def noise(self) -> Noise | None:
        """That of a site's whole update. Joint DP-SGD's is among the `args`."""
        noise = self.training.noise
        return Noise(self.multiplier, noise.clip_norm) if noise and noise.unit == "site" else None

    @property
    def default_bits(self) -> int | None:
        """The words of a sum for which the study asks for none."""
        return SCHEMES[self.terms.scheme].default_bits

    def rules(self) -> dict[str, Any]:
        """The settings that a site needs for this study."""
        training, sums = self.training, []
        if training.strategy_name not in MEAN_STRATEGIES:
            sums.append(training.strategy_name)
        if training.noise is not None:
            sums.append("noise")
        if any(map(needs_sums, training.args.metrics)):
            sums.append(POOLED_AUC)
        return {"validation_ratio": training.args.validation_ratio, "sums": sums}

    def check_plan(self, source: bytes | None, place: object) -> None:
        found = None if source is None else plan_digest(source)
        if found != self.plan_sha256 or (source is None) != (self.training.plan is None):
            raise UsageError(
                f"{place} is not the study's plan, whose SHA-256 is {self.plan_sha256}. Get the "
                "very same file; even other line ends change it"
            )

    def args(self, round: int | None = None) -> TrainingArgs:
        """Those of that round's training or, without one, those of every scoring."""
        training, noise = self.training, self.training.noise
        args = replace(training.args, seed=training.seed if self._fixes_seeds else None)
        if noise is not None and training.is_joint:
            return replace(args, privacy=noise.joint(self.multiplier))
        if round is None or args.learning_rate is None:
            return args
        # One product after another, since a power has other bits on other machines.
        rate = math.prod([training.rate_decay] * (round - 1), start=args.learning_rate)
        return replace(args, learning_rate=max(rate, _SMALLEST_RATE))

    def round_of(self, state: StudyState) -> int:
        """The rounds of training behind a state. It is -1 while the columns are unscaled."""
        return state.step - self.preparations

    def first_state(self, model: Snapshot) -> StudyState:
        return StudyState.of(0, {"scaling": None, "scales": {}, "counted": {}}, {MODEL: model})

    def after_preparing(self, state: StudyState, sums: Mapping[str, Any]) -> StudyState:
        assert self.features is not None
        facts = {**state.facts, "scaling": self.features.scaling_from_sums(sums)}
        return StudyState(state.step + 1, facts, state.arrays)

    def after_training(
        self,
        state: StudyState,
        model: Snapshot,
        strategy: Tensors,
        facts: Mapping[str, Any],
        optimizer: Tensors | None = None,
    ) -> StudyState:
        """The tensors are not copied, so nobody may write to them afterwards."""
        parts = {STRATEGY: dict(strategy), OPTIMIZER: dict(optimizer or {})}
        arrays = {MODEL: model} | {name: model.base_for(each) for name, each in parts.items()}
        return StudyState.of(state.step + 1, {**state.facts, **facts}, arrays)

    def shared(self, state: StudyState) -> StudyState:
        """What the sites hold of the server's state."""
        if self.training.check_model:
            return state
        step = min(state.step, self.preparations)
        return StudyState.of(step, {"scaling": state.facts["scaling"]}, {})

    def needs_signature(self, state: StudyState) -> bool:
        """If not, `check_unsigned` says what a site makes sure of."""
        return self.training.check_model and state.step > 0

    def check_unsigned(self, state: StudyState) -> None:
        """A site must still compare a first model with its own build."""
        if self.training.check_model:
            model = state.part(MODEL)
            is_first = state.digest == self.first_state(model).digest
            if not is_first or model.digest.hex() != self.first_model:
                raise PeerError("the first model is not the one that the terms name")
            return
        scaling = state.facts.get("scaling")
        if state.step and self.features is not None:
            self.features.check(scaling)
        expected = StudyState.of(state.step, {"scaling": scaling if state.step else None}, {})
        if state.step > self.preparations or state.digest != expected.digest:
            raise PeerError("the server's state is none of this study's")

    def preprocessing(self, state: StudyState) -> Preprocessing:
        features, training = self.features, self.training
        assert features is not None
        return features.preprocessing(
            state.facts["scaling"] if self.preparations else features.scaling_from_ranges(),
            private=training.noise is not None,
            plan=None if training.plan is None else self.plan_name,
            model_args=dict(training.model_args) or None,
        )


def snapshot_of(model: Parameters) -> Snapshot:
    """A copy in which tied tensors are one."""
    return Snapshot.copy_of({name: model[model.tied.get(name, name)] for name in model})


def counted_after(state: StudyState, nodes: Iterable[str], request: bytes) -> dict[str, str]:
    """A site's own layers, moments and variates move on only if it counted in the sum."""
    before: dict[str, str] = state.facts["counted"]
    return before | {name: common_id(before.get(name), request.hex()) for name in nodes}
