"""`python -m fsdp_clip --report`: sum up the incident logs of a run on one screen."""

from __future__ import annotations

import argparse
import heapq
import textwrap
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from importlib.util import find_spec

from .._reports import printable
from .logs import Attempt, Line, LogError, Logs

_GAP = 10  # steps without an incident that an episode may span
_MOST_EPISODES, _MOST_HOSTS, _WIDTH = 8, 5, 100
_OF_WATCHES = {"diverged", "rank", "drift"}
_LONG_STREAK = 10  # skips in a row


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m fsdp_clip", description="Sum up the incident logs of one run."
    )
    parser.add_argument("--report", nargs="+", action="extend", required=True, metavar="LOG")
    parser.add_argument("--plot", metavar="FILE.png", help="draw the incidents too")
    options = parser.parse_args(arguments)
    if options.plot and not find_spec("matplotlib"):
        parser.exit(2, 'fsdp_clip: --plot needs matplotlib: pip install "fsdp-clip[plot]"\n')
    logs = Logs()
    try:
        for path in options.report:
            logs.read(path)
    except LogError as error:
        parser.exit(2, f"fsdp_clip: {error}\n")
    summary = Summary(logs)
    print("\n".join(_text(summary, logs)), flush=True)
    if options.plot:
        from .plot import plot

        try:
            plot(logs, [each.last_good for each in summary.divergences], options.plot)
        except (OSError, ValueError) as error:
            parser.exit(2, f"fsdp_clip: the plot cannot be saved: {printable(str(error))}\n")


@dataclass(slots=True)
class Episode:
    """Incidents that follow each other closely, or belong to one divergence."""

    first: Line
    last: Line
    last_good: int = -1  # if the run has diverged
    has_risen: bool = False  # the loss
    reasons: dict[str, int] = field(default_factory=dict)
    hosts: dict[str, int] = field(default_factory=dict)

    @property
    def weight(self) -> tuple[bool, int, int]:
        """The watches' reports come first, and overflows last."""
        count = sum(self.reasons.values()) - self.reasons.get("overflow", 0)
        return not _OF_WATCHES.isdisjoint(self.reasons), count, self.first.step


class Summary:
    """All that the report tells, from one pass over the lines."""

    def __init__(self, logs: Logs) -> None:
        self.reasons: Counter[str] = Counter()
        self.hosts: Counter[str] = Counter()
        self.skips = self.vanished = self.episode_count = 0
        self.streak = range(0)  # the last skips in a row
        self.steps: list[int] = []  # the first and the last
        self._spans = {attempt: sorted(ends.items()) for attempt, ends in logs.divergences.items()}
        self._risen = logs.risen
        self._divergences: dict[tuple[Attempt, int], Episode] = {}
        self.largest = heapq.nlargest(_MOST_EPISODES, self._episodes(logs), lambda e: e.weight)
        self.divergences = sorted(self._divergences.values(), key=lambda e: e.first.attempt.start)

    def _episodes(self, logs: Logs) -> Iterator[Episode]:
        """Those that are no divergence."""
        episode = None
        for line in logs.lines():
            if divergence := self._divergence_of(line):
                self._add(line, divergence)
                continue
            if episode is None or line.step > episode.last.step + _GAP:
                yield from [episode] if episode else []
                episode = Episode(line, line)
                self.episode_count += 1
            self._add(line, episode)
        yield from [episode] if episode else []

    def _divergence_of(self, line: Line) -> Episode | None:
        """The steps between the last good one and the report belong to it too."""
        last_good = line.kind.last_good_step
        if last_good is None and (spans := self._spans.get(line.attempt)):
            place = bisect_left(spans, (line.step,))
            if place and line.step <= spans[place - 1][1]:
                last_good = spans[place - 1][0]
        if last_good is None:
            return None
        if (key := (line.attempt, last_good)) not in self._divergences:
            self._divergences[key] = Episode(line, line, last_good, key in self._risen)
            self.episode_count += 1
        return self._divergences[key]

    def _add(self, line: Line, episode: Episode) -> None:
        kind, step = line.kind, line.step
        self.steps = [self.steps[0] if self.steps else step, step]
        self.reasons[kind.reason] += 1
        self.vanished += kind.replay == "vanished"
        if kind.skipped:
            self.skips += 1
            self.streak = range(self.streak.start if step == self.streak.stop else step, step + 1)
        episode.last = line
        episode.reasons[kind.reason] = episode.reasons.get(kind.reason, 0) + 1
        # Once the weights are damaged, and in an overflow, a rank stands out by chance.
        is_by_chance = episode.has_risen and kind.skipped and step > episode.last_good + 1
        for host in () if is_by_chance or kind.reason == "overflow" else kind.hosts:
            self.hosts[host] += 1
            episode.hosts[host] = episode.hosts.get(host, 0) + 1


