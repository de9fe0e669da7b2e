"""For `validate`: add up the witnesses of each gradient's shards, and compare those of its copies.

See Note [Witnesses]. What a rank sends grows with the model's parameters, and not with its ranks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.devices import CPU
from .._engine.gradients import Gradients
from .._ranks import collectives, exchange
from .._ranks.axis import Axis, this_rank
from .._ranks.collectives import Hop
from .._ranks.layout import Layout
from . import witness
from .witness import Witnesses

RELATIVE = 1e-5  # replicas this close cannot move the norm beyond its promised accuracy
Key = tuple[int, tuple[tuple[int, int], ...], int]


class Copies(NamedTuple):
    """What all the ranks that hold one gradient saw of it."""

    name: str
    norm: float | None  # None if it is empty, or counted on another stage
    nonfinite_rank: int | None
    disagreeing_ranks: list[int]


def whole_witnesses(gradients: Gradients, order: float) -> Tensor:
    """On the CPU, a row for each piece, for its gradient from all shards but the marked ones."""
    maker, layouts = Witnesses(gradients.plan.route, gradients.device, order), layouts_of(gradients)
    rows = [maker.of(*pair) for pair in zip(gradients.tensors, layouts, strict=True)]
    table = torch.stack(rows) if rows else torch.zeros(0, witness.WIDTH, device=CPU)
    return added_up(gradients, table, layouts, peaks=math.isinf(order))


def added_up(
    gradients: Gradients, table: Tensor, layouts: list[Layout], peaks: bool = False
) -> Tensor:
    """The shards' witnesses in `table`, which is overwritten, summed over their ranks."""
    route, home = gradients.plan.route, gradients.device
    for axis, chosen in _rows_by_axis(layouts).items():
        hop, part = (axis, route.device_for(axis, home)), table[chosen]
        sums = collectives.reduce_terms(part.flatten().clone(), hop, "sum").view_as(part)
        if peaks:
            sums[:, witness.POWER] = collectives.reduce_terms(part[:, witness.POWER], hop, "max")
        table[chosen] = sums
    return table.to(CPU).double()


def have_like_shards(gradients: Gradients, layouts: list[Layout], hops: list[Hop]) -> bool:
    """Whether the ranks along each axis have passed as many parameters that are split over it."""
    differ = False
    for axis, chosen in _rows_by_axis(layouts).items():
        own = gradients.plan.route.hops(gradients.device, (axis,))
        most, fewest = exchange.largest([len(chosen), -len(chosen)], own).tolist()
        differ |= most != -fewest
    return not exchange.largest([differ], hops)


def layouts_of(gradients: Gradients) -> list[Layout]:
    return [piece.gradient_layout for piece in gradients.plan.pieces]


def _rows_by_axis(layouts: list[Layout]) -> dict[Axis, list[int]]:
    rows: dict[Axis, list[int]] = {}
    for row, layout in enumerate(layouts):
        for axis in layout.split:
            if axis not in layout.marked:
                rows.setdefault(axis, []).append(row)
    return rows


