import logging
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
from digits_plan import Digits, Personal, digits, same
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from secagg import StorageError, UsageError
from secagg.training import TrainingArgs, zero_controls
from secagg.training._plans.data import to_device
from secagg.training._wire.messages import Upload


def trained(federation, **fields):
    reply = federation.reply(federation.request(**fields), secure=False)
    assert reply.ok, federation.a.last_round.error
    return federation.a.last_round


@pytest.mark.parametrize(
    ("args", "seen"),
    [
        ({}, 100),
        ({"epochs": 2}, 200),
        ({"epochs": 1.5}, 160),
        ({"epochs": 0.01}, 30),
        ({"epochs": 0.7, "batch_size": 10}, 70),
        ({"num_updates": 9}, 230),
        ({"num_updates": 5, "batch_maxnum": 1}, 130),
        ({"epochs": 3, "batch_maxnum": 2}, 180),
        ({"epochs": 3, "dry_run": True}, 30),
    ],
)
def test_the_length_of_training(sites, args, seen):
    assert trained(sites(policy="off"), args={"batch_size": 30, **args}).samples_seen == seen


def test_the_log_has_true_counts_and_percentages(sites, caplog):
    caplog.set_level(logging.INFO, "secagg.training")
    trained(sites(policy="off"), args={"batch_size": 30, "epochs": 2, "log_interval": 3})
    lines = [line.split(", loss")[0] for line in caplog.messages if line.startswith("epoch")]
    assert lines == [
        "epoch 1, update 3/8, samples 90/200 (45%)",
        "epoch 2, update 6/8, samples 160/200 (80%)",
        "epoch 2, update 8/8, samples 200/200 (100%)",
    ]


def test_a_seed_repeats_a_round_and_spares_the_callers_generators(sites):
    federation = sites(policy="off")
    one, again, other = (trained(federation, args={"seed": s}).parameters for s in (1, 1, 2))
    assert same(one, again)
    assert not same(one, other)
    request = federation.request()
    before = torch.get_rng_state()
    federation.a.run(request)
    assert torch.equal(before, torch.get_rng_state())


def test_batch_norm_is_spared_a_last_batch_of_one_row(sites):
    record = trained(sites(policy="off"), args={"batch_size": 33}, model_args={"batch_norm": True})
    assert (record.samples, record.samples_seen) == (100, 99)


def test_nested_batches_move_as_they_are():
    Pair = namedtuple("Pair", "x y")
    batch = OrderedDict(ids=["p", "q"], pair=Pair([torch.ones(2, 3)], (torch.ones(2),)))
    moved = to_device(batch, torch.device("meta"))
    assert (type(moved), moved["ids"]) == (OrderedDict, ["p", "q"])
    assert (type(moved["pair"].x), type(moved["pair"].y)) == (list, tuple)
    assert moved["pair"].x[0].is_meta
    assert moved["pair"].y[0].is_meta
    assert not batch["pair"].x[0].is_meta


def test_a_plans_own_loader_keeps_its_batches_when_split(sites):
    class Dicts(Digits):
        def training_data(self, data):
            def collate(rows):
                return dict(enumerate(torch.utils.data.default_collate(rows)))

            return DataLoader(data, batch_size=7, collate_fn=collate)

    args = {"validation_ratio": 0.3, "num_updates": 2}
    record = trained(sites(Dicts, policy="off"), args=args)
    assert (record.samples, record.samples_seen) == (70, 14)


