"""`--plot`: draw the incidents of a run. This needs the `plot` extra."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .logs import Logs

Points = dict[str, "array[float]"]  # by reason, each incident's step and then its value
_REASONS = ["spike", "nonfinite", "loss", "diverged", "rank", "drift", "requested", "overflow"]
_REASONS += ["other"]
_MOST_MARKED = 20  # divergences


def plot(logs: Logs, last_good_steps: list[int], path: str) -> None:
    """The norms, and below them the losses if the logs have any."""
    norms: Points = defaultdict(lambda: array("d"))
    losses: Points = defaultdict(lambda: array("d"))
    for line in logs.lines():
        # A log's own text could be taken for a formula.
        reason = line.kind.reason if line.kind.reason in _REASONS else "other"
        norms[reason].extend((line.step, line.norm))
        if math.isfinite(line.loss):
            losses[reason].extend((line.step, line.loss))

    count = 2 if losses or logs.curves else 1
    figure = Figure(figsize=(9, 1 + 2.2 * count), layout="constrained")
    panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    _draw(panels[0], "gradient norm", norms, [(each.step, each.norms) for each in logs.curves])
    if count == 2:
        _draw(panels[1], "loss", losses, [(each.step, each.losses) for each in logs.curves])
    for axes in panels:
        for index, step in enumerate(last_good_steps[-_MOST_MARKED:]):
            label = None if index else "last good step"
            axes.axvline(step, color="black", linestyle="--", linewidth=1, label=label)
    panels[-1].set_xlabel("step")
    if norms:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)


def _draw(axes: Axes, label: str, points: Points, curves: list[tuple[int, list[float]]]) -> None:
    """Values that are not finite sit on the upper edge."""
    for last, curve in curves:
        axes.plot(range(last + 1 - len(curve), last + 1), curve, color="0.6")
    for reason, pairs in points.items():
        steps, values = np.frombuffer(pairs).reshape(-1, 2).T
        color = f"C{_REASONS.index(reason)}"
        axes.plot(steps, values, "o", markersize=4, color=color, label=reason)
        if len(off := steps[~np.isfinite(values)]):
            edge = axes.get_xaxis_transform()
            axes.plot(off, np.ones_like(off), "^", color=color, transform=edge, clip_on=False)
    if 0 < axes.dataLim.y0 < math.inf:
        axes.set_yscale("log")
    axes.set_ylabel(label)
