"""Name the parameters that a norm comes from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._engine.buffer import Columns
from .._engine.gradients import Gradients, fetch, named_gradients
from .._engine.labelers import ByName
from .._engine.labels import Labels
from .._engine.measure import check_order, measure
from .._engine.plan import Plan
from .._engine.reach import hops_of, replicas_of
from .._model.model import Model
from .._model.pieces import Piece, homes_in
from .._ranks import collectives
from .._ranks.layout import Scope
from .blame import NOBODY, Blame

_LONGEST_NAME = 100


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

    def __setstate__(self, state: dict[str, Any]) -> None:  # the first release had no `blame`
        vars(self).update({"rank_norms": {}, "suspect_ranks": [], "suspect_hosts": [], **state})

    def __str__(self) -> str:
        return self._table


class LastClip(NamedTuple):
    """The last step, if the gradients on this rank look like those that it left."""

    total_norm: float
    scale: float
    labels: Labels | None  # if it has groups
    scales: Mapping[str, float]


def explain(
    model: Model, scope: Scope, order: float, top: int, last: LastClip | None, blame: Blame | None
) -> Explanation:
    model.own_count = len(model.parameters)  # an optimizer's other parameters are named too
    unlabelled = named_gradients(model, scope, any_subset=True)
    check_order(unlabelled.plan.route, order)
    pieces, hops = unlabelled.plan.pieces, hops_of(unlabelled)
    scales = [last.scale if last else 1.0] * len(pieces)
    if last and last.labels:
        groups = [slot.group for slot in last.labels.slots_of(model, pieces, scope)]
        scales = [1.0 if g is None else last.scales[last.labels.groups[g]] for g in groups]

    names = _distinct_names(model, pieces, scope)
    for piece, name in zip(pieces, names, strict=True):
        piece.name = name
    labels = Labels(ByName("parameters", "track"), None)
    labels.agree(model, pieces, scope, hops)
    columns = Columns.of(pipelined=scope.pipelined, tracked=len(labels.tracked))
    plan = Plan(model, pieces, scope, columns, labels)
    shards, idle, _ = fetch(model)
    gradients = Gradients(model, plan, plan.cut(shards), idle)
    norms = measure(gradients, order, replicas=replicas_of(gradients, order))
    total, *values = norms.values.tolist()

    # The relative error that writing to the coarsest of the gradients may have caused.
    rounding = max((torch.finfo(dtype).eps for dtype in gradients.batches.dtypes), default=0.0)
    mine = _Facts(
        {name: (scope.stage, index) for index, name in enumerate(names)},
        dict(zip(names, scales, strict=True)),
        last is not None,
        rounding,
    )
    facts = collectives.spread(mine, hops, _merge)
    # In-place changes that torch keeps no count of would still show in the norm.
    undo = last is not None and facts.unchanged and all(facts.scales.values())
    if last and undo and not last.labels:
        undo = math.isclose(total, last.total_norm * last.scale, rel_tol=facts.rounding + 2e-5)
    by_name = {
        name: norm / facts.scales[name] if undo else norm
        for name, norm in zip(labels.tracked, values, strict=False)
    }
    title = f"Gradient norm {total:.4g}"
    if last and undo and last.scale != 1:
        title = f"Gradient norm {last.total_norm:.4g}, before it was clipped to {total:.4g}"

    nonfinite = {name: norm for name, norm in by_name.items() if not math.isfinite(norm)}
    finite = sorted(((n, v) for n, v in by_name.items() if n not in nonfinite), key=lambda p: -p[1])
    backward_order = sorted(nonfinite, key=facts.order.__getitem__, reverse=True)
    verdict = blame.verdict(gradients, hops) if blame else NOBODY
    lines = _table(title, {name: nonfinite[name] for name in backward_order}, finite, order, top)
    return Explanation(
        list(nonfinite),
        finite[:top],
        "\n".join([*lines, *verdict.lines]),
        next(iter(backward_order), None),
        verdict.rank_norms,
        verdict.ranks,
        verdict.hosts,
    )


def _distinct_names(model: Model, pieces: list[Piece], scope: Scope) -> list[str]:
    """With their root's index in front where two roots share a name, and bare ones with a stage."""
    names = [piece.name for piece in pieces]
    if len(set(names)) < len(names):
        roots = {id(module): home.root for module, home in homes_in(model.selection.roots).items()}
        for index, piece in enumerate(pieces):
            if piece.owner in roots:
                names[index] = f"parameters[{roots[piece.owner]}].{piece.name}"
    stage = f"stage{scope.stage}." if scope.pipelined else ""
    return [stage + name if name.startswith("parameters[") else name for name in names]


class _Facts(NamedTuple):
    order: dict[str, tuple[int, int]]  # each name's stage, and its place there
    scales: dict[str, float]
    unchanged: bool
    rounding: float


def _merge(many: list[_Facts]) -> _Facts:
    order: dict[str, tuple[int, int]] = {}
    for facts in many:
        order.update({name: max(at, order.get(name, at)) for name, at in facts.order.items()})
    scales = {name: scale for facts in many for name, scale in facts.scales.items()}
    unchanged, rounding = all(f.unchanged for f in many), max(f.rounding for f in many)
    return _Facts(order, scales, unchanged, rounding)


def _table(
    title: str, nonfinite: dict[str, float], finite: list[tuple[str, float]], order: float, top: int
) -> list[str]:
    power = order if 0 < order < math.inf else 1
    largest = finite[0][1] if finite and finite[0][1] else 1.0
    parts = [(norm / largest) ** power for _, norm in finite]
    whole = (sum(parts) if order < math.inf else 1) or 1

    rows = [("parameter", "norm", "share")]
    for index, (name, norm) in enumerate(list(nonfinite.items())[:top]):
        rows.append((printable(name), str(norm), "" if index else "<- probably began here"))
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


def printable(name: str) -> str:
    """A name that cannot break the table, or pass for another line of a log."""
    name = name if name.isprintable() else ascii(name)
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
