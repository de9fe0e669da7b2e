"""`watch_ranks`: look for a rank that is off step after step, and for replicas that drift.

A rank's peers here are the ranks with which it averages its gradients.

Note [Counting]
  A test on the size of the deviations raises false alarms, as gradient norms have heavy tails and
  one spike can outweigh a block of steps. A count is blind to size. And as the chance of a step
  that is off is taken from all the peers in the same block, noisy data raises the bar by itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.devices import CPU, move, widest
from .._core.gradients import Gradients, named_pieces
from .._core.peers import AFTER_JOIN, peers_of, units_under_join
from .._core.slots import RANK_ENTRY
from .._core.warn import warn_once
from .copies import WeightKey, drifted_weights

_STEPS_TO_A_COMPARISON = 100


class Alarm(NamedTuple):
    """A fault that the watch has found. It is the same on every rank."""

    reason: str
    suspects: dict[int, str]  # each with a sentence
    drifted: list[str]


class Watch:
    """Counts the steps, and raises the alarms. It is no part of the stored state."""

    def __init__(self) -> None:
        self._steps = 0
        self._counts = OutlierCounts()
        self._drifted: set[WeightKey] = set()

    def after_step(
        self, gradients: Gradients, ranks: RankNorms, is_finite: bool | Tensor
    ) -> list[Alarm]:
        """The alarms of this step. Every rank must call this, before the optimizer's step."""
        if units_under_join(gradients.model):  # the ranks' step counts would part for good
            warn_once(
                f"watch_ranks cannot compare ranks under DDP's Join. {AFTER_JOIN}",
                never_raise=True,
            )
            return []
        self._steps += 1
        self._counts.add(ranks, is_finite)
        alarms = []
        if self._steps % _BLOCK_STEPS == 0 and (off := self._counts.close_block(ranks.peers)):
            alarms.append(Alarm("rank", off, drifted=[]))
        if self._steps % _STEPS_TO_A_COMPARISON == 0 and (alarm := self._compare(gradients)):
            alarms.append(alarm)
        return alarms

    def _compare(self, step: Gradients) -> Alarm | None:
        pieces = named_pieces(step.model.selection, step.plan.route.scope)
        drifts = drifted_weights(pieces, peers_of(step), self._drifted)
        if not drifts:
            return None
        self._drifted.update(drift.weight for drift in drifts)
        names = list(dict.fromkeys(drift.name for drift in drifts))
        # Those of one bucket share their suspects, and there may be thousands of both.
        ranks = frozenset().union(*{drift.suspects for drift in drifts})
        suspects = dict.fromkeys(ranks, "No majority of the copies agrees with its own.")
        return Alarm("drift", suspects, names)


_SPAN = 2**31  # above the bits of any float32 without a sign


