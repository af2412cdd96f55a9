"""Each strategy against a plain NumPy version that reads every node's update."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from digits_plan import Digits, digits

from secagg import PeerError, UsageError
from secagg.federation import (
    Clipped,
    Experiment,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedYogi,
    NodeUpdate,
    RegSimAgg,
    Scaffold,
)
from secagg.federation._functions import BUILT_IN
from secagg.federation._percentile import secure_percentiles

DATA = digits({"a": 120, "b": 40, "c": 75, "d": 200})
BUFFERS = ("norm.running_mean", "norm.running_var", "norm.num_batches_tracked")
each_scheme = pytest.mark.parametrize("scheme", ["lom", "plain"])


def arrays(tensors):
    return {name: tensor.double().numpy() for name, tensor in tensors.items()}


def observe(strategy, scheme="lom", rounds=3, plan=Digits, **options):
    """Per round: the previous model, the nodes' models, their samples, and the new model."""

    def watched(round):
        previous, model, kept = arrays(round.previous), strategy(round), []
        nothing = {"nothing": torch.zeros(())}
        round.sum(lambda update: kept.append(update) or nothing, tag="peek", like=nothing)
        updates = [arrays(update.parameters) for update in kept]
        seen.append((previous, updates, np.array([each.samples for each in kept]), arrays(model)))
        return model

    seen = []
    model_args = {"batch_norm": True}
    Experiment(plan, DATA, model_args=model_args, strategy=watched, scheme=scheme, **options).run(
        rounds
    )
    assert len(seen) == rounds
    return seen


def mean(updates, name, weights):
    return np.average([update[name] for update in updates], axis=0, weights=weights)


def check(got, expected, name, tolerance=0.0):
    rounding = 0.5 if name.endswith("tracked") else 3e-7
    np.testing.assert_allclose(got[name], expected, rtol=0, atol=rounding + tolerance)


@each_scheme
def test_fedavg(scheme):
    for _, updates, samples, model in observe(FedAvg(), scheme):
        for name in model:
            check(model, mean(updates, name, samples), name)


@each_scheme
def test_fedavgm(scheme):
    velocity = {}
    for previous, updates, samples, model in observe(FedAvgM(learning_rate=0.7), scheme):
        for name in model:
            average = mean(updates, name, samples)
            velocity[name] = 0.9 * velocity.get(name, 0) + previous[name] - average
            expected = average if name in BUFFERS else previous[name] - 0.7 * velocity[name]
            check(model, expected, name)


@pytest.mark.parametrize("kind", [FedAdam, FedYogi])
def test_adaptive_optimizers_follow_the_paper_and_step_no_buffer(kind):
    m, v = {}, {}
    for previous, updates, samples, model in observe(kind(learning_rate=0.05, beta2=0.5)):
        for name in model:
            average = mean(updates, name, samples)
            d, old = average - previous[name], v.get(name, 1e-6)
            m[name] = 0.9 * m.get(name, 0) + 0.1 * d
            yogi = old - 0.5 * d**2 * np.sign(old - d**2)
            v[name] = yogi if kind is FedYogi else 0.5 * old + 0.5 * d**2
            step = 0.05 * m[name] / (np.sqrt(v[name]) + 1e-3)
            check(model, average if name in BUFFERS else previous[name] + step, name, 1e-6)


@each_scheme
def test_scaffold_keeps_the_mean_control_variate_of_all_nodes(scheme):
    def strategy(round):
        model = Scaffold(learning_rate=0.5)(round)
        controls.append((round.cohort, arrays(round.state)))
        return model

    def three_of_four(context):
        return np.delete(context.nodes, context.round).tolist()

    controls, own = [], {node: {} for node in DATA}
    seen = observe(strategy, scheme, selection=three_of_four)
    server = {}
    for (previous, updates, samples, model), (cohort, got) in zip(seen, controls, strict=True):
        for name in model.keys() - set(BUFFERS):
            check(model, (previous[name] + mean(updates, name, samples)) / 2, name)
            for node, update, rows in zip(cohort, updates, samples, strict=True):
                gradient = (previous[name] - update[name]) / (np.ceil(rows / 32) * 0.3)
                own[node][name] = own[node].get(name, 0) - server.get(name, 0) + gradient
            server[name] = sum(each.get(name, 0) for each in own.values()) / 4
            check(got, server[name], f"scaffold/{name}", 2e-6)


@each_scheme
@pytest.mark.parametrize("percentile", [80, 35])
def test_clipped(scheme, percentile, recwarn):
    strategy = Clipped() if percentile == 80 else Clipped(percentile=percentile)
    for previous, updates, samples, model in observe(strategy, scheme):
        for name in model:
            changes = np.array([update[name] - previous[name] for update in updates])
            limit = np.percentile(abs(changes), percentile, method="inverted_cdf")
            clipped = changes if name.endswith("tracked") else changes.clip(-limit, limit)
            expected = previous[name] + np.average(clipped, axis=0, weights=samples)
            check(model, expected, name, limit / 256)
    assert not [each for each in recwarn if "clipping" in str(each.message)]


@each_scheme
def test_regsimagg(scheme):
    for _, updates, samples, model in observe(RegSimAgg(), scheme):
        for name in model:
            d = np.array([abs(mean(updates, name, None).sum() - u[name].sum()) for u in updates])
            u = d.sum() / (d + 1e-5)
            weights = samples / samples.sum() + u / u.sum()
            check(model, mean(updates, name, weights / weights.sum()), name)