def compare(gradients: Gradients, table: Tensor, order: float, hops: list[Hop]) -> list[Copies]:
    """For each gradient of the whole model, in the same order on all ranks."""
    scope, layouts, rank = gradients.plan.route.scope, layouts_of(gradients), this_rank()
    keys = _keys(layouts, scope.stage)
    own_names = [piece.name for piece in gradients.plan.pieces]
    names = dict(sorted(exchange.union(zip(keys, own_names, strict=True), hops), reverse=True))
    places = {key: place for place, key in enumerate(sorted(names))}
    rows = [places[key] for key in keys]

    def largest(*columns: Tensor) -> list[Tensor]:
        """Each has a row for each of this rank's pieces, and comes back with one for each key."""
        mine = torch.column_stack(columns)
        everyones = mine.new_full((len(places), mine.size(1)), -math.inf)
        everyones[rows] = mine
        widths = [1 if column.ndim == 1 else column.size(1) for column in columns]
        return list(exchange.largest(everyones, hops).split(widths, 1))

    def this_rank_where(condition: Tensor, sign: int) -> Tensor:
        return table.new_full(condition.shape, -math.inf).masked_fill(condition, sign * rank)

    finite = table[:, witness.ABSOLUTE_SUM].isfinite()
    # FSDP1 over uneven tensor parallelism cuts equal copies unlike. Only their norms then tell.
    highest_cut, negated_lowest_cut = largest(table[:, witness.CUT], -table[:, witness.CUT])
    is_cut_alike = (highest_cut == -negated_lowest_cut)[rows]
    norms = table[:, witness.SQUARES, None].sqrt()
    projections = table[:, witness.PROJECTIONS].where(is_cut_alike, norms).where(finite[:, None], 0)
    counts = [not scope.pipelined or all(a.position == 0 for a in each.tied) for each in layouts]
    is_counted = table.new_tensor(counts).bool() & (table[:, witness.COUNT] > 0)
    high, negated_low, first, nonfinite = largest(
        projections, -projections, this_rank_where(is_counted, -1), this_rank_where(~finite, -1)
    )
    # The norm is as the lowest rank that counts it saw it.
    power = table[:, witness.POWER].where(first[rows, 0] == -rank, -math.inf)
    is_high, is_low = projections == high[rows], -projections == negated_low[rows]
    last_high, last_low, negated_first_high, negated_first_low, power, squares = largest(
        *(this_rank_where(is_end, sign) for sign in (1, -1) for is_end in (is_high, is_low)),
        power,
        table[:, witness.SQUARES],
    )
    # Of the two copies that lie furthest apart: the first rank of one, and the last of the other.
    one = -negated_first_high.maximum(negated_first_low)
    other = last_low.where(negated_first_high > negated_first_low, last_high)
    apart = high + negated_low > RELATIVE * squares.sqrt() + 1e-12

    found = []
    for key, place in places.items():
        column = next(iter(apart[place].nonzero().flatten().tolist()), None)
        ranks = [] if column is None else [one[place, column], other[place, column]]
        norm = witness.norm_from(power[place].item(), order) if first[place] > -math.inf else None
        seen_from = int(-nonfinite[place]) if nonfinite[place] > -math.inf else None
        found.append(Copies(names[key], norm, seen_from, sorted(map(int, ranks))))
    return found


def _keys(layouts: Iterable[Layout], stage: int) -> list[Key]:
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


def untied(gradients: Gradients, table: Tensor) -> Iterator[tuple[str, Axis]]:
    """Tied parameters that lack an equal on some stage of their group."""
    route = gradients.plan.route
    stages = route.scope.stages
    if stages is None or not route.scope.pipelined:
        return
    pairs = zip(gradients.plan.pieces, table.nan_to_num(0, 0, 0).tolist(), strict=True)
    tied = [(piece, tuple(row)) for piece, row in pairs if piece.gradient_layout.tied]
    # Over pp_mesh, which every stage joins, rather than over groups that only some have.
    mine = [(stages.position, row) for _, row in tied]
    held = exchange.union(mine, route.hops(gradients.device, (stages,)))
    ranks = sorted(stages.ranks)
    for piece, row in tied:
        equal = {ranks[stage] for stage, other in held if _are_equal(row, other)}
        for axis in piece.gradient_layout.tied:
            if not axis.ranks <= equal:
                yield piece.name, axis


def _are_equal(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    """Two stages may shard one weight differently, and then only sums over it can be compared."""

    def sums(row: tuple[float, ...]) -> list[float]:  # none moves by more than the distance
        roots = [math.sqrt(row[column]) for column in (witness.SQUARES, witness.POSITIVE_SQUARES)]
        root = math.sqrt(row[witness.COUNT]) or 1
        return [*roots, row[witness.SUM] / root, row[witness.ABSOLUTE_SUM] / root]

    pairs = list(zip(sums(one), sums(other), strict=True))
    if one[witness.CUT] == other[witness.CUT]:
        pairs += zip(one[witness.PROJECTIONS], other[witness.PROJECTIONS], strict=True)
    tolerance = RELATIVE * math.sqrt(one[witness.SQUARES]) + 1e-12
    return all(abs(a - b) <= tolerance for a, b in pairs)
