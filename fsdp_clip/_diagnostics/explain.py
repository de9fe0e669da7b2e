"""Name the parameters that a norm comes from."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import devices
from .._core.collectives import Peers
from .._core.describe import describe
from .._core.gradients import Gradients, fetch
from .._core.internals import RUNNING_STATISTICS, local_of, no_overrides
from .._core.labels import ByName, Labels, roots_of
from .._core.layout import Scope
from .._core.memory import has_floats
from .._core.model import Model
from .._core.norms import Norms, check_order, measure
from .._core.peers import peers_of
from .._core.pieces import Piece
from .._core.plan import Plan
from .._core.slots import Columns
from .._reports import Explanation, printable, some_of
from .blame import NO_SUSPECTS, LocalNorms, find_suspects

ORIGIN_HINT = "<- probably began here"


class LastClip(NamedTuple):
    """The last step, if the gradients on this rank look like those that it left."""

    norms: Norms
    scales: list[float]  # one for each group, or one in all
    groups: Labels | None  # if there are any

    def scale_for(self, info: _ParameterInfo) -> float:
        if self.groups:
            return 1.0 if info.group is None else self.scales[info.group]
        return self.scales[0]


def explain(
    step: Gradients,
    order: float,
    own: LocalNorms | None,
    top: int = 10,
    last: LastClip | None = None,
) -> Explanation:
    """Measure each parameter's gradient, and make the table. Every rank must call this.

    Args:
        own: This rank's norms from `blame`.
        last: The clip to undo in the numbers, if the gradients are still as it left them.
    """
    check_order(step.plan.route, order)
    scope, peers, model = step.plan.route.scope, peers_of(step), copy.copy(step.model)
    shards, gradless, moved = fetch(model)
    pieces = describe(model, moved, checked=False)
    model.own_count = len(model.parameters)  # an optimizer's other parameters are measured too
    groups: list[int | None] = [None] * len(pieces)
    if last and last.groups:
        groups = [slot.group for slot in last.groups.slots_of(model, pieces, scope)]
    for piece, name in zip(pieces, distinct_names(model, pieces, scope), strict=True):
        piece.name = name

    labels = Labels(ByName("parameters", "track"), None)
    labels.agree(model, pieces, scope, peers)
    columns = Columns.of(pipelined=scope.pipelined, tracked=len(labels.tracked))
    multiplied = step.factors.modules if step.factors else ()  # which are yet to be applied
    plan = Plan(model, pieces, scope, columns, labels, multiplied=multiplied)
    gradients = Gradients(model, plan, plan.cut(shards), gradless, factors=step.factors)
    infos = _parameter_infos(gradients, groups, peers)
    title, by_name = _norms_by_name(gradients, order, labels.tracked, infos, last, peers)

    nonfinite = {name: norm for name, norm in by_name.items() if not math.isfinite(norm)}
    finite = sorted(((n, v) for n, v in by_name.items() if n not in nonfinite), key=lambda p: -p[1])
    backward_order = sorted(nonfinite, key=lambda name: infos[name].order, reverse=True)
    lines = _table(title, {name: nonfinite[name] for name in backward_order}, finite, order, top)
    buffers = sorted(peers.union(_nonfinite_buffers(model)))
    if buffers:
        lines.append(
            f"{len(buffers)} buffers are not finite, and a skip does not repair them: "
            f"{some_of(buffers)}"
        )
    found = find_suspects(own, not nonfinite, peers) if own else NO_SUSPECTS
    return Explanation(
        list(nonfinite),
        finite[:top],
        "\n".join([*lines, *found.lines]),
        next(iter(backward_order), None),
        found.rank_norms,
        found.ranks,
        found.hosts,
        buffers,
    )


class _ParameterInfo(NamedTuple):
    order: tuple[int, int]  # a parameter's stage, and its number there
    group: int | None


def _parameter_infos(
    gradients: Gradients, groups: list[int | None], peers: Peers
) -> dict[str, _ParameterInfo]:
    """By name, the order and the group of the parameters of all ranks, except frozen ones."""
    plan, stage, mine = gradients.plan, gradients.plan.route.scope.stage, []
    with no_overrides():
        for index, (piece, param) in enumerate(zip(plan.pieces, gradients.parameters, strict=True)):
            if param.requires_grad or gradients.tensors[index] is not None:
                mine.append(((stage, index), groups[index], piece.name))
    entries = sorted(peers.union(mine), key=lambda entry: entry[0])
    return {name: _ParameterInfo(order, group) for order, group, name in entries}


def _norms_by_name(
    gradients: Gradients,
    order: float,
    names: list[str],
    infos: dict[str, _ParameterInfo],
    last: LastClip | None,
    peers: Peers,
) -> tuple[str, dict[str, float]]:
    """A title, and the norms from before the last clip if the gradients are what that has left.

    Each replica undoes its own clip, and then they take the largest of their norms.
    """
    total, *values = measure(gradients, order).values.tolist()
    now = {name: norm for name, norm in zip(names, values, strict=False) if name in infos}
    before, error, least_scale = now, math.inf, 1.0
    if last and all(last.scales):
        scales = [last.scale_for(infos[name]) for name in now]
        before = {name: now[name] / scale for name, scale in zip(now, scales, strict=True)}
        # In-place changes that torch keeps no count of would still show in the norm.
        expected, least_scale = last.norms.own[0].item() * last.scales[0], min(last.scales)
        error = 0 if last.groups or total == expected else abs(total / (expected or 1) - 1)
    # The relative error that writing to the coarsest of the gradients may have caused.
    rounding = max((torch.finfo(dtype).eps for dtype in gradients.batches.dtypes), default=0.0)
    facts = [total, error, rounding, -least_scale, *now.values(), *before.values()]
    total, error, rounding, least_scale, *values = peers.largest(facts).tolist()

    title = f"Gradient norm {total:.4g}"
    if not (last and error <= rounding + 2e-5):
        return title, dict(zip(now, values, strict=False))
    if -least_scale != 1:
        title = f"Gradient norm {last.norms.total.item():.4g}, before it was clipped to {total:.4g}"
    return title, dict(zip(now, values[len(now) :], strict=True))


def distinct_names(model: Model, pieces: list[Piece], scope: Scope) -> list[str]:
    """The pieces' names, with their model's index or their stage in front if they clash."""
    names = [piece.name for piece in pieces]
    if len(set(names)) < len(names):
        pairs = zip(names, roots_of(model, pieces), strict=True)
        names = [name if root is None else f"parameters[{root}].{name}" for name, root in pairs]
    stage = f"stage{scope.stage}." if scope.pipelined else ""
    return [stage + name if name.startswith("parameters[") else name for name in names]


def _table(
    title: str, nonfinite: dict[str, float], finite: list[tuple[str, float]], order: float, top: int
) -> list[str]:
    power = order if 0 < order < math.inf else 1
    largest = finite[0][1] if finite and finite[0][1] else 1.0
    parts = [(norm / largest) ** power for _, norm in finite]
    whole = (sum(parts) if order < math.inf else 1) or 1

    rows = [("parameter", "norm", "share")]
    for index, (name, norm) in enumerate(list(nonfinite.items())[:top]):
        rows.append((printable(name), str(norm), "" if index else ORIGIN_HINT))
    if len(nonfinite) > top:
        rows.append((f"({len(nonfinite) - top} more that are not finite)", "", ""))
    for (name, norm), part in zip(finite[:top], parts, strict=False):
        rows.append((printable(name), f"{norm:.4g}", f"{part / whole:.1%}"))
    if len(finite) > top:
        rest = f"{sum(parts[top:]) / whole:.1%}" if order < math.inf else ""
        rows.append((f"({len(finite) - top} more)", "", rest))
    if nonfinite:
        title += f": {len(nonfinite)} of {len(nonfinite) + len(finite)} parameters not finite"
    width = max(len(name) for name, _, _ in rows)
    return [title, *(f"{n:<{width}}  {norm:>10}  {share:>6}".rstrip() for n, norm, share in rows)]


def _nonfinite_buffers(model: Model) -> list[str]:
    """The names of the buffers with a NaN. An inf counts only in statistics, as masks have them."""
    names: list[str] = []
    peaks: list[Tensor] = []
    for module, info in model.infos.items():
        for name, buffer in module.named_buffers(recurse=False):
            if has_floats(shard := local_of(buffer)):
                peak = shard.amax().to(devices.widest(shard.device))  # a NaN wins
                names.append(info.prefix + name)
                peaks.append(devices.move(peak, peaks[0].device) if peaks else peak)
    found = torch.stack(peaks).tolist() if peaks else []
    return [
        name
        for name, peak in zip(names, found, strict=True)
        if math.isnan(peak) or (peak == math.inf and name.endswith(RUNNING_STATISTICS))
    ]
