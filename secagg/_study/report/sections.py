"""Each result as a paper would print it. All that is made here is plain text, or a figure."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ..description import Column
from ..statistics.calibration import MOST_TIE_ERROR
from ..statistics.cox import Cox
from ..statistics.describe import ALL, Describe
from ..statistics.glm import Glm
from ..statistics.questions import Analysis
from ..statistics.survival import Survival
from . import figures

if TYPE_CHECKING:
    from ...federation import ExperimentResult

_HIDDEN = "\u2013"
_N_IS = "n\u00a0=\u00a0"  # No line breaks in it.


class TableLine(NamedTuple):
    cells: Sequence[str]
    is_indented: bool = False


class Section(NamedTuple):
    title: str
    text: str
    heads: Sequence[str] = ()
    lines: Sequence[TableLine] = ()
    figure: figures.Picture | None = None
    notes: Sequence[str] = ()
    cautions: Sequence[str] = ()


def analysis_section(name: str, analysis: Analysis, table: pd.DataFrame, min_cell: int) -> Section:
    if isinstance(analysis, Describe):
        return _TableOne(analysis, table).section(name, min_cell)
    if isinstance(analysis, Survival):
        return _curves(name, analysis, table)
    assert isinstance(analysis, Glm | Cox)
    return _model(name, analysis, table)


def training_section(result: "ExperimentResult") -> Section:
    text = f"The model was trained for {result.table.index[-1]} rounds."
    if result.epsilon is not None:
        text += f" It spent an epsilon of {result.epsilon:.3g}."
    if math.isnan(result.best_score):
        return Section("Training", f"{text} It has no scores.")
    text += (
        f" On held-out rows the last model's {result.metric} is {result.score:.4g}. The best was "
        f"{result.best_score:.4g}, in round {result.best_round}."
    )
    return Section("Training", text, figure=figures.learning_curve(result.table, result.metric))


def calibration_section(table: pd.DataFrame, min_cell: int) -> Section:
    lines = []
    for name, bins in table.groupby("class", sort=False):
        auc, low, high, ties = bins.iloc[0][["auc", "auc_lower", "auc_upper", "tie_error"]]
        members = round((bins["observed"] * bins["rows"]).sum())
        figures_of_auc = _number(auc, 3), _interval(low, high, 3), _number(ties, 3)
        lines.append(TableLine([str(name), f"{members:,}", *figures_of_auc]))
    note = (
        "Each point is a bin of rows, with Wilson's 95% interval. The AUC counts the rows of one "
        "bin as tied, and has DeLong's interval. It is left out if the ties could move it by over "
        f"{MOST_TIE_ERROR}, and so is a class with under {min_cell} rows. These rows come from "
        "the sites that trained the model, so this is no external validation."
    )
    text = f"The last model, on {bins['rows'].sum():,} held-out rows."
    heads = "Class", "Rows with it", "AUC", "95% interval", "Most that ties can move it"
    return Section("Calibration", text, heads, lines, figures.calibration_plot(table), [note])


def _model(name: str, analysis: Glm | Cox, table: pd.DataFrame) -> Section:
    is_ratio = isinstance(analysis, Cox) or analysis.is_binomial
    if isinstance(analysis, Cox):
        measure, text = "Hazard ratio", f"Cox regression for {_event(analysis.event)}"
    elif is_ratio:
        measure, text = "Odds ratio", f"Logistic regression for {_event(analysis.outcome)}"
    else:
        measure, text = "Coefficient", f"Linear regression for {_with_unit(analysis.outcome)}"
    shown = table[["estimate", "lower", "upper"]].to_numpy()
    if is_ratio:
        with np.errstate(over="ignore"):
            shown = np.exp(shown)
    tests = {"p_value": "p"}
    notes = [_references(analysis.design.columns)]
    if any(len(regressor.columns) > 1 for regressor in analysis.design.regressors):
        notes.append(
            "For a column that is in an interaction, its own line holds only where the other "
            "column is 0, or at its first level."
        )
    if isinstance(analysis, Cox):
        tests["ph_p_value"] = "p (PH)"
        notes.append("A small p (PH) says that the term's hazard ratio changes with time.")
    lines = []
    for (value, low, high), line in zip(shown.tolist(), table.to_dict("records"), strict=True):
        places = max(_places(high - low, 2), _places(low, 2) if is_ratio else 0, 2)
        interval = _interval(low, high, places)
        p_values = (_p_value(line[test]) for test in tests)
        lines.append(TableLine([line["term"], _number(value, places), interval, *p_values]))
    return Section(
        name,
        f"{text}, adjusted for site. {_totals(table)}",
        ["Term", measure, "95% interval", *tests.values()],
        lines,
        figures.forest_plot(table, measure, is_ratio=is_ratio),
        notes,
    )


def _references(columns: Sequence[Column]) -> str:
    parts = []
    for column in columns:
        if column.levels:
            parts.append(f"{column.name} against {column.levels[0]}")
        elif column.unit:
            parts.append(f"{column.name} per unit ({column.unit})")
        else:
            parts.append(f"{column.name} per unit")
    return f"Effects are for {'; '.join(parts)}."


def _curves(name: str, analysis: Survival, table: pd.DataFrame) -> Section:
    text = f"Time to {_event(analysis.event)}. {_totals(table)}"
    if analysis.by is not None and table.attrs["log_rank_degrees"]:
        text += (
            f" Log-rank test of {analysis.by.name}, within sites: \u03c7\u00b2 = "
            f"{table.attrs['log_rank']:.2f} (df {table.attrs['log_rank_degrees']}), p "
            f"{_p_value(table.attrs['log_rank_p_value'], '= ')}."
        )
    elif analysis.by is not None:
        text += " No site has two of the groups at risk together, so there is no log-rank test."
    figure = figures.survival_curves(table, analysis.every, _with_unit(analysis.time))
    note = (
        f"A life table in intervals of {analysis.every:g}, with 95% bands; {name}.csv has its "
        "lines. Each point is the share with no event before that time."
    )
    return Section(name, text, figure=figure, notes=[note])


class _TableOne:
    def __init__(self, analysis: Describe, table: pd.DataFrame) -> None:
        self._analysis, self._table, self._groups = analysis, table, [ALL, *analysis.groups]
        self._cells: dict[tuple[str, str, str], Any] = {
            (line["column"], line["level"], line["group"]): line
            for line in table.to_dict("records")
        }

    def section(self, name: str, min_cell: int) -> Section:
        by, rows = self._analysis.by, self._table.attrs["rows"]
        heads, lines, notes = ["", f"All ({_N_IS}{rows:,})"], [], []
        if by is not None:
            for level in by.levels:
                size = _number(self._cells[by.name, level, ALL]["count"], 0)
                heads.append(f"{level} ({_N_IS}{size})")
            heads.append("SMD")
            notes.append(
                f"SMD is the largest standardised difference from {by.name} = {by.levels[0]}."
            )
        for column in self._analysis.columns:
            if column is not by:
                lines += (
                    self._category_lines(column) if column.levels else self._number_lines(column)
                )
        if steps := self._table.attrs["quartile_steps"]:
            grids = ", ".join(f"{step:g} for {column}" for column, step in steps.items())
            notes.append(f"Quartiles are rounded up, in steps of {grids}.")
        if any(_HIDDEN in cell for line in lines for cell in line.cells):
            notes.append(
                f"A dash stands for a figure that is undefined, or could show a cell of under "
                f"{min_cell} rows."
            )
        text = "The rows that were analysed" + ("." if by is None else f", by {by.name}.")
        return Section(name, text, heads, lines, notes=notes)

    def _number_lines(self, column: Column) -> list[TableLine]:
        cells = self._of(column, "")
        places = _places(cells[0]["sd"], 3)
        means = [_pair(cell["mean"], places, _number(cell["sd"], places)) for cell in cells]
        quartiles = [cell[each] for cell in cells for each in ("q1", "median", "q3")]
        if all(math.isnan(each) or each.is_integer() for each in quartiles):
            places = 0
        medians = [
            _pair(c["median"], places, f"{_number(c['q1'], places)}, {_number(c['q3'], places)}")
            for c in cells
        ]
        return [
            self._line(_with_unit(column), [""] * len(cells), is_indented=False),
            self._line("mean (SD)", means, cells),
            self._line("median (Q1, Q3)", medians),
            *self._missing(cells),
        ]

    def _category_lines(self, column: Column) -> list[TableLine]:
        lines = [self._line(column.name, [""] * len(self._groups), is_indented=False)]
        for level in column.levels:
            cells = self._of(column, level)
            counts = [_pair(c["count"], 0, f"{_number(100 * c['share'], 1)}%") for c in cells]
            lines.append(self._line(level, counts, cells))
        return lines + self._missing(cells)

    def _missing(self, cells: Sequence[Any]) -> list[TableLine]:
        if cells[0]["missing"] == 0:
            return []
        return [self._line("missing", [_number(cell["missing"], 0) for cell in cells])]

    def _of(self, column: Column, level: str) -> list[Any]:
        return [self._cells[column.name, level, group] for group in self._groups]

    def _line(
        self, label: str, texts: list[str], cells: Sequence[Any] = (), *, is_indented: bool = True
    ) -> TableLine:
        """With `cells`, it ends with their standardised difference."""
        if self._analysis.by is not None:
            sizes = [abs(cell["smd"]) for cell in cells if not math.isnan(cell["smd"])]
            texts = [*texts, _number(max(sizes, default=math.nan), 2) if cells else ""]
        return TableLine([label, *texts], is_indented)


def _event(column: Column) -> str:
    return f"{column.name} = {column.levels[1]}"


def _with_unit(column: Column) -> str:
    return f"{column.name} ({column.unit})" if column.unit not in ("", column.name) else column.name


def _totals(table: pd.DataFrame) -> str:
    events = f", with {table.attrs['events']:,} events" if "events" in table.attrs else ""
    return f"There are {table.attrs['rows']:,} rows{events}."


def _places(size: float, digits: int) -> int:
    """The decimal places that show so many digits of a number of that size."""
    if not 0 < size < math.inf:
        return digits
    return max(digits - 1 - math.floor(math.log10(size)), 0)


def _number(value: float, places: int) -> str:
    if math.isnan(value):
        return _HIDDEN
    if math.isinf(value):
        return "> 1e308"
    return f"{value:.3g}" if abs(value) >= 1e12 or places > 12 else f"{value:,.{places}f}"


def _interval(low: float, high: float, places: int) -> str:
    return _HIDDEN if math.isnan(low) else f"{_number(low, places)} to {_number(high, places)}"


def _pair(value: float, places: int, beside: str) -> str:
    return _HIDDEN if math.isnan(value) else f"{_number(value, places)} ({beside})"


def _p_value(value: float, equals: str = "") -> str:
    return "< 0.001" if value < 0.001 else equals + _number(value, 3)
