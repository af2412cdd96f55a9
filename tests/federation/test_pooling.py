"""A study's figures against scikit-learn's for all sites' rows together."""

import math
from dataclasses import replace

import pytest
import torch
from sklearn import metrics
from study_sites import RULES, Sites, step_of
from torch import nn
from torch.utils.data import TensorDataset

from secagg import UsageError
from secagg._link.messages import Hello
from secagg.federation import Experiment
from secagg.training import TrainingArgs, TrainingPlan

ALLOWING = RULES | {"sums": ["pooled_roc_auc"]}


class Echo(TrainingPlan):
    """Its outputs are its inputs, and it is scored on all of a site's rows."""

    output_kind = "logits"
    training_data = validation_data = lambda self, data: data

    def init_model(self):
        return nn.PReLU(init=1.0)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0)

    def training_step(self, batch):
        return self.model(batch[0]).mean()


def uneven(classes, *shape):
    """Outputs and labels, in an order that gives each site its own mix of classes."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (300, *shape), generator=generator).sort(0).values
    labels[60:] = labels[60:][torch.randperm(240, generator=generator)]
    output = nn.functional.one_hot(labels, classes).movedim(-1, 1).float()
    output += torch.randn(output.shape, generator=generator)
    output[100:, 0] += 1
    return output, labels


def split(*columns):
    parts = {"a": slice(60), "b": slice(60, 100), "c": slice(100, None)}
    return {name: TensorDataset(*(each[part] for each in columns)) for name, part in parts.items()}


def scored(names, data, plan=Echo, rounds=0, **options):
    args = TrainingArgs(metrics=list(names))
    return Experiment(plan, data, args=args, **options).run(rounds).table.iloc[-1]


@pytest.mark.parametrize(
    "scheme", ["lom", "plain", pytest.param("lattice", marks=pytest.mark.long)]
)
def test_averages_over_classes_that_some_sites_lack(scheme, caplog):
    output, labels = uneven(4)
    output = torch.cat([output, torch.full((300, 1), -9)], 1)  # a class that no site has
    expected = {
        f"{kind}(average={average})": getattr(metrics, f"{kind}_score")(
            labels, output.argmax(1), average=average
        )
        for kind in ("precision", "recall", "f1")
        for average in ("macro", "weighted", "micro")
    }
    expected["f1"] = expected["f1(average=macro)"]
    row = scored(expected, split(output, labels), scheme=scheme)
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-12)
    assert (row["scored_rows"], row["scored_nodes"]) == (300, 3)
    assert "mean of figures" not in caplog.text


def test_the_pooled_auc_counts_a_site_with_one_class_and_the_mean_points_to_it(caplog):
    output, labels = uneven(2)
    margin = output[:, 1] - output[:, 0]
    row = scored(["pooled_roc_auc", "roc_auc", "f1"], split(output, labels))
    assert row["pooled_roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, margin), abs=2e-4)
    assert row["f1"] == pytest.approx(metrics.f1_score(labels, margin > 0))
    assert (row["scored_rows"], row["scored_nodes"]) == (300, 3)
    assert abs(row["roc_auc"] - row["pooled_roc_auc"]) > 0.01
    (said,) = [each.message for each in caplog.records if each.name == "secagg.federation"]
    assert said.startswith("'roc_auc' is a mean of figures")
    assert "'pooled_roc_auc' gives that" in said


def test_the_pooled_auc_of_several_classes_at_sites_with_rules(tmp_path):
    output, labels = uneven(3)
    chance = output.double().softmax(1)
    expected = {
        "pooled_roc_auc(classes=3)": metrics.roc_auc_score(labels, chance, multi_class="ovr"),
        "pooled_roc_auc(label=[0, 2])": metrics.roc_auc_score(labels != 1, 1 - chance[:, 1]),
    }
    sites = Sites(tmp_path, split(output, labels), ALLOWING, plans=[Echo])
    row = scored(expected, sites.remote())
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=2e-4)


def test_a_study_says_at_once_that_a_site_does_not_allow_the_pooled_auc(tmp_path):
    sites = Sites(tmp_path, split(*uneven(2)), plans=[Echo])
    with pytest.raises(UsageError, match='add "pooled_roc_auc" to "sums"'):
        scored(["accuracy", "pooled_roc_auc"], sites.remote())
    assert {step for _, step in sites.seen} == {"hello"}


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (lambda margin: 3000 * margin, "logits"),
        (lambda margin: (margin - 20).sigmoid(), "probabilities"),
        (lambda margin: (margin / 2 + 0.5).clamp(0, 1), "probabilities"),
    ],
    ids=["sure", "rare", "0 and 1"],
)
def test_the_pooled_auc_of_extreme_scores(form, kind):
    output, labels = uneven(2)
    given, plan = form(output[:, 1] - output[:, 0]), type("Plan", (Echo,), {"output_kind": kind})
    got = scored(["pooled_roc_auc"], split(given, labels), plan)["pooled_roc_auc"]
    assert got == pytest.approx(metrics.roc_auc_score(labels, given), abs=1e-3)


@pytest.mark.parametrize(("spread", "is_told"), [(0, False), (0.02, True), (1, False)])
def test_scores_too_close_for_the_bins_are_told_of(caplog, spread, is_told):
    output, labels = uneven(2)
    scored(["pooled_roc_auc"], split(spread * output[:, 1] - 9, labels))
    assert ("may be off by over 0.01" in caplog.text) == is_told


def test_an_auc_of_one_class_is_missing_and_said_to_be(caplog):
    output, labels = uneven(2)
    row = scored(["accuracy", "pooled_roc_auc"], split(output, labels * 0))
    assert math.isnan(row["pooled_roc_auc"])
    assert "no node could measure 'pooled_roc_auc'" in caplog.text


def test_sites_count_by_their_labels_where_rows_are_padded():
    output, labels = uneven(3, 7)
    labels[100:, 2:] = -100
    known = labels != -100
    got = scored(["accuracy"], split(output, labels))
    right = metrics.accuracy_score(labels[known], output.argmax(1)[known])
    assert (got["accuracy"], got["scored_rows"]) == (pytest.approx(right), 300)


def test_errors_of_several_outputs_some_of_them_unknown():
    output, _ = uneven(3)
    target = output.flip(0).clone()
    target[:7, 1] = math.nan
    known = ~target.isnan()
    row = scored(["mse", "mae"], split(output, target))
    assert row["mse"] == pytest.approx(metrics.mean_squared_error(target[known], output[known]))
    assert row["mae"] == pytest.approx(metrics.mean_absolute_error(target[known], output[known]))


def test_with_a_site_of_release_0_2_the_pooled_auc_is_refused_and_means_are_told(tmp_path, caplog):
    def exchange(messages):
        for name, reply in sites.exchange(messages):
            if name == "b" and step_of(messages[name]) == "hello":
                reply = replace(Hello.from_reply(reply), newest=2).to_bytes()
            yield name, reply

    output, labels = uneven(3)
    sites = Sites(tmp_path, split(output, labels), ALLOWING, plans=[Echo])
    with pytest.raises(UsageError, match=r"site 'b' has release 0\.2, which cannot send"):
        scored(["pooled_roc_auc(label=1)"], sites.remote(exchange))
    assert {step for _, step in sites.seen} == {"hello"}
    row = scored(["accuracy", "f1"], sites.remote(exchange))
    assert row["accuracy"] == pytest.approx(metrics.accuracy_score(labels, output.argmax(1)))
    assert "'f1' is a mean of figures" in caplog.text


def test_a_site_whose_model_has_only_two_classes_counts_in_a_mean_that_is_told(caplog):
    output, labels = uneven(3)
    data = split(output, labels) | {"d": TensorDataset(torch.eye(2), torch.arange(2))}
    others = metrics.f1_score(labels, output.argmax(1), average="macro")
    assert scored(["f1"], data)["f1"] == pytest.approx((300 * others + 2) / 302)
    assert "'f1' is a mean of figures" in caplog.text


class Own(Echo):
    def testing_step(self, batch):
        labels = batch[1]
        found = {"count": 1 if labels.any() else 0.5, "val_auc": 0.5}
        return found | ({"ones": torch.where(labels == 1, 1, math.nan)} if labels.any() else {})


def test_a_site_that_never_has_one_metric_still_counts_in_the_others(caplog):
    output, labels = uneven(2)
    row = scored(["ones", "count", "accuracy"], split(output, labels), Own, maximize=True)
    assert (row["ones"], row["scored_rows"], row["scored_nodes"]) == (1, labels.sum(), 2)
    assert row["count"] == pytest.approx((60 * 0.5 + 240) / 300)
    assert row["accuracy"] == pytest.approx(metrics.accuracy_score(labels, output.argmax(1)))
    assert "node 'a' is left out of some or all scores: metric 'ones'" in caplog.text
    assert "mean of figures" not in caplog.text


def test_a_metric_that_no_site_returns_is_refused_at_the_start():
    with pytest.raises(UsageError, match="no node can measure 'once'"):
        scored(["accuracy", "once"], split(*uneven(2)), Own)


def test_a_plans_own_auc_is_said_to_be_a_mean(caplog):
    scored(["val_auc"], split(*uneven(2)), Own, maximize=True)
    assert "'val_auc' is a mean of figures for single sites or batches" in caplog.text


def test_with_too_many_classes_an_average_is_said_to_be_a_mean(caplog):
    output, labels = uneven(1025)
    assert (
        scored(["f1"], split(output + 99 * nn.functional.one_hot(labels, 1025), labels))["f1"] == 1
    )
    assert "'f1' is a mean of figures" in caplog.text


@pytest.mark.parametrize(("form", "is_told"), [(torch.sigmoid, True), (lambda x: x > 0, False)])
def test_probabilities_that_were_taken_for_logits_are_told_of_once(caplog, form, is_told):
    output, labels = uneven(2)
    plan = type("Plan", (Echo,), {"output_kind": None})
    scored(["accuracy"], split(form(output[:, 1]).float(), labels), plan, rounds=1)
    assert caplog.text.count("a site warns: guessed that Plan.predict gives logits") == is_told
