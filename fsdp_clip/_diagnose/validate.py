"""`validate`: a slow second opinion on the norm, which shares no weight or kernel with the first.

Each gradient is boiled down to a witness, and replicas that differ show up as witnesses of one
parameter that lie apart. See Note [Witnesses].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.arguments import norm_order
from .._base.entry import entry_point
from .._base.warn import warn_once
from .._engine.gradients import Gradients, named_gradients
from .._engine.measure import check_order, measure
from .._engine.missed import NO_GRADIENT, check_filter, out_of_sight
from .._model.describe import layouts_around
from .._model.hidden import check_hidden_weights
from .._model.model import Model
from .._model.selection import Parameters, Selection
from .._ranks import exchange
from .._ranks.axis import Group, named, this_rank, world, world_size
from .._ranks.collectives import Hop
from .._ranks.layout import Scope
from .._torch.classes import DTensor
from . import witness
from .compare import (
    RELATIVE,
    Copies,
    compare,
    have_like_shards,
    layouts_of,
    untied,
    whole_witnesses,
)
from .drift import drifted
from .marked_copies import marked_copies
from .unseen import unseen_weights


@dataclass(frozen=True)
class ValidationReport:
    """What `validate` found. It is the same on all of `ranks`."""

    ok: bool
    norm: float  # as clip_grad_norm_ computes it
    reference_norm: float  # of the unsharded gradients, in float64
    problems: list[str]
    ranks: list[int] = field(default_factory=list, repr=False)  # those that it covers
    world_size: int = 1

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        vars(self).update({"ranks": [], **state})

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "FAILED"
        head = f"{verdict}: norm {self.norm:.8g}, unsharded float64 norm {self.reference_norm:.8g}"
        if self.world_size > 1:
            head += f", on {named(self.ranks)} of {self.world_size}"
        return "\n  ".join([head, *self.problems])


@entry_point
def validate(
    parameters: Parameters,
    norm_type: float = 2.0,
    *,
    pp_mesh: Group | None = None,
    process_group: Group | None = None,
) -> ValidationReport:
    """Recompute the norm unsharded in float64, and compare the replicas' gradients and weights.

    Call it on every rank, with what you pass to `clip_grad_norm_`. It changes nothing, and reads
    the tensors in blocks of a fixed size.
    """
    order, scope = norm_order(norm_type), Scope.of(pp_mesh, process_group)
    model = Model(Selection(parameters), pipelined=scope.pipelined)
    check_filter(model)
    check_hidden_weights(model)
    gradients = _alike_on_all_ranks(model, scope)
    route = gradients.plan.route
    check_order(route, order)
    model.confirm_reduced(scope.pipelined)
    reach = route.everyone or tuple(filter(None, [world()]))
    report = _examine(gradients, order, route.hops(gradients.device, reach * route.rounds_to_agree))
    if process_group is None and len(report.ranks) < report.world_size:
        warn_once(
            f"validate has covered only {named(report.ranks)} of {report.world_size}, as the "
            "parameters name no group with the others. If those hold this model too, as along a "
            "sequence-parallel axis, their gradients may differ. Pass process_group, with all the "
            "ranks that hold this model.",
            never_raise=True,
        )
    return report


def _alike_on_all_ranks(model: Model, scope: Scope) -> Gradients:
    """Under FSDP1 or marks, filtered lists differ by rank. So they stand inside their models."""
    owners = [*model.owners.marked, *model.owners.flattened]
    if not (model.selection.may_be_filtered and owners):
        return named_gradients(model, scope)
    layouts_around(model, measures=True)  # which refuses an empty list that may be for any model
    whole = Model(Selection([*owners, *model.parameters]), checked=False)
    given = set(map(id, model.parameters))
    grads = [param.grad if id(param) in given else None for param in whole.parameters]
    return named_gradients(whole, scope, grads=grads)


def _examine(gradients: Gradients, order: float, hops: list[Hop]) -> ValidationReport:
    """The report that all ranks within `hops` share."""
    norms = dict(exchange.union([(this_rank(), measure(gradients, order).total.item())], hops))
    if have_like_shards(gradients, layouts_of(gradients), hops):
        table = whole_witnesses(gradients, order)
        copies = compare(gradients, table, order, hops)
        problems = list(_about_copies(copies))
        problems += sorted(exchange.union(_seen_here(gradients, table), hops))
        problems += _about_marks(gradients, table, hops)
    else:
        copies = []
        problems = ["The ranks have passed unlike lists of sharded parameters. Pass the module."]
    counted = [each.norm for each in copies if each.norm is not None]
    if not (counted or problems):
        problems.append(NO_GRADIENT)
    reference = _norm_of_norms(counted, order)
    problems += _about_norms(norms, None if problems else reference)
    problems += _about_weights(gradients, hops)
    ranks = sorted(norms)
    return ValidationReport(not problems, norms[ranks[0]], reference, problems, ranks, world_size())


def _seen_here(gradients: Gradients, table: Tensor) -> Iterator[str]:
    """The problems that this rank can tell of."""
    if cause := out_of_sight(gradients):
        yield cause
    yield from unseen_weights(gradients.model.selection.roots, gradients.parameters)
    counts = table[:, witness.COUNT].tolist()
    for piece, param, count in zip(
        gradients.plan.pieces, gradients.parameters, counts, strict=True
    ):
        if isinstance(param, DTensor) and count > param.numel() * (1 + 1e-6):
            yield (
                f"{piece.name}: its gradient's shards add up to {count:.0f} elements, but it has "
                f"{param.numel()}. Give every rank its own shard, placed as it really lies."
            )
    for name, axis in untied(gradients, table):
        yield (
            f"{name}: tied, but its gradient differs between {axis}. All-reduce it over those "
            "stages before clipping, and call mark_tied on each of them."
        )


def _about_copies(copies: list[Copies]) -> Iterator[str]:
    for each in copies:
        if each.nonfinite_rank is not None:
            yield f"{each.name}: its gradient is not finite, seen from rank {each.nonfinite_rank}."
        elif ranks := each.disagreeing_ranks:
            yield (
                f"{each.name}: replicas differ between ranks {ranks[0]} and {ranks[1]}. Sync its "
                "gradient before clipping or, if they are meant to differ, call mark_sharded."
            )


def _about_marks(gradients: Gradients, table: Tensor, hops: list[Hop]) -> list[str]:
    return [
        f"{name}: it is marked as sharded, but its weights and its gradient are the same on all "
        "ranks of the mark, so it counts several times. If it is a replica, pass it to "
        "mark_sharded as `exclude`."
        for name in marked_copies(gradients, table, hops)
    ]


def _about_weights(gradients: Gradients, hops: list[Hop]) -> list[str]:
    drifts = drifted(gradients, hops)
    places = {ranks: named(ranks) for ranks in {drift.suspects for drift in drifts}}
    return [
        f"{drift.name}: the copies of this weight have drifted apart; suspect "
        f"{places[drift.suspects]}. Load the same weights on every replica or, if they are meant "
        "to differ, call mark_sharded."
        for drift in drifts
    ]


def _about_norms(norms: dict[int, float], reference: float | None) -> list[str]:
    """`norms` are the engine's, by rank. Without a `reference`, they only have to agree."""
    ordered = sorted((norm, rank) for rank, norm in sorted(norms.items()))
    (low, one), (high, another) = ordered[0], ordered[-1]
    if high - low > RELATIVE * high + 1e-12:
        return [
            f"The norm is {low:.8g} on rank {one}, but {high:.8g} on rank {another}, so they would "
            "clip one model by unlike factors. Pass the whole model, or process_group."
        ]
    for rank, norm in sorted(norms.items()):
        if not (
            reference is None or math.isclose(norm, reference, rel_tol=RELATIVE, abs_tol=1e-12)
        ):
            return [
                f"The norm is {norm:.8g} on rank {rank}, but {reference:.8g} unsharded. Check "
                "that the ranks of a stage pass the same parameters, and that experts are marked."
            ]
    return []


def _norm_of_norms(norms: list[float], order: float) -> float:
    if not norms:
        return 0.0
    values = torch.tensor(norms, dtype=torch.float64, device="cpu")
    return torch.linalg.vector_norm(values, order).item()
