"""Name the parameters that a norm comes from."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from . import _collectives
from ._labels import Labels
from ._measure import measure
from ._plan import Plan, Scope
from ._readers.reading import Reading
from ._result import ClipResult


@dataclass(frozen=True)
class Explanation:
    """Where the gradients' norm comes from. It prints as a table."""

    nonfinite: list[str]
    largest: list[tuple[str, float]]  # the finite ones, largest first
    _table: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._table


def explain(
    reading: Reading, scope: Scope, order: float, top: int, last: ClipResult | None
) -> Explanation:
    stage = f"stage{dist.get_rank(scope.stages.group)}." if scope.stages and scope.pipelined else ""

    def name_across_stages(name: str) -> str:
        return stage + name if name.startswith("parameters[") else name

    labels = Labels(name_across_stages, reading, Plan(reading, scope, order))
    plan = Plan(reading, scope, order, slots=labels.slots_of(reading))
    total, *values = measure(plan, len(labels.slots), labels.index).by_slot.tolist()
    scale = _scale_applied(plan, total, last)
    norms = {name: norm / scale for name, norm in zip(labels.slots, values, strict=False)}

    nonfinite = {name: norm for name, norm in norms.items() if not math.isfinite(norm)}
    finite = [(name, norm) for name, norm in norms.items() if name not in nonfinite]
    finite.sort(key=lambda pair: -pair[1])
    title = f"Gradient norm {total / scale:.4g}"
    if scale != 1:
        title += f", before it was clipped to {total:.4g}"
    return Explanation(list(nonfinite), finite[:top], _table(title, nonfinite, finite, order, top))


def _scale_applied(plan: Plan, total: float, last: ClipResult | None) -> float:
    """The last step's scale, if these still are the gradients that it left, else 1."""
    rounding = max((torch.finfo(batch.dtype).eps for batch in plan.runs.batches), default=0.0)
    rounding = _collectives.spread(rounding, plan.named_legs(), max)
    if last is None or not last.scale.item():
        return 1.0
    left = last.total_norm.item() * last.scale.item()
    return last.scale.item() if math.isclose(total, left, rel_tol=rounding + 2e-5) else 1.0


def _table(
    title: str, nonfinite: dict[str, float], finite: list[tuple[str, float]], order: float, top: int
) -> str:
    power = order if 0 < order < math.inf else 1
    largest = finite[0][1] if finite and finite[0][1] else 1.0
    parts = [(norm / largest) ** power for _, norm in finite]
    whole = (sum(parts) if order < math.inf else 1) or 1

    rows = [("parameter", "norm", "share")]
    rows += [(name, str(norm), "") for name, norm in list(nonfinite.items())[:top]]
    if len(nonfinite) > top:
        rows.append((f"({len(nonfinite) - top} more that are not finite)", "", ""))
    for (name, norm), part in zip(finite[:top], parts, strict=False):
        rows.append((name, f"{norm:.4g}", f"{part / whole:.1%}"))
    if len(finite) > top:
        rest = f"{sum(parts[top:]) / whole:.1%}" if order < math.inf else ""
        rows.append((f"({len(finite) - top} more)", "", rest))
    if nonfinite:
        title += f": {len(nonfinite)} of {len(nonfinite) + len(finite)} parameters not finite"
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:<{width}}  {norm:>10}  {share:>6}".rstrip() for name, norm, share in rows]
    return "\n".join([title, *lines])