@pytest.mark.parametrize("strategy", [FedAvg(), FedAvgM(), Scaffold(), Clipped(), RegSimAgg()])
def test_a_frozen_layer_stays_put(strategy):
    class Frozen(Digits):
        def init_model(self):
            model = super().init_model()
            model.body.requires_grad_(False)
            return model

    for previous, _, _, model in observe(strategy, plan=Frozen, rounds=2):
        assert np.array_equal(model["body.weight"], previous["body.weight"])


@pytest.mark.parametrize("strategy", [FedAvgM(), Scaffold(learning_rate=0.5)])
def test_tied_weights_take_the_servers_step_under_every_name(strategy):
    class Tied(Digits):
        def init_model(self):
            shared = torch.nn.Linear(64, 64)
            return torch.nn.Sequential(shared, torch.nn.Tanh(), shared)

    model = Experiment(Tied, DATA, strategy=strategy).run(2).parameters
    assert torch.equal(model["0.weight"], model["2.weight"])


@pytest.mark.parametrize("bits", [None, 16])
@pytest.mark.parametrize("strategy", ["fedadam", "scaffold", "clipped", "regsimagg"])
def test_a_mask_of_infinities_comes_back(strategy, bits):
    class Masked(Digits):
        def init_model(self):
            model = super().init_model()
            model.register_buffer("mask", torch.full((20, 20), -torch.inf).triu(1))
            return model

    result = Experiment(Masked, DATA, strategy=strategy, bits=bits).run(1)
    assert torch.equal(result.parameters["mask"], Masked().model.mask)
    unmasked = Experiment(Digits, DATA, strategy=strategy, scheme="plain").run(1).parameters
    torch.testing.assert_close(result.parameters["head.weight"], unmasked["head.weight"])


def update_of(values, previous, received):
    parameters = {name: torch.as_tensor(each) for name, each in values.items()}
    return NodeUpdate("a", parameters, previous, 1, received, {})


@pytest.mark.parametrize("function", ["clipped/fractions", "clipped/mean"])
def test_a_server_cannot_choose_a_limit_for_each_value(function):
    update = update_of({"w": [1.0, 2.0]}, {"w": torch.zeros(2)}, {"w": torch.tensor([0, 65])})
    with pytest.raises(PeerError, match="one number"):
        BUILT_IN[function](update)


@pytest.mark.filterwarnings("ignore:clipping leaves")
def test_percentiles_hold_their_accuracy_over_the_whole_range():
    rng = np.random.default_rng(0)
    values = {
        node: {
            "wide": 10 ** rng.uniform(-15, 15, 500),
            "mostly zero": rng.random(100) * (rng.random(100) < 0.1),
            "edges": np.array([1.0, 2.0, 2.0]),
            "none": np.zeros(0),
        }
        for node in DATA
    }

    def summed(function, *, like, send=None):
        results = [function(update_of(own, zeros, send)) for own in values.values()]
        return {name: sum(each[name] for each in results).double() for name in like}

    zeros = {name: torch.tensor(0 * each) for name, each in values["a"].items()}
    found = secure_percentiles(SimpleNamespace(previous=zeros, sum=summed, trainable=()), 80)
    assert found.pop("none") == 0
    for name, got in found.items():
        pooled = np.concatenate([each[name] for each in values.values()])
        exact = np.percentile(pooled, 80, method="inverted_cdf")
        assert abs(got - exact) <= exact / 256


def test_a_users_strategy_can_run_its_own_sums():
    def equal_weights(round):
        assert round.train(upload_update=False).parameters == {}
        like, send = {"n": torch.tensor(0)}, {"k": torch.tensor(2)}
        rows = round.sum(
            lambda u: {"n": u.samples * u.received["k"]}, tag="n", like=like, send=send
        )
        assert rows["n"] == 2 * (96 + 32 + 60 + 160)
        return round.mean(lambda update: update.parameters, tag="model", weighted=False)

    for _, updates, _, model in observe(equal_weights, rounds=1):
        check(model, mean(updates, "head.weight", None), "head.weight")


def test_a_node_function_sees_its_own_validation_scores():
    def strategy(round):
        result, nothing = round.train(validate=True), {"nothing": torch.zeros(())}
        round.sum(lambda u: own.append(u.metrics) or nothing, like=nothing)
        pooled.update(result.metrics)
        return result.parameters

    own, pooled = [], {}
    table = Experiment(Digits, DATA, strategy=strategy).run(1).table
    assert len({each["local/accuracy"] for each in own}) > 1
    for name in ("global/accuracy", "local/accuracy"):
        average = np.average([each[name] for each in own], weights=[24, 8, 15, 40])
        assert pooled[name] == pytest.approx(average)
    assert pooled["global/accuracy"] == pytest.approx(table["accuracy"][0])


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (lambda round: round.previous, "must call round.train"),
        (lambda round: round.sum(lambda u: u.parameters, tag="t"), "before asking"),
        (lambda round: (round.train(), round.train()), "once a round"),
        (lambda round: round.train(upload_update=False).parameters, "does not fit"),
        (lambda round: (round.train(), round.sum(lambda u: {}, tag="t")), "does not match like"),
        (lambda r: (r.train(), [r.sum(lambda u: u.parameters, tag="t") for _ in "12"]), "its own"),
    ],
)
def test_a_strategys_mistakes_are_named(strategy, message):
    with pytest.raises(UsageError, match=message):
        Experiment(Digits, DATA, strategy=strategy).run(1)
