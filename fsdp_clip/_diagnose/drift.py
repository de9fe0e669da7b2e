"""Compare the copies of each trainable weight, by their witnesses. See Note [Witnesses].

First the ranks compare whole weights, for which they send a few numbers a parameter. Only if some
have drifted do they compare those weights' shards, for which they send a few numbers a rank.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.devices import CPU
from .._engine.gradients import Gradients
from .._engine.labels import ties_of
from .._ranks import exchange
from .._ranks.axis import this_rank, world_size
from .._ranks.collectives import Hop
from .._ranks.layout import Layout, Scope
from .._torch import modes
from . import witness
from .compare import RELATIVE, added_up, have_like_shards
from .explain import distinct_names
from .witness import Witnesses

_LOTS = 4  # if more weights have drifted than this, several have their shards compared as one
_NOT_FINITE = 1e30  # stands in, so that copies which are all not finite agree
_ANY_CUT = -1.0


class Weight(NamedTuple):
    """Exactly the copies of one weight share this."""

    stages: tuple[int, ...]
    marked: tuple[int, ...]  # the positions along its marked axes
    label: str  # its name or, as stages have names of their own for it, its number among the tied


class Drift(NamedTuple):
    weight: Weight
    name: str
    suspects: frozenset[int]


class _Shard(NamedTuple):
    """What this rank holds of a weight."""

    weight: Weight
    name: str
    layout: Layout
    own: Tensor  # its witness
    whole: Tensor  # the sum of that and the other shards'

    @property
    def cut(self) -> float:
        return self.whole[witness.CUT].item()


class _Vote(NamedTuple):
    lot: int
    shards: int  # a number that exactly the ranks with copies of the same shards share
    rank: int
    fingerprint: tuple[float, ...]  # in tolerances


def drifted(gradients: Gradients, hops: list[Hop], known: Container[Weight] = ()) -> list[Drift]:
    """Every rank must call this, with named pieces. It leaves out the weights that are `known`."""
    shards = _shards(gradients, hops) if hops else []
    shards = [shard for shard in shards if shard.weight not in known]
    stage = gradients.plan.route.scope.stage
    held = sorted(exchange.union(((stage, s.weight, s.cut, s.name) for s in shards), hops))
    tolerances = _tolerances_exceeded(shards, [(weight, cut) for _, weight, cut, _ in held], hops)
    if not tolerances:
        return []
    lots = {weight: number % _LOTS for number, weight in enumerate(tolerances)}
    suspects = _suspects(exchange.union(_votes(shards, tolerances, lots), hops))
    names = {weight: name for _, weight, _, name in reversed(held)}
    return [Drift(weight, names[weight], suspects[lot]) for weight, lot in lots.items()]


def _shards(gradients: Gradients, hops: list[Hop]) -> list[_Shard]:
    """Those of the trainable weights that may have copies. Each is read once."""
    pieces, route = gradients.plan.pieces, gradients.plan.route
    # Each has a row, read or not, so that which ranks add up rows follows from the layouts alone.
    layouts = [_terms_as_shards(piece.layout) for piece in pieces]
    if not have_like_shards(gradients, layouts, hops):
        return []
    maker = Witnesses(route, gradients.device, order=None)
    rows = []
    for param, shard, layout in zip(
        gradients.parameters, gradients.weights(2.0), layouts, strict=True
    ):
        with modes.no_overrides():
            is_compared = param.requires_grad and _may_have_copies(layout, route.scope)
        if shard is not None and shard.is_complex():
            shard = torch.view_as_real(shard.resolve_conj())
        rows.append(maker.of(shard if is_compared else None, layout))
    if not rows:
        return []
    table = torch.stack(rows)
    own = table.to(CPU, copy=True).double()
    wholes = added_up(gradients, table, layouts)

    names = distinct_names(gradients.model, pieces, route.scope)
    ties = ties_of(pieces, route.scope)
    shards = []
    for name, tie, layout, row, whole in zip(names, ties, layouts, own, wholes, strict=True):
        stages, label = tie or ((route.scope.stage,), name)
        weight = Weight(stages, tuple(axis.position for axis in layout.marked), str(label))
        if whole[witness.COUNT]:
            shards.append(_Shard(weight, name, layout, row, whole))
    return shards


def _may_have_copies(layout: Layout, scope: Scope) -> bool:
    ranks = scope.whole.size if scope.whole else world_size()
    stages = scope.stages.size if scope.stages else 1
    return bool(layout.copied or layout.tied) or layout.shards * stages != ranks


def _terms_as_shards(layout: Layout) -> Layout:
    """The terms of a Partial weight are meant to differ, just as shards are."""
    return layout._replace(split=(*layout.split, *(axis for axis, _ in layout.partial)), partial=())


def _tolerances_exceeded(
    shards: list[_Shard], held: list[tuple[Weight, float]], hops: list[Hop]
) -> dict[Weight, float]:
    """The weights whose copies lie too far apart, each with how far they may.

    Projections tell only of copies that are cut into shards alike. Those that are not, as a tied
    weight may be on two stages, are compared by their norms and sums.
    """
    keys = dict.fromkeys((weight, each) for weight, cut in held for each in (cut, _ANY_CUT))
    rows = {key: row for row, key in enumerate(keys)}
    norms = torch.full((len(rows),), math.inf, dtype=torch.float64, device=CPU)
    lows = norms.new_full((len(rows), witness.PROJECTIONS.stop), math.inf)
    highs = -lows
    for shard in shards:
        norm, projections, sums = _summary(shard.whole.tolist())
        for cut, numbers in ((shard.cut, projections), (_ANY_CUT, sums)):
            row = rows[shard.weight, cut]
            norms[row] = norm
            lows[row] = highs[row] = norms.new_tensor(numbers)

    ends = exchange.largest(torch.column_stack([-norms, -lows, highs]), hops)
    negated_norms, negated_lows, highs = ends.split([1, lows.size(1), highs.size(1)], dim=1)
    distances = (highs + negated_lows).amax(1).tolist()
    tolerances = (RELATIVE * -negated_norms + 1e-12).flatten().tolist()
    return {
        weight: tolerance
        for (weight, _), distance, tolerance in zip(rows, distances, tolerances, strict=True)
        if distance > tolerance
    }


def _summary(whole: list[float]) -> tuple[float, list[float], list[float]]:
    """A witness's norm, its projections, and as many numbers that are the same under any cut."""
    norm, projections = math.sqrt(whole[witness.SQUARES]), whole[witness.PROJECTIONS]
    if not math.isfinite(norm):
        stand_ins = [_NOT_FINITE] * len(projections)
        return _NOT_FINITE, stand_ins, stand_ins
    return norm, projections, [norm, whole[witness.SUM] / math.sqrt(whole[witness.COUNT]), 0, 0]


