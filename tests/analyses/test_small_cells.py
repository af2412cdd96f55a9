"""Each rule for small cells. Where a patient's value must not matter, no sum changes with it."""

import numpy as np
import pytest
from analysis_runs import OpenSums, cox, curves, describe, linear, logistic, patients, rehearsed

from secagg import UsageError

VALUES = ["mean", "sd", "q1", "median", "q3"]


def with_rare_ward(rows):
    frame = patients()
    frame.loc[: rows - 1, "ward"] = "rare"
    return frame


def assert_same_sums(folder, one, other, analyses):
    runs = [OpenSums(folder, frame, analyses) for frame in (one, other)]
    for run in runs:
        run.run()
    np.testing.assert_allclose(*(np.concatenate(run.sums) for run in runs), rtol=1e-9, atol=1e-6)


def assert_refused_on_counts(folder, frame, analysis, error, **more):
    sums = OpenSums(folder, frame, {"one": describe(), "small": analysis}, **more)
    with pytest.raises(UsageError, match=f"refused: .*'small', .*{error}.*Only counts have left"):
        sums.run()
    (counts,) = sums.sums
    assert (counts == counts.round()).all()


def test_counts_come_first(tmp_path):
    analyses = {"a": describe("ward"), "b": linear("weight", "age"), "c": cox("age"), "d": curves()}
    frame = patients()
    other = frame.assign(age=frame["age"] + 1, weight=frame["weight"] / 2, days=frame["days"] + 99)
    runs = [OpenSums(tmp_path, each, analyses) for each in (frame, other)]
    for run in runs:
        run.run()
    assert runs[0].sums[0].tolist() == runs[1].sums[0].tolist()
    assert len(runs[0].sums) <= 17


@pytest.mark.parametrize(
    ("lacked", "analysis"),
    [
        ("age", logistic("ill", "age")),
        ("ill", logistic("ill", "age")),
        ("days", cox("age")),
        ("died", curves()),
        ("sex", curves("sex")),
        ("sex", describe("sex")),
    ],
)
def test_a_row_that_one_analysis_lacks_is_in_none(tmp_path, lacked, analysis):
    frame = patients()
    frame.loc[0, lacked] = None
    other, analyses = frame.copy(), {"one": describe(), "lacking": analysis}
    other.loc[0, "weight"] += 50
    assert_same_sums(tmp_path, frame, other, analyses)
    table = OpenSums(tmp_path, frame, analyses).run()["one"]
    assert (table.attrs["rows"], table.attrs["left_out"]) == (599, 1)


def test_a_number_that_few_rows_have_stays_at_the_sites(tmp_path):
    frame = patients().assign(rare=lambda rows: rows["weight"][:4])
    assert_same_sums(
        tmp_path, frame, frame.assign(rare=frame["rare"] * 2), {"one": describe("sex")}
    )
    table = OpenSums(tmp_path, frame, {"one": describe()}).run()["one"].set_index("column")
    assert table.loc["rare", ["count", "missing", *VALUES]].isna().all()
    table = OpenSums(tmp_path, frame, {"one": describe()}, min_cell=4).run()["one"]
    assert table["mean"].iloc[-1] == pytest.approx(frame["rare"].mean())


@pytest.mark.parametrize("rows", [1, 4])
def test_a_small_group_is_not_the_total_less_the_others(tmp_path, rows):
    frame = with_rare_ward(rows)
    smallest = frame["ward"][rows:].value_counts().idxmin()
    other, pair = frame.copy(), [0, (frame["ward"] == smallest).idxmax()]
    other.loc[pair, "weight"] = frame.loc[pair[::-1], "weight"].to_numpy()
    assert_same_sums(tmp_path, frame, other, {"one": describe("ward")})
    table = OpenSums(tmp_path, frame, {"one": describe("ward")}).run()["one"]
    weight = table[table["column"] == "weight"].set_index("group")[VALUES]
    assert set(weight.dropna().index) == {"(all)", *"abc"} - {smallest}


@pytest.mark.parametrize("rows", [5, 9, 10])
def test_a_mean_needs_min_cell_rows_and_quartiles_twice_as_many(tmp_path, rows):
    frame = with_rare_ward(rows)[["site", "ward", "weight"]]
    table = OpenSums(tmp_path, frame, {"one": describe("ward")}).run()["one"]
    shown = table.iloc[-1][["count", *VALUES]].notna().tolist()
    assert shown == [True] * 3 + [rows >= 10] * 3


@pytest.mark.parametrize("value", ["rare", None])
def test_one_small_count_hides_all_of_its_column(tmp_path, value):
    frame = patients()
    frame.loc[:3, "ward"] = value
    table = OpenSums(tmp_path, frame, {"one": describe("sex")}).run()["one"].set_index("column")
    assert table.loc["ward", ["count", "missing", "share", "smd"]].isna().all(axis=None)
    assert table.drop("ward")["count"].notna().all()


@pytest.mark.parametrize(
    "analysis", [linear("weight", "ward"), logistic("ill", "ward"), cox("ward"), curves("ward")]
)
def test_a_level_with_few_rows_is_refused(tmp_path, analysis):
    error = "fewer than 5 rows where 'ward' is 'rare'"
    assert_refused_on_counts(tmp_path, with_rare_ward(4), analysis, error)


