"""From all ranks' summaries: which ranks hold copies of each other, and what the true norm is.

A team is the ranks that the parameters' own groups join. Under DDP, each rank is a team by itself.
Beyond that, only the fingerprints tell replicas from pipeline stages.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from .summary import CompactAxis, Fingerprint, Part, PartGroup, RankSummary, norm_of

_T = TypeVar("_T")
Pair = tuple[int, int]  # of ranks

# How far apart copies may lie, relative to their norm. Kernels that add in a varying order move
# 16-bit gradients by up to a tenth of this, and a gradient that is truly 0 by all of its norm.
_WEIGHTS, _GRADIENTS, _NOISE = 1e-4, 1e-2, 1e-5


@dataclass(slots=True)
class _Held:
    rank: int
    part: Part
    kind: int = 0  # equal for copies


class Replicas:
    """Takes time in proportion to the number of ranks. The norms must be finite.

    Attributes:
        total: The norm of all that the ranks hold, in which copies count once.
        within: For each rank, the norm of what its parameters' groups lead to.
        is_short: Some group has ranks that have passed nothing on it.
    """

    def __init__(self, summaries: list[RankSummary], order: float) -> None:
        self._order = order
        self._sections = [
            (each.rank, section, [_Held(each.rank, part) for part in section.parts])
            for each in summaries
            for section in each.sections
        ]
        members: dict[CompactAxis, set[int]] = defaultdict(set)
        for rank, section, _ in self._sections:
            for axis in section.place.axes:
                members[axis].add(rank)
        self.is_short = any(len(ranks) < axis.size for axis, ranks in members.items())
        self.team_of = _teams([each.rank for each in summaries], members.values())
        self._by_weights = self._sort_parts()
        self.total, self.within = self._total(), self._within(summaries)

    def _sort_parts(self) -> list[list[_Held]]:
        """Give each part its kind. Returns the parts that have equal weights."""
        by_shard: dict[Hashable, list[_Held]] = defaultdict(list)
        for _, section, held in self._sections:
            by_shard[section.place.shard] += held
        squares = [each.part.gradient.squares for held in by_shard.values() for each in held]
        noise, by_weights, kind = _NOISE * math.sqrt(max(squares, default=0)), [], 0
        for held in by_shard.values():
            by_weights += _clusters(held, lambda each: each.part.weights, _WEIGHTS)
        for alike in by_weights:
            for copies in _clusters(alike, lambda each: each.part.gradient, _GRADIENTS, noise):
                kind += 1
                for each in copies:
                    each.kind = kind
        return by_weights

    def _total(self) -> float:
        """The norm in which copies count once, but equal parts of one rank, as zero biases, all."""
        by_kind: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for each in (each for alike in self._by_weights for each in alike):
            by_kind[each.kind][each.rank].append(each.part.norm)
        fullest = (max(by_rank.values(), key=len) for by_rank in by_kind.values())
        return norm_of((norm for norms in fullest for norm in norms), self._order)

    def _within(self, summaries: list[RankSummary]) -> dict[int, float]:
        """For each rank, the norm over its own team."""
        sizes = Counter(self.team_of.values())
        norms: dict[int, list[float]] = defaultdict(list)
        shares: dict[int, list[float]] = defaultdict(list)
        for rank, section, _ in self._sections:
            team, place = self.team_of[rank], section.place
            if place.split:
                size = max(sizes[team], math.prod(axis.size for axis in place.axes))
                norms[team].append(norm_of((part.norm for part in section.parts), self._order))
                shares[team].append(math.prod(axis.size for axis, _ in place.split) / size)
        sharded = {team: [norm_of(norms[team], self._order, shares[team])] for team in norms}
        within = {}
        for each in summaries:
            own = [part.norm for s in each.sections if not s.place.split for part in s.parts]
            within[each.rank] = norm_of(own + sharded.get(self.team_of[each.rank], []), self._order)
        return within

    def unsynced(self) -> Pair | None:
        """Two ranks that hold equal weights, in teams that do too, but have different gradients."""
        prints: dict[int, list[Fingerprint]] = defaultdict(list)
        for rank, section, _ in self._sections:
            prints[self.team_of[rank]] += [part.weights for part in section.parts]
        wholes = {team: Fingerprint.of_all(own) for team, own in prints.items() if own}
        alike = _clusters(list(wholes), wholes.__getitem__, _WEIGHTS)
        family_of = {team: family for family, teams in enumerate(alike) for team in teams}

        comparable: dict[Hashable, list[tuple[Fingerprint, list[_Held]]]] = defaultdict(list)
        for rank, section, held in self._sections:
            if held:
                copied = tuple((axis.stride, axis.size) for axis in section.place.copied)
                key = family_of[self.team_of[rank]], section.place.shard, copied
                comparable[key].append((Fingerprint.of_all(p.weights for p in section.parts), held))
        return _first_differing(
            [each for _, held in replicas for each in held]
            for sections in comparable.values()
            for replicas in _clusters(sections, lambda pair: pair[0], _WEIGHTS)
        )

    def partly_unsynced(self) -> Pair | None:
        """Ranks that have some weights in common, with different gradients."""
        return _first_differing(alike for alike in self._by_weights if alike[0].part.is_distinctive)

    def differing_replicas(self) -> Pair | None:
        """Ranks that the parameters call replicas, and that hold other weights or gradients."""
        by_axis: dict[Hashable, list[_Held]] = defaultdict(list)
        for _, section, held in self._sections:
            for axis in section.place.copied:
                by_axis[axis] += held
        return _first_differing(by_axis.values())

    def differing_lists(self) -> Pair | None:
        """Ranks that share a mesh, but have not passed the same gradients on it."""
        seen: dict[Hashable, tuple[int, PartGroup]] = {}
        for rank, section, _ in self._sections:
            shape = tuple((axis.stride, axis.size) for axis in section.place.axes)
            for axis, _ in section.place.split:
                first, other = seen.setdefault(
                    (axis, shape, len(section.place.split)), (rank, section)
                )
                if other.listing != section.listing:
                    return first, rank
        return None


def _first_differing(groups: Iterable[list[_Held]]) -> Pair | None:
    """Two ranks that hold other kinds of parts within one of the groups."""
    for group in groups:
        kinds: dict[int, list[int]] = defaultdict(list)
        for each in group:
            kinds[each.rank].append(each.kind)
        first = min(kinds, default=0)
        for rank in sorted(kinds):
            if sorted(kinds[rank]) != sorted(kinds[first]):
                return first, rank
    return None


def _teams(ranks: list[int], groups: Iterable[set[int]]) -> dict[int, int]:
    """For each rank, one rank that stands for all those that the groups join it with."""
    leader = {rank: rank for rank in ranks}

    def root(rank: int) -> int:
        while leader[rank] != rank:
            leader[rank] = leader[leader[rank]]
            rank = leader[rank]
        return rank

    for first, *others in groups:
        for rank in others:
            leader[root(rank)] = root(first)
    return {rank: root(rank) for rank in ranks}


def _clusters(
    items: list[_T], print_of: Callable[[_T], Fingerprint], tolerance: float, noise: float = 0.0
) -> list[list[_T]]:
    """The items whose fingerprints are equal. Sorting spares comparing each with every other."""
    clusters: list[list[_T]] = []
    leaders: list[tuple[float, ...]] = []
    for item in sorted(items, key=print_of):
        own = print_of(item)
        reach = tolerance * math.sqrt(own.squares) + noise
        index = next(_near(own.projections, leaders, reach), None)
        if index is None:
            clusters.append([item])
            leaders.append(own.projections)
        else:
            clusters[index].append(item)
    return clusters


def _near(own: tuple[float, ...], earlier: list[tuple[float, ...]], reach: float) -> Iterator[int]:
    for index in reversed(range(len(earlier))):
        if own[0] - earlier[index][0] > reach:
            return
        if math.dist(own, earlier[index]) <= reach:
            yield index
