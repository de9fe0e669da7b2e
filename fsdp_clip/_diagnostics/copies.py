"""For `validate`: add up the witnesses of each gradient's shards, and compare those of its copies.

See Note [Witnesses]. What a rank sends grows with the model's parameters, and not with its ranks.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.collectives import Peers
from .._core.devices import CPU
from .._core.gradients import Gradients
from .._core.internals import no_overrides
from .._core.labels import ties_of
from .._core.layout import Axis, Layout, Scope, this_rank, world_size
from .explain import distinct_names
from .fingerprints import (
    ABSOLUTE_SUM,
    COLUMNS,
    COUNT,
    CUT,
    POSITIVE_SQUARES,
    POWER,
    PROJECTIONS,
    SQUARES,
    SUM,
    TOLERANCE,
    Fingerprinter,
    added_up,
    have_matching_shards,
    norm_from,
    shard_index,
)

_GradientKey = tuple[int, tuple[tuple[int, int], ...], int]


class Comparison(NamedTuple):
    """What all the ranks that hold one gradient saw of it."""

    name: str
    norm: float | None  # None if it is empty, or counted on another stage
    nonfinite_rank: int | None
    disagreeing_ranks: list[int]


def gradient_fingerprints(gradients: Gradients, order: float) -> Tensor:
    """On the CPU, a row for each piece, for its gradient from all shards but the marked ones."""
    maker, layouts = (
        Fingerprinter(gradients.plan.route, gradients.device, order),
        layouts_of(gradients),
    )
    rows = [maker.of(*pair) for pair in zip(gradients.tensors, layouts, strict=True)]
    table = torch.stack(rows) if rows else torch.zeros(0, COLUMNS, device=CPU)
    return added_up(gradients, table, layouts, peaks=math.isinf(order))


def layouts_of(gradients: Gradients) -> list[Layout]:
    return [piece.gradient_layout for piece in gradients.plan.pieces]


def compare_gradients(
    gradients: Gradients, table: Tensor, order: float, peers: Peers
) -> list[Comparison]:
    """For each gradient of the whole model, in the same order on all ranks."""
    scope, layouts, rank = gradients.plan.route.scope, layouts_of(gradients), this_rank()
    keys = _keys(layouts, scope.stage)
    own_names = [piece.name for piece in gradients.plan.pieces]
    names = dict(sorted(peers.union(zip(keys, own_names, strict=True)), reverse=True))
    places = {key: place for place, key in enumerate(sorted(names))}
    rows = [places[key] for key in keys]

    def highest(*columns: Tensor) -> list[Tensor]:
        """Each has a row for each of this rank's pieces, and comes back with one for each key."""
        mine = torch.column_stack(columns)
        everyones = mine.new_full((len(places), mine.size(1)), -math.inf)
        everyones[rows] = mine
        widths = [1 if column.ndim == 1 else column.size(1) for column in columns]
        return list(peers.largest(everyones).split(widths, 1))

    def this_rank_where(condition: Tensor, sign: int) -> Tensor:
        return table.new_full(condition.shape, -math.inf).masked_fill(condition, sign * rank)

    finite = table[:, ABSOLUTE_SUM].isfinite()
    # FSDP1 over uneven tensor parallelism cuts equal copies unlike. Only their norms then tell.
    highest_cut, negated_lowest_cut = highest(table[:, CUT], -table[:, CUT])
    is_cut_alike = (highest_cut == -negated_lowest_cut)[rows]
    norms = table[:, SQUARES, None].sqrt()
    projections = table[:, PROJECTIONS].where(is_cut_alike, norms).where(finite[:, None], 0)
    counts = [not scope.pipelined or all(a.position == 0 for a in each.tied) for each in layouts]
    is_counted = table.new_tensor(counts).bool() & (table[:, COUNT] > 0)
    high, negated_low, first, nonfinite = highest(
        projections, -projections, this_rank_where(is_counted, -1), this_rank_where(~finite, -1)
    )
    # The norm is as the lowest rank that counts it saw it.
    power = table[:, POWER].where(first[rows, 0] == -rank, -math.inf)
    is_high, is_low = projections == high[rows], -projections == negated_low[rows]
    last_high, last_low, negated_first_high, negated_first_low, power, squares = highest(
        *(this_rank_where(is_end, sign) for sign in (1, -1) for is_end in (is_high, is_low)),
        power,
        table[:, SQUARES],
    )
    # Of the two copies that lie furthest apart: the first rank of one, and the last of the other.
    one = -negated_first_high.maximum(negated_first_low)
    other = last_low.where(negated_first_high > negated_first_low, last_high)
    apart = high + negated_low > TOLERANCE * squares.sqrt() + 1e-12

    found = []
    for key, place in places.items():
        column = next(iter(apart[place].nonzero().flatten().tolist()), None)
        ranks = [] if column is None else [one[place, column], other[place, column]]
        norm = norm_from(power[place].item(), order) if first[place] > -math.inf else None
        seen_from = int(-nonfinite[place]) if nonfinite[place] > -math.inf else None
        found.append(Comparison(names[key], norm, seen_from, sorted(map(int, ranks))))
    return found


