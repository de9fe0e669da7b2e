"""The report of a bad step or a faulty rank, and the file that keeps such reports."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._base.warn import warn_once
from .context import still_plain
from .explain import Explanation

_REASONS = {
    "nonfinite": "a gradient is not finite",
    "overflow": "a gradient overflowed under the loss scale",
    "spike": "its norm of {norm:.4g} is above the limit of {limit:.4g}",
    "requested": "a rank or a rule asked for that",
    "rank": "a rank's own gradient is off, step after step",
    "drift": "copies of a weight differ between ranks",
}
_REPLAYS = {
    None: "",
    "vanished": " It vanished in a second run, so the step was taken. Suspect the hardware.",
    "repeated": " It repeated in a second run.",
}
_LONGEST_CONTEXT = 160  # in a printed report


@dataclass
class Incident:
    """A bad step or a faulty rank, in plain Python values. It prints as a short report."""

    step: int  # from 1, skips included; `on_skip` may put the loop's own number here for the log
    reason: str  # "nonfinite", "overflow", "spike" or "requested"; or else "rank" or "drift"
    total_norm: float
    limit: float  # the threshold of `skip_above`, or inf
    explanation: Explanation
    skipped: bool = True  # False for "rank" and "drift", and for a fault that has vanished
    recent_norms: list[float] = field(default_factory=list)  # of the steps before, oldest first
    context: dict[str, Any] = field(default_factory=dict)  # this rank's
    suspect_contexts: dict[int, dict[str, Any]] = field(default_factory=dict)  # by rank
    replay: str | None = None  # "vanished" or "repeated", if a closure has run the step again

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        added = {"skipped": True, "recent_norms": [], "context": {}, "suspect_contexts": {}}
        vars(self).update(added | state)

    def __str__(self) -> str:
        what = "was skipped" if self.skipped else "showed a fault"
        why = cause_of(self.reason, self.total_norm, self.limit)
        title = f"Step {self.step} {what} ({self.reason}): {why}.{_REPLAYS[self.replay]}"
        lines = [title, str(self.explanation)]
        for rank, context in self.suspect_contexts.items():
            text = json.dumps(context, default=str)  # whose escapes keep it on one line
            if len(text) > _LONGEST_CONTEXT:
                text = f"{text[:_LONGEST_CONTEXT]}..."
            lines.append(f"Context of rank {rank}: {text}")
        return "\n".join(lines)


def cause_of(reason: str, norm: float, limit: float) -> str:
    return _REASONS[reason].format(norm=norm, limit=limit)


def prepared_log(path: Any) -> Path:
    """The log's absolute path, whose folder then exists."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"incident_log must be a path, not {path!r}.")
    log = Path(path).expanduser().absolute()
    cure = "Pass the path of a file that every rank could create."
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"The folder of incident_log cannot be made: {error}. {cure}") from error
    if log.is_dir():
        raise ValueError(f"incident_log is the folder {str(log)!r}. {cure}")
    return log


def append_to_log(path: Path, incident: Incident) -> None:
    """Add one line of JSON. Whatever goes wrong here, the run goes on."""
    fields = vars(incident) | vars(incident.explanation)
    record = {key: fields[key] for key in fields if key not in ("explanation", "_table")}
    record["context"] = still_plain(incident.context)  # `on_skip` may have added to it
    if not record["nonfinite_buffers"]:
        del record["nonfinite_buffers"]
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    line = json.dumps(_strict({"time": time, **record}), allow_nan=False, default=str) + "\n"
    try:
        _append_line(path, line.encode())
    except (OSError, ValueError) as error:
        warn_once(
            f"The incident log cannot be written, so the run goes on without it: {error}",
            never_raise=True,
        )


def _append_line(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)  # an unpickled clipper may be on another machine
    # One write in append mode, so that the lines of two runs do not mix. Without O_NONBLOCK, a
    # pipe that nobody reads would hold this rank, and with it all others.
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
    file = os.open(path, flags, 0o666)
    try:
        if os.fstat(file).st_size:
            os.lseek(file, -1, os.SEEK_END)
            if os.read(file, 1) != b"\n":  # a run was killed in the middle of its line
                line = b"\n" + line
        if os.write(file, line) < len(line):
            raise OSError(f"only a part of the line fitted into {path}")
    finally:
        os.close(file)


def _strict(value: Any) -> Any:
    """JSON has no NaN or inf, so those become strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(each) for each in value]
    return value
