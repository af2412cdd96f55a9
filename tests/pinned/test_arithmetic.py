"""What sites derive must have the same bits everywhere, so it is held to Python's own floats."""

import math

import numpy as np
import pytest
import torch

from secagg import PeerError, simulate
from secagg._study.description import Column
from secagg._study.tables.plans import TablePlan
from secagg._study.tables.scaling import Features
from secagg._study.training.first_model import check_first_model
from secagg._values.base import Snapshot
from secagg.federation import FedAdam, FedAvgM, FedYogi, History, Round, RoundContext, Scaffold
from secagg.training import TrainingRequest, TrainingResult

COUNT = 20_000  # A root that is not rounded correctly shows in a few values of a thousand.


def test_the_built_in_models_first_weights_are_rounded_once():
    torch.manual_seed(0)
    model = TablePlan({"features": 13, "classes": 3}).model
    torch.manual_seed(0)
    for weights, inputs in zip(model.parameters(), [13, 13, 13, 13, 32], strict=True):
        draws = torch.rand(weights.shape).numpy().astype(np.float64)
        exact = (2 * draws - 1) * float(np.float32(1 / math.sqrt(inputs)))
        assert weights.detach().numpy().tobytes() == exact.astype(np.float32).tobytes()


def momentum(strategy, state, change, _):
    state["v"] = strategy.momentum * state.get("v", 0.0) + -change
    direction = -change + strategy.momentum * state["v"] if strategy.nesterov else state["v"]
    return -(strategy.learning_rate * direction)


def adaptive(strategy, state, change, _):
    state["m"] = strategy.beta1 * state.get("m", 0.0) + (1 - strategy.beta1) * change
    second, square = state.get("v", strategy.tau * strategy.tau), change * change
    pull = square - second
    if isinstance(strategy, FedYogi):
        pull = square * ((pull > 0) - (pull < 0))
    state["v"] = second + (1 - strategy.beta2) * pull
    return strategy.learning_rate * state["m"] / (math.sqrt(state["v"]) + strategy.tau)


def scaffold(strategy, state, change, variate):
    state["c"] = state.get("c", 0.0) + 2 / 3 * variate
    return strategy.learning_rate * change


class Given:
    def __init__(self, change, variates):
        self.change, self.variates = change, variates

    def train(self, request):
        return TrainingResult(
            parameters=dict(request.parameters),
            change={"w": self.change},
            aux=dict.fromkeys(request.aux, self.variates),
            metrics={},
            samples=1,
            nodes=("a", "b"),
            state_ids={},
        )


@pytest.mark.parametrize(
    ("strategy", "slow_step"),
    [
        (FedAvgM(learning_rate=0.7), momentum),
        (FedAvgM(learning_rate=0.7, nesterov=True), momentum),
        (FedAdam(), adaptive),
        (FedYogi(), adaptive),
        (Scaffold(learning_rate=0.9), scaffold),
    ],
)
def test_a_strategy_is_made_of_single_ieee_operations(strategy, slow_step):
    generator = torch.Generator().manual_seed(0)
    model, state = torch.randn(COUNT, dtype=torch.float64, generator=generator) / 100, {}
    slow_model, slow_states = model.tolist(), [{} for _ in range(COUNT)]
    for number in 1, 2, 3:
        change, variates = torch.randn(2, COUNT, dtype=torch.float64, generator=generator) / 50
        round = Round(
            RoundContext(number, ("a", "b", "c"), History(1), {}, 0),
            Given(change, variates),
            TrainingRequest(round=number, plan="P", parameters={"w": model}),
            cohort=("a", "b"),
            trainable=("w",),
            state=state,
        )
        model = strategy(round)["w"]
        each_value = zip(slow_model, slow_states, change.tolist(), variates.tolist(), strict=True)
        slow_model = [value + slow_step(strategy, *rest) for value, *rest in each_value]
        assert model.tolist() == slow_model
    if isinstance(strategy, Scaffold):
        assert state["scaffold/w"].tolist() == [each["c"] for each in slow_states]


def moved(value, units, dtype):
    array = np.array([1, value], dtype)
    array.view(f"i{array.itemsize}")[1] += units
    return array


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("value", "units", "is_close"),
    [
        *((value, units, abs(units) <= 4) for value in (0.3, -2.0) for units in (-5, -4, 0, 4, 5)),
        (0.0, 0, True),
        (0.0, 1, False),
        (-math.inf, 0, True),
        (-math.inf, -1, False),
        (math.nan, 0, True),
    ],
)
def test_a_first_model_may_be_four_units_off_but_for_zeros_and_infinities(
    dtype, value, units, is_close
):
    one, other = (Snapshot.copy_of({"w": moved(value, by, dtype)}) for by in (units, 0))
    for given, own in (one, other), (other, one):
        if is_close:
            check_first_model(given, own)
        else:
            with pytest.raises(PeerError, match="'w' differs"):
                check_first_model(given, own)


@pytest.mark.parametrize(
    "given",
    [
        {"w": np.array([1.0]), "n": np.array([8])},
        {"w": np.array([-1.0]), "n": np.array([7])},
        {"w": np.array([[1.0]]), "n": np.array([7])},
        {"w": np.array([1.0], "float32"), "n": np.array([7])},
        {"w": np.array([1.0])},
        {"w": np.array([1.0]), "n": np.array([7]), "more": np.array([0])},
    ],
)
def test_a_first_model_has_the_same_tensors_signs_and_integers(given):
    own = {"w": np.array([1.0]), "n": np.array([7])}
    with pytest.raises(PeerError, match="differs"):
        check_first_model(Snapshot.copy_of(given), Snapshot.copy_of(own))


@pytest.mark.parametrize(
    ("centre", "spread", "range_"),
    [
        (55, 9, (18, 110)),
        (55, 9, None),
        (500, 100, (0, 1e10)),
        (1e-3, 1e-4, None),
        (4e-12, 1e-12, (0, 1e-10)),
        (1.7e12, 1e9, (1e12, 2e12)),
    ],
)
def test_the_scaling_is_the_pooled_mean_and_deviation(centre, spread, range_):
    columns = [
        Column(name="x", range=range_),
        Column(name="same", range=(0, 10)),
        Column(name="absent", range=(0, 10)),
    ]
    features = Features([*columns, Column(name="y", levels=("no", "yes"))], "y")
    values = np.random.default_rng(0).normal(centre, spread, 300)
    values[::7] = np.nan
    matrix = np.column_stack([values, np.full(300, 3.3), np.full(300, np.nan)])
    totals = simulate([features.sums(rows, None) for rows in np.split(matrix, 3)]).sum
    scaling = features.scaling_from_sums(totals)
    assert scaling["mean"] == pytest.approx([np.nanmean(values), 3.3, 0], rel=1e-7, abs=0)
    assert scaling["scale"] == pytest.approx([np.nanstd(values), 1, 1], rel=1e-4, abs=0)