def _keys(layouts: Iterable[Layout], stage: int) -> list[_GradientKey]:
    """For each piece, a key that exactly its replicas share.

    Marked axes are not added up over, as their ranks may hold unlike numbers of experts. Each
    position along them has keys of its own.
    """
    ordinals: dict[Axis, int] = {}
    seen: Counter[object] = Counter()
    keys = []
    for layout in layouts:
        place = tuple((ordinals.setdefault(a, len(ordinals)), a.position) for a in layout.marked)
        seen[place] += 1
        keys.append((stage, place, seen[place]))
    return keys


def unequal_ties(gradients: Gradients, table: Tensor) -> Iterator[tuple[str, Axis]]:
    """Tied parameters that lack an equal on some stage of their group."""
    route = gradients.plan.route
    stages = route.scope.stages
    if stages is None or not route.scope.pipelined:
        return
    pairs = zip(gradients.plan.pieces, table.nan_to_num(0, 0, 0).tolist(), strict=True)
    tied = [(piece, tuple(row)) for piece, row in pairs if piece.gradient_layout.tied]
    # Over pp_mesh, which every stage joins, rather than over groups that only some have.
    mine = [(stages.position, row) for _, row in tied]
    held = route.peers(gradients.device, (stages,)).union(mine)
    ranks = sorted(stages.ranks)
    for piece, row in tied:
        equal = {ranks[stage] for stage, other in held if _are_equal(row, other)}
        for axis in piece.gradient_layout.tied:
            if not axis.ranks <= equal:
                yield piece.name, axis


