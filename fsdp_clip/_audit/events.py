"""What a patch has seen and done, in this process and in others, and the line that sums it up."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .._core.warn import callers_frame

VERDICTS = ("wrong", "unsure", "ok")
UNJUDGED, REPLACED, LEFT_ALONE = "unjudged", "replaced", "left alone"

_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_NO_CLIP = (
    "fsdp_clip saw no clip: nothing called clip_grad_norm_ of torch, FSDP1 or Accelerate, or "
    "torch's clip_grads_with_norm_. The script does not clip, clips in a way of its own, or clips "
    "in a process that the patch does not reach."
)


class Event(NamedTuple):
    """Something that a patch has seen. Ranks that saw the same thing note equal events."""

    kind: str  # a verdict, or one of the three other kinds
    site: str
    detail: str = ""  # what tells one verdict from another, or why a clip got none


class EventLog:
    """A set of events. All processes that have the same `path` share theirs through that file."""

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._own: set[Event] = set()

    def note(self, event: Event) -> None:
        if event in self._own:
            return
        self._own.add(event)
        if self._path:  # a child may outlive the command, which removes the file's folder
            with contextlib.suppress(OSError), open(self._path, "a") as file:
                file.write(as_text([event]))

    def has(self, kind: str) -> bool:
        return any(event.kind == kind for event in self._own)

    def events(self) -> set[Event]:
        if self._path:
            with contextlib.suppress(OSError), open(self._path) as file:
                return self._own | from_text(file.read())
        return set(self._own)


def say(text: str) -> None:
    """Print to stderr, which may be closed. One write keeps the ranks' lines from mixing."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def as_text(events: Iterable[Event]) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)


def from_text(text: str) -> set[Event]:
    return {Event(*json.loads(line)) for line in text.split("\n")[:-1]}


def launchers_rank() -> int:
    """The rank that a launcher has given this process, with or without a process group."""
    given = (os.environ.get(name, "") for name in _RANKS)
    return next((int(rank) for rank in given if rank.isdigit()), 0)


def verdicts_in(events: set[Event]) -> Counter[str]:
    return Counter(event.kind for event in events if event.kind in VERDICTS)


def summary_line(events: set[Event]) -> str:
    if not events:
        return _NO_CLIP
    sentences, counts = [], verdicts_in(events)
    judged = {event.site for event in events if event.kind in VERDICTS}
    if judged:
        by_verdict = ", ".join(f"{counts[word]} {word}" for word in VERDICTS if counts[word])
        sentences.append(f"It judged the clip at {_listed(judged)}: {by_verdict}.")
    unjudged = [event for event in events if event.kind == UNJUDGED and event.site not in judged]
    for reason in sorted({event.detail for event in unjudged}):
        sites = {event.site for event in unjudged if event.detail == reason}
        sentences.append(f"It gave no verdict at {_listed(sites)}, where {reason}.")
    if sites := {event.site for event in events if event.kind == REPLACED}:
        sentences.append(f"It replaced the clip at {_listed(sites)}.")
    if sites := {event.site for event in events if event.kind == LEFT_ALONE}:
        sentences.append(f"It did not replace clip_grads_with_norm_ at {_listed(sites)}.")
    return " ".join(["fsdp_clip summary:", *sentences])


def _listed(sites: set[str]) -> str:
    shown = sorted(sites)[:4]
    rest = len(sites) - len(shown)
    return " and ".join([*shown, f"{rest} more lines"] if rest else shown)


def calling_site() -> str:
    """The file and line that called one of the functions that we have replaced."""
    frame, _ = callers_frame()
    return _named(frame.f_code.co_filename, frame.f_lineno) if frame else "an unknown line"


@functools.cache
def _named(file: str, line: int) -> str:
    """A call site, without the working directory or the folder of installed packages."""
    file = file.rpartition(f"site-packages{os.sep}")[2]
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
