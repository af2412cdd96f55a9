"""Files that pandas reads, with each cell as the text that a CSV file would hold."""

import io
from importlib.metadata import version
from typing import Any

from .._base.errors import UsageError
from .cells import cell_text, clean, missing_code_option, parse_number, quoted
from .formats import FileFormat, reading, require_readers
from .limits import check_cells
from .table import Table
from .workbook import Sheet, pick_sheets

# What pandas needs besides itself: each module, and its name on PyPI.
_READERS = {
    FileFormat.XLS: {"xlrd": "xlrd"},
    FileFormat.ODS: {"odf": "odfpy"},
    FileFormat.SPSS: {"pyreadstat": "pyreadstat"},
    FileFormat.SAS_TRANSPORT: {"pyreadstat": "pyreadstat"},
    FileFormat.PARQUET: {"pyarrow": "pyarrow"},
}
_FIRST_SAFE_PYARROW = 15  # up to 14.0.0 it unpickles what a file tells it to (CVE-2023-47248)


def read_other_sheets(data: bytes, source: str, kind: FileFormat, name: str | None) -> list[Sheet]:
    """The sheets of an .xls or .ods workbook: the one with that name, or all."""
    require_readers(source, kind, pandas="pandas", **_READERS[kind])
    import pandas as pd

    sheets = []
    with reading(source, kind), pd.ExcelFile(io.BytesIO(data)) as book:
        for title in pick_sheets([str(each) for each in book.sheet_names], source, name):
            frame = pd.read_excel(book, title, header=None, dtype=object, na_filter=False)
            check_cells(source, frame.size)
            rows = zip(*(_cells(column) for _, column in frame.items()), strict=True)
            filled = [(number, list(row)) for number, row in enumerate(rows, 1) if any(row)]
            sheets.append(Sheet(title, filled))
    return sheets


def read_frame(
    data: bytes, source: str, kind: FileFormat, encoding: str | None, decimal: str | None
) -> Table:
    """Read a Stata, SPSS, SAS or Parquet file. Its rows count as lines 1, 2 and so on."""
    require_readers(source, kind, pandas="pandas", **_READERS.get(kind, {}))
    notes: list[str] = []
    column_notes: list[tuple[str, str]] = []
    with reading(source, kind):
        frame = _values(data, kind, encoding)
        check_cells(source, frame.size)
        names = [clean(str(name)) for name in frame.columns]
        columns = [_cells(column) for _, column in frame.items()]
        labelled = _with_value_labels(data, source, kind, notes)
    labelled_values = {}
    if labelled is not None:
        for index, (name, values) in enumerate(zip(names, columns, strict=True)):
            labels = _cells(labelled.iloc[:, index])
            columns[index] = _labels_or_values(values, labels, source, name, column_notes)
            # Labels that are all numbers are the measurement, as after Stata's `encode`.
            are_numbers = all(parse_number(label) for label in set(labels) if label)
            if columns[index] != values and not are_numbers:
                labelled_values[index] = values
    if frame.empty:
        raise UsageError(f"{source} has no rows")
    lines = range(1, len(frame) + 1)
    return Table(source, names, columns, lines, None, decimal, notes, column_notes, labelled_values)


def _values(data: bytes, kind: FileFormat, encoding: str | None) -> Any:
    """What the file itself declares missing, such as .a or a user-missing 99, comes as a gap."""
    import pandas as pd

    file: Any = io.BytesIO(data)
    if kind is FileFormat.STATA:
        return pd.read_stata(file, convert_categoricals=False)
    if kind is FileFormat.SPSS:
        return pd.read_spss(file, convert_categoricals=False)
    if kind is FileFormat.SAS:
        return pd.read_sas(file, format="sas7bdat", encoding=encoding or "infer")
    if kind is FileFormat.SAS_TRANSPORT:
        # pandas reads a zero there as 5.4e-79, and may lose the last row of a narrow table.
        from pyreadstat import read_xport

        if len(data) % 80:  # it states no number of rows, but is made of 80-byte records
            raise ValueError("it is cut short")
        return read_xport(file, encoding=encoding)[0]
    if int(version("pyarrow").partition(".")[0]) < _FIRST_SAFE_PYARROW:
        raise UsageError("this pyarrow may run code from a file; run pip install -U pyarrow")
    frame = pd.read_parquet(file, engine="pyarrow")
    # An index with a name is a column, such as the patient. One without only counts the rows.
    return frame.reset_index([name for name in frame.index.names if name and name not in frame])


def _with_value_labels(data: bytes, source: str, kind: FileFormat, notes: list[str]) -> Any:
    """The same rows, with its label for each value that has one. None if there are no labels."""
    import pandas as pd

    file: Any = io.BytesIO(data)
    if kind is FileFormat.SPSS:
        return pd.read_spss(file)
    if kind is FileFormat.STATA:
        try:
            return pd.read_stata(file)
        except ValueError:
            notes.append(
                f"{source} gives two values of a column the same label, so all its columns are "
                "read without their value labels; name those that hold codes with --categorical"
            )
    return None


def _labels_or_values(
    values: list[str], labels: list[str], source: str, name: str, notes: list[tuple[str, str]]
) -> list[str]:
    """A column with labels for only some values is a measurement, as age with 999 "refused" is."""
    label_of = {value: label for value, label in zip(values, labels, strict=True) if value}
    labelled = [value for value, label in label_of.items() if label != value]
    if len(labelled) == len(label_of):
        return labels
    if labelled:
        shown = ", ".join(f"{value} is {quoted(label_of[value])}" for value in labelled[:5])
        note = (
            f"{source}: column {quoted(name)} has labels for only some values ({shown}), so they "
            f"are not used; if one means missing, pass {missing_code_option(name, labelled[:1])}"
        )
        notes.append((name, note))
    return values


def _cells(column: Any) -> list[str]:
    if column.dtype in ("float32", "Float32"):  # widened as it is, 1.1 would be 1.100000024
        column = column.astype("float32").astype(str).astype(float)
    return [
        "" if is_gap else cell_text(value)
        for value, is_gap in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
