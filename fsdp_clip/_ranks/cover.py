"""Find the fewest existing groups that hold whole copies of some layouts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch.distributed as dist

from .axis import Axis, world
from .layout import Layout

Chain = tuple[Axis, ...]  # groups to reduce over, one after another


def chains_for(layouts: Sequence[Layout]) -> list[Chain]:
    """Few chains, such that one of them holds whole copies of each layout."""
    split = [each for each in layouts if each.split]
    if not split:
        return [()]
    candidates = _candidates(layouts)

    def one_group(wanted: Sequence[Layout]) -> Chain:
        fitting = (axis for axis in candidates if all(covers(axis, each.split) for each in wanted))
        return next(((axis,) for axis in fitting), ())

    if common := one_group(split):
        return [common]
    chains = list(dict.fromkeys(one_group([each]) or each.split for each in split))
    for chain in chains[::-1]:
        others = [other for other in chains if other != chain]
        if all(any(_chain_covers(other, each) for other in others) for each in split):
            chains = others
    return chains


def _candidates(layouts: Sequence[Layout]) -> list[Axis]:
    """The existing groups whose ranks all hold this stage of this model, smallest first.

    Among equals, those that training itself communicates over come first. nccl sets a group up
    on first use, which takes memory, and a clip comes when memory is at its peak.
    """
    named = [axis for each in layouts for axis in (*each.split, *each.copied) if axis.ref]
    trained = {axis for each in layouts for axis in each.axes if axis not in each.marked}
    # Any other group may span two jobs or two stages. It is safe only as exactly one layout's
    # mesh, or exactly one copy of one layout.
    for axis in (*(axis for each in layouts for axis in each.related), world()):
        if axis and any(
            (axis.ranks == each.mesh or axis.size == each.shards) and covers(axis, each.split)
            for each in layouts
        ):
            named.append(axis)
    return sorted(named, key=lambda axis: (axis.size, axis not in trained))


def row_of(layout: Layout, chains: Sequence[Chain]) -> int:
    return next(row for row, chain in enumerate(chains) if _chain_covers(chain, layout))


def _chain_covers(chain: Chain, layout: Layout) -> bool:
    left = list(layout.split)
    for outer in chain:
        inside = [axis for axis in left if axis.ranks <= outer.ranks]
        if covers(outer, inside):
            left = [axis for axis in left if axis not in inside]
    return not left


def covers(outer: Axis, axes: Sequence[Axis]) -> bool:
    shards = math.prod(axis.size for axis in axes)
    return outer.size % shards == 0 and all(nests(axis, outer) for axis in axes)


def nests(inner: Axis, outer: Axis) -> bool:
    """Whether `inner` lies within `outer`, on this rank and on its peers alike.

    On 12 ranks, [0, 2] lies within [0..5] but its sibling [4, 6] does not. If rank 0 went by
    its own axis alone, it would wait in a group that rank 4 never joins.
    """
    if not inner.ranks <= outer.ranks:
        return False
    if inner.foreign:
        return True
    small, large = (_period(axis.ranks, dist.get_world_size()) for axis in (inner, outer))
    return not (small and large) or large % small == 0


@functools.lru_cache(maxsize=64)  # it takes time in proportion to the ranks
def _period(ranks: frozenset[int], world: int) -> int | None:
    """After how many ranks the pattern repeats, if `ranks` are a line of a regular mesh."""
    first, last = min(ranks), max(ranks)
    stride = (last - first) // (len(ranks) - 1) if len(ranks) > 1 else 1
    period = stride * len(ranks)
    aligned = first % period < stride and world % period == 0
    regular = aligned and ranks == frozenset(range(first, last + 1, stride))
    return period if regular else None
