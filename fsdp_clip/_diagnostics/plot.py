"""`--plot`: draw the incidents of a run. This needs the `plot` extra."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict

from matplotlib.figure import Figure

from .logs import Logs

_REASONS = "spike", "nonfinite", "loss", "diverged", "rank", "drift", "requested", "overflow"
_MOST_MARKED = 20  # divergences


def plot(logs: Logs, last_good_steps: list[int], path: str) -> None:
    """The norms, and below them the losses if the logs have any."""
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    has_losses = bool(logs.curves)
    for line in logs.lines():
        # A log's own text could be taken for a formula.
        reason = line.kind.reason if line.kind.reason in _REASONS else "other"
        points[reason].extend((line.step, line.norm, line.loss))
        has_losses = has_losses or math.isfinite(line.loss)

    figure = Figure(figsize=(9, 3.2 + 2.2 * has_losses), layout="constrained")
    panels = figure.subplots(1 + has_losses, sharex=True, squeeze=False)[:, 0]
    for column, (axes, label) in enumerate(zip(panels, ("gradient norm", "loss"), strict=False), 1):
        for curve in logs.curves:
            values = curve.norms if column == 1 else curve.losses
            axes.plot(range(curve.step + 1 - len(values), curve.step + 1), values, color="0.6")
        for reason, values in points.items():
            color = f"C{(*_REASONS, 'other').index(reason)}"
            axes.plot(values[::3], values[column::3], "o", markersize=4, color=color, label=reason)
        for index, step in enumerate(last_good_steps[-_MOST_MARKED:]):
            name = None if index else "last good step"
            axes.axvline(step, color="black", linestyle="--", linewidth=1, label=name)
        if axes.dataLim.ymin > 0 and math.isfinite(axes.dataLim.ymin):
            axes.set_yscale("log")
        axes.set_ylabel(label)

    # Norms that are not finite sit on the upper edge.
    top = panels[0].get_xaxis_transform()
    for reason, values in points.items():
        pairs = zip(values[::3], values[1::3], strict=True)
        steps = array("d", (step for step, norm in pairs if not math.isfinite(norm)))
        style = {"color": f"C{(*_REASONS, 'other').index(reason)}", "clip_on": False}
        if steps:
            panels[0].plot(steps, array("d", [1]) * len(steps), "^", transform=top, **style)
    panels[-1].set_xlabel("step")
    if points:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)
