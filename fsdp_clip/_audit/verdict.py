"""The verdict on one clip, from all ranks' holdings. It communicates nothing."""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .._core.layout import ranks_text, world_size
from .replicas import Replicas
from .summary import CompactAxis, Problem, RankSummary, norm_of

_NORM_TOLERANCE = 0.02
_CALL = "fsdp_clip.clip_grad_norm_(model, max_norm)"
_OTHERS = "Give it pp_mesh in a pipeline, and mark_sharded any experts that are split by hand."
_SYNC = (
    "Average the gradients before the clip: under DDP, run the forward through the wrapper, and "
    "the last backward outside no_sync()."
)
_START_ALIKE = (
    "ranks {0[0]} and {0[1]} hold {1}equal weights with other gradients, and this norm counts "
    "both. That is right for stages or experts that start alike. Replicas or tied weights would "
    "have to be synced."
)


class Verdict(NamedTuple):
    word: str | None  # None if the clip is worth no verdict
    site: str
    text: str  # the report, or why there is none
    token: str  # tells it from every other verdict
    printer: int | None = 0  # the rank that is to print it
    expects_more: bool = False


def report(word: str, site: str, *lines: str) -> Verdict:
    text = "\n  ".join(filter(None, lines))
    return Verdict(word, site, f"fsdp_clip audit: {word}. {text}", uuid.uuid4().hex)


def judge(summaries: list[RankSummary], absent: int) -> Verdict:
    """The verdict on one clip. `absent` is the number of ranks that have not made the call."""
    summaries = sorted(summaries, key=lambda each: each.rank)
    printer = max(summaries, key=lambda each: each.round)
    verdict = _Case(summaries, absent).verdict()
    expects_more = any(each.expects_more for each in summaries)
    return verdict._replace(printer=printer.rank, expects_more=expects_more)


