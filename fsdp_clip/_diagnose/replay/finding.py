"""From this rank's trail to the place where its values stopped being finite.

Note [Masks]
  In a forward, -inf counts as finite, because masks are made of it. That is corrected only in
  hindsight. If a module has failed on a -inf in its first argument, and that value went into a
  layer with a weight or came out of one of torch's, it was no mask, and its maker is named.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .trail import Call, Kind, Sighting, Trail


class Moment(NamedTuple):
    """Names a sighting alike on all ranks that have it, also if they run unlike modules."""

    name: str
    kind: str
    is_recomputed: bool
    micro_batch: int
    earlier: int  # how many such came before it


class Finding(NamedTuple):
    name: str
    phase: str
    micro_batch: int
    came_from_outside: bool  # then `name` has only been handed the fault
    root: int
    moment: Moment  # at which it first showed


class Findings:
    """Making it syncs with the host.

    Attributes:
        firsts: The first of the forward inside the model and from outside, and of the backward.
        times: For each moment, its place in this rank's run.
    """

    def __init__(self, trail: Trail) -> None:
        self._sightings, self._numbers = trail.sightings, trail.fetch()
        self._moments = _moments_of(trail.sightings)
        self.times = {moment: place for place, moment in enumerate(self._moments)}
        in_forward: dict[bool, Finding] = {}
        for finding in sorted(self._in_forward(), key=lambda each: each.micro_batch):
            in_forward.setdefault(finding.came_from_outside, finding)
        self.firsts = [*in_forward.values(), *itertools.islice(self._in_backward(), 1)]

    def _in_forward(self) -> Iterator[Finding]:
        spoilt = set()  # the micro-batches in which a module has been found
        for place, (kind, call, _) in enumerate(self._sightings):
            is_output = kind is Kind.OUTPUT and not call.is_recomputed
            if not is_output or call.micro_batch in spoilt or not self._is_bad(place):
                continue
            if not self._is_bad(call.entry):
                spoilt.add(call.micro_batch)
                # A module's own code may have failed long before the module returns.
                first = next(filter(self._is_bad, range(call.entry, place + 1)))
                maker, outside = self._maker_of_fault(call)
                yield self._finding(maker, "forward", outside, first)
            elif call.is_outermost:
                yield self._finding(call, "forward", True, call.entry)

    def _maker_of_fault(self, call: Call) -> tuple[Call, bool]:
        """With whether it was itself handed the fault. See Note [Masks]."""
        maker = call
        while maker.source and self._starts_with_minus_inf(maker):
            maker = maker.source
        if call.site.has_weight or (maker.site.has_weight and maker.site.is_torchs):
            return maker, self._starts_with_minus_inf(maker)
        return call, False

    def _starts_with_minus_inf(self, call: Call) -> bool:
        readings = self._sightings[call.entry].readings
        return bool(readings) and self._numbers[readings[0]][0] == -math.inf

    def _in_backward(self) -> Iterator[Finding]:
        for place, (kind, call, _) in enumerate(self._sightings):
            counts = kind in (Kind.ARRIVING, Kind.LEAVING)
            if kind is Kind.OUTPUT and call.is_recomputed:
                counts = not self._is_bad(call.entry)
            if counts and self._is_bad(place):
                yield self._finding(call, "backward", kind is Kind.ARRIVING, place)

    def _is_bad(self, place: int) -> bool:
        kind, _, readings = self._sightings[place]
        extremes = [self._numbers[reading] for reading in readings]
        if kind in (Kind.INPUT, Kind.OUTPUT):
            return not all(largest < math.inf for _, largest in extremes)
        return not all(math.isfinite(number) for pair in extremes for number in pair)

    def _finding(self, call: Call, phase: str, outside: bool, place: int) -> Finding:
        site = call.site
        return Finding(site.name, phase, call.micro_batch, outside, site.root, self._moments[place])


def _moments_of(sightings: list[Sighting]) -> list[Moment]:
    counts: Counter[Moment] = Counter()
    moments = []
    for kind, call, _ in sightings:
        first = Moment(call.site.name, kind.name, call.is_recomputed, call.micro_batch, earlier=0)
        moments.append(first._replace(earlier=counts[first]))
        counts[first] += 1
    return moments


def largest_micro_batch(trail: Trail) -> int | None:
    """The one that gave the weights the largest gradient. This syncs with the host."""
    numbers = trail.fetch()
    norms = {
        micro_batch: math.hypot(*(numbers[reading][0] for reading in readings))
        for micro_batch, readings in sorted(trail.norms.items())
    }
    return max(norms, key=lambda micro_batch: norms[micro_batch], default=None)
