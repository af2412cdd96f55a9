"""An experiment's table, plot and models."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd
import torch

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, new_file
from ._checkpoint import Checkpoint
from ._clock import PARTS, convergence_score

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# After these come the user's metrics, which therefore cannot take these names.
COLUMNS = (
    "best",
    "train_loss",
    "nodes",
    "time",
    "round_time",
    *(f"{part}_time" for part in PARTS),
    "download_bytes",
    "upload_bytes",
    "wall_seconds",
    "aggregation_seconds",
)


@dataclass(frozen=True, eq=False)
class ExperimentResult:
    """`score` is the last model's `metric`: the nodes' mean, weighted by held-out rows."""

    metric: str
    score: float
    best_score: float
    best_round: int
    convergence_score: float
    table: pd.DataFrame = field(repr=False)
    parameters: dict[str, torch.Tensor] = field(repr=False)
    best_parameters: dict[str, torch.Tensor] = field(repr=False)

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Score by round, and where time and bytes went. The path's ending picks the format."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(13, 3.8), layout="constrained")
        score, time, size = figure.subplots(1, 3)
        table, rounds = self.table, self.table.iloc[1:]
        score.plot(table.index, table[self.metric], marker=".", label="this round")
        score.step(table.index, table["best"], where="post", linestyle="--", label="best so far")
        score.set(title="Score", ylabel=self.metric.replace("$", r"\$"))
        time.set(title="Simulated time of the slowest node", ylabel="seconds")
        size.set(title="Bytes of all nodes", ylabel="MB")
        for axes, unit, scale in ((time, "time", 1), (size, "bytes", 1e6)):
            bottom = rounds["time"] * 0
            for color, part in enumerate(PARTS):
                if f"{part}_{unit}" in rounds:
                    height = rounds[f"{part}_{unit}"] / scale
                    axes.bar(rounds.index, height, bottom=bottom, label=part, color=f"C{color}")
                    bottom = bottom + height
            axes.margins(y=0.2)
        for axes in (score, time, size):
            axes.set_xlabel("round")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend(ncols=3, fontsize="small", columnspacing=1)
        if path is not None:
            kind = as_path(path).suffix[1:].lower() or "png"
            if kind not in figure.canvas.get_supported_filetypes():
                raise UsageError(f"cannot draw a .{kind} file; try .png, .svg or .pdf")
            with new_file(path, overwrite=overwrite) as draft:
                figure.savefig(draft, format=kind)
        return figure


def build_result(run: Checkpoint, metrics: tuple[str, ...], budget: float) -> ExperimentResult:
    table = pd.DataFrame(run.rows, columns=[*metrics, *COLUMNS]).rename_axis("round")
    return ExperimentResult(
        metric=metrics[0],
        score=float(table[metrics[0]].iloc[-1]),
        best_score=run.rows[-1]["best"],
        best_round=run.best_round,
        convergence_score=convergence_score(list(table["time"]), list(table["best"]), budget),
        table=table,
        parameters=run.parameters,
        best_parameters=run.best_parameters,
    )
