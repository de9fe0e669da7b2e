"""The report of a skipped step, and the file to which such reports are appended."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from .._base.warn import warn_once
from .._ranks import collectives, exchange
from .._ranks.axis import this_rank
from .explain import Explanation

_REASONS = {
    "nonfinite": "a gradient is not finite",
    "overflow": "a gradient overflowed under the loss scale",
    "spike": "its norm of {norm:.4g} is above the limit of {limit:.4g}",
    "requested": "a rank or a rule asked for that",
}


@dataclass
class Incident:
    """One skipped step, in plain Python values. It prints as a short report."""

    step: int  # from 1, skips included; `on_skip` may put the loop's own number here for the log
    reason: str  # "nonfinite", "overflow", "spike" or "requested"
    total_norm: float
    limit: float  # the threshold of `skip_above`, or inf
    explanation: Explanation

    def __str__(self) -> str:
        why = _REASONS[self.reason].format(norm=self.total_norm, limit=self.limit)
        return f"Step {self.step} was skipped ({self.reason}): {why}.\n{self.explanation}"


def reason_for(finite: bool, norm: float, limit: float, loss_scale: float) -> str:
    if not finite:
        return "overflow" if loss_scale > 1 else "nonfinite"
    return "requested" if norm <= limit else "spike"


def announce(
    incident: Incident,
    on_skip: Callable[[Incident], object] | None,
    log: str | os.PathLike[str] | None,
    hops: list[collectives.Hop],
) -> None:
    """Every rank calls `on_skip`, after the last collective. The lowest one writes the log."""
    writes = log is not None and -exchange.largest([-this_rank()], hops) == this_rank()
    try:
        if on_skip is not None:
            on_skip(incident)
    finally:
        if log is not None and writes:
            _append(log, incident)


def _append(path: str | os.PathLike[str], incident: Incident) -> None:
    """Add one line of JSON. Whatever goes wrong here, the run goes on."""
    fields = vars(incident) | vars(incident.explanation)
    record = {key: fields[key] for key in fields if key not in ("explanation", "_table")}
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


def _append_line(path: str | os.PathLike[str], line: bytes) -> None:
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
            raise OSError(f"only a part of the line fitted into {os.fspath(path)}")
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
