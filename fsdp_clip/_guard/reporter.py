"""Make incidents of a step's skip and of the watch's alarms, and tell those who listen."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.devices import move
from .._diagnose.context import plain_context, trainers_step
from .._diagnose.explain import Explanation, explain, some_of
from .._diagnose.incidents import Incident, append_to_log
from .._diagnose.peers import RankNorms
from .._diagnose.suspects import SHOWN, accusation
from .._diagnose.watch import Alarm, Watch
from .._engine import reach
from .._engine.gradients import Gradients
from .._ranks import exchange
from .._ranks.axis import this_rank
from .._ranks.collectives import Hop
from .record import Attempt
from .result import ClipResult

_RECENT = 32  # steps before an incident, whose norms it has
_logger = logging.getLogger("fsdp_clip")


class Reporter:
    def __init__(
        self,
        order: float,
        on_skip: Callable[[Incident], object] | None,
        log: Path | None,
        watch_ranks: bool,
    ) -> None:
        self._order, self.on_skip, self.log = order, on_skip, log
        self.watch = Watch() if watch_ranks else None
        self.reports_skips = on_skip is not None or log is not None
        self.keeps_norms = self.reports_skips or watch_ranks  # a closure turns this on too
        self._recent: deque[tuple[Tensor, torch.dtype]] = deque(maxlen=_RECENT)  # on the device

    def after_step(self, attempt: Attempt, context: object, known: Incident | None) -> ClipResult:
        """The step's result, with the ranks' norms and the incidents. Every rank must call this."""
        gradients, norms, result = attempt.gradients, attempt.norms, attempt.outcome.result
        found = [known] if known else []
        if not known and attempt.streak and self.reports_skips:
            found.append(self.incident_of(attempt, self.explain(attempt), context))
        if self.watch and norms.entries is not None:
            ranks = RankNorms.of(norms.entries)
            result = dataclasses.replace(result, rank_norms=ranks.norms, _peers=ranks.peers)
            for alarm in self.watch.after_step(gradients, ranks, attempt.outcome.finite):
                explanation = self._explain_alarm(gradients, alarm, ranks)
                found.append(
                    self._incident(attempt, alarm.reason, explanation, context, skipped=False)
                )
        if self.keeps_norms:
            self._recent.append((norms.total, norms.dtype))
        if found:
            self._announce(found, is_lowest_rank(reach.hops_to_agree(gradients)))
            result.incidents.extend(found)
        return result

    def explain(self, attempt: Attempt) -> Explanation:
        return explain(attempt.gradients, self._order, attempt.own)

    def incident_of(self, attempt: Attempt, explanation: Explanation, context: object) -> Incident:
        """Of one that is to be skipped. Every rank must call this."""
        return self._incident(attempt, attempt.reason(), explanation, context, skipped=True)

    def keep_before_an_error(self, incident: Incident, is_lowest: bool) -> None:
        """This rank may be the only one to fail, so it neither communicates nor calls `on_skip`."""
        if is_lowest and self.log is not None:
            append_to_log(self.log, incident)
        _logger.warning("%s", incident)

    def _explain_alarm(self, gradients: Gradients, alarm: Alarm, ranks: RankNorms) -> Explanation:
        """The averaged gradients tell nothing of such a fault, so their table is not printed."""
        hosts, lines = accusation(alarm.suspects, reach.hops_to_agree(gradients))
        if alarm.drifted:
            lines.insert(0, f"Drifted ({len(alarm.drifted)}): {some_of(alarm.drifted)}")
        by_rank = enumerate(zip(ranks.norms.tolist(), ranks.peers.tolist(), strict=True))
        return dataclasses.replace(
            explain(gradients, self._order, None),
            _table="\n".join(lines),
            rank_norms={rank: norm for rank, (norm, peers) in by_rank if peers},
            suspect_ranks=sorted(alarm.suspects),
            suspect_hosts=hosts,
            drifted=alarm.drifted,
        )

    def _incident(
        self,
        attempt: Attempt,
        reason: str,
        explanation: Explanation,
        context: object,
        skipped: bool,
    ) -> Incident:
        norms, outcome = attempt.norms, attempt.outcome
        device, limit = outcome.finite.device, float(outcome.skip_limit)
        steps = *self._recent, (norms.total, norms.dtype)
        totals = [move(total.to(dtype), device) for total, dtype in steps]
        *recent_norms, norm = torch.stack(totals).tolist()
        step, own = trainers_step(context) or outcome.step(), plain_context(context)
        suspects, hops = explanation.suspect_ranks[:SHOWN], reach.hops_to_agree(attempt.gradients)
        theirs = _contexts_of(suspects, own, hops) if suspects else {}
        return Incident(step, reason, norm, limit, explanation, skipped, recent_norms, own, theirs)

    def _announce(self, found: list[Incident], is_lowest: bool) -> None:
        """Every rank calls `on_skip`, after the last collective. The lowest one writes the logs."""
        try:
            for incident in found:
                if incident.skipped and self.on_skip is not None:
                    self.on_skip(incident)
        finally:
            for incident in found:
                if is_lowest and self.log is not None:
                    append_to_log(self.log, incident)
                if is_lowest and not incident.skipped:
                    _logger.warning("%s", incident)


def is_lowest_rank(hops: list[Hop]) -> bool:
    return -exchange.largest([-this_rank()], hops).item() == this_rank()


def _contexts_of(
    suspects: list[int], own: dict[str, Any], hops: list[Hop]
) -> dict[int, dict[str, Any]]:
    mine = [(this_rank(), json.dumps(own))] if own and this_rank() in suspects else []
    return {rank: json.loads(text) for rank, text in sorted(exchange.union(mine, hops))}