@pytest.mark.parametrize(
    ("hook", "body", "message"),
    [
        ("training_step", lambda self: 0, "write Bad.training_step(self, batch)"),
        ("training_step", lambda self, batch: 1.0, "must return a Tensor, not float"),
        ("training_step", lambda self, batch: torch.ones(()), "still has its gradient"),
        ("init_model", lambda self: None, "must return a Module, not NoneType"),
        ("training_data", lambda self, data: [], "must return a Dataset or DataLoader, not list"),
        ("testing_step", lambda self, x, y: {}, "write Bad.testing_step(self, batch)"),
        ("init_optimizer", lambda self: Digits().init_optimizer(), "not another model's"),
        ("__init__", lambda self: None, "must take model_args"),
        ("init_model", lambda self: nn.LazyLinear(2), "no shape yet"),
        ("local", None, "must be a list"),
        ("local", ["hed"], "lists 'hed': no such layer"),
        (
            "training_data",
            lambda self, data: DataLoader(data, batch_sampler=[range(9), range(9, 100)]),
            "its own sampler",
        ),
    ],
)
def test_a_wrong_hook_gets_a_clear_error(sites, hook, body, message):
    federation = sites(type("Bad", (Digits,), {hook: body}), policy="off")
    parameters = Digits().shared_parameters()
    request = federation.request(parameters=parameters, args={"validation_ratio": 0.1})
    assert message in federation.a.run(request).reason


@pytest.mark.parametrize(
    "args",
    [
        {"epochs": 0},
        {"epochs": float("nan")},
        {"epochs": 1, "num_updates": 1},
        {"num_updates": 1.5},
        {"batch_size": True},
        {"validation_ratio": 2},
        {"log_interval": None},
        {"metrics": [1]},
    ],
)
def test_bad_arguments_are_named(args):
    with pytest.raises(UsageError, match=next(iter(args)).rstrip("s")):
        TrainingArgs(**args)


def test_a_tied_weight_stays_local_under_every_name():
    class Tied(Personal):
        def init_model(self):
            model = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 3)})
            model.head.weight = model.body.weight
            return model

    assert list(Tied().shared_parameters()) == ["body.bias"]


class Frozen(Digits):
    def init_model(self):
        model = super().init_model()
        model.body.requires_grad_(False)
        return model

    def training_data(self, data):
        return DataLoader(data, batch_size=25)


def by_hand(start, data, extra_loss):
    plan = Frozen()
    plan.load_shared_parameters(start)
    optimizer = plan.init_optimizer()
    for batch in plan.training_data(data):
        optimizer.zero_grad()
        terms = (extra_loss(name, each) for name, each in plan.model.head.named_parameters("head"))
        (plan.training_step(batch) + sum(terms)).backward()
        optimizer.step()
    return plan.shared_parameters()


def test_fedprox_equals_its_loss_term_and_skips_frozen_layers(sites):
    federation = sites(Frozen, policy="off")
    start = federation.request().parameters
    expected = by_hand(start, federation.a.data, lambda n, w: (w - start[n]).square().sum() * 0.4)
    got = trained(federation, args={"fedprox_mu": 0.8}).parameters
    torch.testing.assert_close(got, expected)
    assert torch.equal(got["body.weight"], start["body.weight"])


def test_scaffold_with_zero_corrections_is_fedavg(sites):
    federation = sites(policy="off")
    assert same(
        trained(federation).parameters, trained(federation, aux=zero_controls(Digits())).parameters
    )


def test_scaffold_follows_the_paper_over_two_rounds(sites):
    federation = sites(Frozen, policy="off")
    start, state_ids = federation.request().parameters, {}
    server = {name: torch.randn(start[name].shape) / 10 for name in ("head.weight", "head.bias")}
    own = dict.fromkeys(server, 0.0)
    for round in (1, 2):
        request = federation.request(round, aux={f"scaffold/{n}": c for n, c in server.items()})
        reply = federation.reply(request, secure=False, state_ids=state_ids)
        upload, state_ids = Upload.from_bytes(reply.upload), {"a": reply.state_id}
        end = by_hand(start, federation.a.data, lambda n, w: ((server[n] - own[n]) * w).sum())
        torch.testing.assert_close(upload.values, end)
        for name in server:
            change = (start[name] - end[name]) / (4 * 0.3) - server[name]
            torch.testing.assert_close(upload.aux[f"optimizer/scaffold/{name}"], change)
            own[name] = own[name] + change


