"""Find the ranks whose norms are off in more steps than chance would explain.

Note [Counting]
  A test on the size of the deviations raises false alarms, as gradient norms have heavy tails and
  one spike can outweigh a block. A count is blind to size. And as the chance of a step that is off
  is taken from all the peers in the same block, noisy data raises the bar by itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor

from .._base.devices import CPU, move
from .peers import RankNorms

BLOCK = 20  # steps
_FACTOR = 1.5  # a norm is off if it is this far from the median
_FEWEST_PEERS, _LEAST_COUNT, _CHANCE = 3, 10, 1e-5
_SIDES = "above 1.5 times its peers' median", "below two thirds of its peers' median"


class Tally:
    def __init__(self) -> None:
        self._counts: Tensor | None = None  # by rank: the steps above, those below, and all
        self._were_off: set[int] = set()

    def add(self, ranks: RankNorms, is_finite: Tensor) -> None:
        """Count one step, without a host sync."""
        medians, peers_are_finite = ranks.medians()
        norms = ranks.norms.to(medians.dtype)
        # Products round alike on all devices, and every rank must come to the same counts.
        above, below = norms > medians * _FACTOR, norms * _FACTOR < medians
        counted = peers_are_finite & is_finite
        step = (torch.stack([above, below, counted]) & counted).long()
        self._counts = step if self._counts is None else move(self._counts, step.device) + step

    def close_block(self, peers: Tensor) -> dict[int, str]:
        """The ranks that are newly off, each with a sentence. This is the block's host sync."""
        assert self._counts is not None
        table, self._counts = torch.cat([self._counts, peers[None]]), None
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
        if len(ranks) < _FEWEST_PEERS:
            continue
        of_peers = itemgetter(*ranks)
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


def _least_unlikely_count(steps: int, share: float, peers: int) -> int:
    """The least that any of the peers would hardly reach, if each step is off by chance."""
    tail = 0.0
    for count in range(steps, _LEAST_COUNT - 1, -1):
        tail += math.comb(steps, count) * share**count * (1 - share) ** (steps - count)
        if peers * tail >= _CHANCE:
            return count + 1
    return _LEAST_COUNT
