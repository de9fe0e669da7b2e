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

from .._base.arguments import norm_order
from .._base.entry import entry_point
from .._engine.gradients import Gradients, named_gradients
from .._engine.measure import measure
from .._model.hidden import check_hidden_weights
from .._model.model import Model
from .._model.selection import Parameters, Selection
from .._ranks import collectives
from .._ranks.axis import Axis, Group, this_rank, world
from .._ranks.layout import Layout, Scope
from .._torch.classes import DTensor
from .unseen import unseen_weights
from .witness import RELATIVE, Witness, gather_whole, norm_of_norms, witness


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
    model, scope = Model(Selection(parameters)), Scope.of(pp_mesh, process_group)
    check_hidden_weights(model)
    gradients = named_gradients(model, scope)
    gradients.plan.check_absent_units()
    route = gradients.plan.route
    reach = route.everyone or tuple(filter(None, [world()]))
    return examine(gradients, order, route.hops(gradients.device, reach))


def examine(gradients: Gradients, order: float, hops: list[collectives.Hop]) -> ValidationReport:
    """The report that all ranks within `hops` share."""
    plan, rank = gradients.plan, this_rank()
    scope = plan.route.scope
    norm = measure(gradients, order).total.item()
    layouts = [piece.gradient_layout for piece in plan.pieces]
    columns = plan.pieces, gradients.parameters, _keys(layouts), layouts, gradients.tensors
    problems = set(unseen_weights(gradients.model.selection, gradients.parameters))
    witnesses: dict[Hashable, Witness] = {}
    tied: dict[Axis, list[Witness]] = {}
    for piece, param, key, layout, grad in zip(*columns, strict=True):
        whole, name = gather_whole(grad, layout, plan.route, gradients.device), piece.name
        if isinstance(param, DTensor) and len(whole) > param.numel():
            problems.add(
                f"{name}: its gradient's shards add up to {len(whole)} elements, but it has "
                f"{param.numel()}. Give every rank its own shard, placed as it really lies."
            )
        ties = layout.tied if scope.pipelined else ()
        counts = all(axis.position == 0 for axis in ties)
        witnesses[scope.stage, key] = witness(whole, name, rank, order, counts)
        for axis in ties:  # two stages may shard one weight differently, and so order it
            tied.setdefault(axis, []).append(witness(whole.sort().values, name, 0, order, False))
    problems.update(_untied(tied, gradients))
    findings = _Findings({rank: norm}, witnesses, frozenset(problems))
    return _report(collectives.spread(findings, hops, _merge), order)


def _keys(layouts: Iterable[Layout]) -> list[Hashable]:
    """For each piece, a key that exactly its replicas within the stage share.

    Marked axes are not gathered over, as their ranks may hold unlike numbers of experts. Each
    position along them has keys of its own.
    """
    ordinals: dict[Axis, int] = {}
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for layout in layouts:
        place = tuple((ordinals.setdefault(a, len(ordinals)), a.position) for a in layout.marked)
        seen[place] += 1
        keys.append((place, seen[place]))
    return keys


def _untied(tied: dict[Axis, list[Witness]], gradients: Gradients) -> Iterable[str]:
    """Tied parameters that lack an equal on some stage of their group."""
    route = gradients.plan.route
    stages = route.scope.stages
    if stages is None or not route.scope.pipelined:
        return
    # Over pp_mesh, which every stage joins, rather than over groups that only some have.
    mine = stages.position, [each for many in tied.values() for each in many]
    by_stage = collectives.gather_objects(mine, stages, route.device_for(stages, gradients.device))
    held = {sorted(stages.ranks)[position]: many for position, many in by_stage}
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
    (low, one), (high, another) = (
        pick((n, r) for r, n in findings.norms.items()) for pick in (min, max)
    )
    if high - low > RELATIVE * high + 1e-12:
        problems.append(
            f"The norm is {low:.8g} on rank {one}, but {high:.8g} on rank {another}, so they would "
            "clip one model by unlike factors. Pass the whole model, or process_group."
        )
    reference = norm_of_norms([each.norm for each in witnesses if each.norm is not None], order)
    for rank, norm in sorted(findings.norms.items()):
        if not problems and not math.isclose(norm, reference, rel_tol=RELATIVE, abs_tol=1e-12):
            problems.append(
                f"The norm is {norm:.8g} on rank {rank}, but {reference:.8g} unsharded. Check "
                "that the ranks of a stage pass the same parameters, and that experts are marked."
            )
    return ValidationReport(not problems, findings.norms[min(findings.norms)], reference, problems)
