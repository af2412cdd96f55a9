import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from digits_plan import Digits, digits, same
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, StackDataset, SubsetRandomSampler

from secagg import Budget, UsageError
from secagg._node.accounting import Cost, epsilon_of
from secagg.training import DifferentialPrivacy, JointPrivacy, TrainingArgs
from secagg.training._dpsgd.steps import gaussian

PRIVACY = DifferentialPrivacy(noise_multiplier=1.0, max_grad_norm=1.0)


def test_private_training_adds_noise_that_the_seed_does_not_fix(sites):
    federation = sites(policy="off")
    privacy = DifferentialPrivacy(noise_multiplier=2.0, max_grad_norm=1e-3)
    request = federation.request(args={"privacy": privacy, "num_updates": 1, "batch_size": 20})
    first = federation.reply(request, secure=False)
    one = federation.a.last_round
    federation.reply(request, secure=False, state_ids={"a": first.state_id})
    other = federation.a.last_round
    noise = (one.parameters["body.weight"] - other.parameters["body.weight"]) / 2**0.5
    assert noise.std() == pytest.approx(0.3 * 2.0 * 1e-3 / 20, rel=0.3)
    assert 0 < one.metrics["privacy/epsilon"] < other.metrics["privacy/epsilon"]
    assert "train/loss" not in federation.round(request, secure=False).metrics


def test_the_noise_is_standard_normal():
    assert stats.kstest(gaussian(torch.Size([200, 500])).ravel(), "norm").pvalue > 1e-9


def test_noise_and_batches_depend_on_the_systems_bytes_alone(sites, monkeypatch):
    def update(seed):
        monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
        assert federation.a.run(federation.request(args={"privacy": PRIVACY, "seed": seed})).ok
        return federation.a.last_round.parameters

    federation = sites(data=digits({"a": 40, "b": 1, "c": 1}), policy="off")
    assert same(update(1), update(2))


def test_batches_of_dicts_may_be_empty(sites, monkeypatch):
    class Dicts(Digits):
        def training_data(self, data):
            return StackDataset(x=data.tensors[0], y=data.tensors[1])

        def training_step(self, batch):
            return super().training_step((batch["x"], batch["y"]))

    federation = sites(Dicts, policy="off")
    request = federation.request(args={"privacy": PRIVACY, "num_updates": 2})
    monkeypatch.setattr(os, "urandom", lambda count: b"\xc0" * count)  # 3/4: no row is drawn.
    assert federation.a.run(request).ok, federation.a.last_round.error
    assert federation.a.last_round.samples_seen == 0
    assert all(each.isfinite().all() for each in federation.a.last_round.parameters.values())


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda: [nn.BatchNorm1d(64)], "BatchNorm"),
        (lambda: [nn.BatchNorm1d(64, affine=False)], "BatchNorm"),
        (
            lambda: [
                nn.Unflatten(1, (8, 8)),
                nn.InstanceNorm1d(8, track_running_stats=True),
                nn.Flatten(),
            ],
            "would get no noise",
        ),
    ],
)
def test_statistics_that_the_noise_would_miss_never_leave(sites, layers, reason):
    class Normed(Digits):
        def init_model(self):
            return nn.Sequential(*layers(), nn.Linear(64, 10))

    federation = sites(Normed, policy="off")
    reply = federation.a.run(federation.request(args={"privacy": PRIVACY}))
    assert reason in reply.reason
    assert (reply.upload, federation.a.last_round.parameters) == (b"", None)


def test_rows_that_a_sampler_leaves_out_are_not_trained_on(sites):
    class Half(Digits):
        def training_data(self, data):
            return DataLoader(data, batch_size=10, sampler=SubsetRandomSampler(range(50)))

    federation = sites(Half, policy="off")
    assert "sampler" in federation.a.run(federation.request(args={"privacy": PRIVACY})).reason


def test_a_node_can_insist_on_noise(sites):
    federation = sites(min_noise_multiplier=1.0)
    for privacy in (None, DifferentialPrivacy(noise_multiplier=0.9, max_grad_norm=1.0)):
        reply = federation.reply(federation.request(args={"privacy": privacy}))
        assert (reply.outcome, reply.step) == ("refused", "check_policy")
        assert "noise_multiplier=1 " in reply.reason
    assert federation.reply(federation.request(args={"privacy": PRIVACY})).ok


def budgets(epsilon):
    return lambda folder, name: {"budget": Budget(epsilon, 1e-5, folder / f"{name}.ledger")}


