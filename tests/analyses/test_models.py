"""The models give what statsmodels and R give on the pooled rows, through real secure sums."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from analysis_runs import (
    OpenSums,
    cox,
    curves,
    dealt,
    describe,
    linear,
    logistic,
    patients,
    rehearsed,
    shipped,
)
from statsmodels.duration.survfunc import survdiff

from secagg import UsageError
from secagg._study.statistics import newton
from secagg._study.statistics.questions import OwnRows

HEART = Path(__file__).parents[3] / "shared" / "data" / "heart-disease"
FIGURES = ["estimate", "std_error", "lower", "upper", "p_value"]


def regressors(frame, names):
    """From names such as age:sex=male."""
    found = {}
    for name in names:
        found[name] = np.ones(len(frame))
        for column, _, level in (part.partition("=") for part in name.split(":")):
            found[name] = found[name] * (frame[column] == level if level else frame[column])
    return pd.DataFrame(found, dtype=float)


def assert_same(table, fit):
    columns = fit.params, fit.bse, *np.asarray(fit.conf_int()).T, fit.pvalues
    expected = np.column_stack(columns)[: len(table)]
    np.testing.assert_allclose(table[FIGURES], expected, rtol=1e-7, atol=1e-10)


def assert_as_pooled(table, frame, outcome):
    sites = pd.get_dummies(frame["site"], dtype=float)
    x = pd.concat([regressors(frame, table["term"]), sites], axis=1).to_numpy()
    if pd.api.types.is_numeric_dtype(frame[outcome]):
        assert_same(table, sm.OLS(frame[outcome].to_numpy(), x).fit())
    else:
        assert_same(table, sm.Logit((frame[outcome] == "yes").to_numpy(), x).fit(tol=1e-12, disp=0))


def assert_as_pooled_cox(table, frame):
    x, status = regressors(frame, table["term"]).to_numpy(), (frame["died"] == "yes").to_numpy()
    model = sm.PHReg(
        frame["days"].to_numpy(), x, status, strata=frame["site"].to_numpy(), ties="efron"
    )
    assert_same(table, model.fit(tol=1e-12))


def in_words(frame, *columns):
    return frame.assign(**{each: frame[each].map({0: "no", 1: "yes"}) for each in columns})


def test_logistic_and_linear_models_of_low_birth_weight(tmp_path):
    """The data are Hosmer and Lemeshow's, from Baystate Medical Center."""
    frame = shipped("statsmodels", "genmod/tests/results/stata_lbw_glm.csv").drop(columns="id")
    frame = dealt(in_words(frame, "low", "smoke", "ht", "ui"))
    terms = "age", "lwt", "race", "smoke", "ptl", "ht", "ui", "age:smoke"
    analyses = {"low": logistic("low", *terms), "grams": linear("bwt", *terms)}
    result = rehearsed(tmp_path, frame, analyses, min_cell=3)
    assert list(result) == ["low", "grams"]
    assert list(result["low"].columns) == ["term", *FIGURES]
    assert result["low"]["term"].tolist()[2:5] == ["race=other", "race=white", "smoke=yes"]
    assert result["low"].attrs == {"events": 59, "rows": 189, "left_out": 0, "sites": 3}
    assert_as_pooled(result["low"], frame, "low")
    assert_as_pooled(result["grams"], frame, "bwt")


