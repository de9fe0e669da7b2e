"""Choose the all-reduces and the weights. See Note [Vocabulary] in _layout.py.

Every rank comes to the same choice on its own, from groups that already exist.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from . import _memo, _private
from ._layout import Axis, Layout, axis_of

Chain = tuple[Axis, ...]  # groups to reduce over, one after another


class Route(NamedTuple):
    """Layouts add into rows. `row_legs` reduce chosen rows, then `legs` reduce the rows' sum.

    There is one row and no row leg unless the layouts lack a common group.
    """

    shares: dict[Layout, tuple[int, float]]  # row and weight
    rows: int
    row_legs: dict[Axis, list[int]]
    legs: tuple[Axis, ...]
    spans_stages: bool  # the last leg meets ranks whose parameters are unlike ours
    sharded: bool


@_memo.by_value
def choose_route(layouts: tuple[Layout, ...], stages: Axis | None, whole: Axis | None) -> Route:
    """`stages` is the caller's `pp_mesh`, and `whole` their `process_group`."""
    depth = stages.size if stages else 1
    _check(layouts, stages, whole)
    if whole:
        chains: list[Chain] = [(whole,)]
        rows = dict.fromkeys(layouts, 0)
        copies = [whole.size // depth]
    else:
        chains = _chains(_in_agreed_order(layouts))
        rows = {each: _row_of(each, chains) for each in layouts}
        copies = [math.prod(axis.size for axis in chain) for chain in chains]

    shares = {}
    for each, row in rows.items():
        ties = math.prod(axis.size for axis in each.tied) if stages else 1
        shares[each] = row, each.shards / copies[row] / ties
    legs = chains[0] if len(chains) == 1 else ()
    row_legs: dict[Axis, list[int]] = {}
    for row, chain in enumerate(chains if len(chains) > 1 else ()):
        for axis in chain:
            row_legs.setdefault(axis, []).append(row)
    if stages and depth > 1 and not whole:
        legs = (*legs, stages)
    for axis in (*row_legs, *legs):
        _ = axis.group  # raises now, and not between two collectives
    sharded = depth > 1 or any(each.split or each.partial for each in layouts)
    return Route(shares, len(chains), row_legs, legs, depth > 1, sharded)


def named_axes(layouts: Sequence[Layout]) -> list[Axis]:
    """Groups that between them reach every rank known to hold this stage, replicas included."""
    axes: dict[frozenset[int], Axis] = {}
    for each in _in_agreed_order(layouts):
        for axis in (*each.split, *(axis for axis, _ in each.partial), *each.copied):
            axes.setdefault(axis.ranks, axis)
    return list(axes.values())


def _check(layouts: Sequence[Layout], stages: Axis | None, whole: Axis | None) -> None:
    depth = stages.size if stages else 1
    for each in layouts:
        if each.elsewhere and depth == 1 and (whole or any(other.split for other in layouts)):
            raise ValueError(
                "A DTensor's mesh does not include this rank, so the ranks would reduce unlike "
                "layouts. Pass pp_mesh if the meshes are pipeline stages; otherwise give each "
                "rank the slice of the mesh that includes it."
            )
        for axis in each.split:
            if stages and len(axis.ranks & stages.ranks) > 1:
                raise ValueError(
                    f"A parameter is sharded over {axis}, which overlap pp_mesh ({stages}). "
                    "pp_mesh must hold one rank of each pipeline stage."
                )
        for axis in each.tied:
            if stages and not axis.ranks <= stages.ranks:
                raise ValueError(
                    f"A parameter is tied across {axis}, which are not all in pp_mesh ({stages}). "
                    "Give mark_tied a group with one rank of each stage that holds the parameter."
                )
    for each in layouts or [Layout()]:
        axes = (*each.split, *([stages] if stages else []))
        if whole and not _covers(whole, axes):
            raise ValueError(
                f"process_group ({whole}) does not hold whole copies of the model, which is split "
                f"over {' and '.join(map(str, axes))}. Pass the group of all ranks that hold it."
            )


def _in_agreed_order(layouts: Sequence[Layout]) -> list[Layout]:
    """Most axes first. Ties go by the age of the groups, the one order that ranks share."""
    if len(layouts) < 2:
        return list(layouts)
    age = {id(group): index for index, group in enumerate(_private.live_groups())}

    def key(each: Layout) -> tuple[int, int, list[int]]:
        axes = (*each.split, *each.copied)
        ages = [age.get(id(axis.ref and axis.ref()), -1) for axis in axes]
        return -len(each.split), -each.shards, ages

    return sorted(layouts, key=key)


def _chains(layouts: Sequence[Layout]) -> list[Chain]:
    """Few chains, such that one of them holds whole copies of each layout."""
    split = [each for each in layouts if each.split]
    if not split:
        return [()]
    candidates = _candidates(layouts)

    def one_group(wanted: Sequence[Layout]) -> Chain:
        covers = (axis for axis in candidates if all(_covers(axis, each.split) for each in wanted))
        return next(((axis,) for axis in covers), ())

    if common := one_group(split):
        return [common]
    chains = list(dict.fromkeys(one_group([each]) or each.split for each in split))
    for chain in chains[::-1]:
        others = [other for other in chains if other != chain]
        if all(any(_chain_covers(other, each) for other in others) for each in split):
            chains = others
    return chains


def _candidates(layouts: Sequence[Layout]) -> list[Axis]:
    """The existing groups whose ranks all hold this stage of this model, smallest first."""
    assert dist.group.WORLD is not None
    named = [axis for each in layouts for axis in (*each.split, *each.copied) if axis.ref]
    # Any other group may span two jobs or two stages. It is safe only as exactly one layout's
    # mesh, or exactly one copy of one layout.
    for axis in (*(axis for each in layouts for axis in each.related), axis_of(dist.group.WORLD)):
        if any(
            (axis.ranks == each.mesh or axis.size == each.shards) and _covers(axis, each.split)
            for each in layouts
        ):
            named.append(axis)
    return sorted(named, key=lambda axis: axis.size)


def _row_of(layout: Layout, chains: Sequence[Chain]) -> int:
    return next(row for row, chain in enumerate(chains) if _chain_covers(chain, layout))


def _chain_covers(chain: Chain, layout: Layout) -> bool:
    left = list(layout.split)
    for outer in chain:
        inside = [axis for axis in left if axis.ranks <= outer.ranks]
        if _covers(outer, inside):
            left = [axis for axis in left if axis not in inside]
    return not left


def _covers(outer: Axis, axes: Sequence[Axis]) -> bool:
    shards = math.prod(axis.size for axis in axes)
    return outer.size % shards == 0 and all(_nests(axis, outer) for axis in axes)


def _nests(inner: Axis, outer: Axis) -> bool:
    """Whether `inner` lies within `outer`, on this rank and on its peers alike.

    On 12 ranks, [0, 2] lies within [0..5] but its sibling [4, 6] does not. If rank 0 went by
    its own axis alone, it would wait in a group that rank 4 never joins.
    """
    if not inner.ranks <= outer.ranks:
        return False
    small, large = _period(inner), _period(outer)
    return not (small and large) or large % small == 0


def _period(axis: Axis) -> int | None:
    """After how many ranks the pattern repeats, if `axis` is a line of a regular mesh."""
    first, last = min(axis.ranks), max(axis.ranks)
    stride = (last - first) // (axis.size - 1) if axis.size > 1 else 1
    period = stride * axis.size
    aligned = first % period < stride and dist.get_world_size() % period == 0
    regular = aligned and axis.ranks == frozenset(range(first, last + 1, stride))
    return period if regular else None