def _text(summary: Summary, logs: Logs) -> Iterator[str]:
    cut = f" Left out: {_count(logs.cut_lines, 'cut line')}." if logs.cut_lines else ""
    if not summary.steps:
        yield f"There is no incident.{cut}"
        return
    attempts = len({attempt.name or attempt for attempt in logs.attempts})
    incidents, steps = _count(summary.reasons.total(), "incident"), _steps(*summary.steps)
    episodes, skips = _count(summary.episode_count, "episode"), _count(summary.skips, "skip")
    yield f"{incidents} in {steps}, from {_count(attempts, 'attempt')}: {episodes}, {skips}.{cut}"
    yield from _wrapped(f"Reasons: {_tally(summary.reasons, most=8)}")
    yield ""
    yield from _table(summary)
    yield ""
    accused = ", ".join(f"{host} ({n:,})" for host, n in summary.hosts.most_common(_MOST_HOSTS))
    yield from _wrapped(f"Hosts accused most: {accused or 'none'}")
    if latest := _latest_divergence(summary):
        yield f"Last good step: {latest.last_good}"
    yield ""
    yield "What to do next:"
    for advice in list(_advice(summary, logs)) or ["Nothing. No damage shows in this log."]:
        yield from _wrapped(f"- {advice}")


def _table(summary: Summary) -> Iterator[str]:
    shown = [*summary.divergences[::-1], *summary.largest][:_MOST_EPISODES]
    rows = [("Steps", "Began (UTC)", "What happened")]
    for episode in sorted(shown, key=lambda each: each.first.step):
        time = datetime.fromtimestamp(episode.first.time, timezone.utc)
        what = [_tally(Counter(episode.reasons), most=2)]
        if episode.last_good >= 0:
            what.append(f"last good step {episode.last_good}")
        if episode.hosts:
            (host, _), *others = Counter(episode.hosts).most_common()
            what.append(f"suspect {host}" + (f" and {len(others)} more" if others else ""))
        steps = _steps(episode.first.step, episode.last.step).partition(" ")[2]
        rows.append((steps, f"{time:%b %d %H:%M}", "; ".join(what)))
    width = max(len(steps) for steps, _, _ in rows)
    yield from (f"{steps:<{width}}  {time:<12}  {what}" for steps, time, what in rows)
    if hidden := summary.episode_count - len(shown):
        yield f"({_count(hidden, 'more episode')})"


def _latest_divergence(summary: Summary) -> Episode | None:
    """The first one of the last attempt that has any. What followed it builds on its damage."""
    attempts = [each.first.attempt for each in summary.divergences]
    return summary.divergences[attempts.index(attempts[-1])] if attempts else None


def _advice(summary: Summary, logs: Logs) -> Iterator[str]:
    if latest := _latest_divergence(summary):
        yield from _after_a_divergence(latest, summary, logs)
    elif len(summary.streak) >= _LONG_STREAK and summary.streak[-1] == summary.steps[-1]:
        yield (
            f"The log ends with {len(summary.streak):,} skips in a row. If the run ended there, "
            f"resume from a checkpoint of step {max(summary.streak.start - 2, 0)} or earlier."
        )
    if summary.reasons["drift"]:
        yield (
            "Copies of a weight have drifted apart, and will not heal. Resume without the "
            "suspect's host. If all are suspects, look for a missing sync, seed or mark."
        )
    if summary.reasons["rank"]:
        yield "A rank was off step after step. Check its data and loss weights, and then its host."
    if summary.vanished:
        yield f"{_count(summary.vanished, 'fault')} vanished in a second run. Suspect the hardware."
    bad_steps = sum(summary.reasons[reason] for reason in ("spike", "nonfinite", "loss"))
    bad_steps -= summary.vanished
    (host, most), *_ = summary.hosts.most_common(1) or [("", 0)]
    if most >= 3 and 2 * most > summary.hosts.total():
        yield (
            f"Most suspects are on {host}. Move its ranks to another host. If the reports follow "
            "them, their data is bad, and else the machine."
        )
    elif bad_steps and summary.hosts and not latest:
        yield "No host keeps coming up, so suspect the data. See suspect_contexts in the log."
    elif bad_steps and not latest:
        yield "No rank is named. Pass blame=True, or else look at the model and the schedule."


def _after_a_divergence(latest: Episode, summary: Summary, logs: Logs) -> Iterator[str]:
    good, attempt = latest.last_good, latest.first.attempt
    what = "diverged" if latest.has_risen else "ended in skips"
    yield (
        f"The run {what} after step {good}. Resume from a checkpoint of that step or an earlier "
        f"one, and leave out the batches from step {good + 1} on, or lower the learning rate. If "
        "the data changed there on purpose, or the loss has come back, go on."
    )
    if any(other.start > attempt.start and other.name != attempt.name for other in logs.attempts):
        yield f"The run was started again later. Check that it went back to step {good} or earlier."
    if (lowest := min(each.last_good for each in summary.divergences)) < good:
        yield f"An earlier attempt went bad after step {lowest}. Check that the run went back then."


def _tally(reasons: Counter[str], most: int) -> str:
    """The watches' reports come first, as they are few and matter most."""
    order = sorted(reasons, key=lambda reason: (reason not in _OF_WATCHES, -reasons[reason]))
    parts = [f"{reasons[reason]:,} {reason}" for reason in order[:most]]
    others = sum(reasons[reason] for reason in order[most:])
    return ", ".join([*parts, f"{others:,} other"] if others else parts)


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
