"""Read the incident logs of any release. A line leaves some 40 bytes in memory."""

from __future__ import annotations

import functools
import json
import math
import re
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch

from .._reports import printable

_START = '{"time": "'  # of every line that we write
_LONGEST_LINE = 2**24  # characters; 100,000 ranks take a quarter of that
_MOST_CURVES = 20
# Most of a line is floats that no report reads. Leaving them as text takes a third of the time.
_decode = json.JSONDecoder(parse_float=str.strip).decode


class LogError(Exception):
    """A file cannot be read as an incident log."""


class Kind(NamedTuple):
    """What many lines have in common."""

    reason: str
    skipped: bool
    replay: str | None
    hosts: tuple[str, ...]
    last_good_step: int | None


@dataclass(eq=False)
class Attempt:
    """The lines of one file that a run wrote between two starts."""

    name: str | None  # earlier releases gave none
    start: tuple[float, int]  # the time of its first line, and then that line's place


class Line(NamedTuple):
    step: int
    time: float
    norm: float
    loss: float
    kind: Kind
    attempt: Attempt


class Curve(NamedTuple):
    """The steps that led up to a divergence."""

    step: int
    norms: list[float]
    losses: list[float]


class Logs:
    """The incidents of one run, from any number of files.

    Attributes:
        cut_lines: How many lines a kill has left unfinished.
        divergences: By attempt and last good step, the last step that belongs to it.
        risen: Those of them in which the loss rose. In the others, the run only skipped.
    """

    def __init__(self) -> None:
        self.cut_lines = 0
        self.attempts: list[Attempt] = []
        self.divergences: dict[Attempt, dict[int, int]] = {}
        self.risen: set[tuple[Attempt, int | None]] = set()
        self.curves: deque[Curve] = deque(maxlen=_MOST_CURVES)
        self._steps, self._times = array("q"), array("d")
        self._norms, self._losses = array("f"), array("f")
        self._kinds: list[Kind] = []
        self._attempts: list[Attempt] = []
        self._known_kinds: dict[tuple[Any, ...], Kind] = {}
        self._in_file: dict[str | None, Attempt] = {}

    def read(self, path: str) -> None:
        self._in_file.clear()  # so a copy of a file counts as a later attempt, and not twice
        try:
            with open(path, encoding="utf-8", errors="replace") as file:
                texts = iter(functools.partial(file.readline, _LONGEST_LINE), "")
                for number, text in enumerate(texts, 1):
                    if not self._add_text(text):
                        raise LogError(
                            f"line {number} of {printable(path)} is no incident. It begins with "
                            f"{text[:40].rstrip()!a}. Pass the file that incident_log= names, as "
                            "it was written: one JSON object a line, in UTF-8 and not compressed."
                        )
        except OSError as error:
            raise LogError(
                f"{printable(path)} cannot be read: {error.strerror}. Pass the file that "
                "incident_log= names. A run without any incident writes none."
            ) from error

    def _add_text(self, text: str) -> bool:
        """Returns whether such a line can be in a log."""
        if len(text) == _LONGEST_LINE:
            return False
        # A crash may leave zeros, and an editor a byte order mark.
        text = text.strip(" \t\n\0\ufeff")
        try:
            fields = _decode(text)
        except json.JSONDecodeError as error:
            self.cut_lines += bool(text)
            is_malformed = text.startswith((",", "]", "}"), error.pos)  # a cut leaves none too many
            return _START.startswith(text[: len(_START)]) and not is_malformed
        except (ValueError, RecursionError):
            return False
        try:
            self._add(fields)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            return False
        return True

    def _add(self, fields: dict[str, Any]) -> None:
        step, kind, loss = _step_number(fields["step"]), self._kind_of(fields), fields.get("loss")
        time, norm = datetime.fromisoformat(fields["time"]).timestamp(), float(fields["total_norm"])
        attempt = self._attempt_of(fields.get("attempt"), step, kind, time)
        self._steps.append(step)
        self._times.append(time)
        self._norms.append(norm)
        self._losses.append(math.nan if loss is None else float(loss))
        self._kinds.append(kind)
        self._attempts.append(attempt)
        if kind.last_good_step is not None:
            ends = self.divergences.setdefault(attempt, {})
            ends[kind.last_good_step] = max(step, ends.get(kind.last_good_step, step))
        if kind.reason == "diverged":
            self.risen.add((attempt, kind.last_good_step))
            norms, losses = (fields.get(key, ()) for key in ("recent_norms", "recent_losses"))
            self.curves.append(
                Curve(step, [*map(float, norms), norm], [*map(float, losses), self._losses[-1]])
            )

    def _kind_of(self, fields: dict[str, Any]) -> Kind:
        reason, replay = fields["reason"], fields.get("replay")
        skipped = fields.get("skipped", True)  # the first logs lack it, and hold only skips
        hosts, last_good = fields.get("suspect_hosts", []), fields.get("last_good_step")
        if not isinstance(hosts, list):
            raise TypeError
        key = reason, skipped, replay, last_good, *hosts
        if key not in self._known_kinds:
            self._known_kinds[key] = Kind(
                printable(reason),
                bool(skipped),
                replay,
                tuple(map(printable, hosts)),
                None if last_good is None else _step_number(last_good),
            )
        return self._known_kinds[key]

    def _attempt_of(self, name: str | None, step: int, kind: Kind, time: float) -> Attempt:
        """Without an id, a new attempt shows in a step that goes back, or is logged again."""
        attempt = self._in_file.get(name)
        if attempt and name is None:
            is_again = step == self._steps[-1] and _event(kind) == _event(self._kinds[-1])
            attempt = None if is_again or step < self._steps[-1] else attempt
        if attempt is None:
            attempt = self._in_file[name] = Attempt(name, (time, len(self._steps)))
            self.attempts.append(attempt)
        return attempt

    def lines(self) -> Iterator[Line]:
        """In the order of their steps. Of a step that was run again, only the last attempt's."""
        if not self._steps:
            return
        order = torch.frombuffer(self._steps, dtype=torch.int64).argsort(stable=True)
        places = chain.from_iterable(part.tolist() for part in order.split(2**16))
        for step, group in groupby(places, self._steps.__getitem__):
            of_step = list(group)
            for place in of_step if len(of_step) == 1 else self._of_last_attempts(of_step):
                values = self._times[place], self._norms[place], self._losses[place]
                yield Line(step, *values, self._kinds[place], self._attempts[place])

    def _of_last_attempts(self, places: list[int]) -> list[int]:
        places.sort(key=lambda place: self._attempts[place].start)
        last = {_event(self._kinds[place]): self._attempts[place] for place in places}
        return [at for at in places if self._attempts[at] is last[_event(self._kinds[at])]]


def _event(kind: Kind) -> str:
    """A step may be bad, for whatever reason, and also be the one in which a watch reports."""
    return "bad step" if kind.skipped or kind.replay else kind.reason


def _step_number(value: Any) -> int:
    """`on_skip` may have put in a number that the log has as text, such as "tensor(5)"."""
    return value if type(value) is int else int(re.findall(r"\d+", value)[0])
