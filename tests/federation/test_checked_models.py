"""Under a handshake a study's sites check each model that is a round's mean, and refuse a lie."""

import logging
import re
from dataclasses import replace

import pytest
import torch
from blake3 import blake3
from digits_plan import Digits, same
from study_sites import DATA, Sites, step_of
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Noise, PeerError
from secagg._aggregator import collector as core_collector
from secagg._parties import model_feed
from secagg._torch.tensors import views_of
from secagg._values.patch import Patch
from secagg.federation import Experiment, SlidingWindow
from secagg.training import JointPrivacy, TrainingArgs
from secagg.training._server import study
from secagg.training._wire.packing import Packing

long = pytest.mark.long
ARGS = TrainingArgs(validation_ratio=0.2, metrics=["accuracy", "f1"])
SUMS = {"validation_ratio": 0.2, "sums": ["noise", "clipped", "scaffold"]}


class Mixed(Digits):
    """It has frozen tensors, small and large, a tie, BatchNorm and a mask of infinities."""

    def init_model(self):
        frozen, shared = nn.Linear(64, 20).requires_grad_(False), nn.Linear(20, 20)
        frozen_norm = nn.LayerNorm(20).requires_grad_(False)
        model = nn.Sequential(frozen, frozen_norm, shared, nn.BatchNorm1d(20), nn.Tanh(), shared)
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        return model


class Thawed(Mixed):
    def init_optimizer(self):
        self.model.requires_grad_(True)
        return super().init_optimizer()


class Half(Digits):
    dtype = torch.bfloat16

    def init_model(self):
        return super().init_model().to(self.dtype)

    def training_data(self, data):
        images, labels = data.tensors
        return TensorDataset(images.to(self.dtype), labels)


class Double(Half):
    dtype = torch.float64


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "secagg.integrations")
    return caplog


def sites_in(folder, **terms):
    return Sites(folder, rules=SUMS, plans=[Mixed, Thawed, Half, Double], handshake=True, **terms)


def checked(log, name):
    """The rounds whose means the site has checked."""
    found = re.findall(rf"'{name}' has checked that the model is the mean of round (\d+)", log.text)
    return list(map(int, found))


def warned(log):
    """How often the server, and the site "a", have said that a model cannot be checked."""
    return log.text.count("the sites cannot check"), log.text.count("'a' cannot check")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("plan", "options"),
    [
        (Mixed, {"bits": 16}),
        pytest.param(Mixed, {}, marks=long),
        pytest.param(Mixed, {"noise": Noise(0.01, 1.0)}, marks=long),
        pytest.param(Mixed, {"bits": 8, "selection": SlidingWindow(0.75)}, marks=long),
        pytest.param(Thawed, {"bits": 16}, marks=long),
        pytest.param(Half, {"bits": 16}, marks=long),
        pytest.param(Half, {}, marks=long),
    ],
)
def test_every_site_checks_every_mean(tmp_path, log, plan, options):
    sites = sites_in(tmp_path)
    table = Experiment(plan, sites.remote(), args=ARGS, **options).run(2).table
    assert table["scored_nodes"].tolist() == [4, 4, 4]
    assert [checked(log, name) for name in DATA] == [[1, 2]] * 4
    assert "cannot check" not in log.text


@long
def test_a_site_checks_a_mean_that_it_dropped_out_of_and_goes_on_after_a_resume(tmp_path, log):
    sites = sites_in(tmp_path, threshold=2 / 3)
    sites.lost = lambda name, step: (name, step) in [("a", "train 1"), ("b", "validate 3")]
    experiment = Experiment(Mixed, sites.remote(), bits=16, out=tmp_path / "out")
    experiment.run(2)
    assert experiment.run(4, resume=True).table["nodes"].tolist() == [0, 3, 4, 4, 4]
    assert [checked(log, name) for name in DATA] == [[1, 2, 3, 4]] * 4
    assert "cannot check" not in log.text


