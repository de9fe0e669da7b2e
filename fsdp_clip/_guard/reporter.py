"""Turn skipped steps and the alarms of `watch_ranks` into incidents, and pass those on."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import deque

import torch
from torch import Tensor

from .._core import devices
from .._core.gradients import Gradients
from .._core.layout import this_rank
from .._core.peers import peers_of
from .._diagnostics.blame import MOST_SUSPECTS_SHOWN, describe_suspects
from .._diagnostics.explain import explain
from .._diagnostics.incidents import append_to_log, plain_context, trainers_step
from .._diagnostics.watch import Alarm, RankNorms, Watch
from .._reports import Explanation, Incident, some_of
from .options import Options
from .step import ClipResult, Step

_RECENT = 32  # an incident has the norms of this many steps before it
_logger = logging.getLogger("fsdp_clip")


class Reporter:
    """Every rank must make each call, except where a method says otherwise."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._watch = Watch() if options.watch_ranks else None
        self._recent: deque[tuple[Tensor, torch.dtype]] = deque(maxlen=_RECENT)  # on the device

    def after_step(self, step: Step, context: object, known: Incident | None) -> ClipResult:
        """Report the step, and return its result with the incidents and the ranks' norms added."""
        gradients, norms, result = step.gradients, step.decision.norms, step.result
        found = [known] if known else []
        if not known and step.skips_in_a_row and self._options.reports_skips:
            found.append(self.skip_incident(step, context))
        if self._watch and norms.entries is not None:
            ranks = RankNorms.of(norms.entries)
            result = dataclasses.replace(result, rank_norms=ranks.norms, _peers=ranks.peers)
            for alarm in self._watch.after_step(gradients, ranks, step.decision.finite):
                explanation = self._explain_alarm(gradients, alarm, ranks)
                found.append(self._incident(step, alarm.reason, explanation, context, False))
        self._recent.append((norms.total, norms.dtype))
        if found:
            self._announce(found, peers_of(gradients).is_lowest_rank())
            result.incidents.extend(found)
        return result

    def explain(self, step: Step) -> Explanation:
        return explain(step.gradients, self._options.norm_type, step.local_norms)

    def skip_incident(
        self, step: Step, context: object, explanation: Explanation | None = None
    ) -> Incident:
        """The incident of a step that is skipped."""
        explanation = explanation or self.explain(step)
        return self._incident(step, step.reason(), explanation, context, skipped=True)

    def log_before_an_error(self, incident: Incident, is_lowest: bool) -> None:
        """This rank may be the only one to fail, so it neither communicates nor calls `on_skip`."""
        if is_lowest and self._options.incident_log is not None:
            append_to_log(self._options.incident_log, incident)
        _logger.warning("%s", incident)

    def _explain_alarm(self, gradients: Gradients, alarm: Alarm, ranks: RankNorms) -> Explanation:
        """The averaged gradients do not show such a fault, so their table is not printed."""
        hosts, lines = describe_suspects(alarm.suspects, peers_of(gradients))
        if alarm.drifted:
            lines.insert(0, f"Drifted ({len(alarm.drifted)}): {some_of(alarm.drifted)}")
        by_rank = enumerate(zip(ranks.norms.tolist(), ranks.peers.tolist(), strict=True))
        return dataclasses.replace(
            explain(gradients, self._options.norm_type, None),
            _table="\n".join(lines),
            rank_norms={rank: norm for rank, (norm, peers) in by_rank if peers},
            suspect_ranks=sorted(alarm.suspects),
            suspect_hosts=hosts,
            drifted=alarm.drifted,
        )

    def _incident(
        self, step: Step, reason: str, explanation: Explanation, context: object, skipped: bool
    ) -> Incident:
        norms, limit = step.decision.norms, float(step.decision.skip_limit)
        steps = *self._recent, (norms.total, norms.dtype)
        totals = [devices.move(total.to(dtype), norms.values.device) for total, dtype in steps]
        *recent, norm = torch.stack(totals).tolist()
        number, own = trainers_step(context) or step.number(), plain_context(context)
        theirs = {}
        if suspects := explanation.suspect_ranks[:MOST_SUSPECTS_SHOWN]:
            mine = [(this_rank(), json.dumps(own))] if own and this_rank() in suspects else []
            texts = sorted(peers_of(step.gradients).union(mine))
            theirs = {rank: json.loads(text) for rank, text in texts}
        return Incident(number, reason, norm, limit, explanation, skipped, recent, own, theirs)

    def _announce(self, found: list[Incident], is_lowest: bool) -> None:
        """Every rank calls `on_skip`, after the last collective. The lowest one writes the logs."""
        on_skip, log = self._options.on_skip, self._options.incident_log
        try:
            for incident in found:
                if incident.skipped and on_skip is not None:
                    on_skip(incident)
        finally:
            for incident in found if is_lowest else ():
                if log is not None:
                    append_to_log(log, incident)
                if not incident.skipped:
                    _logger.warning("%s", incident)
