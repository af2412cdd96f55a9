"""Noise inside the sum, budgets, and the epsilon that nodes tell."""

import math

import pytest
import torch
from digits_plan import Digits, Personal, digits

from secagg import Budget, DropoutError, Noise, UsageError
from secagg._node.accounting import Cost, epsilon_of
from secagg.training import (
    DifferentialPrivacy,
    JointPrivacy,
    JsonLinesReceiver,
    MetricsStream,
    TrainingReply,
    zero_controls,
)

DATA = {"a": 12, "b": 8, "c": 10}
WIDE = {"width": 40}
NOISE = Noise(multiplier=4.0, clip_norm=0.5)
LOCAL = {"privacy": DifferentialPrivacy(noise_multiplier=4, max_grad_norm=1), "num_updates": 1}


def joint(multiplier=4.0, bound=1.0, **fields):
    privacy = JointPrivacy(
        noise_multiplier=multiplier, max_grad_norm=bound, **{"max_rows": 12} | fields
    )
    return {"privacy": privacy, "learning_rate": 0.5}


def budget(epsilon=10, unit="row", **rules):
    return lambda folder, name: {
        "budget": Budget(epsilon, 1e-5, folder / f"{name}.ledger", unit),
        **rules,
    }


def flat(parameters):
    return torch.cat([each.ravel() for each in parameters.values()])


def test_a_joint_round_is_one_step_on_the_pooled_rows(sites):
    federation = sites(data=digits(DATA))
    request = federation.request(args=joint(1e-6, 100.0))
    result = federation.round(request)
    plan = Digits()
    plan.load_shared_parameters(request.parameters)
    plan.training_step(digits({"all": 30})["all"].tensors).backward()
    for name, each in plan.model.named_parameters():
        torch.testing.assert_close(
            result.parameters[name], each - 0.5 * each.grad, rtol=0, atol=1e-4
        )
    assert (result.samples, result.metrics) == (30, {})


def test_the_sum_has_one_curators_noise_and_frozen_layers_get_none(sites):
    class Frozen(Digits):
        def init_model(self):
            model = super().init_model()
            model.head.requires_grad_(False)
            model.register_buffer("positions", torch.arange(5.0))
            return model

    federation = sites(Frozen, data=digits(DATA))
    request = federation.request(args=joint(100.0, sample_rate=0.5), model_args=WIDE)
    result = federation.round(request)
    assert float(flat(result.gradient).std()) * 15 == pytest.approx(100, rel=0.08)
    for name in ("head.weight", "head.bias", "positions"):
        assert torch.equal(result.parameters[name], request.parameters[name])
    bare = federation.request(2, args=joint(), model_args=WIDE, parameters=dict(request.parameters))
    assert federation.reply(bare).step == "merge_parameters"


@pytest.mark.parametrize(
    ("args", "options", "cost"),
    [
        ({}, {"noise": NOISE}, Cost("update", 4.0)),
        (joint(sample_rate=0.5), {}, Cost("joint", 4.0, 1, 0.5)),
        (LOCAL, {}, Cost("local", 4.0)),
    ],
    ids=["update", "joint", "local"],
)
def test_each_form_is_debited_until_the_budget_refuses(sites, args, options, cost):
    two = epsilon_of([cost, cost], 1e-5)
    federation = sites(data=digits(DATA), rules=budget(two * 1.05))
    for round in (1, 2):
        result = federation.drive(
            federation.open(federation.request(round, args=args), **options), restart=True
        )
        assert result.epsilon == pytest.approx(epsilon_of([cost] * round, 1e-5), rel=1e-2)
    with pytest.raises(DropoutError, match="budget"):
        federation.round(federation.request(3, args=args), **options)
    assert federation.a.secagg.rules.budget.spent == result.epsilon
    assert federation.a.secagg.failures == 0


def test_a_budget_releases_no_update_metric_or_time_without_noise(sites, tmp_path):
    held_out = {"validation_ratio": 0.25}
    with MetricsStream(JsonLinesReceiver(tmp_path / "streamed")) as stream:
        federation = sites(data=digits(DATA), rules=budget(**held_out), metrics=stream.sender("a"))
        assert federation.reply(federation.request(args=held_out)).step == "join"
        trained = federation.round(federation.request(args=held_out | LOCAL))
        assert "local/accuracy" in federation.a.last_round.metrics
        scored = federation.round(federation.request(args=held_out, train=False))
    for result in trained, scored:
        assert (result.metrics, result.seconds, result.epsilon) == ({}, {}, trained.epsilon)
    assert "budget" in scored.unscored["a"]
    assert not (tmp_path / "streamed").read_text()


