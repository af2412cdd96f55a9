import os

import numpy as np
import pytest
import torch
from digits_plan import Digits, same
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, StackDataset, SubsetRandomSampler

from secagg.training import DifferentialPrivacy
from secagg.training._privacy import gaussian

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

    federation = sites(policy="off")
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