@long
def test_a_checked_patch_costs_little_more_and_gives_the_same_model(tmp_path):
    def run(terms, **options):
        return Experiment(Digits, DATA, terms=terms, model_args={"width": 1000}, **options).run(2)

    fresh, static = sites_in(tmp_path / "fresh").terms, Sites(tmp_path / "static").terms
    sent = [run(terms, bits=16).table["download_bytes"][2] for terms in (fresh, static)]
    assert sent[0] - sent[1] < 2000 * len(DATA)
    assert same(run(fresh).parameters, run(static).parameters)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fedadam", "bits": 16},
        pytest.param({"strategy": "clipped"}, marks=long),
        pytest.param(
            {
                "args": replace(
                    ARGS, privacy=JointPrivacy(noise_multiplier=1.0, max_grad_norm=1.0, max_rows=60)
                )
            },
            marks=long,
        ),
    ],
)
def test_both_sides_say_when_a_model_is_no_mean(tmp_path, log, options):
    table = Experiment(Digits, sites_in(tmp_path).remote(), **options).run(2).table
    assert table["nodes"].tolist() == [0, 4, 4]
    assert (warned(log), checked(log, "a")) == ((1, 2), [])


@long
def test_lattice_rounds_get_fresh_keys_and_no_word_of_checks(tmp_path, log):
    table = Experiment(Digits, sites_in(tmp_path, scheme="lattice").remote()).run(1).table
    assert table["scored_nodes"].tolist() == [4, 4]
    assert (warned(log), checked(log, "a")) == ((0, 0), [])


class Liar:
    """A server that sends `patch` as the sum of round 1, and a request for the model that fits."""

    def __init__(self, monkeypatch, folder):
        self.sites, self.patch, self.collectors = sites_in(folder), None, {}
        honest = study.StudyCollector._learn

        def learn(opened, collector, result):
            honest(opened, collector, result)
            self.feed, self.collectors[result.tag] = opened._feed, collector

        monkeypatch.setattr(study.StudyCollector, "_learn", learn)
        monkeypatch.setattr(model_feed, "patch_without_aux", lambda collector: self.patch)
        monkeypatch.setattr(study, "_gives", lambda *arguments: True)

    def true_patch(self, tag="train"):
        return core_collector.patch_without_aux(self.collectors[tag])

    def model_of(self, patch, **packing):
        self.patch, opened, start = patch, Patch(patch), self.feed._published
        origin = self.feed._last_origin
        origin = self.feed._last_origin = replace(
            origin, packing=replace(origin.packing, **packing)
        )
        base = origin.base(opened, start)
        mean = opened.applied_to(base) if opened.base_digest else base
        return views_of(origin.model(mean, start))

    def run(self, lie, plan=Digits, **options):
        """Return the number of sites that have scored the model which `lie` makes in round 1."""

        def strategy(round):
            trained = round.train()
            return lie(round, trained) if self.sites.trained() else trained.parameters

        experiment = Experiment(plan, self.sites.remote(), strategy=strategy, **options)
        return experiment.run(1).table["scored_nodes"][1]


@pytest.fixture
def liar(monkeypatch, tmp_path):
    return Liar(monkeypatch, tmp_path)


@pytest.mark.parametrize("bits", [16, pytest.param(None, marks=long)])
def test_sites_refuse_an_altered_mean(liar, log, bits):
    def altered(round, trained):
        patch = liar.true_patch()
        body = bytearray(patch[:-32])
        body[Patch(patch).listed["body.weight"].start + (0 if bits else 4)] ^= 1
        return liar.model_of(bytes(body) + blake3(bytes(body)).digest())

    assert liar.run(altered, bits=bits) == 0
    assert "a: it stopped, at step receive_model: this is not the sum that the nodes" in log.text
    assert liar.sites.seen.count(("a", "validate 1")) == 1


@long
def test_a_true_sum_cannot_stand_for_another_model(liar, log):
    def another(round, trained):
        liar.patch = liar.true_patch()
        return {name: each + 1 for name, each in trained.parameters.items()}

    assert liar.run(another, bits=16) == 0
    assert "not the sum that its patch holds" in log.text


