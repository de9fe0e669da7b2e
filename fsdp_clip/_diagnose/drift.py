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
    held = sorted(exchange.union(((s.weight, s.cut, s.name) for s in shards), hops))
    tolerances = _tolerances_exceeded(shards, held, hops)
    if not tolerances:
        return []
    lots = {weight: number % _LOTS for number, weight in enumerate(tolerances)}
    suspects = _suspects(exchange.union(_votes(shards, tolerances, lots), hops))
    names = {weight: name for weight, _, name in reversed(held)}
    return [Drift(weight, names[weight], suspects[lot]) for weight, lot in lots.items()]


def _shards(gradients: Gradients, hops: list[Hop]) -> list[_Shard]:
    """Those of the trainable weights that may have copies. Each is read once."""
    pieces, route = gradients.plan.pieces, gradients.plan.route
    chosen = [i for i, piece in enumerate(pieces) if _may_have_copies(piece.layout, route.scope)]
    layouts = [_terms_as_shards(pieces[index].layout) for index in chosen]
    if not have_like_shards(gradients, layouts, hops):
        return []
    values, params = gradients.weights(2.0), gradients.parameters
    maker = Witnesses(route, gradients.device, order=None)
    rows = []
    for index, layout in zip(chosen, layouts, strict=True):
        with modes.no_overrides():
            shard = values[index] if params[index].requires_grad else None
        if shard is not None and shard.is_complex():
            shard = torch.view_as_real(shard.resolve_conj())
        rows.append(maker.of(shard, layout))
    if not rows:
        return []
    own = torch.stack(rows)
    wholes = added_up(gradients, own.clone(), layouts)

    names = distinct_names(gradients.model, pieces, route.scope)
    ties = ties_of(pieces, route.scope)
    shards = []
    for index, layout, row, whole in zip(
        chosen, layouts, own.to(CPU).double(), wholes, strict=True
    ):
        stages, label = ties[index] or ((route.scope.stage,), names[index])
        weight = Weight(stages, tuple(axis.position for axis in layout.marked), str(label))
        if whole[witness.COUNT]:
            shards.append(_Shard(weight, names[index], layout, row, whole))
    return shards


def _may_have_copies(layout: Layout, scope: Scope) -> bool:
    ranks = scope.whole.size if scope.whole else world_size()
    stages = scope.stages.size if scope.stages else 1
    return bool(layout.copied or layout.tied) or layout.shards * stages != ranks


def _terms_as_shards(layout: Layout) -> Layout:
    """The terms of a Partial weight are meant to differ, just as shards are."""
    return layout._replace(split=(*layout.split, *(axis for axis, _ in layout.partial)), partial=())


def _tolerances_exceeded(
    shards: list[_Shard], held: list[tuple[Weight, float, str]], hops: list[Hop]
) -> dict[Weight, float]:
    """The weights whose copies lie too far apart, each with how far they may.

    Projections tell only of copies that are cut into shards alike. Two stages may cut a tied
    weight differently, and those are compared by their norms and sums.
    """
    keys = dict.fromkeys((weight, each) for weight, cut, _ in held for each in (cut, _ANY_CUT))
    rows = {key: row for row, key in enumerate(keys)}
    width = 1 + 2 * witness.PROJECTIONS.stop
    mine = [[-math.inf] * width for _ in rows]
    for shard in shards:
        whole = shard.whole.tolist()
        norm, projections = math.sqrt(whole[witness.SQUARES]), whole[witness.PROJECTIONS]
        if not math.isfinite(norm):
            norm, projections = _NOT_FINITE, [_NOT_FINITE] * len(projections)
        scaled_sum = whole[witness.SUM] / math.sqrt(whole[witness.COUNT])
        sums = [norm, scaled_sum if math.isfinite(scaled_sum) else 0.0, 0.0, 0.0]
        for cut, numbers in ((shard.cut, projections), (_ANY_CUT, sums)):
            mine[rows[shard.weight, cut]] = [-norm, *numbers, *(-number for number in numbers)]

    found = {}
    for (weight, _), row in zip(rows, exchange.largest(mine, hops).tolist(), strict=True):
        negated_norm, *ends = row
        highs, negated_lows = ends[: witness.PROJECTIONS.stop], ends[witness.PROJECTIONS.stop :]
        tolerance = RELATIVE * -negated_norm + 1e-12
        if any(
            high + negated > tolerance for high, negated in zip(highs, negated_lows, strict=True)
        ):
            found[weight] = tolerance
    return found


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