class RankNorms(NamedTuple):
    """Every rank's own norm, by global rank, and 0 for ranks outside the model.

    The methods make no host sync, and use the same operators for any number of ranks. For
    `medians`, the tensors may have a row for each of several steps.
    """

    norms: Tensor  # float32, as `blame` measures them
    peers: Tensor  # a number that exactly a rank's peers share

    @classmethod
    def of(cls, entries: Tensor) -> RankNorms:
        norms, firsts, seconds = entries[:, :RANK_ENTRY].unbind(1)
        peers = torch.constant_pad_nd(seconds, (1, 0)).take(firsts.long()).long()
        return cls(norms.to(torch.float32, copy=True), peers)

    def medians(self) -> tuple[Tensor, Tensor]:
        """For each rank, the median of its peers with itself, and whether all those are finite."""
        ordered, first, last = self._sorted()
        twice_middle = first + last
        low, high = (ordered.gather(-1, (twice_middle + up) // 2) for up in (0, 1))
        return (low + high) / 2, ordered.gather(-1, last) < math.inf

    def outlier(self) -> Tensor:
        """The rank whose norm is largest beside the median of its other peers, and that ratio."""
        norms, (ordered, first, last) = self.norms, self._sorted()

        def of_others(place: Tensor) -> Tensor:
            past_own = place + (ordered[place] >= norms)
            return ordered[past_own.clamp(first, last)]

        twice_middle = (first + last - 1).maximum(2 * first)
        medians = (of_others(twice_middle // 2) + of_others((twice_middle + 1) // 2)) / 2
        is_finite = norms.isfinite()
        ratios = torch.where(norms == medians, 1, norms / medians).where(is_finite, norms)
        standing = ratios.nan_to_num().where(is_finite, math.inf).where(self.peers > 0, -1)
        rank = standing.argmax(0, keepdim=True)
        return torch.cat([rank.to(ratios.dtype), ratios[rank]])

    def _sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        """The norms by peers and then by size, and each rank's first and last peer among them."""
        norms = self.norms.nan_to_num(math.inf, math.inf)
        # As integers, floats without a sign keep their order. So one sort does for both keys.
        starts = self.peers * _SPAN
        keys, ranks = (starts + norms.view(torch.int32)).sort()
        first, stop = torch.searchsorted(keys, starts), torch.searchsorted(keys, starts + _SPAN)
        return norms.gather(-1, ranks).to(widest(norms.device)), first, stop - 1


_BLOCK_STEPS = 20  # steps
_FACTOR = 1.5  # a norm is off if it is this far from the median
_LEAST_COUNT, _CHANCE = 10, 1e-5
_SIDES = "above 1.5 times its peers' median", "below two thirds of its peers' median"


class OutlierCounts:
    """Counts in how many steps of a block each rank's norm is off. See Note [Counting]."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []  # norms, peers, whether finite
        self._were_off: set[int] = set()

    def add(self, ranks: RankNorms, is_finite: bool | Tensor) -> None:
        """Keep one step, without a host sync. Counting a whole block takes no more operators."""
        norms = ranks.norms.clone()  # the caller gets them too
        self._steps.append((norms, ranks.peers, torch.as_tensor(is_finite, device=norms.device)))

    def _counts(self, device: torch.device) -> Tensor:
        """By rank: the steps in which its norm was above, those below, and all that count."""
        columns = ([move(each, device) for each in c] for c in zip(*self._steps, strict=True))
        norms, peers, are_finite = map(torch.stack, columns)
        medians, peers_are_finite = RankNorms(norms, peers).medians()
        norms = norms.to(medians.dtype)
        # Products round alike on all devices, and every rank must come to the same counts.
        above, below = norms > medians * _FACTOR, norms * _FACTOR < medians
        counted = peers_are_finite & are_finite[:, None]
        return (torch.stack([above, below, counted]) & counted).sum(1)

    def close_block(self, peers: Tensor) -> dict[int, str]:
        """The ranks that are newly off, each with a sentence. This is the block's host sync."""
        table, self._steps = torch.cat([self._counts(peers.device), peers[None]]), []
        off = dict(_off_ranks(*move(table, CPU).tolist()))
        new = {rank: off[rank] for rank in off.keys() - self._were_off}
        self._were_off = set(off)
        return new


def _off_ranks(
    above: list[int], below: list[int], counted: list[int], peers: list[int]
) -> Iterator[tuple[int, str]]:
    if max(max(above), max(below)) < _LEAST_COUNT:  # as in most blocks
        return
    ranks_by_peers = defaultdict(list)
    for rank, number in enumerate(peers):
        ranks_by_peers[number].append(rank)
    ranks_by_peers.pop(0, None)  # those outside the model
    for ranks in ranks_by_peers.values():
        of_peers = itemgetter(*ranks)
        if len(ranks) == 2:
            yield from _off_pair(ranks, of_peers(below), counted[ranks[0]])
        if len(ranks) <= 2:
            continue
        for side, everyones in zip(_SIDES, (above, below), strict=True):
            counts = of_peers(everyones)
            if (most := max(counts)) < _LEAST_COUNT:
                continue
            steps = max(counted[ranks[0]], most)  # the first, unless the peers have changed
            least = _least_unlikely_count(steps, sum(counts) / (len(ranks) * steps), len(ranks))
            if most < least:
                continue
            for rank, count in zip(ranks, counts, strict=True):
                if count >= least:
                    yield rank, f"Its own gradient's norm was {side} in {count} of {steps} steps."


def _off_pair(ranks: list[int], below: tuple[int, int], steps: int) -> Iterator[tuple[int, str]]:
    """Nothing tells which of two is off. One is `below` if the other has over twice its norm.

    Between healthy ranks, a step with such a gap favours each as often as a coin would.
    """
    (count, low), (_, high) = sorted(zip(below, ranks, strict=True), reverse=True)
    if count >= _least_unlikely_count(sum(below), 0.5, len(ranks)):
        for rank, size, other in (high, "over twice", low), (low, "under half", high):
            gap = f"was {size} that of rank {other}, its only peer, in {count} of {steps} steps"
            yield rank, f"Its own gradient's norm {gap}."


def _least_unlikely_count(steps: int, share: float, peers: int) -> int:
    """The least count that chance would hardly give any peer, if `share` of all steps are off."""
    tail = 0.0
    for count in range(steps, _LEAST_COUNT - 1, -1):
        tail += math.comb(steps, count) * share**count * (1 - share) ** (steps - count)
        if peers * tail >= _CHANCE:
            return count + 1
    return _LEAST_COUNT