@pytest.mark.skipif(not HEART.is_dir(), reason="needs the four hospitals' files")
@pytest.mark.parametrize(("more", "sites"), [("pressure", 4), ("chol", 3)])
def test_logistic_and_linear_models_of_heart_disease(tmp_path, more, sites):
    """Switzerland has no cholesterol at all."""
    names = {0: "age", 1: "sex", 2: "pain", 3: "pressure", 4: "chol", 7: "rate", 13: "disease"}
    files = [pd.read_csv(path, header=None, na_values="?") for path in sorted(HEART.iterdir())]
    frame = pd.concat(each[list(names)].assign(site=site) for site, each in enumerate(files))
    frame = frame.rename(columns=names).reset_index(drop=True)
    frame = in_words(frame.assign(disease=frame["disease"].clip(upper=1)), "sex", "disease")
    frame["pain"] = np.where(frame["pain"] == 4, "silent", "felt")
    terms = "age", "sex", "age:sex", "pain", more
    analyses = {"risk": logistic("disease", *terms), "rate": linear("rate", *terms)}
    result = rehearsed(tmp_path, frame, analyses, {more: {"missing": ["0"]}})
    kept = frame[frame[more] > 0].dropna(subset="rate")
    assert result["risk"].attrs["sites"] == sites
    assert result["risk"].attrs["left_out"] == 920 - len(kept)
    assert_as_pooled(result["risk"], kept, "disease")
    assert_as_pooled(result["rate"], kept, "rate")


# Each term's p from R's survival 3.5.3, with the rows dealt to three strata in turn:
# cox.zph(coxph(Surv(time, event) ~ ... + strata(site)), transform = "identity", terms = FALSE)
SURVIVAL = {
    "rossi": (
        {"week": "days", "arrest": "died"},
        "fin",
        ["fin", "age", "race", "wexp", "mar", "paro", "prio"],
        [0.89684805, 0.00961799, 0.13867228, 0.05411523, 0.31077673, 0.87035179, 0.59113669],
    ),
    "lung": (
        {"time": "days", "status": "died"},
        "sex",
        ["age", "sex", "ph.karno", "wt.loss", "age:sex"],
        [0.34560790, 0.06228154, 0.00125207, 0.68714808, 0.06507123],
    ),
    "gbsg2": (
        {"time": "days", "cens": "died"},
        "tgrade",
        ["horTh", "age", "menostat", "tsize", "tgrade", "pnodes", "progrec", "estrec"],
        [
            *(0.71869603, 0.00330892, 0.05522889, 0.65700402, 0.13602089, 0.01378565),
            *(0.33436766, 0.03864441, 0.02288316),
        ],
    ),
}


@pytest.mark.parametrize("name", SURVIVAL)
def test_cox_with_ties_its_test_of_proportions_and_the_log_rank_test(tmp_path, name):
    renames, by, terms, from_r = SURVIVAL[name]
    frame = in_words(shipped("lifelines", f"datasets/{name}.csv").rename(columns=renames), "died")
    frame = dealt(frame.assign(**{by: "is " + frame[by].astype(str)}))
    result = rehearsed(tmp_path, frame, {"hazard": cox(*terms), "curves": curves(by, every=10)})
    kept = frame.dropna(subset=[term for term in terms if ":" not in term])
    assert kept[kept["died"] == "yes"].duplicated(["site", "days"]).any()
    assert_as_pooled_cox(result["hazard"], kept)
    np.testing.assert_allclose(result["hazard"]["ph_p_value"], from_r, atol=1e-7)
    status, test = kept["died"] == "yes", result["curves"].attrs
    expected = survdiff(kept["days"], status, kept[by], strata=kept["site"])
    assert (test["log_rank"], test["log_rank_p_value"]) == pytest.approx(expected, rel=1e-9)


def test_a_site_without_a_complete_row_changes_nothing(tmp_path):
    frame = patients(sites=4)
    frame.loc[frame["site"] == 3, "age"] = None
    analyses = {"one": describe("sex"), "line": linear("weight", "age"), "hazard": cox("age")}
    analyses |= {"risk": logistic("ill", "age"), "curves": curves("sex")}
    result = rehearsed(tmp_path, frame, analyses)
    for name, table in OpenSums(tmp_path, frame.dropna(), analyses).run().items():
        pd.testing.assert_frame_equal(result[name], table, rtol=1e-10)


