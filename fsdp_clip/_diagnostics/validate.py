"""`validate`: a slow second opinion on the norm, with arithmetic of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.arguments import Parameters, Selection, norm_order
from .._core.collectives import Peers
from .._core.describe import layouts_around
from .._core.gradients import Gradients, named_gradients
from .._core.internals import DTensor, entry_point
from .._core.layout import Group, Scope, ranks_text, this_rank, world_axis, world_size
from .._core.missing import NO_GRADIENT, check_filter, check_hidden_weights, unlisted_weights
from .._core.model import Model
from .._core.norms import check_order, measure
from .._core.warn import warn_once
from .._reports import ValidationReport
from .copies import Comparison, compare_gradients, drifted_weights, marked_replicas, unequal_ties
from .fingerprints import TOLERANCE, Column, fingerprints_of, have_matching_shards


@entry_point
def validate(
    parameters: Parameters,
    norm_type: float = 2.0,
    *,
    pp_mesh: Group | None = None,
    process_group: Group | None = None,
) -> ValidationReport:
    """Check a layout: recompute the norm in float64, and compare the replicas with each other.

    Call it on every rank, between the backward and the optimizer's step. It changes nothing, and
    reads the tensors in blocks of a fixed size.

    Args:
        parameters, norm_type, pp_mesh, process_group: What you pass to `clip_grad_norm_`.

    Returns:
        A report with both norms and a sentence for each problem, the same on all ranks.
    """
    order, scope = norm_order(norm_type), Scope.of(pp_mesh, process_group)
    model = Model(Selection(parameters), pipelined=scope.pipelined)
    check_filter(model)
    check_hidden_weights(model)
    gradients = _alike_on_all_ranks(model, scope)
    route = gradients.plan.route
    check_order(route, order)
    model.confirm_reduced(scope.pipelined)
    reach = route.everyone or tuple(filter(None, [world_axis()]))
    report = _examine(gradients, order, route.all_peers(gradients.device, reach))
    if process_group is None and len(report.ranks) < report.world_size:
        warn_once(
            f"validate has covered only {ranks_text(report.ranks)} of {report.world_size}, as the "
            "parameters belong to no group with the others. If those hold this model too, as "
            "along a sequence-parallel axis, their gradients may differ. Pass process_group, with "
            "all the ranks that hold this model.",
            never_raise=True,
        )
    return report


def _alike_on_all_ranks(model: Model, scope: Scope) -> Gradients:
    """The gradients. A filtered list may differ by rank, so it is placed inside its models."""
    owners = [*model.owners.marked, *model.owners.flattened]
    if not (model.selection.may_be_filtered and owners):
        return named_gradients(model, scope)
    layouts_around(model, measures=True)  # which refuses an empty list that may be for any model
    whole = Model(Selection([*owners, *model.parameters]), checked=False)
    given = set(map(id, model.parameters))
    grads = [param.grad if id(param) in given else None for param in whole.parameters]
    return named_gradients(whole, scope, grads=grads)


def _examine(gradients: Gradients, order: float, peers: Peers) -> ValidationReport:
    """The report that all `peers` share."""
    norms = dict(peers.union([(this_rank(), measure(gradients, order).total.item())]))
    layouts = [piece.gradient_layout for piece in gradients.plan.pieces]
    if have_matching_shards(gradients, layouts, peers):
        _, table = fingerprints_of(gradients, gradients.tensors, layouts, order)
        copies = compare_gradients(gradients, table, order, peers)
        problems = list(_about_copies(copies))
        problems += sorted(peers.union(_seen_here(gradients, table)))
        problems += _about_marks(gradients, table, peers)
    else:
        copies = []
        problems = ["The ranks have passed different lists of sharded parameters. Pass the module."]
    counted = [each.norm for each in copies if each.norm is not None]
    if not (counted or problems):
        problems.append(NO_GRADIENT)
    reference = _norm_of_norms(counted, order)
    problems += _about_norms(norms, None if problems else reference)
    problems += _about_weights(gradients, peers)
    ranks = sorted(norms)
    return ValidationReport(not problems, norms[ranks[0]], reference, problems, ranks, world_size())


def _seen_here(gradients: Gradients, table: Tensor) -> Iterator[str]:
    """The problems that this rank can tell of."""
    if cause := gradients.why_out_of_reach():
        yield cause
    yield from unlisted_weights(gradients.model.selection.roots, gradients.parameters)
    counts = table[:, Column.COUNT].tolist()
    for piece, param, count in zip(
        gradients.plan.pieces, gradients.parameters, counts, strict=True
    ):
        if isinstance(param, DTensor) and count > param.numel() * (1 + 1e-6):
            yield (
                f"{piece.name}: its gradient's shards add up to {count:.0f} elements, but it has "
                f"{param.numel()}. Give every rank its own shard, placed as it really lies."
            )
    for name, axis in unequal_ties(gradients, table):
        yield (
            f"{name}: tied, but its gradient differs between {axis}. All-reduce it over those "
            "stages before clipping, and call mark_tied on each of them."
        )


def _about_copies(copies: list[Comparison]) -> Iterator[str]:
    for each in copies:
        if each.nonfinite_rank is not None:
            yield f"{each.name}: its gradient is not finite, seen from rank {each.nonfinite_rank}."
        elif ranks := each.disagreeing_ranks:
            yield (
                f"{each.name}: replicas differ between ranks {ranks[0]} and {ranks[1]}. Sync its "
                "gradient before clipping or, if they are meant to differ, call mark_sharded."
            )


def _about_marks(gradients: Gradients, table: Tensor, peers: Peers) -> list[str]:
    return [
        f"{name}: it is marked as sharded, but its weights and its gradient are the same on all "
        "ranks of the mark, so it counts several times. If it is a replica, pass it to "
        "mark_sharded as `exclude`."
        for name in marked_replicas(gradients, table, peers)
    ]


def _about_weights(gradients: Gradients, peers: Peers) -> list[str]:
    drifts = drifted_weights(gradients, peers)
    places = {ranks: ranks_text(ranks) for ranks in {drift.suspects for drift in drifts}}
    return [
        f"{drift.name}: the copies of this weight have drifted apart; suspect "
        f"{places[drift.suspects]}. Load the same weights on every replica or, if they are meant "
        "to differ, call mark_sharded."
        for drift in drifts
    ]


def _about_norms(norms: dict[int, float], reference: float | None) -> list[str]:
    """Compare the ranks' `norms` with each other, and with the `reference` if there is one."""
    ordered = sorted((norm, rank) for rank, norm in sorted(norms.items()))
    (low, one), (high, another) = ordered[0], ordered[-1]
    if high - low > TOLERANCE * high + 1e-12:
        return [
            f"The norm is {low:.8g} on rank {one}, but {high:.8g} on rank {another}, so they would "
            "clip one model by different factors. Pass the whole model, or process_group."
        ]
    for rank, norm in sorted(norms.items()):
        if not (
            reference is None or math.isclose(norm, reference, rel_tol=TOLERANCE, abs_tol=1e-12)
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
