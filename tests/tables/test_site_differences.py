import re
from pathlib import Path

import numpy as np
import pytest
from clinic_tables import ROWS, clinic, drawn, gather, gather_by_site, said

from secagg import UsageError
from secagg._tables import read_table
from secagg._tables.new_rows import encode_rows
from secagg._tables.preprocessing import Preprocessing
from secagg._tables.records import gather_records
from secagg._tables.roles import Roles

HEART = Path(__file__).parents[3] / "shared" / "data" / "heart-disease"
DRAW = np.random.default_rng(3)
IS_SOUTH = clinic().site == "south"


def at_south(values, change):
    return np.where(IS_SOUTH, change(np.array(values, object)), np.array(values, object))


def normal(mean, deviation):
    return DRAW.normal(mean, deviation, ROWS).round(1)


def words(*names):
    return lambda values: np.array(names, object)[values.astype(int)]


DIFFERENCES = {
    "micromoles": ("x", at_south(clinic().creatinine, lambda x: x * 88.4)),
    "pounds": ("x", at_south(normal(80, 20), lambda x: x * 2.2)),
    "kilograms": ("x", at_south(normal(175, 40), lambda x: x / 2.2)),
    "metres": ("x", at_south(normal(170, 10), lambda x: x / 100)),
    "Fahrenheit": ("x", at_south(normal(37, 0.6), lambda x: x * 1.8 + 32)),
    "glucose": ("x", at_south(normal(110, 30), lambda x: x / 18)),
    "haemoglobin": ("x", at_south(normal(13.5, 1.4), lambda x: x / 1.61)),
    "skewed": ("x", at_south(DRAW.lognormal(2, 1, ROWS), lambda x: x / 10)),
    "often zero": ("x", at_south(normal(20, 5) * drawn([0, 0, 1]), lambda x: x * 12)),
    "from one": ("x", at_south(drawn([0, 1]), lambda x: x + 1)),
    "scale from zero": ("x", at_south(drawn([1, 2, 3, 4]), lambda x: x - 1)),
    "other words": ("x", np.where(IS_SOUTH, drawn(["F", "M"]), drawn(["female", "male"]))),
    "digits for words": ("x", np.where(IS_SOUTH, drawn(["1", "2"]), drawn(["f", "m"]))),
    "swapped": ("age", at_south(clinic().age, lambda x: 110 - x)),
    "label from one": ("y", at_south(clinic().y, lambda y: y + 1)),
    "rare label from one": ("y", at_south(drawn([0, 1], p=[0.97, 0.03]), lambda y: y + 1)),
    "label swapped": ("y", at_south(clinic().y, lambda y: 1 - y)),
    "label never recorded": ("y", at_south(clinic().y, lambda y: 0 * y)),
    "label in one other word": ("y", np.where(IS_SOUTH, drawn(["no", "Y"]), drawn(["no", "yes"]))),
    "label in hours": ("y", at_south(DRAW.normal(9, 2, ROWS), lambda y: y * 24)),
    "minus one for zero": ("x", at_south(drawn([0, 1]), lambda x: 2 * x - 1)),
    "own missing code": ("x", np.where(IS_SOUTH & (clinic().index < 30), -99, normal(80, 9))),
    "grams for few doses": ("x", at_south(drawn([250, 500, 1000]), lambda x: x / 1000)),
    "z-scores": ("x", at_south(clinic().creatinine, lambda x: (x - 1) / 0.25)),
    "very skewed": ("x", at_south(np.repeat(DRAW.lognormal(2, 2, 100), 3), lambda x: x / 10)),
    "rare ends of a scale": (
        "x",
        at_south(np.repeat([1, 2, 3, 4, 5], [24, 84, 84, 84, 24]), lambda x: x - 1),
    ),
    "two classes of three swapped": (
        "y",
        at_south(np.digitize(clinic().age, [47, 63]), words(1, 0, 2)),
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_one_note_names_the_site_that_differs_and_the_column(difference):
    column, values = DIFFERENCES[difference]
    (note,) = (note for note in gather(clinic(**{column: values})).notes if "site" in note)
    assert "at site 'south'" in note
    assert repr(column) in note
    assert "north" not in note


def test_a_swapped_label_shows_against_a_column_of_many_categories():
    grade = drawn(list("abcd"))
    assert "site" not in said(gather(clinic(grade=grade, y=grade > "b")))
    swapped = clinic(grade=grade, y=(grade > "b") ^ IS_SOUTH)
    assert "'y' goes with 'grade' the other way round at site 'south'" in said(gather(swapped))


@pytest.mark.parametrize("difference", ["pounds", "other words", "label from one"])
def test_a_file_for_each_site_gives_the_same_note(difference):
    column, values = DIFFERENCES[difference]
    table = clinic(**{column: values})
    assert gather_by_site(table).notes == gather(table).notes


def test_a_note_gives_the_factor_or_the_values_but_no_rare_one():
    table = clinic(x=np.repeat(normal(80, 10)[:100], 3) * np.where(IS_SOUTH, 2.2, 1))
    assert "about 2.2 times larger" in said(gather(table))
    values = DIFFERENCES["other words"][1].tolist()
    values[1] = "intersex"
    notes = said(gather(clinic(x=values)))
    assert "'south' has 'F', 'M', where others have 'female', 'male';" in notes
    assert "intersex" not in notes


@pytest.mark.parametrize(
    ("sites", "factors", "named"),
    [
        ("ab", [1, 9], "a', 'b"),
        ("abcde", [1, 9, 1, 9, 1], "b', 'd"),
        ("abcde", [1, 9, 1, 1, 0.1], "b', 'e"),
    ],
)
def test_several_sites_may_differ(sites, factors, named):
    table = clinic(site=np.resize(list(sites), ROWS), x=normal(80, 9) * np.resize(factors, ROWS))
    assert f"at sites '{named}':" in said(gather(table))


def test_a_small_site_is_compared_too():
    table = clinic(x=DIFFERENCES["pounds"][1] * np.where(IS_SOUTH, 10, 1))
    assert "at site 'south'" in said(gather(table[~IS_SOUTH | (table.index < 18)]))


def test_words_among_numbers_name_their_site():
    table = clinic(smoker=at_south(clinic().smoker, words("no", "yes")))
    with pytest.raises(UsageError, match=r"column 'smoker'.*site 'south'"):
        gather(table)
    with pytest.raises(UsageError, match=r"south\.csv, line 2, column 'smoker'"):
        gather_by_site(table)


def test_a_column_that_one_site_lacks():
    table = clinic(age=clinic().age.mask(IS_SOUTH))
    assert "column 'age' has no values at site 'south'; --ignore" in said(gather(table))
    with pytest.raises(UsageError, match=r"south\.csv lacks the column 'age'.*--ignore"):
        gather_by_site(table)


def test_hospitals_that_merely_differ_get_no_note():
    table = clinic(
        older=normal(50, 12) + 20 * IS_SOUTH,
        sicker=DRAW.lognormal(2 + 0.8 * IS_SOUTH, 1).round(1),
        women_only=np.where(IS_SOUTH, 0, drawn([0, 1])),
        year=np.where(IS_SOUTH, drawn(range(2005, 2012)), drawn(range(2014, 2024))),
        y=DRAW.random(ROWS) < np.where(IS_SOUTH, 0.9, 0.2),
    )
    assert gather(table).notes == []


@pytest.mark.skipif(not HEART.is_dir(), reason="needs the outside data")
def test_four_real_hospitals_differ_only_where_one_did_not_measure():
    tables = [read_table(path, header=False) for path in HEART.iterdir()]
    notes = gather_records(tables, Roles(label="14", impute=True)).notes
    (note,) = (note for note in notes if "site" in note)
    assert note.startswith("column '5' is always 0 at site 'processed.switzerland'")
    # Nobody has a blood pressure or a cholesterol of 0.
    assert set(re.findall(r"--missing-code (\d+=\d+)", " ".join(notes))) == {"4=0", "5=0"}


@pytest.mark.parametrize(
    ("change", "is_noted"),
    [
        (lambda table: table.assign(skewed=table.skewed / 10), True),
        (lambda table: table.assign(smoker=table.smoker + 1), True),
        (lambda table: table[table.smoker == 0], False),
        (lambda table: table[table.age > 70], False),
        (lambda table: table.head(20), False),
    ],
)
def test_new_rows_in_another_unit_are_noted_and_a_subgroup_is_not(change, is_noted):
    table = clinic(skewed=np.random.default_rng(0).lognormal(2, 1, ROWS))
    records = gather(table)
    mean, scale = records.features.mean(0), records.features.std(0)
    trained = Preprocessing(inputs=records.inputs, mean=mean, scale=scale, classes=records.classes)
    change(table).to_csv("new.csv", index=False)
    notes = []
    encode_rows(read_table("new.csv"), trained, [], notes)
    assert ["same unit" in note for note in notes] == ([True] if is_noted else [])
