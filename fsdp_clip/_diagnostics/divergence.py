"""Tell from the losses that a run has diverged, and which step was its last good one.

Note [High losses]
  Real losses have single spikes of many deviations, so the watch counts high steps and ignores
  their size. A loss that falls fast spreads widely about its median, so the noise is taken from the
  differences between neighbours. A sudden rise is judged by the steps just before it. Those follow
  a slow rise, which is therefore judged by the best level that the run has had of late.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, pairwise
from statistics import median
from typing import NamedTuple

_RECENT = 20  # steps, of which half must be high for a sudden rise
_BLOCK = 50  # steps to a level, of which half must be high for a slow rise
_MEMORY = 2000  # steps
_QUIET = 200  # steps without a rise, after which a run has settled at a higher loss
_STRAYS = 2  # a run that has recovered may have this many high ones among its recent steps
_LASTING = 3  # high steps in a row
_LEAST_NOISE = 0.02  # as a share of the median
_DEVIATIONS = 3


class Level(NamedTuple):
    """What is usual for some losses."""

    median: float
    noise: float  # their standard deviation, if they were normally distributed

    @classmethod
    def of(cls, losses: Iterable[float]) -> Level:
        """Too few losses give an infinite level, by which only a non-finite loss is high."""
        finite = list(filter(math.isfinite, losses))
        if len(finite) < _RECENT:
            return cls(math.inf, 0.0)
        middle = median(finite)
        noise = 1.05 * median(abs(second - first) for first, second in pairwise(finite))
        return cls(middle, max(noise, _LEAST_NOISE * abs(middle)))

    @property
    def limit(self) -> float:
        return self.median + _DEVIATIONS * self.noise

    def is_above(self, other: Level) -> bool:
        return self.median > other.median + other.noise

    def are_high(self, losses: Iterable[float]) -> list[bool]:
        limit = self.limit
        return [loss > limit or not math.isfinite(loss) for loss in losses]


class _Block(NamedTuple):
    level: Level
    end: int  # the count of steps at its end


_NO_BLOCK = _Block(Level.of(()), 0)


class Record(NamedTuple):
    """One step, as this rank remembers it."""

    number: int
    loss: float  # the mean over the ranks
    own_loss: float | None
    own_norm: float  # 0 unless `blame` has measured it


class Divergence(NamedTuple):
    last_good_step: int
    usual: Level  # from before the rise
    before: list[Record]  # the steps up to the last good one
    lasting: list[Record]  # the first high steps in a row. A stray spike may have come earlier.
    damaging: Record | None  # the step before those
    reported_at: int  # the count of steps then


class LossHistory:
    """The recent losses, which are the same on every rank. It is no part of the stored state.

    Attributes:
        episode: The divergence that was last reported, until the run recovers or settles.
        limit: A loss above this is high.
    """

    def __init__(self) -> None:
        self._restart(())

    def _restart(self, records: Iterable[Record]) -> None:
        self._records = deque(records, maxlen=_MEMORY + _BLOCK)
        self._blocks: deque[_Block] = deque(maxlen=_MEMORY // _BLOCK)
        self._count = len(self._records)  # of the steps so far
        self._last_rise = 0  # the count at which a rise was last seen
        self.episode: Divergence | None = None
        self.limit = math.inf

    def add(self, records: Sequence[Record]) -> Divergence | None:
        """Take the latest steps. Returns a divergence if they begin an episode."""
        self._records.extend(records)
        self._count += len(records)
        losses = [record.loss for record in self._last(_BLOCK + _RECENT)]
        recent, block = losses[-_RECENT:], losses[-_BLOCK:]
        if self.episode and sum(self.episode.usual.are_high(recent)) <= _STRAYS:  # it has recovered
            self._restart(self._last(_RECENT))
            return None
        if self._count - self._last_rise > _QUIET:
            self.episode = None

        before = Level.of(losses[:-_RECENT])
        best = min(self._blocks_up_to(_BLOCK), default=_NO_BLOCK)
        is_sudden = sum(before.are_high(recent)) >= _RECENT / 2
        is_slow = sum(best.level.are_high(block)) >= _BLOCK / 2
        found = None
        if is_sudden and (not self.episode or self._has_settled(self.episode, before)):
            has_climbed = not self.episode and before.is_above(best.level)
            found = self._after_a_climb(best) if has_climbed else self._after_a_jump(before)
        elif is_slow and not self.episode:
            found = self._after_a_climb(best)
        if is_sudden or is_slow:
            self._last_rise = self._count
        if self._count >= (self._blocks[-1].end if self._blocks else 0) + _BLOCK:
            self._blocks.append(_Block(Level.of(block), self._count))
        self.episode = found or self.episode
        self.limit = (self.episode.usual if self.episode else before).limit
        return found

    def _blocks_up_to(self, steps_ago: int) -> list[_Block]:
        return [block for block in self._blocks if block.end <= self._count - steps_ago]

    def _has_settled(self, episode: Divergence, now: Level) -> bool:
        """Whether the loss has long stayed at its higher level, as after a change of the data."""
        earlier = self._blocks_up_to(_QUIET)
        if not earlier or earlier[-1].end < episode.reported_at or now.median == math.inf:
            return False
        return not now.is_above(earlier[-1].level)

    def _last(self, count: int) -> list[Record]:
        return list(islice(reversed(self._records), count))[::-1]

    def _after_a_jump(self, usual: Level) -> Divergence:
        losses = [record.loss for record in self._last(_BLOCK + _RECENT)]
        recent = losses[-_RECENT:]
        length = len(recent) - usual.are_high(recent).index(True)
        return self._divergence(length + _length_of_rise(losses[:-length], usual), usual)

    def _after_a_climb(self, best: _Block) -> Divergence:
        losses = [record.loss for record in self._last(self._count - best.end)]
        return self._divergence(max(_length_of_rise(losses, best.level), _BLOCK), best.level)

    def _divergence(self, length: int, usual: Level) -> Divergence:
        """The loss has been higher for the last `length` steps."""
        records = self._last(_BLOCK + length)
        start = max(len(records) - length, 0)
        # The step before the rise has made the update that did the damage.
        good = records[: max(start - 1, 0)]
        last_good = good[-1].number if good else max(records[start].number - 2, 0)
        high = usual.are_high(record.loss for record in records)
        starts = (at for at in range(start, len(records)) if all(high[at : at + _LASTING]))
        first = next(starts, start)
        damaging = records[first - 1] if first else None
        lasting = records[first : first + _LASTING]
        return Divergence(last_good, usual, good, lasting, damaging, self._count)


_SLACK, _EVIDENCE = 0.5, 6  # in units of the noise


def _length_of_rise(losses: Sequence[float], usual: Level) -> int:
    """For how many of the last steps the loss has been above its level, by a CUSUM test."""
    if not 0 < usual.noise < math.inf:
        return 0
    excesses = ((loss - usual.median) / usual.noise for loss in reversed(losses))
    # No single step may decide. A NaN counts as high.
    capped = (max(-_DEVIATIONS, min(_DEVIATIONS, excess)) for excess in excesses)
    sums = list(accumulate((excess - _SLACK for excess in capped), initial=0.0))
    if max(sums) < _EVIDENCE:
        return 0
    # A steady rise has spent its first part within the slack.
    return min(round(sums.index(max(sums)) * _DEVIATIONS / (_DEVIATIONS - _SLACK)), len(losses))
