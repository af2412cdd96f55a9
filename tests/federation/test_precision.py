"""What narrow words and 16-bit dtypes must not do to a study's model."""

import json
import warnings
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from digits_plan import Digits, digits
from study_sites import DATA, Sites
from torch import nn
from torch.utils.data import TensorDataset

from secagg import UsageError
from secagg.federation import (
    STRATEGIES,
    Clipped,
    Experiment,
    FedAdam,
    FedAvgM,
    FedYogi,
    ResumeError,
    Scaffold,
)
from secagg.federation._settings import described
from secagg.training import JointPrivacy, TrainingArgs, TrainingPlan

pytestmark = pytest.mark.filterwarnings(
    "ignore:an exact sum of 16-bit", "ignore:at bits=8", "ignore:the server's optimizer"
)

OWN_ROW = {f"s{row}": torch.full((10,), row) for row in range(6)}
LOSS = TrainingArgs(validation_ratio=0.2, metrics="loss")


class OwnRow(TrainingPlan):
    """Each site lowers its own row by two bfloat16 steps, so the mean moves by a third of one."""

    higher_is_better: ClassVar = {"loss": False}

    def init_model(self):
        start = torch.full((6, 100), 1.5, dtype=getattr(torch, self.model_args["dtype"]))
        return nn.Embedding.from_pretrained(start, freeze=False)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=2**-6)

    def training_data(self, data):
        return TensorDataset(data)

    def training_step(self, batch):
        return self.model(batch[0]).float().sum(1).mean()

    def testing_step(self, batch):
        return {"loss": self.training_step(batch)}


