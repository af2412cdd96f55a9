"""The report's figures, as SVG images."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

_WIDTH = 8.6  # inches
_MOST_TICKS = 9
_WIDEST_LOG_RATIO = 50
_LONGEST_LABEL = 44  # characters
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


class Picture(NamedTuple):
    kind: str
    address: str


def forest_plot(table: pd.DataFrame, measure: str, *, is_ratio: bool) -> Picture:
    shown = table[["estimate", "lower", "upper"]].to_numpy().T
    is_beyond = is_ratio & (abs(shown[0]) > _WIDEST_LOG_RATIO)  # Such a ratio gets no mark.
    if is_ratio:
        shown = np.exp(shown.clip(-_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO))
    with _style():
        figure, axes = _new_figure(0.9 + 0.28 * len(table))
        places, (values, lower, upper) = np.arange(len(table)), shown
        axes.axvline(1 if is_ratio else 0, color="grey", linewidth=0.8)
        axes.hlines(places, lower, upper)
        axes.plot(np.where(is_beyond, np.nan, values), places, "s", markersize=5)
        axes.set_yticks(places, [_label(term) for term in table["term"]])
        axes.set(xlabel=f"{measure}, with its 95% interval", ylim=(len(table) - 0.4, -0.6))
        if is_ratio:
            _log_axis(axes)
        return _picture("Forest plot", figure)


def survival_curves(table: pd.DataFrame, every: float, time_label: str) -> Picture:
    groups = list(table.groupby("group", sort=False))
    intervals = max(len(lines) for _, lines in groups)
    ticks = np.arange(0, intervals + 1, math.ceil(intervals / (_MOST_TICKS - 1)))
    with _style():
        figure = Figure(figsize=(_WIDTH, 3.9 + 0.25 * len(groups)), layout="constrained")
        heights = 3.3, 0.25 * len(groups)
        curves, at_risk = figure.subplots(2, sharex=True, height_ratios=heights)
        for place, (_, lines) in enumerate(groups):
            times, survival = np.r_[0, lines["time"]], np.r_[1, lines["survival"]]
            ends = (np.r_[1, lines[end].fillna(lines["survival"])] for end in ("lower", "upper"))
            dashes = _DASHES[place // _COLOURS % len(_DASHES)]
            curves.fill_between(times, *ends, color=f"C{place}", alpha=0.15, linewidth=0)
            curves.plot(times, survival, color=f"C{place}", linestyle=dashes)
            counts = np.pad(lines["at_risk"], (0, intervals + 1 - len(lines)))
            for tick in ticks:
                at_risk.text(tick * every, place, f"{counts[tick]:,}", ha="center", va="center")
        names = [_label(str(name)) for name, _ in groups]
        if len(groups) > 1:
            legend = curves.legend(curves.lines, names, frameon=False, ncols=1 + len(names) // 12)
            legend.set_in_layout(False)
        curves.set(xlabel=time_label, ylabel="Share without the event", ylim=(0, 1.02))
        curves.set_xticks(ticks * every)
        curves.tick_params(labelbottom=True)
        at_risk.set_yticks(range(len(groups)), names)
        at_risk.set(ylim=(len(groups) - 0.5, -0.5), frame_on=False)
        at_risk.set_title("Number at risk", loc="left", fontsize="medium")
        at_risk.tick_params(length=0, labelbottom=False)
        return _picture("Survival curves with numbers at risk", figure)


def learning_curve(table: pd.DataFrame, metric: str) -> Picture:
    with _style():
        figure, axes = _new_figure(2.8)
        axes.plot(table.index, table[metric], marker=".")
        axes.set(xlabel="Round", ylabel=_label(metric))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return _picture("Learning curve", figure)


def calibration_plot(table: pd.DataFrame) -> Picture:
    classes = list(table.groupby("class", sort=False))
    with _style():
        figure, axes = _new_figure(4.4, width=4.8)
        for place, (_, bins) in enumerate(classes):
            axes.vlines(bins["predicted"], bins["lower"], bins["upper"], f"C{place}", alpha=0.5)
            axes.plot(bins["predicted"], bins["observed"], "o", markersize=4, color=f"C{place}")
        if len(classes) > 1:
            axes.legend(axes.lines, [_label(str(name)) for name, _ in classes], frameon=False)
        most = table[["predicted", "upper"]].to_numpy().max()
        axes.plot([0, most], [0, most], color="grey", linewidth=0.8)
        axes.set(xlabel="Predicted probability", ylabel="Observed share", aspect="equal")
        return _picture("Calibration plot", figure)


@contextmanager
def _style() -> Iterator[None]:
    """Texts are never read as formulas. The browser draws them, so any script shows."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcParams["text.parse_math"] = matplotlib.rcParams["text.usetex"] = False
        matplotlib.rcParams["axes.formatter.use_mathtext"] = False
        matplotlib.rcParams["axes.spines.top"] = matplotlib.rcParams["axes.spines.right"] = False
        matplotlib.rcParams["svg.fonttype"] = "none"
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def _new_figure(height: float, width: float = _WIDTH) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots()


def _label(text: str) -> str:
    """A long one loses its middle, since a term's level is at its end."""
    if len(text) <= _LONGEST_LABEL:
        return text
    half = _LONGEST_LABEL // 2
    return f"{text[:half]}\u2026{text[-half:]}"


def _log_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high / low < 5:
        axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10]))
    elif high / low < 1000:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.minorticks_off()


def _picture(kind: str, figure: Figure) -> Picture:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return Picture(
        kind, f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
    )
