import pickle
import random
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlwt
from clinic_tables import assert_same, clinic, gather, gather_files, said

from secagg import UsageError
from secagg._tables import formats, limits, read_table

TABLE = clinic(dose=[0, 1.234, np.nan, 2.5] * 75, ward=["Gériatrie", "ICU"] * 150).head(60)


def write_xls(table, path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Rows")
    for row, values in enumerate([table.columns, *table.itertuples(index=False)]):
        for column, value in enumerate(values):
            if not pd.isna(value):
                sheet.write(row, column, value)
    book.save(path)


def write_parquet(table, path):
    table.astype({"creatinine": "float32", "ward": "category"}).set_index("site").to_parquet(path)


def write_stata(version):
    def write(table, path):
        single = table.astype({"creatinine": "float32"})  # Stata's usual type
        single.to_stata(path, write_index=False, version=version)

    return write


WRITERS = {
    **{f"{version}.dta": write_stata(version) for version in (114, 117, 118, 119)},
    "t.dta.gz": write_stata(118),
    "t.sav": pyreadstat.write_sav,
    "t.zsav": lambda table, path: pyreadstat.write_sav(table, path, compress=True),
    "t.xpt": pyreadstat.write_xport,
    "t.sas7bdat": pyreadstat.write_sas7bdat,
    "t.parquet": write_parquet,
    "t.xls": write_xls,
    "t.ods": lambda table, path: table.to_excel(path, index=False),
    **{
        f"t.csv.{suffix}": lambda table, path: table.to_csv(path, index=False)
        for suffix in ("gz", "bz2", "xz", "zip")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_rows_of_the_csv_whatever_its_name(name):
    WRITERS[name](TABLE, name)
    records, expected = gather_files(Path(name).rename("export")), gather(TABLE)
    assert_same(records, expected)
    assert records.notes == expected.notes


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "t.zsav"])
def test_a_file_that_is_cut_short_is_refused(name):
    WRITERS[name](TABLE, name)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3 + 1])
    with pytest.raises(UsageError, match=r"cannot be read.*save the table as CSV"):
        read_table(name)


def test_compressed_files_are_named_as_their_sites():
    for site in "ab":
        TABLE.drop(columns="site").to_csv(f"{site}.csv.gz", index=False)
    assert gather_files("a.csv.gz", "b.csv.gz", site=None).site_names == ["a", "b"]


def test_a_compressed_file_is_measured_unpacked(monkeypatch):
    TABLE.to_csv("t.csv.gz")
    monkeypatch.setattr(limits, "MAX_BYTES", Path("t.csv.gz").stat().st_size)
    with pytest.raises(UsageError, match="unpacked"):
        read_table("t.csv.gz")


LABELS = {"smoker": {0: "no", 1: "yes"}, "age": {999: "Refused"}}


@pytest.mark.parametrize("name", ["t.dta", "t.sav"])
def test_value_labels_name_categories_but_leave_measurements_as_numbers(name):
    table = TABLE.assign(age=[999, *TABLE.age[1:]])
    if name == "t.dta":
        table.to_stata(name, write_index=False, value_labels=LABELS)
    else:
        pyreadstat.write_sav(table, name, variable_value_labels=LABELS)
    records = gather_files(name)
    assert_same(records, gather(table.assign(smoker=table.smoker.map(LABELS["smoker"]))))
    assert "(999 is 'Refused')" in said(records)
    assert "--missing-code age=999" in said(records)


def test_a_labelled_column_keeps_its_values_for_the_options_that_name_numbers():
    table = TABLE.assign(children=[1, 2, 3, 4, 9] * 12)
    labels = {"children": {1: "0", 2: "1", 3: "2", 4: "3+", 9: "Refused"}}
    table.to_stata("t.dta", write_index=False, value_labels=labels)
    assert ("children", "3+") in gather_files("t.dta").feature_names
    for code in ("9", "refused"):
        records = gather_files("t.dta", numeric=["children"], codes=[("children", code)])
        assert_same(records, gather(table[table.children != 9]))
    as_label = gather_files("t.dta", label="children", task="regression")
    assert_same(as_label, gather(table, label="children", task="regression"))


def test_labels_that_are_all_numbers_are_the_measurement():
    table = TABLE.assign(mg=[1, 2, 3] * 20)
    table.to_stata("t.dta", write_index=False, value_labels={"mg": {1: "10", 2: "20", 3: "5"}})
    assert_same(gather_files("t.dta"), gather(table.assign(mg=[10, 20, 5] * 20)))


def test_a_label_for_two_values_leaves_the_codes():
    TABLE.to_stata("t.dta", write_index=False, value_labels={"smoker": {0: "same", 1: "same"}})
    records = gather_files("t.dta")
    assert_same(records, gather(TABLE))
    assert "--categorical" in said(records)


def test_what_stata_and_spss_declare_missing_is_missing():
    table = pd.DataFrame({"x": [1.5, 77.0, 99.0]})
    pyreadstat.write_sav(table, "t.sav", missing_ranges={"x": [77, {"lo": 90, "hi": 99}]})
    table.to_stata("t.dta", write_index=False)
    content = Path("t.dta").read_bytes()
    for value, letter in ((77.0, 1), (99.0, 26)):  # .a and .z
        missing = struct.pack("<Q", 0x7FE0000000000000 + (letter << 40))
        content = content.replace(struct.pack("<d", value), missing)
    Path("t.dta").write_bytes(content)
    Path("t.csv").write_text("x,y\n1.5,1\n.a,1\n.Z,1\n")
    Path("spss.csv").write_text("x,y\n1.5,1\n ,1\n#NULL!,1\n")
    for name in ("t.sav", "t.dta", "t.csv", "spss.csv"):
        np.testing.assert_array_equal(read_table(name).numbers("x"), [1.5, np.nan, np.nan])


@pytest.mark.parametrize(
    ("name", "package"), [("t.sav", "pyreadstat"), ("t.xls", "xlrd"), ("t.ods", "odfpy")]
)
def test_a_reader_that_is_not_installed_is_named(monkeypatch, name, package):
    WRITERS[name](TABLE.head(1), name)
    monkeypatch.setattr(formats, "find_spec", lambda module: module == "pandas" or None)
    with pytest.raises(UsageError, match=f"run pip install {package}, or save"):
        read_table(name)


class LeavesATrace:
    def __reduce__(self):
        return Path("trace").touch, ()


@pytest.mark.parametrize("name", ["t.pkl", "t.pkl.gz", "t.csv", "t.dta"])
@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_is_never_loaded(name, protocol):
    pd.to_pickle(LeavesATrace(), name, protocol=protocol)
    with pytest.raises(UsageError, match="is a pickle" if protocol else "no column"):
        read_table(name, expect=["y"])
    assert not Path("trace").exists()


def test_other_files_are_refused_in_our_words():
    TABLE.to_csv("t.csv")
    with tarfile.open("t.tar.gz", "w:gz") as archive:
        archive.add("t.csv")
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.write("t.csv", "a.csv")
        archive.write("t.csv", "b.csv")
    TABLE.to_html("page.xls")
    np.save("t.npy", TABLE[["age", "creatinine"]].to_numpy())
    Path("noise").write_bytes(random.Random(0).randbytes(3000))
    for name in ("t.tar.gz", "two.zip", "page.xls", "t.npy", "noise"):
        for header in (True, False):
            with pytest.raises(UsageError, match="save the table as CSV"):
                read_table(name, header=header)
