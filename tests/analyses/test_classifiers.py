"""A study that trains a classifier on a table ends with its AUC and its calibration."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from analysis_runs import OpenSums, cox, describe, patients, rehearsed
from pinned_sites import NAMES, Consortium, on_tables, with_task
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from secagg import DropoutError, PeerError, UsageError
from secagg._study.statistics.calibration import calibration, held_out_rows

POOLED = {"label": "ill", "rounds": 3, "args": {"metrics": ["pooled_roc_auc"]}}


def calibrated(folder, labels, log_odds, min_cell=5):
    both = np.column_stack([-log_odds, log_odds])
    sites = [held_out_rows(labels[site::3], both[site::3]) for site in range(3)]
    sums = OpenSums(folder, patients(9), {"any": describe()})
    return sums.follow(calibration(["no", "yes"], min_cell), sites), sums.sums


@pytest.mark.parametrize(("middle", "spread"), [(0, 1.5), (-4.5, 1), (-9, 3.5), (0, 0.3)])
def test_the_bins_give_nearly_the_rows_own_auc_and_delongs_interval(tmp_path, middle, spread):
    draw = np.random.default_rng(0)
    log_odds = draw.normal(middle, spread, 6000)
    labels = (draw.random(6000) < expit(log_odds)).astype(float)
    table, _ = calibrated(tmp_path, labels, log_odds)
    ranks = np.argsort(np.argsort(log_odds))
    bins = np.searchsorted(table["rows"].cumsum(), ranks, side="right")
    for column, values in ("observed", labels), ("predicted", expit(log_odds)):
        np.testing.assert_allclose(table[column], np.bincount(bins, values) / np.bincount(bins))
    wins = (1 + np.sign(bins[labels == 1, None] - bins[labels == 0])) / 2
    auc, variance = wins.mean(), sum(wins.mean(1 - a).var(ddof=1) / wins.shape[a] for a in (0, 1))
    ends = expit(logit(auc) + np.array([-1, 1]) * 1.959964 * variance**0.5 / (auc * (1 - auc)))
    assert table.loc[0, ["auc", "auc_lower", "auc_upper"]].tolist() == pytest.approx([auc, *ends])
    assert auc == pytest.approx(roc_auc_score(labels, log_odds), abs=0.01)


@pytest.mark.parametrize(("rows", "min_cell"), [(23, 5), (400, 5), (400, 70)])
def test_labels_are_summed_only_over_a_few_large_bins(tmp_path, rows, min_cell):
    log_odds = np.linspace(-6, 6, rows)
    table, sums = calibrated(tmp_path, np.arange(rows) % 2, log_odds, min_cell)
    assert 2 <= len(table) <= 10
    assert table["rows"].min() >= min_cell
    assert len(sums[1]) == 2 * len(table)
    assert sums[0][2:].tolist() == calibrated(tmp_path, log_odds > 0, log_odds)[1][0][2:].tolist()


@pytest.mark.parametrize(
    ("log_odds", "error"),
    [([0.0] * 9, "no class has 5 held-out rows"), ([np.nan] + [0] * 30, "no number")],
)
def test_too_few_rows_or_a_diverged_model_give_none(tmp_path, log_odds, error):
    with pytest.raises(UsageError, match=error):
        calibrated(tmp_path, np.arange(len(log_odds)) % 2, np.array(log_odds))


def test_bins_that_hide_the_ranks_give_no_auc(tmp_path):
    log_odds = np.linspace(-0.1, 0.1, 400)
    table, _ = calibrated(tmp_path, np.arange(400) % 4 < np.arange(400) / 100, log_odds)
    assert table["auc"].isna().all()
    assert table["tie_error"][0] > 0.1


def test_a_class_with_fewer_rows_than_the_studys_min_cell_is_left_out(tmp_path):
    frame = patients(900)
    frame.loc[:89, "ward"] = "rare"
    result = rehearsed(tmp_path, frame, {}, training={"label": "ward", "rounds": 1}, min_cell=35)
    assert set(result.calibration["class"]) == set("abc")
    assert result.calibration["rows"].min() >= 35


def test_a_study_with_analyses_and_training_uses_the_same_rows_for_both(tmp_path):
    frame, out = patients(1500).drop(columns="ward"), tmp_path / "run"
    frame.loc[:299, "age"] = frame.loc[300:599, "ill"] = None
    result = rehearsed(tmp_path, frame, {"hazard": cox("age")}, out=out, training=POOLED)
    assert result["hazard"].attrs["rows"] == 900
    assert result.calibration["rows"].sum() == result.training.table["scored_rows"].iloc[-1] == 180
    assert result.calibration["auc"][0] == pytest.approx(result.training.score, abs=0.02)
    page = (out / "report.html").read_text()
    for words in "Forest plot", "Learning curve", "Calibration plot", "rounds of training: 3":
        assert words in page


def test_each_of_several_classes_is_ranked_against_the_rest(tmp_path):
    result = rehearsed(tmp_path, patients(), {}, training={"label": "ward", "rounds": 1})
    assert result.calibration.groupby("class")["rows"].sum().to_dict() == dict.fromkeys("abc", 120)


@pytest.mark.parametrize("text", [on_tables(1, label="age"), on_tables(1, "check_model = false")])
def test_there_is_none_without_a_checked_classifier(tmp_path, text):
    sites = Consortium(tmp_path, text)
    assert sites.result().calibration is None
    assert ("a", "calibration") not in sites.seen
    other = Consortium(tmp_path / "other", text)
    other.tamper = lambda name, step, message: (
        with_task(message, stage="calibration") if step == "score 1" else message
    )
    with suppress(PeerError):
        other.result()
    assert other.refusals("a")[0]["reason"] == "the study has no calibration"


OWN_PLAN = """
import torch
from secagg.training import TrainingPlan