def _votes(
    shards: list[_Shard], tolerances: dict[Weight, float], lots: dict[Weight, int]
) -> list[_Vote]:
    """One for each lot and layout, as the layout decides which ranks hold the same shards."""
    numbers = {weight: number for number, weight in enumerate(lots)}
    alike: dict[tuple[int, Layout], list[_Shard]] = defaultdict(list)
    for shard in shards:
        if shard.weight in lots:
            alike[lots[shard.weight], shard.layout].append(shard)
    votes = []
    for (lot, layout), members in alike.items():
        which = sorted((numbers[each.weight], each.cut) for each in members)
        terms = torch.stack([e.own[witness.PROJECTIONS] / tolerances[e.weight] for e in members])
        fingerprint = tuple(terms.where(terms.isfinite(), _NOT_FINITE).sum(0).tolist())
        votes.append(_Vote(lot, hash((witness.place_in(layout), *which)), this_rank(), fingerprint))
    return votes


def _suspects(votes: set[_Vote]) -> dict[int, frozenset[int]]:
    """By lot. If no single shard stands out, all that hold its weights are suspects."""
    copies: dict[tuple[int, int], list[_Vote]] = defaultdict(list)
    holders: dict[int, set[int]] = defaultdict(set)
    for vote in votes:
        copies[vote.lot, vote.shards].append(vote)
        holders[vote.lot].add(vote.rank)
    outvoted: dict[int, set[int]] = defaultdict(set)
    for (lot, _), own in copies.items():
        outvoted[lot] |= _minority(own)
    return {lot: frozenset(outvoted[lot] or holders[lot]) for lot in holders}


def _minority(votes: list[_Vote]) -> set[int]:
    """The ranks outside the largest camp, or all if two camps are as large."""
    columns = zip(*(vote.fingerprint for vote in votes), strict=True)
    camps = list(zip(*map(_clusters, columns), strict=True))
    (largest, size), *runner_up = Counter(camps).most_common(2)
    is_tie = any(other == size for _, other in runner_up)
    return {vote.rank for vote, camp in zip(votes, camps, strict=True) if is_tie or camp != largest}


def _clusters(values: tuple[float, ...]) -> list[float]:
    """For each value, the lowest one that steps of at most one tolerance lead to."""
    lowest: dict[float, float] = {}
    before = -math.inf
    for value in sorted(set(values)):
        lowest[value] = lowest[before] if value - before <= 1 else value
        before = value
    return [lowest[value] for value in values]