@pytest.mark.parametrize("hook", ["training_data", "training_step"])
@pytest.mark.parametrize("form", ["update", "joint"])
def test_under_a_budget_a_failed_step_sends_zero_plus_noise(sites, hook, form):
    class Fragile(Digits):
        def training_data(self, data):
            if hook == "training_data" and self.model_args.get("fail"):
                raise KeyError("patient 4711")
            return data

        def training_step(self, batch):
            if self.model_args.get("fail") and batch[0].max() == 1:
                raise KeyError("patient 4711")
            return super().training_step(batch)

    args, options = ({}, {"noise": NOISE}) if form == "update" else (joint(), {})
    federation = sites(Fragile, data=digits(DATA), rules=budget())
    first = federation.round(federation.request(args=args, model_args=WIDE), **options)
    request = federation.request(2, args=args, model_args=WIDE | {"fail": True})
    second = federation.round(request, state_ids=first.state_ids, **options)
    deviation = 4 * 0.5 / 3 if form == "update" else 0.5 * 4 / 30
    moved = flat(second.parameters) - flat(request.parameters)
    assert float(moved.std()) == pytest.approx(deviation, rel=0.08)
    assert (second.samples, second.unscored) == (first.samples, {})
    assert second.epsilon > first.epsilon


def test_dp_sgd_does_not_go_on_from_layers_that_were_trained_without_it(sites):
    federation = sites(Personal, data=digits(DATA), rules=budget())
    ids = federation.round(federation.request(), noise=NOISE).state_ids
    assert federation.reply(federation.request(2, args=LOCAL), state_ids=ids).step == "load_state"


def test_a_node_refuses_a_sum_with_other_noise_than_its_request_describes(sites, monkeypatch):
    federation = sites(data=digits(DATA))
    monkeypatch.setattr(
        "secagg.training._server.collector.joint_noise", lambda _: Noise(4.0, 0.1, max_rows=12)
    )
    reply = TrainingReply.from_bytes(
        federation.a.handle(
            federation.open(federation.request(args=joint())).pending_messages()["a"]
        )
    )
    assert (reply.outcome, reply.step) == ("refused", "join")


def test_a_share_of_the_noise_does_not_meet_min_noise_multiplier(sites):
    federation = sites(data=digits(DATA), min_noise_multiplier=1)
    assert federation.reply(federation.request(args=joint())).step == "check_policy"


def test_what_noise_cannot_cover_is_refused_when_the_round_opens(sites):
    federation = sites(data=digits(DATA))
    for fields, options, why in [
        ({"aux": zero_controls(Digits())}, {"noise": NOISE}, "aux vars"),
        ({"upload_update": False}, {"noise": NOISE}, "sends none"),
        ({"args": LOCAL}, {"noise": NOISE}, "not both"),
        ({}, {"noise": NOISE, "secure": False}, "plain round"),
        ({}, {"noise": Noise(1, 1, max_rows=9)}, "JointPrivacy"),
        ({"args": joint() | {"learning_rate": None}}, {}, "learning_rate"),
    ]:
        with pytest.raises(UsageError, match=why):
            federation.open(federation.request(**fields), **options)
    collector = federation.open(federation.request(), noise=NOISE)
    assert federation.drive(collector).epsilon == pytest.approx(
        epsilon_of([Cost("update", 4)], 1e-5, "site")
    )
    with pytest.raises(UsageError, match="without their noise"):
        collector.open_sum("model")


def test_no_request_lowers_the_epsilon_of_a_node_without_a_budget(sites):
    def epsilon(federation, round, args):  # Never with a state id.
        return federation.reply(federation.request(round, args=args, report=True)).epsilon

    lax = {
        **LOCAL,
        "privacy": DifferentialPrivacy(noise_multiplier=4, max_grad_norm=1, delta=0.999),
    }
    federation, spoiled = sites(data=digits(DATA)), sites(data=digits(DATA))
    for round, args in enumerate([LOCAL, LOCAL, lax], 1):
        assert epsilon(federation, round, args) == epsilon_of([Cost("local", 4, round)], 1e-5)
    assert epsilon(federation, 4, {}) == epsilon(federation, 5, LOCAL) == math.inf
    assert (epsilon(spoiled, 1, {}), epsilon(spoiled, 2, LOCAL)) == (None, math.inf)


def test_the_rounds_in_a_state_of_release_one_still_count(sites):
    federation, parent = sites(data=digits(DATA)), None
    for steps in (3, 7):
        state = {"updates": torch.tensor(steps), "privacy": torch.tensor([[4.0, 1.0, steps]])}
        states = federation.a._states
        states.save(state_id := states.new_id(parent, None), state, "Digits")
        states.drop_others(state_id, parent)
        parent = state_id
    reply = federation.reply(federation.request(args=LOCAL, report=True), state_ids={"a": parent})
    assert reply.epsilon == epsilon_of([Cost("local", 4, 8)], 1e-5)