def test_local_steps_are_debited_until_the_budget_is_spent(sites):
    federation = sites(data=digits(dict.fromkeys("abc", 40)), rules=budgets(6))
    privacy = replace(PRIVACY, delta=0.999)
    args = {"privacy": privacy, "batch_size": 10, "num_updates": 3}
    expected = [epsilon_of([Cost("local", 1, steps, 1 / 4)], 1e-5) for steps in (3, 6, 9)]
    assert expected[1] < 6 < expected[2]
    for round in 1, 2:  # No state's id is passed on, and the delta is the server's.
        result = federation.round(federation.request(round, args=args))
        assert result.epsilon == pytest.approx(expected[round - 1])
    assert "past its budget" in federation.reply(federation.request(3, args=args)).reason
    assert federation.a.secagg.rules.budget.spent == pytest.approx(expected[1])


def test_without_a_budget_no_request_lowers_epsilon(sites):
    def epsilon(privacy):
        assert federation.a.run(federation.request(args={"privacy": privacy})).ok
        return federation.a.last_round.metrics["privacy/epsilon"]

    federation = sites(policy="off")
    assert 0 < epsilon(PRIVACY) < epsilon(replace(PRIVACY, delta=0.999)) < math.inf
    assert epsilon(None) == epsilon(PRIVACY) == math.inf


def test_a_joint_step_is_the_mean_of_all_rows_clipped_gradients(sites):
    federation = sites(data=digits({"a": 5, "b": 3, "c": 4}))
    privacy = JointPrivacy(noise_multiplier=1e-4, max_grad_norm=0.5, max_rows=5)
    request = federation.request(args={"privacy": privacy, "learning_rate": 1})
    plan, expected = Digits(), 0
    plan.load_shared_parameters(request.parameters)
    for batch in DataLoader(digits({"all": 12})["all"]):
        parts = torch.autograd.grad(plan.training_step(batch), plan.model.parameters())
        norm = torch.cat([each.ravel() for each in parts]).norm()
        expected = expected + parts[-1] * min(1, 0.5 / norm) / 12
    got = federation.round(request).gradient["head.bias"]
    torch.testing.assert_close(got.float(), expected, atol=1e-4, rtol=0)


def test_a_joint_sample_is_credited(sites):
    federation = sites(rules=budgets(6))
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=1, max_rows=100, sample_rate=0.1)
    result = federation.round(federation.request(args={"privacy": privacy, "learning_rate": 1}))
    assert result.epsilon == pytest.approx(epsilon_of([Cost("joint", 1, 1, 0.1)], 1e-5), rel=1e-3)


@pytest.mark.parametrize("rules", [None, budgets(50)])
def test_a_bias_from_all_the_rows_never_leaves(sites, rules):
    class Primed(Digits):
        def training_data(self, data):
            self.model.head.bias.data = data.tensors[1].bincount().log()
            return data

    federation = sites(Primed, rules=rules)
    request = federation.request(args={"privacy": PRIVACY, "learning_rate": 1e-6})
    reply = federation.reply(request)
    if rules is None:
        assert "sets 'head.bias' while it reads the data" in reply.reason
    else:
        assert reply.ok
        sent = federation.a.last_round.parameters["head.bias"]
        torch.testing.assert_close(sent, request.parameters["head.bias"], atol=1e-4, rtol=0)


def test_held_out_rows_leave_nothing_in_a_private_update(sites):
    class Adapting(Digits):
        def predict(self, inputs):
            self.model.body.bias += 1000 * inputs.mean()
            return self.model(inputs)

    federation = sites(Adapting, policy="off")
    args = {"privacy": PRIVACY, "validation_ratio": 0.2}
    assert federation.a.run(federation.request(args=args)).ok
    assert federation.a.last_round.parameters["body.bias"].abs().max() < 10


@pytest.mark.parametrize("args", [{"epochs": 2}, {"num_updates": 3}, {"fedprox_mu": 0.1}])
def test_a_joint_round_has_no_length(args):
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=1, max_rows=5)
    with pytest.raises(UsageError, match=f"leave {next(iter(args))} out"):
        TrainingArgs(privacy=privacy, **args)


def test_a_bound_so_small_that_its_noise_would_underflow_is_refused():
    with pytest.raises(UsageError, match="max_grad_norm"):
        DifferentialPrivacy(noise_multiplier=0.4, max_grad_norm=5e-324)