def _are_equal(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    """Two stages may shard one weight differently, and then only sums over it can be compared."""

    def sums(row: tuple[float, ...]) -> list[float]:  # none moves by more than the distance
        roots = [math.sqrt(row[column]) for column in (SQUARES, POSITIVE_SQUARES)]
        root = math.sqrt(row[COUNT]) or 1
        return [*roots, row[SUM] / root, row[ABSOLUTE_SUM] / root]

    pairs = list(zip(sums(one), sums(other), strict=True))
    if one[CUT] == other[CUT]:
        pairs += zip(one[PROJECTIONS], other[PROJECTIONS], strict=True)
    tolerance = TOLERANCE * math.sqrt(one[SQUARES]) + 1e-12
    return all(abs(a - b) <= tolerance for a, b in pairs)


# A stage, a name, the size of a marked axis, and the positions along the other marked ones.
_MarkKey = tuple[int, str, int, tuple[int, ...]]


def marked_replicas(gradients: Gradients, table: Tensor, peers: Peers) -> list[str]:
    """The names of those with the same weights and gradient all along an axis of their marks.

    Every rank must call this. `table` has the witnesses of the gradients. One that is zero says
    nothing, as experts may start out alike and get no tokens.
    """
    pieces, scope = gradients.plan.pieces, gradients.plan.route.scope
    mine: dict[_MarkKey, tuple[int, int]] = {}  # a piece, and this rank's position along the axis
    for index, name in enumerate(distinct_names(gradients.model, pieces, scope)):
        marked = pieces[index].layout.marked
        for axis in marked:
            others = tuple(-1 if other is axis else other.position for other in marked)
            mine[scope.stage, name, axis.size, others] = index, axis.position
    keys = sorted(peers.union(mine))
    layouts = [piece.layout._replace(partial=()) for piece in pieces]
    if not (keys and have_matching_shards(gradients, layouts, peers)):
        return []

    # Each number goes in with both signs, so that one maximum gives its whole range.
    weights, width = _witnesses_of_weights(gradients, layouts), PROJECTIONS.stop
    own = table.new_full((len(keys), 2, 2 * width + 3), -math.inf)
    for row, key in enumerate(keys):
        if key in mine:
            index, position = mine[key]
            both = torch.stack([table[index], weights[index]])
            norms, place = both[:, SQUARES].sqrt(), table.new_tensor([position])
            own[row, 0] = torch.cat([both[:, PROJECTIONS].flatten(), norms, place])
            own[row, 1] = -own[row, 0]
    highs, negated_lows = peers.largest(own).unbind(1)
    ranges, norms = highs + negated_lows, highs[:, -3:-1]
    distances = ranges[:, :-3].view(-1, 2, width).amax(2)
    are_alike = ((distances <= TOLERANCE * norms).all(1) & (norms[:, 0] > 0)).tolist()
    found = zip(keys, are_alike, ranges[:, -1].tolist(), strict=True)
    names = [name for (_, name, size, _), alike, span in found if alike and span == size - 1]
    return list(dict.fromkeys(names))


def _witnesses_of_weights(gradients: Gradients, layouts: list[Layout]) -> Tensor:
    maker = Fingerprinter(gradients.plan.route, gradients.device, order=None)
    pairs = zip(gradients.weights(2.0), layouts, strict=True)
    rows = [maker.of(shard if layout.marked else None, layout) for shard, layout in pairs]
    return added_up(gradients, torch.stack(rows), layouts) if rows else torch.zeros(0)


_BUCKETS = 4  # if more weights have drifted than this, several have their shards compared as one
_NOT_FINITE = 1e30  # stands in, so that copies which are all not finite agree
_ANY_CUT = -1.0


class WeightKey(NamedTuple):
    """Exactly the copies of one weight share this."""

    stages: tuple[int, ...]
    marked: tuple[int, ...]  # the positions along its marked axes
    label: str  # its name or, as stages have names of their own for it, its number among the tied


class Drift(NamedTuple):
    weight: WeightKey
    name: str
    suspects: frozenset[int]


class _Shard(NamedTuple):
    """What this rank holds of a weight."""

    weight: WeightKey
    name: str
    layout: Layout
    own: Tensor  # its witness
    whole: Tensor  # the sum of that and the other shards'

    @property
    def cut(self) -> float:
        return self.whole[CUT].item()


class _Vote(NamedTuple):
    lot: int
    shards: int  # a number that exactly the ranks with copies of the same shards share
    rank: int
    fingerprint: tuple[float, ...]  # in tolerances


def drifted_weights(
    gradients: Gradients, peers: Peers, known: Container[WeightKey] = ()
) -> list[Drift]:
    """Every rank must call this, with named pieces. It leaves out the weights that are `known`."""
    shards = _shards(gradients, peers) if not peers.is_alone else []
    shards = [shard for shard in shards if shard.weight not in known]
    stage = gradients.plan.route.scope.stage
    held = sorted(peers.union((stage, s.weight, s.cut, s.name) for s in shards))
    tolerances = _tolerances_exceeded(shards, [(weight, cut) for _, weight, cut, _ in held], peers)
    if not tolerances:
        return []
    lots = {weight: number % _BUCKETS for number, weight in enumerate(tolerances)}
    suspects = _suspects(peers.union(_votes(shards, tolerances, lots)))
    names = {weight: name for _, weight, _, name in reversed(held)}
    return [Drift(weight, names[weight], suspects[lot]) for weight, lot in lots.items()]


def _shards(gradients: Gradients, peers: Peers) -> list[_Shard]:
    """Those of the trainable weights that may have copies. Each is read once."""
    pieces, route = gradients.plan.pieces, gradients.plan.route
    # Each has a row, read or not, so that which ranks add up rows follows from the layouts alone.
    layouts = [_terms_as_shards(piece.layout) for piece in pieces]
    if not have_matching_shards(gradients, layouts, peers):
        return []
    maker = Fingerprinter(route, gradients.device, order=None)
    rows = []
    for param, shard, layout in zip(
        gradients.parameters, gradients.weights(2.0), layouts, strict=True
    ):
        with no_overrides():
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
        weight = WeightKey(stages, tuple(axis.position for axis in layout.marked), str(label))
        if whole[COUNT]:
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
    shards: list[_Shard], held: list[tuple[WeightKey, float]], peers: Peers
) -> dict[WeightKey, float]:
    """The weights whose copies lie too far apart, each with how far they may.

    Projections tell only of copies that are cut into shards alike. Those that are not, as a tied
    weight may be on two stages, are compared by their norms and sums.
    """
    keys = dict.fromkeys((weight, each) for weight, cut in held for each in (cut, _ANY_CUT))
    rows = {key: row for row, key in enumerate(keys)}
    norms = torch.full((len(rows),), math.inf, dtype=torch.float64, device=CPU)
    lows = norms.new_full((len(rows), PROJECTIONS.stop), math.inf)
    highs = -lows
    for shard in shards:
        norm, projections, sums = _summary(shard.whole.tolist())
        for cut, numbers in ((shard.cut, projections), (_ANY_CUT, sums)):
            row = rows[shard.weight, cut]
            norms[row] = norm
            lows[row] = highs[row] = norms.new_tensor(numbers)

    ends = peers.largest(torch.column_stack([-norms, -lows, highs]))
    negated_norms, negated_lows, highs = ends.split([1, lows.size(1), highs.size(1)], dim=1)
    distances = (highs + negated_lows).amax(1).tolist()
    tolerances = (TOLERANCE * -negated_norms + 1e-12).flatten().tolist()
    return {
        weight: tolerance
        for (weight, _), distance, tolerance in zip(rows, distances, tolerances, strict=True)
        if distance > tolerance
    }


def _summary(whole: list[float]) -> tuple[float, list[float], list[float]]:
    """A witness's norm, its projections, and as many numbers that are the same under any cut."""
    norm, projections = math.sqrt(whole[SQUARES]), whole[PROJECTIONS]
    if not math.isfinite(norm):
        stand_ins = [_NOT_FINITE] * len(projections)
        return _NOT_FINITE, stand_ins, stand_ins
    return norm, projections, [norm, whole[SUM] / math.sqrt(whole[COUNT]), 0, 0]


def _votes(
    shards: list[_Shard], tolerances: dict[WeightKey, float], lots: dict[WeightKey, int]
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
        terms = torch.stack([e.own[PROJECTIONS] / tolerances[e.weight] for e in members])
        fingerprint = tuple(terms.where(terms.isfinite(), _NOT_FINITE).sum(0).tolist())
        votes.append(_Vote(lot, hash((shard_index(layout), *which)), this_rank(), fingerprint))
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
