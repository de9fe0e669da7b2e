"""Find where a fault that repeats has begun, from the traces of all ranks.

Note [Masks]
  In a forward, -inf counts as finite, because masks are made of it. That is corrected only in
  hindsight. If a module has failed on a -inf in its first argument, and that value went into a
  layer with a weight or came out of one of torch's, it was no mask, and its maker is named.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .._core.collectives import Peers
from .._core.gradients import Gradients
from .._core.layout import Scope, ranks_text, this_rank
from .._core.peers import peers_of
from .._reports import Explanation, printable
from .blame import describe_suspects
from .explain import ORIGIN_HINT
from .probes import Kind, ModuleCall, Observation, Trace

_NOWHERE = (
    "No module was seen to make a value that is not finite. It may come from compiled code, from a "
    "sum of gradients, or from after the backward."
)


def with_first_module(explanation: Explanation, trace: Trace, step: Gradients) -> Explanation:
    """Add the module in which values first stopped being finite. Every rank must call this."""
    peers = peers_of(step)
    soonest, mine = _soonest(_LocalOrigins(trace), step.plan.route.scope, peers)
    if not soonest:
        return led_by(_NOWHERE, explanation)
    first = soonest[0]
    has_it = mine in [origin for origin in soonest if origin.name == first.name]
    ranks = peers.union([this_rank()] if has_it else [])

    new_suspects = dict.fromkeys(ranks - set(explanation.suspect_ranks), "It began there.")
    hosts, lines = describe_suspects(new_suspects, peers) if new_suspects else ([], [])
    table = str(explanation).replace(f"  {ORIGIN_HINT}", "")
    return dataclasses.replace(
        explanation,
        _table="\n".join([_sentence(first, ranks), table, *lines]),
        first_module=None if first.came_from_outside else first.name,
        phase=None if first.came_from_outside else first.phase,
        micro_batch=first.micro_batch,
        suspect_ranks=sorted({*ranks, *explanation.suspect_ranks}),
        suspect_hosts=list(dict.fromkeys([*explanation.suspect_hosts, *hosts])),
    )


def with_largest_micro_batch(
    explanation: Explanation, trace: Trace, step: Gradients
) -> Explanation:
    """Add the micro-batch in which a suspect's spike was largest. Every rank must call this."""
    if not explanation.suspect_ranks:
        return explanation
    suspect = explanation.suspect_ranks[0]
    own = _largest_micro_batch(trace) if this_rank() == suspect else None
    told = peers_of(step).union([] if own is None else [own])
    if not told:
        return explanation
    micro_batch = min(told)
    line = f"The gradient of rank {suspect} was largest in micro-batch {micro_batch}."
    return dataclasses.replace(led_by(line, explanation), micro_batch=micro_batch)


def led_by(line: str, explanation: Explanation) -> Explanation:
    return dataclasses.replace(explanation, _table=f"{line}\n{explanation}")


def _soonest(
    origins: _LocalOrigins, scope: Scope, peers: Peers
) -> tuple[list[_Origin], _Origin | None]:
    """The origins of all ranks that no other is known to precede, and this rank's own candidate.

    A fault reaches other ranks through collectives, and seems to begin there too. But the rank on
    which it did begin has come to that moment later than to its own.
    """
    ranked = sorted((_priority(origin, scope), origin) for origin in origins.firsts)[:1]
    candidates = sorted(peers.union(ranked))
    contenders = [origin for priority, origin in candidates if priority == candidates[0][0]]
    mine = ranked[0][1] if ranked and ranked[0][0] == candidates[0][0] else None
    own_time = origins.times[mine.moment] if mine else math.inf
    are_later = [origins.times.get(each.moment, -1) > own_time for each in contenders]
    are_beaten = peers.largest(are_later).tolist()
    left = [each for each, is_out in zip(contenders, are_beaten, strict=True) if not is_out]
    return left or contenders, mine


def _priority(origin: _Origin, scope: Scope) -> tuple[int, ...]:
    """A sort key. What a stage gets from outside mostly comes from another, which knows better."""
    is_backward = origin.phase == "backward"
    if not scope.pipelined:
        return is_backward, origin.micro_batch
    direction = -1 if is_backward else 1
    stage = direction * origin.root, direction * scope.stage
    return is_backward, origin.came_from_outside, origin.micro_batch, *stage


def _sentence(first: _Origin, ranks: set[int]) -> str:
    name = printable(first.name) or "the model"
    where = f"rank {min(ranks)}" if len(ranks) == 1 else ranks_text(ranks)
    when = f"in micro-batch {first.micro_batch} on {where}"
    if not first.came_from_outside:
        itself = "" if first.name else " itself"
        return f"It began in the {first.phase} of {name}{itself}, {when}."
    if first.phase == "forward":
        return f"The input of {name} was already not finite, {when}."
    return f"The gradient was already not finite when it reached {name} from the loss, {when}."


