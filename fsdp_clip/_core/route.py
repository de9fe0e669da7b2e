"""A route is the all-reduces of one call, and the weight of each layout in them.

The weights make every element of the unsharded gradient count once in the sum over the ranks: a
shard that R of the reducing ranks hold has the weight 1/R.

Every rank comes to the same route on its own, from groups that already exist. It follows from the
layouts and the arguments, never from which gradients exist.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .collectives import Peers, device_for, own_device
from .devices import CPU
from .internals import registered_groups
from .layout import Axis, Layout, Scope, world_axis


class Share(NamedTuple):
    """The row of the buffer that one layout adds to, and its weight there."""

    row: int
    fraction: float


class Route(NamedTuple):
    """The groups to reduce over, in this order: `by_row`, `common`, and `between_stages`.

    The buffer has one row, and `by_row` is empty, unless the layouts lack a common group.
    """

    scope: Scope
    shares: dict[Layout, Share]
    rows: int
    by_row: dict[Axis, list[int]]  # groups that reduce only these rows
    common: Chain  # groups that reduce the sum of all rows
    between_stages: Axis | None
    replicas: Chain  # the other groups of this stage, over which the norm need not be reduced
    everyone: Chain  # groups over which, in turn, a value reaches all known to hold the model
    reached: int  # how many ranks of this world that is, at least
    sharded: bool
    device_type: str | None  # on which this stage communicates, if its layouts tell
    device_index: int | None

    @property
    def is_local(self) -> bool:
        """Whether the norm needs no communication."""
        return not (self.by_row or self.common or self.between_stages)

    def device_for(self, axis: Axis, home: torch.device) -> torch.device:
        """The device on which `axis` carries a tensor from `home`. All its ranks choose alike."""
        scope = self.scope
        spans_stages = scope.pipelined and axis in (scope.stages, scope.whole)
        known = scope.device_type if spans_stages else self.device_type or scope.device_type
        home = CPU if home.type == "meta" else home
        return device_for(axis, home, known, self.device_index)

    def default_device(self) -> torch.device:
        """The device of a rank that has no tensor to tell it by."""
        axis = next(iter(self.everyone), None)
        if device_type := self.scope.device_type or self.device_type:
            return own_device(axis, device_type, self.device_index)
        return self.device_for(axis, CPU) if axis else CPU

    def peers(self, home: torch.device, axes: Iterable[Axis]) -> Peers:
        """The ranks along `axes`, for a rank whose gradients lie on `home`."""
        return Peers([(axis, self.device_for(axis, home)) for axis in axes])

    def all_peers(self, home: torch.device, axes: Chain) -> Peers:
        """The same across stages. One that has fewer groups than the rest needs a second round."""
        return self.peers(home, axes * (2 if self.between_stages else 1))


def route_for(layouts: Sequence[Layout], scope: Scope) -> Route:
    """Choose the route, or raise if these layouts do not fit `scope`. This does not communicate."""
    stages, whole = scope.stages, scope.whole
    depth = stages.size if stages else 1
    _check(layouts, stages, whole)
    ordered = _in_agreed_order(layouts)
    chains: list[Chain] = [(whole,)] if whole else _chains_for(ordered)
    shares = {}
    for each in layouts:
        row = 0 if whole else _row_of(each, chains)
        ranks = whole.size // depth if whole else math.prod(axis.size for axis in chains[row])
        ties = math.prod(axis.size for axis in each.tied) if stages else 1
        shares[each] = Share(row, each.shards / ranks / ties)

    common: Chain = ()
    by_row: dict[Axis, list[int]] = {}
    if len(chains) == 1:
        (common,) = chains
    else:
        for row, chain in enumerate(chains):
            for axis in chain:
                by_row.setdefault(axis, []).append(row)
    for axis in (*by_row, *common):
        _ = axis.group  # raises now, and not between two collectives

    # Twice around the stage if its groups do not form one mesh, so that its ranks end up alike.
    stage = () if whole else _named_axes(ordered, common) * min(len(chains), 2)
    everyone = (whole,) if whole else (*stage, *filter(None, [stages]))
    device_types = sorted(filter(None, {each.device_type for each in layouts}))
    return Route(
        scope,
        shares,
        len(chains),
        by_row,
        common,
        between_stages=stages if depth > 1 and not whole else None,
        replicas=tuple(axis for axis in stage if axis not in common),
        everyone=everyone,
        reached=_count_reached(everyone),
        sharded=depth > 1 or any(each.split or each.partial for each in layouts),
        device_type=max(device_types, key=lambda kind: kind != "cpu", default=None),
        device_index=next((e.device_index for e in layouts if e.device_index is not None), None),
    )


def _count_reached(axes: Chain) -> int:
    """How many ranks `axes` reach at least. Those that meet only in this rank span a mesh."""
    spanning: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -axis.size):
        if not axis.foreign and all(len(axis.ranks & other.ranks) == 1 for other in spanning):
            spanning.append(axis)
    return math.prod(axis.size for axis in spanning)


def _named_axes(layouts: Sequence[Layout], common: Chain) -> Chain:
    """`common` and the axes of `layouts`, without those that lie within another."""
    named = list(common)
    axes = dict.fromkeys(axis for each in layouts for axis in each.axes if axis.size > 1)
    for axis in sorted(axes, key=lambda axis: -axis.size):
        if not any(_nests(axis, other) for other in named):
            named.append(axis)
    return tuple(named)


def _check(layouts: Sequence[Layout], stages: Axis | None, whole: Axis | None) -> None:
    depth = stages.size if stages else 1
    for each in layouts:
        if each.off_mesh and depth == 1 and (whole or any(other.split for other in layouts)):
            raise ValueError(
                "A DTensor's mesh does not include this rank, so the ranks would reduce "
                "different layouts. Pass pp_mesh if the meshes are pipeline stages; otherwise "
                "give each rank the slice of the mesh that includes it."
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
        divides = whole and whole.foreign and whole.size % (each.shards * depth) == 0
        if whole and not (divides or _covers(whole, axes)):
            raise ValueError(
                f"process_group ({whole}) does not hold whole copies of the model, which is split "
                f"over {' and '.join(map(str, axes))}. Pass the group of all ranks that hold it."
            )


def _in_agreed_order(layouts: Sequence[Layout]) -> list[Layout]:
    """Sort layouts alike on all ranks: most axes first, and then by the age of their groups."""
    if len(layouts) < 2:
        return list(layouts)
    age = {id(group): index for index, group in enumerate(registered_groups())}

    def key(each: Layout) -> tuple[int, int, list[int]]:
        ages = [age.get(id(axis.ref and axis.ref()), -1) for axis in each.axes]
        return -len(each.split), -each.shards, ages

    return sorted(layouts, key=key)


Chain = tuple[Axis, ...]  # groups to reduce over, one after another


def _chains_for(layouts: Sequence[Layout]) -> list[Chain]:
    """As few chains as possible, such that each layout has one that holds whole copies of it."""
    split = [each for each in layouts if each.split]
    if not split:
        return [()]
    candidates = _candidates(layouts)

    def one_group(wanted: Sequence[Layout]) -> Chain:
        fitting = (axis for axis in candidates if all(_covers(axis, each.split) for each in wanted))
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
    for axis in (*(axis for each in layouts for axis in each.related), world_axis()):
        if axis and any(
            (axis.ranks == each.mesh or axis.size == each.shards) and _covers(axis, each.split)
            for each in layouts
        ):
            named.append(axis)
    return sorted(named, key=lambda axis: (axis.size, axis not in trained))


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
    """Whether the ranks of `outer` hold whole copies of a tensor that is split over `axes`."""
    shards = math.prod(axis.size for axis in axes)
    return outer.size % shards == 0 and all(_nests(axis, outer) for axis in axes)


def _nests(inner: Axis, outer: Axis) -> bool:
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
