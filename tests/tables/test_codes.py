"""Missing codes, codes that look like numbers, names that look alike, and REDCap's habits."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from clinic_tables import (
    ROWS,
    assert_same,
    clinic,
    drawn,
    gather,
    gather_by_site,
    gather_files,
    said,
)

from secagg import UsageError
from secagg._tables import read_table

DRAW = np.random.default_rng(2)
COLUMNS = {
    "age": clinic().age,
    "yes or no": clinic().smoker,
    "one or two": clinic().smoker + 1,
    "likert": drawn(range(1, 6)),
    "weight": DRAW.normal(85, 15, ROWS).round(),
    "skewed": DRAW.lognormal(2, 1, ROWS).round(1),
    "signed": DRAW.normal(0, 3, ROWS).round(1),
}


def with_codes(values, codes, every):
    values = np.array(values, object)
    for offset, code in enumerate(codes):
        values[offset :: every * len(codes) + 1] = code
    return values


def advised(text):
    return re.findall(r"--missing-code \w+=([^\s;]+)", text)


@pytest.mark.parametrize("every", [ROWS, 4], ids=["once", "often"])
@pytest.mark.parametrize(
    ("column", "codes"),
    [
        *(("age", codes) for codes in ([-9999], [998, 999], [-1], [99], [-9, 999], [999.9])),
        *(("yes or no", codes) for codes in ([9], [-1], [-9], [8, 9], [-9999])),
        ("one or two", [7, 9]),
        ("likert", [9]),
        ("likert", [77, 88, 99]),
        ("skewed", [-2, -1]),
        ("signed", [-99]),
        ("skewed", [-9, -8, -7]),
        ("age", [-3, -2, -1]),
        ("age", [-32768, 32767]),
        ("age", [0]),
        ("yes or no", [555]),
    ],
)
def test_the_codes_that_a_note_advises_give_the_clean_table(column, codes, every):
    values = with_codes(COLUMNS[column], codes, every)
    assert advised(said(gather(clinic(x=values)))) == [str(code) for code in codes]
    records = gather(clinic(x=values), codes=[("X", str(code)) for code in codes])
    assert_same(records, gather(clinic(x=with_codes(values, [""] * len(codes), every))))
    assert not advised(said(records))


def test_a_code_within_a_columns_range_shows_by_its_many_rows():
    assert advised(said(gather(clinic(x=with_codes(COLUMNS["weight"], [99], 5))))) == ["99"]


@pytest.mark.parametrize(("column", "code"), [("likert", "8"), ("yes or no", "7"), ("age", "200")])
def test_a_code_that_is_less_far_out_shows_if_it_repeats(column, code):
    assert advised(said(gather(clinic(x=with_codes(COLUMNS[column], [code], 30))))) == [code]
    assert advised(said(gather(clinic(x=with_codes(COLUMNS[column], [code], ROWS))))) == []


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (COLUMNS["weight"], "-9999"),
        (clinic().y, "9"),
        (clinic().y, "-1"),
        *((drawn(["yes", "no"]), code) for code in ("UNK", ".", ".a", "Unknown", "-99")),
    ],
)
def test_a_code_in_the_label_is_noted_and_can_be_declared(values, code):
    table = clinic(y=with_codes(values, [code], 19))
    assert advised(said(gather(table))) == [code]
    assert_same(gather(table, codes=[(None, code)]), gather(table[table.y != code]))


@pytest.mark.parametrize(
    "values",
    [
        *COLUMNS.values(),
        *map(drawn, ([-1, 1], [-1, 0, 1], range(-2, 3), [1, 2, 4, 8], [3, 6, 7], range(10))),
        *map(drawn, ([125, 250, 500, 850, 1000], range(2009, 2024), ["yes", "no", "unknown"])),
        100 - DRAW.poisson(2, ROWS),
        DRAW.poisson(3, ROWS),
        drawn(range(-5, 3)),
        COLUMNS["weight"] * drawn([0, 1]),
        COLUMNS["skewed"] * drawn([0, 1], p=[0.1, 0.9]),
        np.random.default_rng(4).lognormal(3, 2, ROWS).round(),
        30 - np.random.default_rng(4).geometric(0.2, ROWS).clip(max=30),
        DRAW.normal(1.5, 1.2, ROWS).round().clip(-2),
        DRAW.normal(250, 60, ROWS).round() * 1000,
        drawn(["1", "1.0", "2", "2.0"]),
        [f"{value:.{1 + row % 2}f}" for row, value in enumerate(clinic().creatinine)],
    ],
)
def test_ordinary_columns_get_no_advice(values):
    assert "--" not in said(gather(clinic(age_at_diagnosis=values)))


def test_a_declared_code_matches_its_number_in_any_spelling_but_no_other_code():
    Path("t.csv").write_text("a;b;c\n9999,0;9.999;09999\n9.999;1.5;unk\n1,5;9999.00;9999\n")
    table = read_table("t.csv").with_missing({name: ["9999", "UNK"] for name in "abc"})
    assert table.columns == [["", "", "1,5"], ["9.999", "1.5", ""], ["09999", "", ""]]


def test_a_code_for_all_columns_spares_the_site_and_the_group():
    table = clinic(site=[1, 2, 99] * 100, who=np.arange(ROWS) // 3, x=[99, *drawn([0, 1])[1:]])
    assert gather(table, group="who", codes=[(None, "99")]).dropped_rows == 1
    assert gather(table, group="who", codes=[("site", "99")]).site_names == ["1", "2"]
    with pytest.raises(UsageError, match="no column 'z'"):
        gather(table, codes=[("z", "99")])


def test_redcaps_missing_codes_are_named_among_numbers_and_among_texts():
    table = clinic(age=with_codes(clinic().age, ["UNK", "NASK"], 20))
    with pytest.raises(UsageError, match="--missing-code age=UNK --missing-code age=NASK;"):
        gather(table)
    assert advised(said(gather(clinic(x=drawn(["m", "f", "ASKU"]))))) == ["ASKU"]
    assert "'x=Not asked (NASK)'" in said(gather(clinic(x=drawn(["m", "f", "Not asked (NASK)"]))))


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("x", ["008.45", "038.9", "401.9"]),
        ("x", ["250.0", "250.00", "428.0"]),
        ("x", ["250", "250.0", "401.9"]),
        ("x", ["0117", "117", "42"]),
        ("x", ["1E5", "100000", "2E3"]),
        ("x", ["10115", "20095", "50667", "80331"]),
        ("x", ["276.1", "401.9", "410.71", "486", "584.9"]),
        ("primaryDiagnosis", ["1", "2", "3"]),
        ("country_code", ["4", "36", "40"]),
        ("x", ["900000000000207008", "900000000000207009", "900000000000508004"]),
        ("ZIP code", ["10115", "10117", "10119"]),
    ],
)
def test_codes_that_look_like_numbers_are_noted_and_stay_apart_once_declared(name, codes):
    table = clinic(**{name: drawn(codes)})
    assert re.search(f"'{name}' .* pass --categorical", said(gather(table)))
    assert gather(table, numeric=[name]).notes == []
    (found,) = (each for each in gather(table, categorical=[name]).inputs if each.column == name)
    assert sorted(found.categories) == sorted(codes)


@pytest.mark.parametrize(
    "codes",
    [["042", "117", "0117"], ["250.0", "250.00", "428.0"], ["100000", "1E5"], ["038.9", "428.0"]],
)
def test_classes_that_are_codes_keep_their_spelling(codes):
    records = gather(clinic(y=drawn(codes)))
    assert sorted(records.classes) == sorted(codes)
    assert np.array(records.classes)[records.labels].tolist() == drawn(codes).tolist()


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_few_codes_with_a_letter_point_to_the_option(column):
    table = clinic(**{column: drawn(["401.9", "428.0", "486", "V58.61"])})
    with pytest.raises(UsageError, match=rf"column '{column}': 'V58.61' .* pass --categorical"):
        gather(table)
    records = gather(table, categorical=[column])
    assert "V58.61" in (records.classes if column == "y" else records.inputs[-1].categories)


def test_sites_and_groups_that_differ_in_zeros_stay_apart_with_a_note():
    records = gather(clinic(site=["01", "1", "2"] * 100))
    assert records.site_names == ["01", "1", "2"]
    assert "'site' has sites that differ only in" in said(records)
    who = ["007", *range(1, ROWS)]
    assert "'who' has groups that differ only in" in said(gather(clinic(who=who), group="who"))


@pytest.mark.parametrize(
    "names", [("q1_1", "q11"), ("pain___1", "pain____1"), ("t", "T"), ("a_b", "ab"), ("a.b", "a b")]
)
@pytest.mark.parametrize("gathered", [gather, gather_by_site])
def test_names_that_look_alike_are_different_columns(names, gathered):
    table = clinic(**{names[0]: COLUMNS["likert"], names[1]: COLUMNS["signed"]})
    records = gathered(table)
    for name in names:
        place = records.feature_names.index((name, None))
        assert sorted(records.features[:, place]) == sorted(table[name])
    left = {each.column for each in gathered(table, ignore=names[:1]).inputs}
    assert left & set(names) == {names[1]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("q1_1,x", "q11,x", "lacks the column"),
        ("body mass,x", "body.mass,x", "rename its 'body.* if that is the same"),
        ("a_b,ab", "a_b,x", "b.csv lacks the column 'ab'"),
        ("Q1_1,Q11", "q1 1,q11", None),
    ],
)
def test_files_match_their_columns_only_where_that_is_safe(first, second, message):
    Path("a.csv").write_text(f"{first},y\n1,2,0\n")
    Path("b.csv").write_text(f"{second},y\n3,4,1\n")
    if message is None:
        assert gather_files("a.csv", "b.csv", site=None).features.tolist() == [[1, 2], [3, 4]]
        return
    with pytest.raises(UsageError, match=message):
        gather_files("a.csv", "b.csv", site=None)


def test_a_name_that_fits_two_columns_is_refused():
    with pytest.raises(UsageError, match="'A B' may mean 'a_b' or 'ab'"):
        gather(clinic(a_b=1, ab=2), ignore=["A B"])


def test_redcaps_record_of_its_forms_is_no_feature():
    table = clinic(course_complete=drawn([0, 1]))
    raw = table.assign(record_id=range(ROWS), outcome_complete=2 * table.y)
    assert_same(gather(raw), gather(table))
    assert "left out column 'outcome_complete'" in said(gather(raw))
    assert ("outcome_complete", None) in gather(raw, numeric=["outcome_complete"]).feature_names
    states = pd.Series(drawn(["Complete", "Incomplete"]), name="Complete?")
    assert_same(gather(pd.concat([table, states, states], axis=1)), gather(table))


def test_several_rows_for_a_redcap_record_are_explained():
    events = clinic(redcap_event_name=["baseline_arm_1", "month_6_arm_1"] * 150)
    events.insert(0, "nummer", np.arange(ROWS) // 2)
    assert "pass --group 'nummer'" in said(gather(events))
    assert "--group" not in said(gather(events, group="nummer"))
    is_first = events.index % 2 == 0
    repeats = events.assign(redcap_repeat_instrument=np.where(is_first, "", "labs"))
    with pytest.raises(UsageError, match="by 'redcap_repeat_instrument', and they are not joined"):
        gather(repeats.assign(y=events.y.where(is_first), site=events.site.mask(is_first)))