class _Case:
    """The evidence on one clip, and the reasoning from it to a verdict."""

    def __init__(self, summaries: list[RankSummary], absent: int) -> None:
        self._summaries, self._absent = summaries, absent
        self._filled = [each for each in summaries if each.parts]
        self._first = (self._filled or summaries)[0]
        self._call = f"{self._first.name} at {self._first.site}"
        self._problems = list(dict.fromkeys(f for each in summaries for f in each.problems))
        parts = [part for each in self._filled for part in each.parts]
        self._is_finite = all(math.isfinite(part.norm + part.weights.squares) for part in parts)
        self._copies = Replicas(summaries if self._is_finite else [], self._first.order)
        total, within = self._copies.total, self._copies.within.values()
        self._has_others = bool(absent) or any(norm and not _match(norm, total) for norm in within)

    def verdict(self) -> Verdict:
        if missed := next((each for each in self._problems if each.is_certain), None):
            return self._on_missed_gradients(missed)
        if obstacle := self._obstacle():
            return self._report("unsure", f"{self._call} cannot be checked here.", obstacle)
        if not self._copies.total:
            return self._without_a_norm()
        if failed := next((each for each in self._summaries if each.error), None):
            return self._on_an_error(failed)
        return self._on_the_norm()

    def _obstacle(self) -> Problem | None:
        """Why the clip cannot be judged, if it cannot."""
        if cause := next(
            (each.failure_to_look for each in self._summaries if each.failure_to_look), None
        ):
            return Problem(cause, cure="")
        if len({each.order for each in self._filled}) > 1:
            return Problem("the ranks take norms of different orders.", cure="")
        # A list of FSDP1's shards that is filtered by `.grad` may be empty, and show no group.
        is_made_up_for = not self._absent and any(not each.sections for each in self._summaries)
        lacks_shards = self._copies.is_short and not is_made_up_for
        if lacks_shards or (self._absent and not self._copies.total):
            return Problem(
                "not all ranks that hold these parameters made this call, with these parameters.",
                cure=f"On every rank, call {_CALL}.",
            )
        return None

    def _without_a_norm(self) -> Verdict:
        if doubt := next((each for each in self._problems if not each.needs_a_norm), None):
            return self._report("unsure", f"{self._call} may miss gradients.", doubt)
        reason = "the gradients were 0" if self._is_finite else "the gradients were not finite"
        reason = reason if self._filled else "it saw no gradient"
        return Verdict(None, self._first.site, reason, uuid.uuid4().hex)

    def _on_an_error(self, failed: RankSummary) -> Verdict:
        head = (
            f"{self._call} is about to raise, though the true norm is {self._copies.total:.6g}.\n"
            f"  Error: {failed.error}"
        )
        if failed.cause:
            return self._report("wrong", head, Problem(failed.cause))
        return self._report("unsure", head, Problem("not the model's layout.", cure=""))

    def _on_missed_gradients(self, missed: Problem) -> Verdict:
        head = f"{self._call} misses gradients."
        failed = any(each.error for each in self._summaries)
        if self._copies.total and not (failed or self._obstacle()):
            norms = self._norms_in_use()
            rank = min(norms, key=norms.__getitem__)
            if not _match(norms[rank], self._copies.total):  # it knows of those that are missed
                head = f"{self._theirs(norms, rank)} The true norm is {self._copies.total:.6g}."
        return self._report("wrong", head, missed)

    def _on_the_norm(self) -> Verdict:
        copies, norms = self._copies, self._norms_in_use()
        worst = max(norms, key=lambda rank: _error(norms[rank], copies.total))
        is_right = _match(norms[worst], copies.total)
        low = [rank for rank, norm in norms.items() if self._is_below_its_own(rank, norm)]
        if low and not is_right:
            worst = min(low, key=norms.__getitem__)
        theirs = self._theirs(norms, worst)
        head = f"{theirs} The true norm is {copies.total:.6g}."
        if self._has_others and not is_right:
            head = (
                f"{theirs} The true norm is {copies.within[worst]:.6g} within its parameters' "
                f"groups, and {copies.total:.6g} over all ranks that called."
            )

        are_high = all(norms[rank] > copies.within[rank] * (1 + _NORM_TOLERANCE) for rank in norms)
        counts_others = self._has_others and (is_right or are_high)
        if not counts_others and (ranks := copies.unsynced()):
            cause = f"ranks {ranks[0]} and {ranks[1]} hold equal weights, but other gradients."
            head = f"{theirs} The replicas are not synced."
            return self._report("wrong", head, Problem(cause, _SYNC, is_certain=True))
        if not is_right and (low or not self._has_others):
            if caveat := self._caveat():
                return self._report("unsure", head, Problem(caveat, cure=""))
            return self._report("wrong", head, self._why_it_is_off(norms[worst]))
        if doubt := self._doubt(is_right):
            return self._report("unsure", head, doubt)
        return self._report("ok", "\n  Note: ".join([head, *self._notes()]))

    def _theirs(self, norms: dict[int, float], rank: int) -> str:
        verb = "was given" if self._first.takes_two_calls else "gave"
        return f"{self._call} {verb} {norms[rank]:.6g} on rank {rank}."

    def _notes(self) -> Iterator[str]:
        """What a right norm may hide, and only the script's author can judge."""
        if left_out := max(each.left_out for each in self._summaries):
            yield (
                f"it leaves out {left_out} of the model's parameters that have gradients. That is "
                "right only if you mean it to."
            )
        if ranks := self._copies.partly_unsynced():
            yield _START_ALIKE.format(ranks, "some ")

    def _norms_in_use(self) -> dict[int, float]:
        """The norm by which each rank has clipped. Empty stages, which scale nothing, have none."""
        norms = {each.rank: each.norm for each in self._summaries}
        for depth in range(max(len(each.terms) for each in self._summaries)):
            along: dict[tuple[CompactAxis, float], list[int]] = defaultdict(list)
            for each in self._summaries:
                if depth < len(each.terms):
                    along[each.terms[depth]].append(each.rank)
            for (_, order), ranks in along.items():
                norms.update(dict.fromkeys(ranks, norm_of([norms[r] for r in ranks], order)))
        team_of = self._copies.team_of
        teams = {team_of[each.rank] for each in self._filled}
        return {
            r: norm for r, norm in norms.items() if team_of[r] in teams or self._copies.is_short
        }

    def _is_below_its_own(self, rank: int, norm: float) -> bool:
        """Whether `norm` is below that of the rank's team, which no other stage could explain."""
        own = self._copies.within[rank]
        return self._first.order > 0 and not math.inf > norm >= own * (1 - _NORM_TOLERANCE)

    def _caveat(self) -> str | None:
        last = max(each.round for each in self._summaries)
        if any(each.expects_more and each.round < last for each in self._summaries):
            return "some ranks may have had more calls to make with this norm."
        return next((each.caveat for each in self._filled if each.caveat), None)

    def _why_it_is_off(self, norm: float) -> Problem:
        cause = next((each.cause for each in self._summaries if each.cause), None)
        scale = self._first.loss_scale
        if scale != 1:
            scaled = f"the gradients still carry the loss scale of {scale:g}."
            unscale = "Call scaler.unscale_(optimizer) before the clip."
            if _match(norm / scale, self._copies.total):
                return Problem(scaled, unscale)
            return Problem(
                f"{scaled} Also, {cause}" if cause else scaled, f"{unscale} {self._cure()}"
            )
        if cause:
            return Problem(cause)
        if self._first.takes_two_calls:
            if norm < self._copies.total:
                return Problem("that norm leaves out some of these gradients, or of their shards.")
            return Problem("that norm counts some gradients twice, or some that no call scales.")
        if any(each.is_16_bit for each in self._summaries):
            return Problem("it adds up in 16 bits, where the sum overflows or loses its precision.")
        return Problem(
            "it adds up in float32, which loses precision or overflows on large tensors."
        )

    def _doubt(self, is_right: bool) -> Problem | None:
        """Why a norm that may be right does not earn an `ok`, if it does not."""
        copies = self._copies
        if self._problems:
            return self._problems[0]
        if self._absent:
            return Problem(
                f"{self._absent} of the ranks did not make this call. If they hold replicas, they "
                "are not clipped. If they hold other stages, this norm may leave them out.",
                cure="",
            )
        if ranks := copies.differing_lists():
            return Problem(
                f"ranks {ranks[0]} and {ranks[1]} have passed other gradients on one mesh."
            )
        if ranks := copies.differing_replicas():
            return Problem(
                f"the parameters say that ranks {ranks[0]} and {ranks[1]} hold replicas, but their "
                "weights or gradients differ.",
                cure="",
            )
        if not is_right:
            return Problem(
                "some ranks hold other weights, and this norm does not count each of those once. "
                "That is right if they train another model. It is not for pipeline stages, experts "
                "that are split by hand, or replicas that have drifted apart.",
                cure=f"For stages and experts, call {_CALL} in its place. {_OTHERS}",
            )
        if ranks := copies.unsynced():
            return Problem(_START_ALIKE.format(ranks, ""), cure="")
        return None

    def _cure(self) -> str:
        advice = next((each.advice for each in self._summaries if each.advice), "")
        is_patchable = all(each.is_patchable for each in self._summaries)
        if is_patchable and not self._has_others:
            return f"Run the same command without --audit, or call {_CALL}.{advice}"
        may_have_others = self._has_others or (len(self._summaries) > 1 and not self._filled)
        return f"In its place, call {_CALL}.{advice}" + (f" {_OTHERS}" if may_have_others else "")

    def _report(self, word: str, head: str, problem: Problem | None = None) -> Verdict:
        lines = []
        if problem:
            is_a_guess = word == "wrong" and not problem.is_certain
            cure = self._cure() if problem.cure is None else problem.cure
            lines = [f"{'Likely cause' if is_a_guess else 'Cause'}: {problem.cause}"]
            lines += [f"Cure: {cure}"] if cure else []
        covered = f"Covered: {ranks_text(each.rank for each in self._summaries)} of {world_size()}."
        return report(word, self._first.site, head, *lines, covered)


def _error(norm: float, true_norm: float) -> float:
    return abs(norm / true_norm - 1) if math.isfinite(norm) else math.inf


def _match(norm: float, true_norm: float) -> bool:
    return _error(norm, true_norm) <= _NORM_TOLERANCE
