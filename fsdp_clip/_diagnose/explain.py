"""Name the parameters that a norm comes from."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._engine.buffer import Columns
from .._engine.gradients import Gradients, fetch
from .._engine.labelers import ByName, roots_of
from .._engine.labels import Labels
from .._engine.measure import check_order, measure
from .._engine.plan import Plan
from .._engine.reach import hops_of
from .._model.describe import describe
from .._model.model import Model
from .._model.pieces import Piece
from .._ranks import exchange
from .._ranks.collectives import Hop
from .._ranks.layout import Scope
from .._torch import modes
from .blame import Measurement
from .buffers import spoilt_buffers
from .suspects import NOBODY, verdict

_LONGEST_NAME = 100
ORIGIN_HINT = "<- probably began here"


@dataclass(frozen=True)
class Explanation:
    """Where the gradients' norm comes from. It prints as a table."""

    nonfinite: list[str]
    largest: list[tuple[str, float]]  # the finite ones, largest first
    _table: str = field(repr=False, compare=False)
    # The last of `nonfinite` in the model's order, where backward probably met it first.
    origin: str | None = None
    rank_norms: dict[int, float] = field(default_factory=dict, repr=False)  # these need `blame`
    suspect_ranks: list[int] = field(default_factory=list)
    suspect_hosts: list[str] = field(default_factory=list)
    nonfinite_buffers: list[str] = field(default_factory=list)  # such as BatchNorm's statistics
    drifted: list[str] = field(default_factory=list)  # weights whose copies differ
    # These need a closure, and a fault that repeats.
    first_module: str | None = None  # where finite values first became non-finite; "" is the root
    phase: str | None = None  # in its "forward" or its "backward"
    micro_batch: int | None = None  # which of the model's forwards, from 0

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        lists = "suspect_ranks", "suspect_hosts", "nonfinite_buffers", "drifted"
        vars(self).update({"rank_norms": {}, **{name: [] for name in lists}, **state})

    def __str__(self) -> str:
        return self._table


class LastClip(NamedTuple):
    """The last step, if the gradients on this rank look like those that it left."""

    total_norm: float
    own_norm: float  # that of this replica
    scales: list[float]  # one for each group, or one in all
    by_group: bool

    def scale_for(self, place: _Place) -> float:
        if self.by_group:
            return 1.0 if place.group is None else self.scales[place.group]
        return self.scales[0]


def explain(
    step: Gradients,
    order: float,
    own: Measurement | None,
    top: int = 10,
    last: LastClip | None = None,
    clip_by: Labels | None = None,
) -> Explanation:
    """Every rank must call this. `own` is from `blame`, and `clip_by` has the groups of `last`."""
    check_order(step.plan.route, order)
    scope, hops, model = step.plan.route.scope, hops_of(step), copy.copy(step.model)
    shards, idle, moved = fetch(model)
    pieces = describe(model, moved, checked=False)
    model.own_count = len(model.parameters)  # an optimizer's other parameters are measured too
    groups: list[int | None] = [None] * len(pieces)
    if clip_by:
        groups = [slot.group for slot in clip_by.slots_of(model, pieces, scope)]
    for piece, name in zip(pieces, distinct_names(model, pieces, scope), strict=True):
        piece.name = name

    labels = Labels(ByName("parameters", "track"), None)
    labels.agree(model, pieces, scope, hops)
    columns = Columns.of(pipelined=scope.pipelined, tracked=len(labels.tracked))
    multiplied = step.factors.modules if step.factors else ()  # which are yet to be applied
    plan = Plan(model, pieces, scope, columns, labels, multiplied=multiplied)
    gradients = Gradients(model, plan, plan.cut(shards), idle, factors=step.factors)
    places = _places_of(gradients, groups, hops)
    title, by_name = _norms_by_name(gradients, order, labels.tracked, places, last, hops)

    nonfinite = {name: norm for name, norm in by_name.items() if not math.isfinite(norm)}
    finite = sorted(((n, v) for n, v in by_name.items() if n not in nonfinite), key=lambda p: -p[1])
    backward_order = sorted(nonfinite, key=lambda name: places[name].order, reverse=True)
    lines = _table(title, {name: nonfinite[name] for name in backward_order}, finite, order, top)
    buffers = sorted(exchange.union(spoilt_buffers(model), hops))
    if buffers:
        lines.append(
            f"{len(buffers)} buffers are not finite, and a skip does not mend them: "
            f"{some_of(buffers)}"
        )
    found = verdict(own, not nonfinite, hops) if own else NOBODY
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


class _Place(NamedTuple):
    order: tuple[int, int]  # a parameter's stage, and its number there
    group: int | None


def _places_of(
    gradients: Gradients, groups: list[int | None], hops: list[Hop]
) -> dict[str, _Place]:
    """By name, for the parameters of all ranks, except frozen ones."""
    plan, stage, mine = gradients.plan, gradients.plan.route.scope.stage, []
    with modes.no_overrides():
        for index, (piece, param) in enumerate(zip(plan.pieces, gradients.parameters, strict=True)):
            if param.requires_grad or gradients.tensors[index] is not None:
                mine.append(((stage, index), groups[index], piece.name))
    entries = sorted(exchange.union(mine, hops), key=lambda entry: entry[0])
    return {name: _Place(order, group) for order, group, name in entries}


def _norms_by_name(
    gradients: Gradients,
    order: float,
    names: list[str],
    places: dict[str, _Place],
    last: LastClip | None,
    hops: list[Hop],
) -> tuple[str, dict[str, float]]:
    """A title, and the norms from before the last clip if the gradients are what that has left.

    Each replica undoes its own clip, and then they take the largest of their norms.
    """
    total, *values = measure(gradients, order).values.tolist()
    now = {name: norm for name, norm in zip(names, values, strict=False) if name in places}
    before, error, least_scale = now, math.inf, 1.0
    if last and all(last.scales):
        scales = [last.scale_for(places[name]) for name in now]
        before = {name: now[name] / scale for name, scale in zip(now, scales, strict=True)}
        # In-place changes that torch keeps no count of would still show in the norm.
        expected, least_scale = last.own_norm * last.scales[0], min(last.scales)
        error = 0 if last.by_group or total == expected else abs(total / (expected or 1) - 1)
    # The relative error that writing to the coarsest of the gradients may have caused.
    rounding = max((torch.finfo(dtype).eps for dtype in gradients.batches.dtypes), default=0.0)
    facts = [total, error, rounding, -least_scale, *now.values(), *before.values()]
    total, error, rounding, least_scale, *values = exchange.largest(facts, hops).tolist()

    title = f"Gradient norm {total:.4g}"
    if not (last and error <= rounding + 2e-5):
        return title, dict(zip(now, values, strict=False))
    if -least_scale != 1:
        title = f"Gradient norm {last.total_norm:.4g}, before it was clipped to {total:.4g}"
    return title, dict(zip(now, values[len(now) :], strict=True))


def distinct_names(model: Model, pieces: list[Piece], scope: Scope) -> list[str]:
    """With their root's index in front where two roots share a name, and bare ones with a stage."""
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


def some_of(names: list[str]) -> str:
    return ", ".join(map(printable, names[:3])) + (", ..." if len(names) > 3 else "")


def printable(name: str) -> str:
    """A name that cannot break the table, or pass for another line of a log."""
    name = name if name.isprintable() else ascii(name)
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
