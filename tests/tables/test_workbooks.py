import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter
from clinic_tables import assert_same, clinic, gather, gather_files, said

from secagg import UsageError
from secagg._tables import read_table

TABLE = clinic().head(30).sort_values("site", kind="stable")  # A to E, and lines 2 to 31


def sheet_of(table=TABLE):
    sheet = openpyxl.Workbook().active
    for row in [table.columns, *table.itertuples(index=False)]:
        sheet.append(list(row))
    return sheet


def saved(sheet):
    sheet.parent.save("t.xlsx")
    return "t.xlsx"


def rewrite_sheet(pattern, replacement):
    with zipfile.ZipFile("t.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    parts[name], count = re.subn(pattern, replacement, parts[name])
    assert count
    with zipfile.ZipFile("t.xlsx", "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def test_a_formula_without_a_value_is_noted_and_one_with_a_value_is_read():
    sheet = sheet_of(TABLE.assign(months=[f"=B{line}*12" for line in range(2, 32)]))
    assert "'months' has 30 formulas with no saved value" in said(gather_files(saved(sheet)))
    assert "months" not in said(gather_files("t.xlsx", ignore=["months"]))
    with pytest.raises(UsageError, match="'months' has 30 formulas"):
        gather_files("t.xlsx", label="months")
    rewrite_sheet(rb"<v ?/>|<v></v>", b"<v>7</v>")
    table = read_table("t.xlsx")
    assert (set(table.numbers("months")), table.column_notes) == ({7}, [])
    rewrite_sheet(rb"(><f>[^<]*</f>)<v>7</v>", rb' t="str"\1<v></v>')
    table = read_table("t.xlsx")
    assert (set(table.cells("months")), table.column_notes) == ({""}, [])


@pytest.mark.parametrize(("values", "expected"), [(("", ""), [np.nan] * 2), ((0, 4), [0, 4])])
def test_the_zeros_that_xlsxwriter_puts_for_formulas_are_no_values(values, expected):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["x", 0, 2])
        sheet.write("B1", "twice")
        for line, value in enumerate(values, 2):
            sheet.write_formula(f"B{line}", f"=A{line}*2", None, value or 0)
    np.testing.assert_array_equal(read_table("t.xlsx").numbers("twice"), expected)


def test_merged_cells_a_second_header_row_and_a_wrong_size_change_nothing():
    sheet = sheet_of()
    sheet.insert_rows(1)
    sheet["A1"], sheet["B1"] = "site", "Measured"
    for cells in ("A1:A2", "B1:D1", "A3:A12", "A13:A22", "A23:A32"):
        sheet.merge_cells(cells)
    sheet["H5"] = "checked by AB"
    saved(sheet)
    rewrite_sheet(rb'<dimension ref="[^"]*"', b'<dimension ref="A1:B3"')
    assert_same(gather_files("t.xlsx"), gather(TABLE))


def test_what_is_hidden_is_noted():
    sheet = sheet_of()
    sheet.row_dimensions[4].hidden = sheet.row_dimensions[90].hidden = True
    sheet.column_dimensions.group("B", "C", hidden=True)
    old = sheet.parent.copy_worksheet(sheet)
    old.title, old.sheet_state = "Old", "hidden"
    records = gather_files(saved(sheet))
    assert_same(records, gather(TABLE))
    assert [note.split(": ")[1].split(";")[0] for note in records.notes] == [
        "skipped the hidden sheet 'Old' (--sheet chooses one)",
        "read 1 hidden or filtered rows too, the first on line 4",
        "read the hidden column 'age' too",
        "read the hidden column 'smoker' too",
    ]
    sheet.delete_cols(5)
    with pytest.raises(UsageError, match="--sheet reads a hidden sheet: 'Old'"):
        gather_files(saved(sheet))
    assert len(read_table("t.xlsx", expect=["y"], sheet="old")) == 30


def test_a_row_that_sums_its_column_is_skipped_whatever_it_is_called():
    sheet = sheet_of()
    sheet.insert_rows(12)
    sheet["A12"], sheet["B12"], sheet["E12"] = "north", "=SUBTOTAL(9,B2:B11)", 4
    sheet.append([None, "=ROUND(AVERAGE($B$2:$B$32), 1)", 9, 9, 9])
    sheet["F1"], sheet["F3"] = "so far", "=SUM(B2:B3)"
    records = gather_files(saved(sheet))
    assert_same(records, gather(TABLE))
    assert re.findall(r"line (\d+) \(totals", said(records)) == ["12", "33"]


def test_a_sum_beside_the_table_costs_no_row():
    sheet = sheet_of()
    sheet["H2"], sheet["H3"], sheet["H4"] = 3, 4, "=SUM(H2:H3)"
    assert_same(gather_files(saved(sheet)), gather(TABLE))


def column_of(*values, number_format="General", beside=()):
    sheet = openpyxl.Workbook().active
    sheet.append(["x", "other"])
    for value in values:
        sheet.append([value, *beside])
        sheet.cell(sheet.max_row, 1).number_format = number_format
    return read_table(saved(sheet))


def test_formats_keep_a_codes_zeros_and_change_no_number():
    assert column_of(117, 90210, number_format="00000").cells("x") == ["00117", "90210"]
    assert column_of(8.45, 250, number_format="000.00").cells("x") == ["008.45", "250.00"]
    for number_format in ("0%", "00", "0.0", "#,##0", "00.000"):
        assert column_of(0.125, 1.234, number_format=number_format).numbers("x").tolist() == [
            0.125,
            1.234,
        ]


def test_numbers_stored_as_text_have_their_own_decimal_mark():
    assert column_of(1.5, "2,5", 1.234, "1.234").numbers("x").tolist() == [1.5, 2.5, 1.234, 1234]
    assert column_of("349.750", beside=["1,14"]).numbers("x") == [349750]
    assert column_of("349.750", beside=["1.14"]).numbers("x") == [349.75]
    with pytest.raises(UsageError, match="--decimal"):
        column_of("349.750", beside=[1.14]).numbers("x")
    Path("t.csv").write_text('x,other\n349.750,"1,14"\n')
    with pytest.raises(UsageError, match="--decimal"):
        read_table("t.csv").numbers("x")


def test_every_error_cell_is_missing():
    errors = ["#N/A", "#SPILL!", "#CALC!", "#NAME?", "#WERT!", "#¡DIV/0!", "Err:502"]
    assert column_of("#1", *errors).texts("x") == ["#1", *[None] * 7]