@pytest.mark.parametrize("kind", ["classes", "logit", "probability", "sigmoid call"])
def test_built_in_metrics_match_scikit_learn(sites, kind):
    class Scored(Digits):
        def init_model(self):
            last = nn.Sigmoid() if kind == "probability" else nn.Identity()
            return nn.Sequential(nn.Linear(64, 10 if kind == "classes" else 1), last)

        def predict(self, inputs):
            output = self.model(inputs)
            return torch.sigmoid(output).squeeze(1) if kind == "sigmoid call" else output

    images, labels = digits({"a": 200})["a"].tensors
    images, labels = images - images.mean(0), labels if kind == "classes" else labels % 2
    federation = sites(Scored, policy="off")
    federation.a.data = TensorDataset(images, labels)
    names = ["accuracy", "precision", "recall", "f1", "roc_auc"]
    names += [] if kind == "classes" else ["mse", "mae"]
    got = trained(federation, train=False, args={"validation_ratio": 1, "metrics": names}).metrics

    plan = Scored()
    plan.load_shared_parameters(federation.request().parameters)
    output = plan.predict(images).detach().double().squeeze()
    if kind == "classes":
        guess, average = output.argmax(1), "macro"
        rest = [metrics.roc_auc_score(labels, output.softmax(1), multi_class="ovr")]
    else:
        guess, average = output > (0 if kind == "logit" else 0.5), "binary"
        error = (output - labels).numpy()
        rest = [metrics.roc_auc_score(labels, output), np.mean(error**2), np.mean(abs(error))]
    three = metrics.precision_recall_fscore_support(labels, guess, average=average, zero_division=0)
    expected = [metrics.accuracy_score(labels, guess), *three[:3], *rest]
    assert [got[f"global/{name}"] for name in names] == pytest.approx(expected, abs=1e-5)


def test_logits_between_0_and_1_are_not_taken_for_probabilities(sites):
    class Gated(Digits):
        def predict(self, inputs):
            return torch.sigmoid(self.model(inputs)[:, 0]) / 4

    federation = sites(Gated, policy="off")
    federation.a.data = TensorDataset(torch.rand(9, 64), torch.ones(9))
    record = trained(federation, train=False, args={"validation_ratio": 1})
    assert record.metrics["global/accuracy"] == 1


def test_a_metric_that_only_some_batches_have_covers_those(sites):
    class Patchy(Digits):
        def testing_step(self, batch):
            return {"dice": 1.0} if len(batch[0]) == 32 else {}

    federation = sites(Patchy, policy="off")
    request = federation.request(train=False, args={"validation_ratio": 1, "metrics": "dice"})
    result = federation.round(request, secure=False)
    assert (result.metrics, result.scored_rows) == ({"global/dice": 1}, {"global/dice": 6 * 32})


def test_a_layer_outside_the_optimizer_sends_no_gradient_as_a_control_variate(sites):
    class HeadOnly(Digits):
        def init_optimizer(self):
            return torch.optim.SGD(self.model.head.parameters(), lr=0.3)

    federation = sites(HeadOnly, policy="off")
    request = federation.request(aux=zero_controls(Digits()), args={"fedprox_mu": 0.1})
    aux = federation.round(request, secure=False).aux
    assert aux["scaffold/head.weight"].any()
    assert not aux["scaffold/body.weight"].any()


def test_export_and_import_as_safetensors(tmp_path):
    one, other, path = Personal({"batch_norm": 1}), Personal({"batch_norm": 1}), tmp_path / "m"
    one.export_model(path)
    other.import_model(path)
    assert same(safetensors.torch.load_file(path), one.model.state_dict())
    assert same(other.model.state_dict(), one.model.state_dict())
    with pytest.raises(StorageError, match="exists"):
        one.export_model(path)
    with pytest.raises(UsageError, match=r"body\.weight"):
        Personal({"batch_norm": 1, "width": 3}).import_model(path)
    path.write_bytes(b"not a model")
    with pytest.raises(StorageError, match="damaged"):
        other.import_model(path)
