"""An experiment's table, plot and models."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, new_file
from ._checkpoint import Checkpoint
from ._clock import PARTS, convergence_score

if TYPE_CHECKING:  # A site may start a process for each message, and needs neither.
    import pandas as pd
    from matplotlib.figure import Figure

# After these come the user's metrics, which therefore cannot take these names.
COLUMNS = (
    "best",
    "train_loss",
    "nodes",
    "scored_nodes",
    "scored_rows",
    "time",
    "round_time",
    *(f"{part}_time" for part in PARTS),
    "download_bytes",
    "upload_bytes",
    "wall_seconds",
    "aggregation_seconds",
)
EPSILON = "epsilon"  # a column of private runs only


@dataclass(frozen=True, eq=False)
class ExperimentResult:
    """`score` is the last model's `metric`, over the held-out rows of all nodes.

    `maximize` tells which way was taken as better. `epsilon` is the most privacy that any site
    has spent, or None in a run without noise. The guide to studies describes the `table`.
    """

    metric: str
    score: float
    best_score: float
    best_round: int
    convergence_score: float
    table: "pd.DataFrame" = field(repr=False)
    parameters: dict[str, torch.Tensor] = field(repr=False)
    best_parameters: dict[str, torch.Tensor] = field(repr=False)
    maximize: bool = True
    epsilon: float | None = None

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Score by round, and where time and bytes went. The path's ending picks the format.

        Raises:
            UsageError: the path has a suffix that no figure can be saved under.
        """
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(13, 3.8), layout="constrained")
        score, time, size = figure.subplots(1, 3)
        table, rounds = self.table, self.table.iloc[1:]
        score.plot(table.index, table[self.metric], marker=".", label="this round")
        score.step(table.index, table["best"], where="post", linestyle="--", label="best so far")
        score.set(title="Score", ylabel=self.metric.replace("$", r"\$"))
        time.set(title="Time of the slowest node", ylabel="seconds")
        size.set(title="Bytes of all nodes", ylabel="MB")
        for axes, unit, scale in ((time, "time", 1), (size, "bytes", 1e6)):
            bottom = rounds["time"] * 0
            for color, part in enumerate(PARTS):
                column = rounds.get(f"{part}_{unit}")
                if column is not None and (rounds.empty or column.notna().any()):
                    height = column.fillna(0) / scale
                    axes.bar(rounds.index, height, bottom=bottom, label=part, color=f"C{color}")
                    bottom = bottom + height
            if axes is time and rounds["upload_time"].isna().any():  # real times have no parts
                rest = (rounds["round_time"] - bottom).clip(lower=0)
                axes.bar(rounds.index, rest, bottom=bottom, label="the rest", color="C7")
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


def build_result(
    run: Checkpoint, metrics: tuple[str, ...], time_limit: float, *, maximize: bool, private: bool
) -> ExperimentResult:
    import pandas as pd

    columns = [*metrics, *COLUMNS]
    if private:
        columns.append(EPSILON)
    table = pd.DataFrame(run.rows, columns=columns).rename_axis("round")
    return ExperimentResult(
        metric=metrics[0],
        score=float(table[metrics[0]].iloc[-1]),
        best_score=float(table["best"].iloc[-1]),
        best_round=run.best_round,
        convergence_score=convergence_score(list(table["time"]), list(table["best"]), time_limit),
        table=table,
        parameters=dict(run.parameters),
        best_parameters=dict(run.best_parameters),
        maximize=maximize,
        epsilon=float(table[EPSILON].max()) if private else None,
    )