def test_sites_take_no_packing_on_trust(liar, log):
    """The bundle's two zero biases swap their means, and the sum's tags cannot show that."""

    class Zeros(Thawed):
        def init_model(self):
            model = super().init_model()
            model[0].bias.zero_()
            return model

    def swapped(round, trained):
        return liar.model_of(liar.true_patch(), bundled=("1.bias", "0.bias", "1.weight"))

    liar.sites.plans.append(Zeros)
    with pytest.raises(PeerError, match="differ on which tensors are frozen"):
        liar.run(swapped, Zeros, bits=16)
    assert checked(log, "a") == []


@long
def test_sites_train_under_no_packing_but_their_plans(tmp_path, monkeypatch):
    def holding_back(opened, model, mode):
        return replace(Packing.agreed(model, mode), fixed=("head.weight",))

    monkeypatch.setattr(study.StudyCollector, "_packing", holding_back)
    with pytest.raises(PeerError, match="differ on which tensors are frozen"):
        Experiment(Digits, sites_in(tmp_path).remote(), bits=16).run(1)


def sent_back(update):
    return update.received


@long
def test_a_later_sum_cannot_stand_for_the_mean(liar, log):
    def own_choice(round, trained):
        round.mean(sent_back, send=round.previous | {"head.bias": torch.ones(10)})
        return liar.model_of(liar.true_patch("sum/sent_back"))

    liar.sites.functions = [sent_back]
    for name in DATA:
        liar.sites.configure(name, sums=["sent_back"])
    assert liar.run(own_choice) == 0
    assert "not that of the trained models" in log.text


@long
def test_a_sum_of_gradients_cannot_stand_for_the_mean(liar, log):
    privacy = JointPrivacy(noise_multiplier=1.0, max_grad_norm=1.0, max_rows=60)

    def gradients(round, trained):
        return liar.model_of(liar.true_patch())

    assert liar.run(gradients, Double, args=replace(ARGS, privacy=privacy)) == 0
    assert "not that of the trained models" in log.text


@long
def test_a_mean_without_its_second_sum_is_refused(liar, log, monkeypatch):
    def first_sum_alone(opened, ask):
        if not liar.patch and b"".join(opened.pending_asks().values()):
            opened.finish(partial=True)
            liar.patch = core_collector.patch_without_aux(opened)
        return honest(opened, ask)

    honest = core_collector.Collector.add
    monkeypatch.setattr(core_collector.Collector, "add", first_sum_alone)

    def half_done(round, trained):
        model = liar.model_of(liar.patch)
        assert torch.equal(model["body.weight"], round.previous["body.weight"])
        return model

    assert liar.run(half_done, bits=16) == 0
    assert "leaves out the second sum of 'body.weight'" in log.text


def test_a_model_cannot_come_in_the_form_of_release_0_2(tmp_path):
    def exchange(messages):
        for name, reply in sites.exchange(messages):
            is_hello = step_of(messages[name]) == "hello"
            yield name, reply.replace(b'"newest": 3', b'"newest": 2') if is_hello else reply

    sites = sites_in(tmp_path)
    with pytest.raises(PeerError, match="must name its model by a digest"):
        Experiment(Digits, sites.remote(exchange)).run(1)


def test_a_site_warns_of_aux_vars_that_could_steer_the_mean(tmp_path, log):
    def steering(round):
        aux = {f"scaffold/{name}": round.previous[name] - 7 for name in round.trainable}
        return round.train(aux=aux).parameters

    sites = sites_in(tmp_path).remote()
    Experiment(Digits, sites, strategy=steering, bits=16, args=ARGS).run(1, progress=False)
    assert "has sent 'a' aux vars, such as SCAFFOLD's control variates" in log.text


def values_of(update):
    return update.parameters


@long
def test_without_bits_a_later_sum_does_not_make_the_mean_look_old(tmp_path, log):
    def strategy(round):
        trained = round.train()
        round.mean(values_of)
        return trained.parameters

    rules = {"validation_ratio": 0.2, "sums": ["values_of"]}
    sites = Sites(tmp_path, rules=rules, functions=[values_of], handshake=True).remote()
    Experiment(Digits, sites, strategy=strategy, args=ARGS).run(1, progress=False)
    assert (checked(log, "a"), warned(log)) == ([1], (0, 0))
