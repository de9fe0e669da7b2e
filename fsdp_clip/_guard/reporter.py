"""Turn skipped steps and the alarms of the watches into incidents, and pass those on."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import uuid
from collections import deque

import torch
from torch import Tensor

from .._core import devices
from .._core.gradients import Gradients
from .._core.layout import this_rank
from .._core.peers import peers_of
from .._diagnostics.blame import MOST_SUSPECTS_SHOWN, describe_suspects, find_suspects, outliers
from .._diagnostics.divergence import Divergence
from .._diagnostics.explain import explain
from .._diagnostics.incidents import append_to_log, plain_context
from .._diagnostics.watch import Alarm, RankNorms, Watch
from .._reports import Diverged, Explanation, Incident, some_of
from .loss import Losses
from .loss_watch import LossWatch, first_to_rise
from .options import Options
from .step import ClipResult, Step

_RECENT = 32  # an incident has the norms and losses of this many steps before it
_logger = logging.getLogger("fsdp_clip")


class Reporter:
    """Every rank must make each call, except where a method says otherwise."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._watch = Watch() if options.watch_ranks else None
        self.start_attempt()

    def start_attempt(self) -> None:
        """Forget the steps so far, as the run starts or resumes. This does not communicate."""
        self._attempt = _new_id()
        self._last_number = 0  # that the caller gave
        self._loss_watch = LossWatch() if self._options.watch_loss else None
        self._recent: deque[tuple[Tensor, torch.dtype]] = deque(maxlen=_RECENT)  # on the device
        self._recent_losses: deque[Tensor] = deque(maxlen=_RECENT)

    def last_good_step(self) -> int | None:
        """That of a divergence which has been reported and is not over."""
        episode = self._loss_watch and self._loss_watch.history.episode
        return episode.last_good_step if episode else None

    def after_step(
        self, step: Step, context: object, known: Incident | None, last_good: int | None
    ) -> ClipResult:
        """Report the step, and return its result with the incidents and the ranks' norms added.

        Args:
            known: The step's own incident, if it has been made already.
            last_good: The last good step, if this skip is one too many.
        """
        gradients, norms, result = step.gradients, step.decision.norms, step.result
        losses, divergence = step.decision.losses, None
        if step.given_number is not None:
            if step.given_number < self._last_number:  # the loop went back without loading a state
                self._attempt = _new_id()
            self._last_number = step.given_number
        found = [known] if known else []
        if not known and step.skips_in_a_row and self._options.reports_skips:
            found.append(self.skip_incident(step, context))
        if self._watch and norms.entries is not None:
            ranks = RankNorms.of(norms.entries)
            result = dataclasses.replace(result, rank_norms=ranks.norms, _peers=ranks.peers)
            for alarm in self._watch.after_step(gradients, ranks, step.decision.finite):
                explanation = self._explain_alarm(gradients, alarm, ranks)
                found.append(self._incident(step, alarm.reason, explanation, context, False))
        if self._loss_watch and losses:
            divergence = self._loss_watch.after_step(step, losses)
        if divergence:
            explanation = self._explain_divergence(step, divergence)
            found.append(self._incident(step, "diverged", explanation, context, False))
        self._recent.append((norms.total, norms.dtype))
        if losses:
            self._recent_losses.append(losses.mean)
        else:  # `skip_loss_above` may have been turned off
            self._recent_losses.clear()
        if found:
            for incident in found:
                incident.last_good_step = self.last_good_step() if last_good is None else last_good
            self._announce(found, peers_of(gradients).is_lowest_rank())
            result.incidents.extend(found)
        if divergence and self._options.stop_on_divergence:
            good = divergence.last_good_step
            raise Diverged(
                f"{found[-1]}\nResume from a checkpoint of step {good} or earlier, and leave out "
                "the batches that followed, or lower the learning rate. If the data has changed on "
                "purpose, pass watch_loss in place of stop_on_divergence.",
                good,
            )
        return result

    def explain(self, step: Step) -> Explanation:
        """Of a step that is skipped. The ranks' losses may overrule what `blame` would say."""
        losses = step.decision.losses
        if losses and self._loss_watch and self._loss_watch.is_high_on_most_ranks(losses):
            note = "The loss is high on most ranks, so none is named."
            return self._explain_by_loss(step, {}, note)
        is_up_to_blame = step.local_norms is not None and step.decision.reason() != "loss"
        if losses and not is_up_to_blame and (suspects := _suspects_among(losses)):
            return self._explain_by_loss(step, suspects)
        return explain(step.gradients, self._options.norm_type, step.local_norms)

    def _explain_by_loss(self, step: Step, suspects: dict[int, str], note: str = "") -> Explanation:
        gradients = step.gradients
        explanation = explain(gradients, self._options.norm_type, None)
        if step.local_norms:
            blamed = find_suspects(step.local_norms, not explanation.nonfinite, peers_of(gradients))
            explanation = dataclasses.replace(explanation, rank_norms=blamed.rank_norms)
        return _with_suspects(explanation, gradients, suspects, note)

    def skip_incident(
        self, step: Step, context: object, explanation: Explanation | None = None
    ) -> Incident:
        """The incident of a step that is skipped."""
        explanation = explanation or self.explain(step)
        return self._incident(step, step.reason(), explanation, context, skipped=True)

    def log_before_an_error(self, incident: Incident, is_lowest: bool) -> None:
        """This rank may be the only one to fail, so it neither communicates nor calls `on_skip`."""
        if is_lowest and self._options.incident_log is not None:
            append_to_log(self._options.incident_log, incident, self._attempt)
        _logger.warning("%s", incident)

    def _explain_without_table(self, gradients: Gradients) -> Explanation:
        """One step's averaged gradients do not show what a watch finds."""
        return dataclasses.replace(explain(gradients, self._options.norm_type, None), _table="")

    def _explain_alarm(self, gradients: Gradients, alarm: Alarm, ranks: RankNorms) -> Explanation:
        note = f"Drifted ({len(alarm.drifted)}): {some_of(alarm.drifted)}" if alarm.drifted else ""
        by_rank = enumerate(zip(ranks.norms.tolist(), ranks.peers.tolist(), strict=True))
        return dataclasses.replace(
            _with_suspects(self._explain_without_table(gradients), gradients, alarm.suspects, note),
            rank_norms={rank: norm for rank, (norm, peers) in by_rank if peers},
            drifted=alarm.drifted,
        )

    def _explain_divergence(self, step: Step, divergence: Divergence) -> Explanation:
        gradients, usual = step.gradients, divergence.usual.median
        note = f"Before that, the loss was about {usual:.4g}."
        explanation = self._explain_without_table(gradients)
        suspects = first_to_rise(divergence, step)
        return _with_suspects(explanation, gradients, suspects, note if usual < math.inf else "")

    def _incident(
        self, step: Step, reason: str, explanation: Explanation, context: object, skipped: bool
    ) -> Incident:
        norms, limit = step.decision.norms, float(step.decision.skip_limit)
        steps = *self._recent, (norms.total, norms.dtype)
        totals = [total.to(dtype) for total, dtype in steps]
        parts = [
            devices.move(each, norms.values.device) for each in (*totals, *self._recent_losses)
        ]
        values = devices.read(parts)
        (*recent, norm), recent_losses = values[: len(totals)], values[len(totals) :]
        own = plain_context(context)
        theirs = {}
        if suspects := explanation.suspect_ranks[:MOST_SUSPECTS_SHOWN]:
            mine = [(this_rank(), json.dumps(own))] if own and this_rank() in suspects else []
            texts = sorted(peers_of(step.gradients).union(mine))
            theirs = {rank: json.loads(text) for rank, text in texts}
        incident = Incident(
            step.number(), reason, norm, limit, explanation, skipped, recent, own, theirs
        )
        incident.loss, incident.loss_limit = step.decision.loss()
        incident.recent_losses = recent_losses
        return incident

    def _announce(self, found: list[Incident], is_lowest: bool) -> None:
        """Every rank calls `on_skip`, after the last collective. The lowest one writes the logs."""
        on_skip, log = self._options.on_skip, self._options.incident_log
        attempt = self._attempt  # `on_skip` may load a state
        try:
            for incident in found:
                if incident.skipped and on_skip is not None:
                    on_skip(incident)
        finally:
            for incident in found if is_lowest else ():
                if log is not None:
                    append_to_log(log, incident, attempt)
                if not incident.skipped:
                    _logger.warning("%s", incident)


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _suspects_among(losses: Losses) -> dict[int, str]:
    """The ranks whose own loss is above the limit and stands out, each with a sentence."""
    if not losses.is_too_high:
        return {}
    own, limit = losses.as_numbers(), float(losses.limit)
    found = outliers({rank: 0.0 if -math.inf < loss < 0 else loss for rank, loss in own.items()})
    return {
        rank: f"Its own loss is {own[rank]:.4g}."
        for rank in found
        if own[rank] > limit or not math.isfinite(own[rank])
    }


def _with_suspects(
    explanation: Explanation, gradients: Gradients, suspects: dict[int, str], note: str = ""
) -> Explanation:
    """Every rank must call this."""
    hosts, lines = describe_suspects(suspects, peers_of(gradients))
    table = "\n".join(filter(None, [str(explanation), note, *lines]))
    return dataclasses.replace(
        explanation, _table=table, suspect_ranks=sorted(suspects), suspect_hosts=hosts
    )
