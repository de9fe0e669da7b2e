"""Every rank's own norm beside those of its peers, on the device and without a host sync.

The operators here are the same for any number of ranks, and of sets of peers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.devices import widest
from .._ranks.axis import Axis
from .suspects import lowest_peers

WIDTH = 3  # numbers that each rank adds to the step's all-reduce
_SPAN = 2**31  # above the bits of any float32 without a sign


def entry_for(norm: float | Tensor, axes: tuple[Axis, ...]) -> tuple[float | Tensor, ...]:
    """This rank's numbers. Ranks count from 1 in them, as those outside the model leave zeros."""
    first, second = lowest_peers(axes)
    return norm, first + 1, second + 1


class RankNorms(NamedTuple):
    """Both are by global rank, and 0 outside the model."""

    norms: Tensor  # float32, as `blame` measures them
    peers: Tensor  # a number that exactly a rank's peers share

    @classmethod
    def of(cls, entries: Tensor) -> RankNorms:
        norms, firsts, seconds = entries.view(-1, WIDTH).unbind(1)
        peers = torch.nn.functional.pad(seconds.long(), (1, 0))[firsts.long()]
        return cls(norms.to(torch.float32, copy=True), peers)

    def medians(self) -> tuple[Tensor, Tensor]:
        """For each rank, the median of its peers with itself, and whether all those are finite."""
        ordered, first, last = self._sorted()
        twice_middle = first + last
        medians = (ordered[twice_middle // 2] + ordered[(twice_middle + 1) // 2]) / 2
        return medians, ordered[last] < math.inf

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
        first, stop = torch.searchsorted(keys, torch.stack([starts, starts + _SPAN]))
        return norms[ranks].to(widest(norms.device)), first, stop - 1