def test_a_site_with_one_outcome_only_changes_nothing(tmp_path):
    frame = patients(sites=4)
    frame.loc[frame["site"] == 3, ["ill", "died"]] = "no"
    analyses = {"risk": logistic("ill", "age", "ward"), "hazard": cox("age", "ward")}
    tables = OpenSums(tmp_path, frame, analyses).run()
    assert_as_pooled(tables["risk"], frame[frame["site"] < 3], "ill")
    assert_as_pooled_cox(tables["hazard"], frame[frame["site"] < 3])


@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e5, 0), (1e-2, 1e6)])
def test_a_number_of_any_size_needs_no_range(tmp_path, factor, shift):
    frame, analyses = patients(), {"line": linear("days", "age", "weight", "age:weight")}
    analyses["hazard"] = cox("age", "weight")
    usual = OpenSums(tmp_path, frame, analyses).run()
    if shift:  # Far from zero, a product is nearly one of its factors.
        del analyses["line"]
    result = rehearsed(tmp_path, frame.assign(age=frame["age"] * factor + shift), analyses)
    for name in analyses:
        found, expected = (each[name].loc[0, ["estimate", "std_error"]] for each in (result, usual))
        assert (found * factor).tolist() == pytest.approx(expected.tolist(), rel=1e-6)


@pytest.mark.parametrize(
    "model", [logistic("ill", "age", "odd"), linear("days", "age", "odd"), cox("age", "odd")]
)
@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda frame: 0.1, "'odd' is the same in every row"),
        (lambda frame: frame["site"] / 7, "'odd' is constant within every site"),
        (lambda frame: frame["age"] * 12 + frame["site"], "'odd' follows from the terms before"),
    ],
)
def test_a_term_without_an_effect_of_its_own_is_named(tmp_path, model, make, error):
    with pytest.raises(UsageError, match=error):
        OpenSums(tmp_path, patients().assign(odd=make), {"model": model}).run()


@pytest.mark.parametrize("model", [logistic("ill", "age", "odd"), cox("age", "odd")])
def test_a_fit_that_does_not_settle_names_its_term_and_the_others_are_kept(tmp_path, model):
    frame, out = patients(), tmp_path / "run"
    frame["odd"] = (
        (frame["ill"] == "yes") * frame["weight"] if "family" in model else -frame["days"]
    )
    with pytest.raises(UsageError, match=r"'bad' has no result.*25 steps, and 'odd' moved most"):
        rehearsed(tmp_path, frame, {"bad": model, "good": linear("weight", "sex")}, out=out)
    assert sorted(path.name for path in out.glob("*.*")) == ["good.csv", "report.html"]
    assert "did not settle" in (out / "report.html").read_text()


def test_an_outcome_that_the_terms_give_exactly_has_no_p_values(tmp_path):
    frame = patients().assign(months=lambda rows: rows["age"] * 12 + 3)
    with pytest.raises(UsageError, match="give the outcome exactly"):
        OpenSums(tmp_path, frame, {"model": linear("months", "age", "weight")}).run()


def test_a_step_that_lowers_the_likelihood_is_halved(tmp_path):
    """Whole Newton steps on -log(cosh(b - 3)) grow without end."""

    def point_at(coefficients, rows):
        gap = coefficients - 3
        return newton.Point(-np.logaddexp(gap, -gap)[0], -np.tanh(gap), np.cosh([gap]) ** -2)

    sums = OpenSums(tmp_path, patients(), {"any": cox("age")})
    fit = sums.follow(newton.maximise(point_at, ["b"], 1), [OwnRows({})])
    assert fit.coefficients[0] == pytest.approx(3, abs=1e-12)


def test_a_wild_outlier_overflows_nothing(tmp_path):
    frame = patients(3000)
    frame.loc[0, ["age", "days", "died", "ill"]] = 1e5, 0, "yes", "yes"
    frame.loc[1:, "days"] += 1
    analyses = {"hazard": cox("age"), "risk": logistic("ill", "age")}
    result = rehearsed(tmp_path, frame, analyses)
    assert_as_pooled_cox(result["hazard"], frame[1:])
    assert_as_pooled(result["risk"], frame[1:], "ill")
