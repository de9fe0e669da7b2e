"""`validate`: a slow second opinion on the norm, which shares no weight or kernel with the first.

Each gradient is gathered whole and boiled down to a witness. The ranks then merge their
witnesses, and replicas show up as witnesses of one parameter that lie apart.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from . import _collectives, _readers
from ._entry import entry_point, norm_order
from ._layout import Axis, Group, Layout, axis_of
from ._measure import measure
from ._plan import Plan, Scope
from ._selection import Parameters, Selection
from ._witness import RELATIVE, Witness, gather_whole, norm_of_norms, witness


@dataclass(frozen=True)
class ValidationReport:
    """What `validate` found. It is the same on every rank."""

    ok: bool
    norm: float  # as clip_grad_norm_ computes it
    reference_norm: float  # from the gathered gradients
    problems: list[str]

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "FAILED"
        head = f"{verdict}: norm {self.norm:.8g}, unsharded float64 norm {self.reference_norm:.8g}"
        return "\n  ".join([head, *self.problems])


class _Findings(NamedTuple):
    norms: dict[int, float]  # the engine's, by rank
    witnesses: dict[Hashable, Witness]  # ranks that should hold the same values share a key
    problems: frozenset[str]


@entry_point
def validate(
    parameters: Parameters,
    norm_type: float = 2.0,
    *,
    pp_mesh: Group | None = None,
    process_group: Group | None = None,
) -> ValidationReport:
    """Gather the gradients, recompute their norm in float64, and compare the replicas.

    Call it on every rank, with what you pass to `clip_grad_norm_`. It changes nothing, and
    holds one whole parameter at a time.
    """
    order = norm_order(norm_type)
    tree = Selection(parameters).tree()
    reading = _readers.read(tree, by_parameter=True)
    plan = Plan(reading, Scope.of(pp_mesh, process_group), order)
    legs = plan.named_legs()
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
    if not legs and rank is not None and dist.group.WORLD:
        world = axis_of(dist.group.WORLD)
        legs = [(world, plan.scope.device_for(world, plan.device))]
    norm = measure(plan).by_slot[0].item()

    names = tree.names(key for key, _, _ in reading.pieces)
    stage = _position(plan.scope.stages) if plan.scope.stages else 0
    keys = _keys(layout for _, layout, _ in reading.pieces)
    witnesses: dict[Hashable, Witness] = {}
    tied: dict[Axis, list[Witness]] = {}
    for name, key, (_, layout, grad) in zip(names, keys, reading.pieces, strict=True):
        whole = gather_whole(grad, layout, plan.device)
        ties = layout.tied if plan.scope.pipelined else ()
        counts = all(_position(axis) == 0 for axis in ties)
        witnesses[stage, key] = witness(whole, name, rank or 0, order, counts)
        for axis in ties:  # two stages may shard one weight differently, and so order it
            tied.setdefault(axis, []).append(witness(whole.sort().values, name, 0, order, False))
    problems = frozenset(_untied(tied, plan))
    findings = _Findings({rank or 0: norm}, witnesses, problems)
    return _report(_collectives.spread(findings, legs, _merge), order)


def _position(axis: Axis) -> int:
    return sorted(axis.ranks).index(dist.get_rank())


def _keys(layouts: Iterable[Layout]) -> list[Hashable]:
    """For each piece, a key that exactly its replicas within the stage share.

    Marked axes are not gathered over, as their ranks may hold unlike numbers of experts. Each
    position along them has keys of its own.
    """
    ordinals: dict[Axis, int] = {}
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for layout in layouts:
        place = tuple((ordinals.setdefault(a, len(ordinals)), _position(a)) for a in layout.marked)
        seen[place] += 1
        keys.append((place, seen[place]))
    return keys


def _untied(tied: dict[Axis, list[Witness]], plan: Plan) -> Iterable[str]:
    """Tied parameters that lack an equal on some stage of their group."""
    stages = plan.scope.stages
    if stages is None or not plan.scope.pipelined:
        return
    # Over pp_mesh, which every stage joins, rather than over groups that only some have.
    mine = dist.get_rank(), [each for many in tied.values() for each in many]
    held = dict(
        _collectives.gather_objects(mine, stages, plan.scope.device_for(stages, plan.device))
    )
    for axis, many in tied.items():
        for each in many:
            if not all(any(each.matches(other) for other in held[rank]) for rank in axis.ranks):
                yield (
                    f"{each.name}: tied, but its gradient differs between {axis}. All-reduce it "
                    "over those stages before clipping, and call mark_tied on each of them."
                )


def _merge(many: list[_Findings]) -> _Findings:
    witnesses: dict[Hashable, Witness] = {}
    for findings in many:
        for key, each in findings.witnesses.items():
            witnesses[key] = witnesses[key].merged(each) if key in witnesses else each
    norms = sorted(pair for findings in many for pair in findings.norms.items())
    extremes = [norms[0], *(pick(norms, key=lambda pair: pair[1]) for pick in (min, max))]
    return _Findings(dict(extremes), witnesses, frozenset().union(*(f.problems for f in many)))


def _report(findings: _Findings, order: float) -> ValidationReport:
    witnesses = [findings.witnesses[key] for key in sorted(findings.witnesses)]  # type: ignore[type-var]
    problems = []
    for each in witnesses:
        if each.nonfinite_rank is not None:
            problems.append(
                f"{each.name}: its gradient is not finite, seen from rank {each.nonfinite_rank}."
            )
        elif ranks := each.disagreeing_ranks():
            problems.append(
                f"{each.name}: replicas differ between ranks {ranks[0]} and {ranks[1]}. Sync its "
                "gradient before clipping or, if they are meant to differ, call mark_sharded."
            )
    problems += sorted(findings.problems)
    reference = norm_of_norms([each.norm for each in witnesses if each.norm is not None], order)
    for rank, norm in sorted(findings.norms.items()):
        if not problems and not math.isclose(norm, reference, rel_tol=RELATIVE, abs_tol=1e-12):
            problems.append(
                f"The norm is {norm:.8g} on rank {rank}, but {reference:.8g} unsharded. Check "
                "that the ranks of a stage pass the same parameters, and that experts are marked."
            )
    return ValidationReport(not problems, findings.norms[min(findings.norms)], reference, problems)
