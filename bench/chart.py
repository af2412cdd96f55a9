"""Draw the chart of docs/reference/performance.md: chart.py FIGURES.json OUTPUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PREFIX = "Protect: "

figures_path, output_path = sys.argv[1:]
rows = json.loads(Path(figures_path).read_text())
costs = {
    name.removeprefix(PREFIX): row["figure"]
    for name, row in rows.items()
    if name.startswith(PREFIX)
}
names = sorted(costs, key=costs.get, reverse=True)

figure = Figure(figsize=(7.5, 3.2), layout="constrained")
axes = figure.subplots()
colours = ["#1f6feb" if name.startswith("secagg") else "#6e7781" for name in names]
axes.scatter([costs[name] for name in names], names, color=colours, zorder=2)
for name in names:
    label = f"{costs[name]:,.{1 if costs[name] < 100 else 0}f}"
    axes.annotate(label, (costs[name], name), (8, 0), textcoords="offset points", va="center")
axes.set(xscale="log", xlim=(1, 4 * max(costs.values())), xlabel="CPU ns a value (log scale)")
axes.set_title("Protecting one update, 10 nodes, one core", loc="left")
axes.margins(y=0.12)
axes.grid(axis="x", color="#eaeef2")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(output_path, dpi=120, metadata={"Software": None})
