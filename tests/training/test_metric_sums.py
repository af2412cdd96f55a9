"""What the sums of pooled metrics let a server see."""

import math
from dataclasses import replace

import pytest
import torch
from digits_plan import Digits

from secagg import Budget, UsageError
from secagg.training import DifferentialPrivacy

RULES = {"validation_ratio": 0.2, "sums": ["pooled_roc_auc"]}
ARGS = {"validation_ratio": 0.2, "metrics": ["pooled_roc_auc(label=3)", "f1"]}


class Failing(Digits):
    """Its predictions are `wild` at the site with 10 held-out rows."""

    def predict(self, inputs):
        wild = float(self.model_args["wild"]) if len(inputs) == 10 else 0
        return self.model(inputs).double()[:, :1].expand(-1, self.model_args["outputs"]) + wild


class Unreadable(Digits):
    def training_data(self, data):
        raise AssertionError("the rows were read")


@pytest.mark.parametrize("train", [False, True])
def test_a_site_refuses_the_pooled_auc_unless_its_rules_name_it(sites, train):
    federation = sites(Unreadable, rules=RULES | {"sums": ["scaffold"]})
    reply = federation.reply(federation.request(args=ARGS, train=train))
    assert "add 'pooled_roc_auc' to its sums" in reply.reason
    assert (reply.ok, federation.a.secagg.failures) == (False, 0)


def raw_sums(collector):
    aux = collector._sum.finish(False).aux
    return torch.cat([each for name, each in aux.items() if name.startswith("metrics/sums/")])


@pytest.mark.parametrize(
    ("metrics", "wild", "outputs"), [(ARGS["metrics"], "nan", 10), (["mse"], "1e9", 1)]
)
def test_a_missing_score_spoils_the_sums_too(sites, metrics, wild, outputs):
    federation, model_args = sites(Failing, rules=RULES), {"wild": wild, "outputs": outputs}
    request = federation.request(
        args=ARGS | {"metrics": metrics},
        model_args=model_args,
        train=False,
        spoilable_metrics=True,
        pooled_metrics=True,
    )
    result = federation.drive(collector := federation.open(request))
    assert (result.metrics_spoiled, result.metrics) == (True, {})
    assert raw_sums(collector).abs().min() > 1e3
    assert [node.secagg.failures for node in federation.nodes.values()] == [0, 1, 0]


def test_without_rules_a_diverged_site_makes_the_pooled_figures_nan(sites):
    federation, model_args = sites(Failing), {"wild": "nan", "outputs": 10}
    result = federation.round(federation.request(args=ARGS, model_args=model_args, train=False))
    assert [math.isnan(each) for each in result.metrics.values()] == [True, True]


def test_a_site_with_a_budget_sends_no_counts(sites):
    def rules(folder, name):
        return RULES | {"budget": Budget(100, 1e-5, folder / f"{name}.ledger")}

    federation = sites(rules=rules)
    args = ARGS | {"privacy": DifferentialPrivacy(noise_multiplier=20, max_grad_norm=1)}
    result = federation.drive(collector := federation.open(federation.request(args=args)))
    assert (result.metrics, bool(raw_sums(collector).any())) == ({}, False)


def test_counts_travel_in_place_of_the_sites_own_figures_even_in_a_sized_round(sites):
    federation = sites(rules=RULES)
    scored = federation.round(federation.request(0, args=ARGS, train=False))
    result = federation.drive(collector := federation.open(federation.request(args=ARGS), bits=8))
    assert {name: result.metrics[name] for name in scored.metrics} == pytest.approx(scored.metrics)
    assert not collector._sum.finish(False).aux["metrics"][:4, 0].any()
    assert result.unpooled == ()


def test_the_released_layout_says_which_figures_are_means(sites):
    federation, names = sites(), ["accuracy", "f1", "f1(label=3)", "roc_auc"]
    result = federation.round(federation.request(args=ARGS | {"metrics": names}, train=False))
    assert result.unpooled == ("global/f1", "global/roc_auc")


def test_a_site_never_sends_its_own_auc_as_the_pooled_one(sites):
    federation = sites(policy="off")
    request = federation.open(federation.request(args=ARGS), secure=False).request_for("a")
    reply = federation.a.run(replace(request, pooled_metrics=False))
    assert "needs a server of release 0.3" in reply.reason
    assert not reply.ok


def test_names_cannot_ask_for_an_upload_of_any_size(sites):
    federation, names = sites(), [f"pooled_roc_auc(classes={n})" for n in (99, 100)]
    with pytest.raises(UsageError, match="ask for fewer"):
        federation.open(federation.request(args=ARGS | {"metrics": names}))


class Sometimes(Digits):
    """`testing_step` gives its own F1 at the sites whose count of held-out rows is listed."""

    def testing_step(self, batch):
        return {"f1": 0.25} if len(batch[1]) in self.model_args["own"] else {}


@pytest.mark.parametrize("bits", [None, 8])
def test_sites_that_differ_on_whose_metric_it_is_show_neither_part(sites, bits):
    federation = sites(Sometimes, rules=RULES)
    args = ARGS | {"metrics": ["f1", "accuracy"]}

    def run(round, own):
        fields = {"model_args": {"own": own}, "spoilable_metrics": True, "pooled_metrics": True}
        collector = federation.open(federation.request(round, args=args, **fields), bits=bits)
        return federation.drive(collector), collector

    assert run(1, [10, 15, 20])[0].metrics["global/f1"] == 0.25
    result, collector = run(2, [10])
    assert ("global/f1" in result.metrics, "global/accuracy" in result.metrics) == (False, True)
    aux = collector._sum.finish(False).aux
    assert aux["metrics/0"][0] == 0
    assert aux["metrics/own/0/0"].abs().min() > 1e3
    assert aux["metrics/sums/0/0"].abs().min() > 1e3