@pytest.mark.parametrize("analysis", [logistic("died", "ward"), cox("ward"), curves("ward")])
def test_a_level_with_few_events_is_refused(tmp_path, analysis):
    frame = with_rare_ward(30)
    frame.loc[:29, "died"] = ["yes"] * 4 + ["no"] * 26
    assert_refused_on_counts(
        tmp_path, frame, analysis, "fewer than 5 events where 'ward' is 'rare'"
    )
    assert "fine" in OpenSums(tmp_path, frame, {"fine": analysis}, min_cell=4).run()


def test_a_level_with_few_rows_without_the_event_is_refused(tmp_path):
    frame = with_rare_ward(30)
    frame.loc[:29, "ill"] = ["no"] + ["yes"] * 29
    assert_refused_on_counts(tmp_path, frame, logistic("ill", "ward"), "5 rows without the event")


@pytest.mark.parametrize("analysis", [logistic("died", "age"), cox("age"), curves()])
def test_few_events_in_all_are_refused(tmp_path, analysis):
    frame = patients().assign(died=["yes"] * 4 + ["no"] * 596)
    assert_refused_on_counts(tmp_path, frame, analysis, "fewer than 5 events")


def with_men_in_ward_c(count):
    frame = patients()
    men = frame.index[(frame["ward"] == "c") & (frame["sex"] == "male")]
    return frame.drop(men[count:])


@pytest.mark.parametrize(
    "model", [linear("weight", "sex", "age", "ward"), logistic("ill", "sex", "ward")]
)
def test_a_small_cell_in_the_cross_table_of_two_terms_is_refused(tmp_path, model):
    for count in 1, 4:
        error = "1 to 4 rows where 'sex' is 'male' and 'ward' is 'c'"
        assert_refused_on_counts(tmp_path, with_men_in_ward_c(count), model, error)
    for count in 0, 5:
        assert "fine" in OpenSums(tmp_path, with_men_in_ward_c(count), {"fine": model}).run()


def test_the_cross_tables_are_those_of_interactions_too(tmp_path):
    frame = patients(1500)
    frame = frame.drop(frame.query("sex == 'male' and ward == 'c' and ill == 'no'").index[2:])
    model = linear("weight", "ill", "age", "died", "sex", "ward", "sex:ward")
    error = "rows where 'ill' is 'no' and 'sex' is 'male' and 'ward' is 'c'"
    assert_refused_on_counts(tmp_path, frame, model, error)


def test_a_refusal_names_all_small_cells_at_once(tmp_path):
    frame = with_rare_ward(2)
    frame.loc[2, "ward"] = frame.loc[3, "sex"] = "odd"
    error = "'sex' is 'odd'; and .* 'ward' is 'odd', or 'ward' is 'rare'"
    assert_refused_on_counts(tmp_path, frame, cox("sex", "ward"), error)


@pytest.mark.parametrize(
    "second",
    [
        describe("given"),
        linear("days", "age", "given", "age:given"),
        cox("age", "given", "age:given"),
    ],
)
def test_two_groupings_that_differ_in_a_few_rows_are_refused(tmp_path, second):
    def run(crossovers):
        frame = patients().assign(given=lambda rows: rows["ward"])
        frame.loc[frame.query("ward == 'a'").index[:crossovers], "given"] = "b"
        return OpenSums(tmp_path, frame, {"first": describe("ward"), "second": second}).run()

    with pytest.raises(UsageError, match="'ward' and one of 'given' differ in only 1 to 4 rows"):
        run(4)
    assert len(run(0)) == len(run(5)) == 2


def test_fewer_rows_in_all_than_min_cell_are_refused(tmp_path):
    with pytest.raises(UsageError, match="need 5 rows or more"):
        OpenSums(tmp_path, patients(4)[["site", "age"]], {"one": describe()}).run()


def test_the_cells_of_an_interaction_are_levels_too(tmp_path):
    model, error = cox("sex", "ward", "sex:ward"), "rows where 'sex' is 'male' and 'ward' is 'c'"
    assert_refused_on_counts(tmp_path, with_men_in_ward_c(4), model, error)


def test_rows_at_two_sites_only_are_refused(tmp_path):
    frame = patients()
    frame.loc[frame["site"] == 2, "age"] = None
    with pytest.raises(UsageError, match=r"from 3 sites or more\. 2 sites have rows"):
        OpenSums(tmp_path, frame, {"model": cox("age")}).run()


def test_no_sum_of_a_model_grows_with_the_sites_or_the_times(tmp_path):
    analyses, sizes = {"risk": logistic("ill", "age"), "hazard": cox("age")}, []
    for frame in patients(300), patients(2000, sites=7):
        sums = OpenSums(tmp_path, frame, analyses)
        sums.run()
        sizes.append(max(map(len, sums.sums)))
    assert sizes[0] == sizes[1] < 10


def test_a_refused_rehearsal_leaves_its_folder_free_for_the_mended_one(tmp_path):
    frame, out = with_rare_ward(2), tmp_path / "run"
    with pytest.raises(UsageError, match=r"'ward' is 'rare'.*Merge levels"):
        rehearsed(tmp_path, frame, {"model": cox("ward")}, out=out)
    assert list(out.iterdir()) == []
    assert len(rehearsed(tmp_path, frame, {"model": cox("sex")}, out=out)["model"]) == 1
