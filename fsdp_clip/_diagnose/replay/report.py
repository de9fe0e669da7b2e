"""Agree on where a fault that repeats began, and lead the explanation with that."""

from __future__ import annotations

import dataclasses

from ..._engine import reach
from ..._engine.gradients import Gradients
from ..._ranks import exchange
from ..._ranks.axis import named, this_rank
from ..._ranks.layout import Scope
from ..explain import ORIGIN_HINT, Explanation, printable
from ..suspects import accusation
from .finding import Finding, findings_in, largest_micro_batch
from .trail import Trail

_NOWHERE = (
    "No module was seen to make a value that is not finite. It may come from compiled code, from a "
    "sum of gradients, or from after the backward."
)


def with_first_module(explanation: Explanation, trail: Trail, step: Gradients) -> Explanation:
    """For gradients that are not finite. Every rank must call this."""
    hops, scope = reach.hops_to_agree(step), step.plan.route.scope
    mine = findings_in(trail)
    ranked = sorted((_priority(finding, scope), scope.stage, finding) for finding in mine)
    candidates = exchange.union(ranked[:1], hops)
    if not candidates:
        return led_by(_NOWHERE, explanation)
    _, stage, first = min(candidates)
    has_it = stage == scope.stage and any(_is_the_same(finding, first) for finding in mine)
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


def _priority(finding: Finding, scope: Scope) -> tuple[object, ...]:
    """What a stage gets from outside mostly comes from another stage, which knows better."""
    is_backward = finding.phase == "backward"
    is_second_hand = finding.came_from_outside and scope.pipelined
    direction = -1 if is_backward else 1
    stage = (direction * finding.root, direction * scope.stage) if scope.pipelined else ()
    return is_backward, is_second_hand, finding.micro_batch, stage, finding.order, finding.handed_on


def _is_the_same(finding: Finding, first: Finding) -> bool:
    """Ranks with unlike experts or lengths may come to one module at unlike moments."""
    return finding._replace(order=first.order) == first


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
