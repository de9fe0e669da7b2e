"""Agree on where a fault that repeats began, and lead the explanation with that."""

from __future__ import annotations

import dataclasses
import math

from ..._engine import reach
from ..._engine.gradients import Gradients
from ..._ranks import exchange
from ..._ranks.axis import named, this_rank
from ..._ranks.collectives import Hop
from ..._ranks.layout import Scope
from ..explain import ORIGIN_HINT, Explanation, printable
from ..suspects import accusation
from .finding import Finding, Findings, largest_micro_batch
from .trail import Trail

_NOWHERE = (
    "No module was seen to make a value that is not finite. It may come from compiled code, from a "
    "sum of gradients, or from after the backward."
)


def with_first_module(explanation: Explanation, trail: Trail, step: Gradients) -> Explanation:
    """For gradients that are not finite. Every rank must call this."""
    hops = reach.hops_to_agree(step)
    soonest, mine = _soonest(Findings(trail), step.plan.route.scope, hops)
    if not soonest:
        return led_by(_NOWHERE, explanation)
    first = soonest[0]
    has_it = mine in [finding for finding in soonest if finding.name == first.name]
    ranks = exchange.union([this_rank()] if has_it else [], hops)

    new_suspects = dict.fromkeys(ranks - set(explanation.suspect_ranks), "It began there.")
    hosts, lines = accusation(new_suspects, hops) if new_suspects else ([], [])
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
    explanation: Explanation, trail: Trail, step: Gradients
) -> Explanation:
    """For a spike. Every rank must call this."""
    if not explanation.suspect_ranks:
        return explanation
    suspect = explanation.suspect_ranks[0]
    own = largest_micro_batch(trail) if this_rank() == suspect else None
    told = exchange.union([] if own is None else [own], reach.hops_to_agree(step))
    if not told:
        return explanation
    micro_batch = min(told)
    line = f"The gradient of rank {suspect} was largest in micro-batch {micro_batch}."
    return dataclasses.replace(led_by(line, explanation), micro_batch=micro_batch)


def led_by(line: str, explanation: Explanation) -> Explanation:
    return dataclasses.replace(explanation, _table=f"{line}\n{explanation}")


def _soonest(
    findings: Findings, scope: Scope, hops: list[Hop]
) -> tuple[list[Finding], Finding | None]:
    """The findings of all ranks that no other is known to precede, and this rank's contender.

    A fault reaches other ranks through collectives, and seems to begin there too. But the rank on
    which it did begin has come to that moment later than to its own.
    """
    ranked = sorted((_priority(finding, scope), finding) for finding in findings.firsts)[:1]
    candidates = sorted(exchange.union(ranked, hops))
    contenders = [finding for priority, finding in candidates if priority == candidates[0][0]]
    mine = ranked[0][1] if ranked and ranked[0][0] == candidates[0][0] else None
    own_time = findings.times[mine.moment] if mine else math.inf
    are_later = [findings.times.get(each.moment, -1) > own_time for each in contenders]
    outvoted = exchange.largest(are_later, hops).tolist()
    left = [each for each, is_out in zip(contenders, outvoted, strict=True) if not is_out]
    return left or contenders, mine


def _priority(finding: Finding, scope: Scope) -> tuple[int, ...]:
    """What a stage gets from outside mostly comes from another stage, which knows better."""
    is_backward = finding.phase == "backward"
    if not scope.pipelined:
        return is_backward, finding.micro_batch
    direction = -1 if is_backward else 1
    stage = direction * finding.root, direction * scope.stage
    return is_backward, finding.came_from_outside, finding.micro_batch, *stage


def _sentence(first: Finding, ranks: set[int]) -> str:
    name = printable(first.name) or "the model"
    where = f"rank {min(ranks)}" if len(ranks) == 1 else named(ranks)
    when = f"in micro-batch {first.micro_batch} on {where}"
    if not first.came_from_outside:
        itself = "" if first.name else " itself"
        return f"It began in the {first.phase} of {name}{itself}, {when}."
    if first.phase == "forward":
        return f"The input of {name} was already not finite, {when}."
    return f"The gradient was already not finite when it reached {name} from the loss, {when}."
