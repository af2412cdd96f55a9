"""Sized rounds, lattice masks and noise, through an experiment."""

import math

import pytest
import torch
from digits_plan import Digits, digits, same
from study_sites import DATA, RULES, Sites

from secagg import Budget, Noise, PeerError, UsageError, noise_multiplier
from secagg._codec.kinds import Kind, identify
from secagg.federation import Experiment, ResumeError
from secagg.training import DifferentialPrivacy, JointPrivacy, TrainingArgs

WIDE = {"model_args": {"width": 64}}


def second_sums(sites):
    return sum(event == ("a", "second sum") for event in sites.seen)


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "clipped", "regsimagg"])
def test_bits_is_all_that_sized_rounds_need(tmp_path, strategy):
    def experiment(sites, **options):
        return Experiment(Digits, sites, strategy=strategy, **WIDE, **options)

    sites = Sites(tmp_path)
    experiment(sites.remote(), bits=16, out=tmp_path / "run").run(1)
    assert second_sums(sites) == 1
    sized = experiment(sites.remote(), bits=16, out=tmp_path / "run").run(2, resume=True)
    assert second_sums(sites) == 1  # The scales came through the checkpoint.
    exact = experiment(DATA).run(2)
    torch.testing.assert_close(sized.parameters, exact.parameters, rtol=0, atol=2e-3)
    assert sized.table["upload_bytes"][2] < exact.table["upload_bytes"][2] * 0.7


def test_a_site_that_vanishes_before_a_second_sum_costs_one_round(tmp_path):
    sites = Sites(tmp_path, threshold=2 / 3)
    sites.lost = lambda name, step: name == "b" and ("b", "second sum") in sites.seen
    result = Experiment(Digits, sites.remote(), bits=16, threshold=2 / 3, **WIDE).run(2)
    assert result.table["nodes"].tolist() == [0, 0, 3]


def test_a_checkpoint_has_the_oldest_version_that_holds_its_run(tmp_path):
    for version, options in ((1, {}), (2, {"bits": 16})):
        Experiment(Digits, DATA, out=tmp_path / str(version), **options).run(1)
        content = (tmp_path / str(version) / "checkpoint.bin").read_bytes()
        assert identify(content) == (Kind.EXPERIMENT_CHECKPOINT, version)
    with pytest.raises(ResumeError, match="differs in bits"):
        Experiment(Digits, DATA, out=tmp_path / "2").run(2, resume=True)


@pytest.mark.parametrize("strategy", ["fedavg", "clipped"])
def test_lattice_masks_give_the_plain_model(tmp_path, strategy):
    sites = Sites(tmp_path, scheme="lattice")
    lattice = Experiment(Digits, sites.remote(), scheme="lattice", strategy=strategy).run(2)
    plain = Experiment(Digits, DATA, scheme="plain", strategy=strategy).run(2)
    torch.testing.assert_close(lattice.parameters, plain.parameters, rtol=0, atol=1e-5)
    assert second_sums(sites) == 1


def test_noise_reaches_the_model_and_epsilon_the_table(tmp_path):
    multiplier = noise_multiplier(epsilon=2, delta=1e-5, rounds=3)
    options = {"noise": Noise(multiplier, clip_norm=0.01), "out": tmp_path, **WIDE}
    start = Experiment(Digits, DATA, **options).run(0)
    Experiment(Digits, DATA, **options).run(2, resume=True)
    result = Experiment(Digits, DATA, **options).run(3, resume=True)
    assert result.epsilon == result.table["epsilon"][3] == pytest.approx(2, rel=0.01)
    assert result.table["epsilon"][1] < result.table["epsilon"][2] < result.epsilon
    moved = result.parameters["body.weight"] - start.parameters["body.weight"]
    assert moved.std() == pytest.approx(multiplier * 0.01 * math.sqrt(3) / len(DATA), rel=0.1)


class WithMomentum(Digits):
    keep_optimizer = True

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)

    def validation_data(self, data):
        return data


def test_joint_dp_sgd_steps_the_plans_optimizer_across_a_resume(tmp_path):
    privacy = JointPrivacy(noise_multiplier=1e-4, max_grad_norm=50, max_rows=100)
    options = {"args": TrainingArgs(privacy=privacy), "out": tmp_path}
    plan = WithMomentum()
    plan.load_shared_parameters(Experiment(WithMomentum, DATA, **options).run(0).parameters)
    Experiment(WithMomentum, DATA, **options).run(1, resume=True)
    result = Experiment(WithMomentum, DATA, **options).run(3, resume=True)
    optimizer, rows = plan.init_optimizer(), digits({"all": 185})["all"].tensors
    for _ in range(3):
        optimizer.zero_grad()
        plan.training_step(rows).backward()
        optimizer.step()
    torch.testing.assert_close(result.parameters, {**plan.shared_parameters()}, rtol=0, atol=1e-3)


def test_sites_with_a_budget_train_without_a_score_until_it_is_spent(tmp_path):
    def experiment():
        args = TrainingArgs(privacy=privacy, validation_ratio=0.2)
        return Experiment(Digits, sites.remote(), args=args, out=tmp_path / "run")

    multiplier = noise_multiplier(epsilon=1, delta=1e-5, rounds=2)
    privacy = JointPrivacy(noise_multiplier=multiplier, max_grad_norm=1, max_rows=100)
    budget = {"epsilon": 1, "delta": 1e-5, "ledger": "a.ledger"}
    sites = Sites(tmp_path, rules=RULES | {"budget": {"epsilon": 1, "delta": 1e-5}})
    sites.configure("a", budget=budget)
    result = experiment().run(2)
    assert result.epsilon == pytest.approx(Budget(1, 1e-5, tmp_path / "a.ledger").spent)
    assert 0.99 < result.epsilon <= 1
    assert math.isnan(result.score)
    assert same(result.best_parameters, result.parameters)
    with pytest.raises(PeerError, match=r"(?s)too many sites refuse.*budget"):
        experiment().run(3, resume=True)


def test_local_dp_sgd_has_an_epsilon_too_and_other_runs_none():
    privacy = DifferentialPrivacy(noise_multiplier=2, max_grad_norm=1)
    args = TrainingArgs(privacy=privacy, validation_ratio=0.2)
    private, open = Experiment(Digits, DATA, args=args).run(2), Experiment(Digits, DATA).run(0)
    assert 0 < private.table["epsilon"][1] < private.epsilon
    assert open.epsilon is None
    assert "epsilon" not in open.table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "clipped"}, "only the noised mean"),
        ({"strategy": "scaffold"}, "only the noised mean"),
        ({"strategy": lambda r: (r.train(), r.sum(lambda u: u.parameters))}, "only the noised"),
        ({"bits": 16}, "leave bits out"),
        ({"scheme": "plain"}, "secure scheme"),
    ],
)
def test_what_noise_cannot_cover_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Experiment(Digits, DATA, noise=Noise(1, 1), **options).run(1)
