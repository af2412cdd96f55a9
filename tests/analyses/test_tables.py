"""Table 1 is what pandas gives, and the life table is what a direct calculation gives."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from analysis_runs import OpenSums, curves, describe, patients, rehearsed

from secagg import UsageError
from secagg._study.statistics.moments import Moments
from secagg._study.statistics.quartiles import grid_step

RANGES = {"age": {"range": [18, 110]}, "weight": {"range": [0, 300]}}


def test_table_one(tmp_path):
    frame = patients(601)
    frame.loc[::7, "weight"] = frame.loc[::9, "sex"] = None
    frame["tiny"] = np.random.default_rng(1).lognormal(size=len(frame)) * -1e-7
    table = rehearsed(tmp_path, frame, {"one": describe("ward")}, RANGES)["one"]
    steps = table.attrs["quartile_steps"]
    assert steps == {"age": 0.01, "weight": 0.1, "days": 0.1, "tiny": 1e-10}
    groups = {"(all)": frame, **dict(list(frame.groupby("ward")))}
    assert len(table) == 4 * (4 + 6) + 3
    for line in table.to_dict("records"):
        own, first = groups[line["group"]][line["column"]], groups["a"][line["column"]]
        assert line["missing"] == own.isna().sum()
        own, first = own.dropna(), first.dropna()
        if line["level"]:
            own, first = own == line["level"], first == line["level"]
            assert (line["count"], line["share"]) == pytest.approx(
                (own.sum(), own.mean()), rel=1e-12
            )
        else:
            found = line["count"], line["mean"], line["sd"]
            assert found == pytest.approx((len(own), own.mean(), own.std()), rel=1e-11, abs=0)
            above = [line["q1"], line["median"], line["q3"]] - own.quantile([0.25, 0.5, 0.75])
            assert (above / steps[line["column"]]).between(-1e-9, 1).all()
        if line["group"] in ("b", "c"):
            variance = sum(each.var(ddof=0 if line["level"] else 1) for each in (own, first)) / 2
            assert line["smd"] == pytest.approx(
                (own.mean() - first.mean()) / variance**0.5, rel=1e-9
            )
        else:
            assert math.isnan(line["smd"])


@pytest.mark.parametrize("rows", range(5, 13))
def test_quartiles_of_values_on_the_grid_are_exact_however_skewed(tmp_path, rows):
    for values in ([0.3] * rows, [0.1] * 2 + [99.7] * (rows - 2), np.arange(rows) ** 2 / 10):
        frame = pd.DataFrame({"site": np.arange(rows) % 3, "x": values})
        table = OpenSums(
            tmp_path, frame, {"one": describe()}, {"x": {"range": [0, 100]}}, min_cell=2
        ).run()["one"]
        found = table.loc[0, ["q1", "median", "q3", "sd"]].tolist()
        expected = [*frame["x"].quantile([0.25, 0.5, 0.75]), frame["x"].std()]
        assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("ends", "step"),
    [((18, 110), "0.01"), ((0, 100), "0.01"), ((0, 100.5), "0.1"), ((0.1, 1.1), "0.0001")],
)
def test_the_grid_has_at_most_ten_thousand_steps(ends, step):
    assert grid_step(ends, Moments(0, 1)) == Fraction(step)


def test_quartiles_on_too_coarse_a_grid_come_with_a_caution(tmp_path, caplog):
    draw = np.random.default_rng(0)
    frame = patients()[["site", "age"]].assign(
        load=draw.lognormal(4, 3, 600).round(), visits=draw.poisson(0.2, 600), same=3.0
    )
    ranges = {"load": {"range": [0, 1e7]}, "visits": {"range": [0, 50]}}
    rehearsed(tmp_path, frame, {"one": describe()}, ranges, out=tmp_path / "run")
    for text in caplog.text, (tmp_path / "run/report.html").read_text().replace("&#39;", "'"):
        assert "the quartiles of 'load' are only upper bounds" in text


def test_a_follow_up_that_ends_for_all_at_once_comes_with_a_caution(tmp_path):
    frame = patients()
    assert "cautions" not in OpenSums(tmp_path, frame, {"c": curves(every=30)}).run()["c"].attrs
    frame.loc[frame["days"] > 88, ["days", "died"]] = 88, "no"
    (caution,) = OpenSums(tmp_path, frame, {"c": curves(every=30)}).run()["c"].attrs["cautions"]
    assert "censored in the interval that ends at 90" in caution


def direct_life_table(rows, every):
    survival, greenwood, start, lines = 1, 0, 0, []
    while (at_risk := rows[rows["days"] >= start]).size:
        start += every
        ending = at_risk[at_risk["days"] < start]["died"]
        events, censored = (ending == "yes").sum(), (ending == "no").sum()
        exposed = len(at_risk) - censored / 2
        survival *= 1 - events / exposed
        ends = [math.nan] * 2
        if 0 < survival < 1:
            greenwood += events / (exposed * (exposed - events))
            reach = 1.959963984540054 * math.sqrt(greenwood) / abs(math.log(survival))
            ends = [math.exp(-math.exp(math.log(-math.log(survival)) + r)) for r in (reach, -reach)]
        lines.append([start, len(at_risk), events, censored, survival, *ends])
    return lines


def test_the_life_table(tmp_path):
    frame = patients()
    frame.loc[:2, ["ward", "days", "died"]] = "c", 1200, "yes"
    frame.loc[(frame["ward"] == "b") & (frame["days"] < 30), "died"] = "no"
    result = rehearsed(tmp_path, frame, {"wards": curves("ward", 30), "whole": curves()})
    figures = ["time", "at_risk", "events", "censored", "survival", "lower", "upper"]
    assert list(result["wards"].columns) == ["group", *figures]
    for ward, rows in frame.groupby("ward"):
        found = result["wards"].query("group == @ward")[figures]
        np.testing.assert_allclose(found, direct_life_table(rows, 30), rtol=1e-12, err_msg=ward)
    np.testing.assert_allclose(result["whole"][figures], direct_life_table(frame, 90), rtol=1e-12)
    assert {0, 1} <= set(result["wards"]["survival"])
    assert "log_rank" not in result["whole"].attrs


def test_a_time_on_an_edge_starts_the_next_interval_whatever_its_binary_digits(tmp_path):
    frame = patients().assign(days=0.3)
    table = OpenSums(tmp_path, frame, {"c": curves(every=0.1)}).run()["c"]
    assert table["time"].tolist() == [0.1, 0.2, 0.3, 0.4]


def test_too_many_intervals_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"beyond 1,000 intervals of 0\.5; make every larger"):
        OpenSums(tmp_path, patients(), {"c": curves(every=0.5)}).run()


def test_groups_that_never_meet_within_a_site_have_no_log_rank_test(tmp_path):
    frame = patients().assign(ward=lambda rows: rows["site"].map(dict(enumerate("abc"))))
    test = rehearsed(tmp_path, frame, {"c": curves("ward")}, out=tmp_path / "run")["c"].attrs
    assert test["log_rank_degrees"] == 0
    assert math.isnan(test["log_rank_p_value"])
    assert "there is no log-rank test" in (tmp_path / "run/report.html").read_text()
