"""From this rank's trail to the place where its values stopped being finite.

Note [Masks]
  In a forward, -inf counts as finite, because masks are made of it. That is corrected only in
  hindsight. If a module has failed on a -inf in its first argument, and that value went into a
  layer with a weight or came out of one of torch's, it was no mask, and its maker is named.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .trail import Call, Kind, Reading, Sighting, Trail

Numbers = dict[Reading, list[float]]


class Finding(NamedTuple):
    name: str
    phase: str
    micro_batch: int
    came_from_outside: bool  # then `name` has only been handed the fault
    root: int
    # Smaller is sooner, in either phase. A fault reaches other ranks through collectives, where it
    # seems to begin too, but later.
    order: tuple[float, ...]
    # How often the module had handed a gradient on before. It breaks a tie in `order`.
    handed_on: int = 0


def findings_in(trail: Trail) -> list[Finding]:
    """The first of each phase, inside and from outside. This syncs with the host."""
    numbers = trail.fetch()
    firsts: dict[object, Finding] = {}
    in_forward = sorted(_in_forward(trail.sightings, numbers), key=lambda each: each.micro_batch)
    for finding in in_forward:
        firsts.setdefault(finding.came_from_outside, finding)
    in_backward = _in_backward(trail.sightings, numbers)
    return [*firsts.values(), *([in_backward] if in_backward else [])]


def largest_micro_batch(trail: Trail) -> int | None:
    """The one that gave the weights the largest gradient. This syncs with the host."""
    numbers = trail.fetch()
    norms = {
        micro_batch: math.hypot(*(numbers[reading][0] for reading in readings))
        for micro_batch, readings in sorted(trail.norms.items())
    }
    return max(norms, key=lambda micro_batch: norms[micro_batch], default=None)


def _in_forward(sightings: list[Sighting], numbers: Numbers) -> list[Finding]:
    found: list[Finding] = []
    spoilt = set()  # the micro-batches in which a module has been found
    for place, sighting in enumerate(sightings):
        call = sighting.call
        is_output = sighting.kind is Kind.OUTPUT and not call.is_recomputed
        if not is_output or call.micro_batch in spoilt or not _is_bad(sighting, numbers):
            continue
        if not _is_bad(sightings[call.entry], numbers):
            spoilt.add(call.micro_batch)
            # A module's own code may have failed long before the module returns.
            first = next(
                each for each in sightings[call.entry : place + 1] if _is_bad(each, numbers)
            )
            maker, outside = _maker_of_fault(call, sightings, numbers)
            found.append(_finding(maker, "forward", first.moment, outside))
        elif call.is_outermost:
            found.append(_finding(call, "forward", call.start, outside=True))
    return found


def _maker_of_fault(call: Call, sightings: list[Sighting], numbers: Numbers) -> tuple[Call, bool]:
    """With whether it was itself handed the fault. See Note [Masks]."""

    def starts_with_minus_inf(each: Call) -> bool:
        readings = sightings[each.entry].readings
        return bool(readings) and numbers[readings[0]][0] == -math.inf

    maker = call
    while maker.source and starts_with_minus_inf(maker):
        maker = maker.source
    if call.site.has_weight or (maker.site.has_weight and maker.site.is_torchs):
        return maker, starts_with_minus_inf(maker)
    return call, False


def _in_backward(sightings: list[Sighting], numbers: Numbers) -> Finding | None:
    for place, sighting in enumerate(sightings):
        kind, call, moment, _ = sighting
        if kind is Kind.INPUT or not _is_bad(sighting, numbers):
            continue
        if kind is Kind.OUTPUT and (
            not call.is_recomputed or _is_bad(sightings[call.entry], numbers)
        ):
            continue
        backwards = tuple(-number for number in moment)
        finding = _finding(call, "backward", backwards, outside=kind is Kind.ARRIVING)
        handed_on = sum(s.kind is Kind.LEAVING and s.call is call for s in sightings[:place])
        return finding._replace(handed_on=handed_on)
    return None


def _is_bad(sighting: Sighting, numbers: Numbers) -> bool:
    extremes = [numbers[reading] for reading in sighting.readings]
    if sighting.kind in (Kind.INPUT, Kind.OUTPUT):
        return not all(largest < math.inf for _, largest in extremes)
    return not all(math.isfinite(least) and math.isfinite(largest) for least, largest in extremes)


def _finding(call: Call, phase: str, order: tuple[float, ...], outside: bool) -> Finding:
    return Finding(call.site.name, phase, call.micro_batch, outside, call.site.root, order)