class _Moment(NamedTuple):
    """Names an observation alike on all ranks that have it, also if they run different modules."""

    name: str
    kind: str
    is_recomputed: bool
    micro_batch: int
    earlier: int  # how many such came before it


class _Origin(NamedTuple):
    """A place at which values stopped being finite on one rank."""

    name: str
    phase: str
    micro_batch: int
    came_from_outside: bool  # then `name` has only been handed the fault
    root: int
    moment: _Moment  # at which it first showed


class _LocalOrigins:
    """The origins in this rank's trace. Making it syncs with the host.

    Attributes:
        firsts: The first of the forward inside the model and from outside, and of the backward.
        times: For each moment, its place in this rank's run.
    """

    def __init__(self, trace: Trace) -> None:
        self._observations, self._numbers = trace.observations, trace.fetch()
        self._moments = _moments_of(trace.observations)
        self.times = {moment: place for place, moment in enumerate(self._moments)}
        in_forward: dict[bool, _Origin] = {}
        for origin in sorted(self._in_forward(), key=lambda each: each.micro_batch):
            in_forward.setdefault(origin.came_from_outside, origin)
        self.firsts = [*in_forward.values(), *itertools.islice(self._in_backward(), 1)]

    def _in_forward(self) -> Iterator[_Origin]:
        failed = set()  # the micro-batches in which a module has been found
        for place, (kind, call, _) in enumerate(self._observations):
            is_output = kind is Kind.OUTPUT and not call.is_recomputed
            if not is_output or call.micro_batch in failed or not self._is_bad(place):
                continue
            if not self._is_bad(call.entry):
                failed.add(call.micro_batch)
                # A module's own code may have failed long before the module returns.
                first = next(filter(self._is_bad, range(call.entry, place + 1)))
                maker, outside = self._maker_of_fault(call)
                yield self._origin(maker, "forward", outside, first)
            elif call.is_outermost:
                yield self._origin(call, "forward", True, call.entry)

    def _maker_of_fault(self, call: ModuleCall) -> tuple[ModuleCall, bool]:
        """The call to blame, and whether it was itself handed the fault. See Note [Masks]."""
        maker = call
        while maker.source and self._starts_with_minus_inf(maker):
            maker = maker.source
        if call.probed.has_weight or (maker.probed.has_weight and maker.probed.is_torchs):
            return maker, self._starts_with_minus_inf(maker)
        return call, False

    def _starts_with_minus_inf(self, call: ModuleCall) -> bool:
        readings = self._observations[call.entry].readings
        return bool(readings) and self._numbers[readings[0]][0] == -math.inf

    def _in_backward(self) -> Iterator[_Origin]:
        for place, (kind, call, _) in enumerate(self._observations):
            counts = kind in (Kind.ARRIVING, Kind.LEAVING)
            if kind is Kind.OUTPUT and call.is_recomputed:
                counts = not self._is_bad(call.entry)
            if counts and self._is_bad(place):
                yield self._origin(call, "backward", kind is Kind.ARRIVING, place)

    def _is_bad(self, place: int) -> bool:
        kind, _, readings = self._observations[place]
        extremes = [self._numbers[reading] for reading in readings]
        if kind in (Kind.INPUT, Kind.OUTPUT):
            return not all(largest < math.inf for _, largest in extremes)
        return not all(math.isfinite(number) for pair in extremes for number in pair)

    def _origin(self, call: ModuleCall, phase: str, outside: bool, place: int) -> _Origin:
        probed = call.probed
        return _Origin(
            probed.name, phase, call.micro_batch, outside, probed.root, self._moments[place]
        )


def _moments_of(observations: list[Observation]) -> list[_Moment]:
    counts: Counter[_Moment] = Counter()
    moments = []
    for kind, call, _ in observations:
        first = _Moment(
            call.probed.name, kind.name, call.is_recomputed, call.micro_batch, earlier=0
        )
        moments.append(first._replace(earlier=counts[first]))
        counts[first] += 1
    return moments


def _largest_micro_batch(trace: Trace) -> int | None:
    """The one that gave the weights the largest gradient. This syncs with the host."""
    numbers = trace.fetch()
    norms = {
        micro_batch: math.hypot(*(numbers[reading][0] for reading in readings))
        for micro_batch, readings in sorted(trace.norms.items())
    }
    return max(norms, key=lambda micro_batch: norms[micro_batch], default=None)
