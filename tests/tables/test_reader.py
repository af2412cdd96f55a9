import contextlib
import datetime
import io
import random
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from secagg._base.errors import StorageError, UsageError
from secagg._tables import limits, read_table, reader

CLEAN = "site,body mass,label\nZürich,1234.5,1\nGenève,-0.25,0\nZürich,?,0\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SHARED = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **{"expect": ("site", "label"), **options})

    return read


SAME = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\u202f234"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after separators": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "header case": CLEAN.replace("site,body mass,label", " SITE ,Body_Mass,Label "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n  \n"),
    "title": '"Heart" study, 2024\nLabel,site\n\n' + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "group names": "Site,,Label\n" + CLEAN,
    "header again": CLEAN.replace("Genève", "site,body mass,label\nGenève"),
    "totals and a remark": CLEAN + "Total,1234.25,1\nSource: the registry\n",
    "index column": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.splitlines())),
    "code fence": f"```csv\n{CLEAN}```\n",
    "subtotal": CLEAN.replace("Zürich,?", "Genève Total,-0.25,0\nZürich,?"),
    "statistics": CLEAN + "Mean,617,0.3\nSD,873,0.6\nn,2,3\n",
    "NA": CLEAN.replace("?", "NA"),
    "empty cell": CLEAN.replace("?", ""),
    "spreadsheet error": CLEAN.replace("?", "#DIV/0!"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "brackets": CLEAN.replace("-0.25", "(0.25)"),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("form", SAME)
def test_saved_forms_read_like_the_clean_file(read, form):
    table = read(SAME[form])
    assert len(table.names) == 3
    assert table.texts("site") == ["Zürich", "Genève", "Zürich"]
    np.testing.assert_array_equal(table.numbers("body mass"), [1234.5, -0.25, np.nan])
    np.testing.assert_array_equal(table.numbers("label"), [1, 0, 0])


@pytest.mark.parametrize(
    ("encoding", "column", "site"),
    [
        ("cp1251", "больница", "Городская больница"),
        ("cp932", "病院", "東京の病院"),
        ("gbk", "医院", "北京协和医院"),
        ("cp1250", "miejscowość", "Łódź"),
        ("mac_roman", "hôpital", "Genève"),
    ],
)
def test_a_columns_name_settles_a_legacy_encoding(read, encoding, column, site):
    table = read(f"{column},label\n{site},1\n".encode(encoding), expect=[column])
    assert table.texts(column) == [site]
    assert "not UTF-8" in table.notes[0]


@pytest.mark.parametrize(
    ("encoding", "site"),
    [
        *(("utf-8", site) for site in ("Łódź", "£5", "½😀", "Ã©â€™", "charset=cp1251")),
        *(("cp1252", site) for site in ("Genève", "Tromsø", "A Coruña", "5 µg", "37 °C")),
        *(("utf-16-le", site) for site in ("Москва", "St Mary\u2019s")),
    ],
)
def test_a_few_letters_are_enough_for_the_usual_encodings(read, encoding, site):
    table = read(f"site,label\n{site},1\nnorth,0\n".encode(encoding))
    assert table.texts("site") == [site, "north"]
    guessed = re.findall(r"read it as (\S+)", " ".join(table.notes).replace("_", "-"))
    assert guessed == ([] if encoding == "utf-8" else [encoding])


@pytest.mark.parametrize(
    ("encoding", "site"),
    [("cp1251", "Городская больница"), ("cp1253", "Θεσσαλονίκη")],
)
def test_many_plain_rows_do_not_drown_the_few_that_show_the_encoding(read, encoding, site):
    sites = ["north"] * 300 + [site] * 2 + ["south"] * 300
    rows = "".join(f"{each},{index}\n" for index, each in enumerate(sites))
    assert read(f"site,label\n{rows}".encode(encoding)).texts("site") == sites


def test_a_named_encoding_overrides_the_guess_but_not_a_byte_order_mark(read):
    content = "site,label\nPlzeň,1\n"
    assert read(content.encode("cp1250")).texts("site") != ["Plzeň"]
    for saved_as in ("cp1250", "utf-8-sig", "utf-16"):
        table = read(content.encode(saved_as), encoding="cp1250")
        assert (table.texts("site"), table.notes) == (["Plzeň"], [])


def test_a_row_that_only_starts_like_a_fence_or_a_total_is_data(read):
    sites = ["```", "```north", "Knee", "Hip", "Knee total", "SD"]
    table = read("site,label\n" + "".join(f"{site},1\n" for site in sites))
    assert (table.cells("site"), table.notes) == (sites, [])
    table = read("```\nsite,label\na,1\n```\n")
    assert (table.lines, len(table.notes)) == ([3], 2)


def test_skipped_lines_are_noted_and_rows_keep_their_line(read):
    table = read("A title\n\n" + CLEAN + "Total,1,1\n")
    assert [note.split(": ")[1] for note in table.notes] == [
        "skipped line 1 (above the table)",
        "skipped line 7 (totals)",
    ]
    assert table.lines == [4, 5, 6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("site;x;label\na;12;0\na;1.234;1\n", "line 3, column 'x': '1.234' may be 1.234 or 1234"),
        ('site,x,label\na,"1,234",1\n', "line 2, column 'x': '1,234' may be"),
        ("site;x;label\na;1.5;0\na;2,5;1\n", "line 3, column 'x': '2,5' does not have the decimal"),
        ("site,x,label\na,1,5,0\n", "line 2: 4 cells, but the table has 3"),
        ("site,x,label,\na,1,5,0,\n", "line 2: 5 cells, but the table has 3"),
        ("site,x,label\na,1\na,1,0\n", "line 2: only 2 of 3 cells"),
        ('site,x,label\na,1,"0\na,1,0\n', "line 2: a quote"),
        ('site,x,label\na,",0\nb,1,0\nb,",1\n', "line 2: a ditto mark"),
        ("site,x,label\na,about 5,0\n", "line 2, column 'x': 'about 5' is not a number"),
        ("site,x,label\na,inf,0\n", "'inf' is not a number"),
        ("site,x,label\na,1e999,0\n", "'1e999' is not a number"),
        ("site,x,label\na,10²,0\n", "is not a number"),
        ("site,x,label\na,5%,0\na,5,0\n", "line 3, column 'x': '5' is not in the unit of '5%'"),
        ("site,x,x,label\na,1,2,0\n", "has 2 columns 'x'"),
        ("place,x,label\na,1,0\n", "no column 'site'; its columns are 'place', 'x', 'label'"),
        ("1,2,3\n4,5,6\n", "no header: line 1 holds numbers"),
        ("site,x,label\n", "no rows below its header"),
        ("\n \n", "holds no table"),
        (b"PK\x03\x04...", "save the table as CSV"),
        (b"\xef\xbb\xbfsite,x,label\n\xff,1,0\n", "line 2: not valid utf-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content).numbers("x")


def test_the_decimal_mark_comes_from_an_option_or_another_column(read):
    unclear = "site;x;label\na;1.234;1\n"
    assert read(unclear, decimal=",").numbers("x") == [1234]
    assert read(unclear, decimal=".").numbers("x") == [1.234]
    assert read("site;x;y;label\na;1.234;0,5;1\n").numbers("x") == [1234]
    assert read(unclear.replace(";", ",")).numbers("x") == [1.234]


@pytest.mark.parametrize("content", ["1.5,2,?\n.5,3,4\n", "Title\n1,5;2;?;\n0,5;3;4;\n"])
def test_a_file_without_a_header_numbers_its_columns(read, content):
    table = read(content, expect=(), header=False)
    assert table.names == ["1", "2", "3"]
    np.testing.assert_array_equal(table.numbers("1"), [1.5, 0.5])


def test_any_bytes_give_a_table_or_our_own_error(read):
    pieces = [*b',,;\t"\n\n\r @1.-(%e\0\xff', *b"Total"]
    draw = random.Random(0)
    tables = 0
    for _ in range(1500):
        content = bytes(draw.choices(pieces, k=draw.randint(1, 12)))
        with contextlib.suppress(UsageError):
            table = read(content, expect=(), header=draw.random() < 0.5)
            tables += 1
            for name in table.names:
                assert len(table.numbers(name)) == len(table)
    assert tables > 100


def test_quotes_that_swallow_rows_are_noted_and_a_line_break_in_a_cell_is_not(read):
    assert "line 2: a quote" in read('site,x,label\na,"big,0\nb,1,0\nb,2",1\n').notes[0]
    assert read('site,x,label\na,"two\nlines",0\n').notes == []


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SHEET = [
    ["Study 7"],
    [],
    ["site", "x", "day", "label", "remark"],
    ["Zürich", 1.234, datetime.datetime(2020, 3, 1), True],
    ["NA", "#DIV/0!", None, False],
    [7, -1e-7, None, False, "late"],
]


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_a_workbook_reads_like_its_csv(read, decimal):
    table = read(workbook(About=[["Our registry"]], Rows=SHEET), decimal=decimal)
    np.testing.assert_array_equal(table.numbers("x"), [1.234, np.nan, -1e-7])
    assert (table.cells("site"), table.texts("day")[0]) == (["Zürich", "NA", "7"], "2020-03-01")
    assert (table.texts("label"), table.lines) == (["True", "False", "False"], [4, 5, 6])
    assert "skipped the sheet 'About'" in table.notes[0]


def test_of_two_sheets_that_fit_one_must_be_chosen(read):
    content = workbook(North=SHEET, South=SHEET[:4])
    assert len(read(content, sheet="south")) == 1
    for options, message in (({}, "--sheet"), ({"sheet": "West"}, "no sheet 'West'")):
        with pytest.raises(UsageError, match=message):
            read(content, **options)


@pytest.mark.parametrize("content", [CLEAN, workbook(Rows=SHEET)], ids=["csv", "xlsx"])
@pytest.mark.parametrize(
    ("module", "limit"), [(limits, "MAX_BYTES"), (limits, "MAX_CELLS"), (reader, "MAX_COLUMNS")]
)
def test_limits(read, monkeypatch, content, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(UsageError, match="the limit is 2;"):
        read(content)


def test_a_workbook_is_measured_unpacked(read, monkeypatch):
    content = workbook(Rows=SHEET)
    monkeypatch.setattr(limits, "MAX_BYTES", len(content))
    with pytest.raises(UsageError, match="unpacked"):
        read(content)


def test_a_missing_file_is_a_storage_error(tmp_path):
    with pytest.raises(StorageError, match="cannot read"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the outside data")
def test_real_files():
    partition = read_table(SHARED / "fets/partitioning_2.csv", expect=["partition id"])
    assert (len(partition), len(set(partition.texts("Partition_ID")))) == (1251, 33)
    heart = read_table(SHARED / "heart-disease/processed.switzerland.data", header=False)
    assert (len(heart), len(heart.names), heart.numbers("10")[0]) == (123, 14, 0.7)
