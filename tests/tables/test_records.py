import numpy as np
import pytest

from secagg import UsageError
from secagg._tables import read_table
from secagg._tables import records as records_module
from secagg._tables.records import Roles, gather_records
from secagg._tables.split import training_rows


@pytest.fixture
def gather(tmp_path):
    def gather(*contents, site="site", **options):
        tables = []
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.csv").write_text(content)
            tables.append(read_table(tmp_path / f"{number}.csv", expect=["y"]))
        return gather_records(tables, Roles(label="y", site=site, **options))

    return gather


MIXED = """site,patient_id,x,sex,pain,name,unit,remark,y
B,1,0.5,M,none,Ann,cm,,yes
a,2,1.5,f,mild,Bob,cm,,No
b,3,?,m,mild,Cem,cm,late,no
A,4,2.5,F,bad,Dee,cm,,YES
a,5,3.5,m,None,Eve,cm,,NA
c,6,4.5,?,bad,Fay,cm,,no
a,7,5.5,m,bad,Gus,cm,,no
"""


def test_columns_become_features_and_all_that_is_left_out_is_told(gather):
    records = gather(MIXED, as_first_release=True)
    pains = [("pain", "bad"), ("pain", "mild"), ("pain", "none")]
    assert records.feature_names == [*pains, ("sex", "M"), ("x", None)]
    assert records.features.tolist() == [
        [0, 0, 1, 1, 0.5],
        [0, 1, 0, 0, 1.5],
        [1, 0, 0, 0, 2.5],
        [1, 0, 0, 1, 5.5],
    ]
    assert (records.classes, records.labels.tolist()) == (["No", "yes"], [1, 0, 1, 0])
    assert (records.site_names, records.sites.tolist()) == (["a", "B"], [1, 0, 0, 0])
    assert (records.dropped_rows, records.dropped_by_site) == (3, {"a": 1, "B": 1, "c": 1})
    assert records.notes == [
        "left out column 'name': it has 6 different texts (--categorical keeps it)",
        "left out column 'patient_id': it looks like an identifier",
        "left out column 'remark': most of its cells are missing",
        "left out column 'unit': it has one value only",
        "dropped 3 of 7 rows for missing values: 1 in 'y', 1 in 'sex', 1 in 'x'",
        "rows lost: 1 of 4 at 'a', 1 of 2 at 'B', 1 of 1 at 'c' "
        "(--missing impute fills gaps in features)",
        "left out site 'c': it has no complete row",
        "read as categories: 'pain' (3), 'sex' (2)",
    ]


def test_ignored_columns_drop_no_rows_and_numbers_can_be_categories(gather):
    content = "site,x,z,y\n" + "1,1,?,10\n1.0,2,1,2\n2,3+,2,2.0\n" * 5
    records = gather(content, ignore=["Z"], categorical=["X"])
    assert records.features.tolist() == np.eye(3).tolist() * 5
    assert (records.classes, records.site_names) == (["2", "10"], ["1", "2"])


def test_each_file_is_a_site_and_has_its_own_form(gather):
    records = gather("x,y\n1.5,0\n", "Y;X\n1;2,5\n", site=None)
    assert (records.site_names, records.features.tolist()) == (["0", "1"], [[1.5], [2.5]])


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (["site,x,y\na,1,0\nb,2,0\n"], {}, "the same 'y'"),
        (["site,x,y\na,1,0.1\nb,2,0.2\nc,3,0.3\n"], {"task": "classification"}, "too many"),
        (["site,x,y\na,1,p\nb,2,q\nc,3,r\n"], {}, "too many for classes"),
        (["site,x,y\na,1,p\nb,2,q\n"], {"task": "regression"}, "'p' is not a number"),
        (["site,x,y\na,1,0\nb,1,1\n"], {}, "no column is left"),
        (["site,x,y\na,1,?\n?,2,1\n"], {}, "every row has a missing value"),
        (["site,x,y\na,1,0\nb,2,1\nc,3+,1\n"], {}, "line 4, column 'x'"),
        (["site,x,y\na,1,0\nb,2,1\n"], {"ignore": ["z"]}, "no column 'z'"),
        (["site,x,y\na,1,0\nb,2,1\n"], {"site": "Y"}, "different columns"),
        (["x,y\n1,0\n", "x,z,y\n2,3,1\n"], {"site": None}, "0.csv lacks the column 'z'"),
    ],
)
def test_tables_that_cannot_be_learned_from(gather, contents, options, message):
    with pytest.raises(UsageError, match=message):
        gather(*contents, **options)


def clinic(rows=90, **columns):
    draw = np.random.default_rng(0)
    base = {"site": ["a", "b", "c"], "age": draw.integers(30, 80, rows), "y": [0, 1]}
    cells = {name: np.resize(each, rows) for name, each in (base | columns).items()}
    lines = [cells, *zip(*cells.values(), strict=True)]
    return "\n".join(",".join(map(str, line)) for line in lines)


def note_on(records, column):
    return " ".join(note for note in records.notes if repr(column) in note)


def test_na_is_a_site_where_it_can_be_a_name(gather):
    records = gather(clinic(site=["EU", "NA", "SA"]))
    assert (records.site_names, records.dropped_rows) == (["EU", "NA", "SA"], 0)
    assert "took 'NA'" in note_on(records, "site")
    assert gather(clinic(site=["1", "2", "NA"])).dropped_rows == 30
    assert gather(clinic(site=["NA", *["EU"] * 89])).dropped_rows == 1