class Net(TrainingPlan):
    output_kind = "logits"

    def init_model(self):
        return torch.nn.Linear(self.model_args["features"], 2)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
"""


def with_own_plan(folder, more):
    return Consortium(folder, on_tables(1, 'plan = "plan.py:Net"'), plan=OWN_PLAN + more)


def test_there_is_none_for_a_plan_with_its_own_held_out_rows(tmp_path, caplog):
    sites = with_own_plan(tmp_path, "    def validation_data(self, data): return data")
    assert sites.result().calibration is None
    assert "has held-out rows of its own" in caplog.text


def test_repeating_it_gives_the_same_sums_even_if_the_plan_draws(tmp_path):
    more = "    def predict(self, x): return self.model(x) + torch.randn(len(x), 2)"
    sites = with_own_plan(tmp_path, more)
    first = sites.result().calibration
    shutil.rmtree(sites.out / "states/calibration")
    for name in NAMES:
        next(tmp_path.glob(f"{name}-state/study-*/calibration.bin")).unlink()
    assert sites.result().calibration.equals(first)


def test_a_site_that_missed_the_last_model_gets_it_in_a_later_run(tmp_path):
    sites = Consortium(tmp_path, on_tables(2), names=tuple("abcde"), threshold=2 / 3)
    sites.tamper = lambda name, step, message: (
        None if name == "e" and ("a", "train 2") in sites.seen else message
    )
    assert sites.result().calibration is None
    sites.tamper = lambda name, step, message: message
    assert sites.result().calibration["rows"].sum() == 80


def test_the_analyses_are_written_even_if_the_training_cannot_go_on(tmp_path):
    sites = Consortium(tmp_path, on_tables(1, '[analyses.one]\nkind = "describe"'))
    sites.tamper = lambda name, step, message: None if step == "train 1" else message
    with pytest.raises(DropoutError):
        sites.result()
    assert sorted(path.name for path in sites.out.glob("*.*")) == ["one.csv", "report.html"]


def test_a_site_calibrates_no_model_but_the_last(tmp_path):
    sites = Consortium(tmp_path, on_tables(2))
    sites.tamper = lambda name, step, message: (
        with_task(message, stage="calibration") if step == "train 2" else message
    )
    with pytest.raises(DropoutError, match="does not hold the last model"):
        sites.result()


def test_the_model_stands_if_a_site_is_away_and_a_later_run_adds_the_rest(tmp_path, caplog):
    sites = Consortium(tmp_path, on_tables(1))
    sites.tamper = lambda name, step, message: (
        None if (name, step) == ("b", "calibration") else message
    )
    result = sites.result()
    assert (result.calibration, result.training.best_round) == (None, 1)
    assert "has no AUC and no calibration plot" in caplog.text
    assert "There is none" in (sites.out / "report.html").read_text()
    sites.tamper = lambda name, step, message: message
    assert sites.result().calibration["rows"].sum() == 42
    assert [sites.refusals(name) for name in NAMES] == [[], [], []]
