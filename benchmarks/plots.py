"""Draws the docs' two figures: the schedules' functions, and the first table of docs/performance.md."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import dmuon_fx as fx

DOCS = Path(__file__).parent.parent / "docs"
CHARTED = ("`step_`", "`step_`, without the `syrk` extra", "gram-newton-schulz", "`torch.optim.Muon`")


def schedules() -> plt.Figure:
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    x = np.geomspace(1e-4, 1, 4000)
    for schedule in (fx.JORDAN, fx.YOU, fx.POLAR_EXPRESS, fx.halley(quintics=2), fx.HALLEY):
        label = schedule.name.replace(", lower=0.0012", "")
        axes.semilogx(x, schedule(x), label=label, linewidth=2.2 if schedule is fx.HALLEY else 0.9)
    axes.set(xlabel="singular value ÷ Frobenius norm", ylabel="singular value of the result", xlim=(1e-4, 1))
    axes.legend(loc="lower right", ncols=2, frameon=False)
    return figure


def step_times() -> plt.Figure:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    times = {row[0]: np.array(row[1:6], dtype=float) for row in rows if row[0] in CHARTED}
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for i, name in enumerate(CHARTED):
        bars = axes.bar(np.arange(5) + 0.21 * (i - 1.5), times["gram-newton-schulz"] / times[name], 0.2)
        bars.set_label(name.replace("`", ""))
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set(ylabel="speed ÷ gram-newton-schulz's", xticks=range(5), xticklabels=header[1:6])
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    for draw in (schedules, step_times):
        draw().savefig(DOCS / f"{draw.__name__.replace('_', '-')}.png", dpi=110)