def moved(dtype, rounds=6, args=LOSS, resume=False, **options):
    experiment = Experiment(OwnRow, OWN_ROW, model_args={"dtype": dtype}, args=args, **options)
    return 1.5 - float(experiment.run(rounds, resume=resume).parameters["weight"].float().mean())


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (FedAvgM(momentum=0), {"bits": 16}),
        (FedAvgM(momentum=0), {"bits": 8}),
        (FedAvgM(momentum=0), {"scheme": "plain"}),
        (FedAvgM(momentum=0), {}),
        (FedAdam(learning_rate=0.005), {"bits": 16}),
        (FedYogi(learning_rate=0.005), {"bits": 16}),
    ],
)
def test_an_optimizer_adds_up_steps_that_bfloat16_cannot_hold(strategy, options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*erases")
        narrow = moved("bfloat16", strategy=strategy, **options)
    wide = moved("float32", strategy=strategy, scheme="plain")
    assert wide > 2**-7
    assert narrow == pytest.approx(wide, abs=2**-8 + 1e-3)


def test_an_optimizer_warns_once_that_it_adds_up_the_dither():
    with pytest.warns(RuntimeWarning) as seen:
        moved("bfloat16", 2, strategy="fedavgm", bits=16)
    assert sum("'weight'" in str(w.message) and "drift" in str(w.message) for w in seen) == 1


class Observer(nn.Module):
    """It keeps the very tensor that it is loaded with, and writes to it while it is scored."""

    def __init__(self):
        super().__init__()
        self.peak = torch.zeros(())

    def get_extra_state(self):
        return self.peak

    def set_extra_state(self, state):
        self.peak = state

    def forward(self, rows):
        if not self.training:
            self.peak.add_(rows.max())
        return rows


class Observed(OwnRow):
    def init_model(self):
        return nn.Sequential(super().init_model(), Observer())


def test_a_layer_cannot_write_into_the_model_that_its_site_holds():
    experiment = Experiment(Observed, OWN_ROW, model_args={"dtype": "float32"}, args=LOSS)
    assert experiment.run(2).parameters["1._extra_state"] == 0


def test_scaffold_steps_from_the_change_before_its_cast():
    assert moved("bfloat16", 1, strategy=Scaffold(learning_rate=3), scheme="plain") == 2**-7


def test_joint_dp_sgd_adds_them_up_too(tmp_path):
    privacy = JointPrivacy(noise_multiplier=1e-4, max_grad_norm=20, max_rows=10)
    options = {"args": TrainingArgs(validation_ratio=0.2, metrics="loss", privacy=privacy)}
    moved("bfloat16", 1, out=tmp_path, **options)
    assert moved("bfloat16", 3, out=tmp_path, resume=True, **options) == 2**-7


@pytest.mark.parametrize(
    "options", [{"bits": 16}, {"scheme": "plain"}, {}, {"strategy": Clipped(percentile=100)}]
)
def test_plain_averaging_warns_if_the_cast_erases_the_change(options):
    with pytest.warns(RuntimeWarning, match="erases most of the mean change"):
        assert moved("bfloat16", 1, **options) < 1e-3


def test_the_unrounded_model_comes_through_a_checkpoint(tmp_path):
    options = {"strategy": FedAvgM(momentum=0), "scheme": "plain", "out": tmp_path}
    assert moved("bfloat16", 1, **options) == 0
    assert moved("bfloat16", 2, resume=True, **options) == 2**-7


def test_rounding_to_8_bits_does_not_add_up():
    def drift(round):
        round.train()
        return round.rounded({n: each.double() + steps[n] for n, each in round.previous.items()})

    start = Experiment(Digits, DATA).run(0).parameters
    steps = {name: torch.full_like(each, 1e-4) for name, each in start.items()}
    steps["body.weight"][0, 0] = 0.1  # so a word stands for 2^-10, ten times the other steps
    result = Experiment(Digits, DATA, strategy=drift, bits=8).run(8)
    expected = {name: each + 8 * steps[name] for name, each in start.items()}
    torch.testing.assert_close(result.parameters, expected, rtol=0, atol=2**-11 + 1e-6)


def test_rounded_names_a_model_that_does_not_fit():
    with pytest.raises(UsageError, match="names and shapes"):
        Experiment(Digits, DATA, strategy=lambda round: round.rounded({})).run(1)


@pytest.mark.parametrize("nesterov", [False, True])
def test_fedavgm_is_torchs_sgd(nesterov):
    def watched(round):
        def train(**options):
            result = real_train(**options)
            for name, parameter in reference.items():
                parameter.grad = -result.change[name]
            optimizer.step()
            return result

        real_train, round.train = round.train, train
        return FedAvgM(learning_rate=0.7, momentum=0.8, nesterov=nesterov)(round)

    reference = Experiment(Digits, DATA).run(0).parameters
    optimizer = torch.optim.SGD(reference.values(), lr=0.7, momentum=0.8, nesterov=nesterov)
    result = Experiment(Digits, DATA, strategy=watched).run(3)
    torch.testing.assert_close(result.parameters, reference, rtol=0, atol=1e-6)


def test_nesterov_is_a_setting_only_where_it_is_set(tmp_path):
    @dataclass
    class Wrapper:
        inner: FedAvgM
        nesterov: bool = False

    released = {"learning_rate": 1.0, "momentum": 0.9}
    stored = described({"plain": FedAvgM(), "wrapped": Wrapper(FedAvgM())})
    assert json.loads(stored["plain"]) == ["FedAvgM", released]
    assert json.loads(stored["wrapped"]) == ["Wrapper", {"inner": released, "nesterov": False}]
    Experiment(Digits, DATA, strategy=FedAvgM(), out=tmp_path).run(0)
    with pytest.raises(ResumeError, match="differs in strategy"):
        Experiment(Digits, DATA, strategy=FedAvgM(nesterov=True), out=tmp_path).run(1, resume=True)


def test_a_round_without_a_sum_keeps_its_scales(tmp_path):
    def pausing(round):
        return Clipped()(round) if round.number != 2 else round.train().parameters

    sites = Sites(tmp_path)
    Experiment(Digits, sites.remote(), strategy=pausing, bits=16).run(3)
    assert ("a", "second sum") not in sites.seen[sites.seen.index(("a", "train 3")) :]


def test_a_skipped_round_keeps_the_scales(tmp_path):
    sites = Sites(tmp_path)
    sites.lost = lambda name, step: (name, step) == ("b", "train 2")
    result = Experiment(Digits, sites.remote(), bits=16).run(3)
    assert result.table["nodes"][2] == 0 < result.table["nodes"][3]
    assert sites.seen.count(("a", "second sum")) == 1


class DeadChannels(Digits):
    """Half of 300 channels are always zero, so their variances fall towards zero."""

    def init_model(self):
        first = nn.Linear(64, 300)
        nn.init.constant_(first.bias[::2], -100)
        return nn.Sequential(
            first, nn.ReLU(), nn.BatchNorm1d(300, momentum=0.9), nn.Linear(300, 10)
        )

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.01)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    "strategy",
    [
        "fedavg",
        pytest.param("regsimagg", marks=pytest.mark.long),
        pytest.param("fedadam", marks=pytest.mark.long),
        pytest.param("clipped", marks=pytest.mark.long),
    ],
)
def test_no_variance_turns_negative(strategy, bits):
    def first_model(rounds, **options):
        models.clear()
        args = TrainingArgs(validation_ratio=0.2, batch_size=12, num_updates=10)
        Experiment(DeadChannels, DATA, args=args, strategy=watched, **options).run(rounds)
        return models[0]

    def watched(round):
        model = STRATEGIES[strategy]()(round)
        assert model["2.running_var"].min() >= 0
        models.append(model)
        return model

    def outputs(model):
        plan = DeadChannels()
        plan.load_shared_parameters(model)
        return plan.model.eval()(digits({"all": 100})["all"].tensors[0]).detach()

    # Only the first round's models are compared, since further training amplifies their rounding.
    models = []
    sized, plain = outputs(first_model(3, bits=bits)), outputs(first_model(1, scheme="plain"))
    assert (sized - plain).norm() < (0.001 if bits == 16 else 0.05) * plain.norm()


def test_regsimagg_raises_a_variance_that_its_rounded_change_takes_below_zero():
    def overshooting(round):
        def mean(function, **options):
            result = real_mean(function, **options)
            if name in result:
                result[name] = -round.previous[name] - 1e-6
            return result

        real_mean, round.mean = round.mean, mean
        return STRATEGIES["regsimagg"]()(round)

    name, model_args = "norm.running_var", {"batch_norm": True}
    result = Experiment(Digits, DATA, model_args=model_args, strategy=overshooting).run(1)
    assert not result.parameters[name].any()


def test_a_sites_garbage_is_named_with_its_round_and_tensors():
    class Garbling(Digits):
        def training_data(self, data):
            self.is_broken = data is DATA["b"] and rounds[-1:] == [3]
            return data

        def training_step(self, batch):
            if self.is_broken:
                self.model.body.weight.data.normal_(0, 100)
            return super().training_step(batch)

    def strategy(round):
        rounds.append(round.number)
        return round.train().parameters

    rounds = []
    with pytest.warns(RuntimeWarning) as caught:
        Experiment(Garbling, DATA, strategy=strategy, bits=16).run(3)
    (message,) = [str(each.message) for each in caught if "garbage" in str(each.message)]
    assert "round 3" in message
    assert "'body.weight'" in message