@pytest.mark.parametrize(
    ("name", "values", "has_repeats"),
    [
        ("MRN", np.arange(90) * 7919, False),
        ("Record No.", np.arange(90) * 13, False),
        ("Unnamed: 0", np.arange(90) * 3, False),
        ("Lfd", np.arange(90), False),
        ("Lfd", np.arange(90) // 3, False),
        ("patient_id", np.arange(90) // 6, True),
        ("subject", np.arange(90) // 6, True),
        ("Surname", [f"n{n // 6}" for n in range(90)], True),
        ("Fall", [f"n{n // 4}" for n in range(90)], True),
    ],
)
def test_identifiers_are_not_features(gather, name, values, has_repeats):
    records = gather(clinic(**{name: values}))
    assert records.feature_names == [("age", None)]
    assert "identifier" in note_on(records, name)
    assert ("--group" in note_on(records, name)) == has_repeats


def test_what_only_resembles_an_identifier_is_kept(gather):
    columns = {"case": [0, 1, 1], "patient_age": range(20, 60), "ward_id": [7, 8], "day": range(90)}
    records = gather(clinic(**columns), numeric=["day"])
    assert {each.column for each in records.inputs} == {"age", *columns}


@pytest.mark.parametrize(
    ("values", "doubt"),
    [
        (["<0.5", "<0.5", "<0.5", "1.1", "1.2"], "mixes numbers with texts"),
        ([*range(30, 60), 999], "has 999 far from"),
        ([*range(30, 60), -9], "has -9 far from"),
        ([(n + 100) * (n % 3 > 0) for n in range(90)], "always 0 at site 'a'"),
        (np.arange(90) * 977 + 10**6, "if it is an identifier"),
        (["heart", "lung", "ditto"], "ditto marks"),
        (["heart", "lung", "lung."], "differ only in"),
        (["heart", "\uff48eart"], "differ only in"),
        (range(43831, 43871), "may hold dates"),
    ],
)
def test_a_doubtful_column_is_named(gather, values, doubt):
    assert doubt in note_on(gather(clinic(x=values)), "x")


def test_near_twins_among_sites_and_classes_are_noted(gather):
    records = gather(clinic(site=["St Mary", "St_Mary", "c"], y=["ill", "ill."], x=["A+", "A-"]))
    assert ["differ only" in note_on(records, each) for each in ("site", "y", "x")] == [1, 1, 0]


def test_a_plain_table_gets_no_note(gather):
    assert gather(clinic(pulse=range(60, 100), change=range(-9, 20))).notes == []


def test_rare_categories_and_classes_are_never_named(gather):
    ward, y = ["kuru", *["heart", "lung"] * 45], [*["home", "back"] * 44, "jail", "died"]
    records = gather(clinic(ward=ward, y=y, hiv=["yes", *["no"] * 89]))
    assert records.feature_names == [("age", None), ("ward", "heart"), ("ward", "lung")]
    assert records.features[:3, 1:].tolist() == [[0, 0], [1, 0], [0, 1]]
    assert (records.classes, records.labels[-3:].tolist()) == (
        ["back", "home", "(rare)"],
        [0, 2, 2],
    )
    assert all(note_on(records, column) for column in ("ward", "y", "hiv"))
    assert not any(word in str(records.notes) for word in ("kuru", "jail", "died"))


def test_one_patients_many_visits_do_not_make_a_category_common(gather):
    content = clinic(who=np.arange(90) // 6, ward=[*["kuru"] * 6, *["heart", "lung"] * 42])
    assert gather(content, group="who").inputs[1].categories == ["heart", "lung"]


def test_gaps_stay_for_imputing_but_a_missing_label_drops_its_row(gather):
    content = clinic(x=["?", 1, 2], sex=["m", "", "f"], y=["", *[0, 1] * 45])
    records = gather(content, impute=True)
    assert (records.dropped_rows, np.isnan(records.features).sum(0).tolist()) == (1, [0, 30, 29])
    assert "30 in 'sex', 29 in 'x'" in records.notes[-1]


def test_a_numeric_label_is_classes_if_it_has_few_values(gather):
    few, many = clinic(y=[1, 2.5, 4]), clinic(y=np.arange(90) / 2)
    assert gather(few).classes == ["1", "2.5", "4"]
    assert "--task regression" in note_on(gather(few), "y")
    assert gather(few, task="regression").labels[:3].tolist() == [1, 2.5, 4]
    assert (gather(many).classes, gather(many).labels[3]) == ((), 1.5)
    assert "as a number" in note_on(gather(many), "y")


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_on_one_side_at_every_site(gather, seed):
    who = np.random.default_rng(seed).integers(0, 60, 300)
    records = gather(clinic(300, who=who), group="who")
    train = training_rows(records, 0.2, seed)
    assert not {*who[train]} & {*who[~train]}
    assert 0.12 < (~train).mean() < 0.3
    assert {*records.sites[train]} == {0, 1, 2}


def test_without_groups_the_split_is_that_of_the_first_release(gather):
    records = gather(clinic())
    held = [np.random.default_rng([7, n]).permutation(np.arange(n, 90, 3))[:6] for n in range(3)]
    assert {*np.flatnonzero(~training_rows(records, 0.2, 7))} == {*np.concatenate(held)}


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_CATEGORIES", "column 'x' has 3 categories"),
        ("MAX_COLUMNS", "4 features"),
        ("MAX_CELLS", "360 values"),
        ("MAX_SITES", "3 sites"),
    ],
)
def test_limits_are_refused_before_the_features_are_made(gather, monkeypatch, limit, message):
    monkeypatch.setattr(records_module, limit, 2)
    monkeypatch.delattr(records_module, "feature_matrix")
    with pytest.raises(UsageError, match=message):
        gather(clinic(x=["p", "q", "r"]))


def test_distinct_texts_make_no_features_even_when_asked(gather):
    records = gather(clinic(3000, x=[f"t{n}" for n in range(3000)]), categorical=["x"])
    assert records.features.shape == (3000, 1)
    assert "no two categories" in note_on(records, "x")
