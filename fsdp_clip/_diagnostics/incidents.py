"""Write incidents to the log, and make plain values of the caller's context for them.

Nothing here raises: a report must not end the run that it is about.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from torch import Tensor

from .._core.internals import local_of
from .._core.warn import warn_once
from .._reports import FromTrainer, Incident


def append_to_log(path: Path, incident: Incident, attempt: str) -> None:
    """Add one line of JSON. Whatever goes wrong here, the run goes on.

    Args:
        attempt: An id that changes whenever the run starts or resumes.
    """
    fields = vars(incident) | vars(incident.explanation)
    record = {key: fields[key] for key in fields if key not in ("explanation", "_table")}
    record["context"] = still_plain(incident.context)  # `on_skip` may have added to it
    if not record["nonfinite_buffers"]:
        del record["nonfinite_buffers"]
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"time": time, "attempt": attempt, **record}
    line = json.dumps(_strict(record), allow_nan=False, default=str) + "\n"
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
    """`value` with NaN and inf as strings, as JSON has no such numbers."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(each) for each in value]
    return value


_MOST_ROOM = 8192  # characters of JSON for a whole context
_LEAST_ROOM = 48  # for a value; any number fits
_LONGEST_KEY, _DEEPEST, _WIDEST_INT = 100, 8, 128
_CUT = "..."


def plain_context(context: object) -> dict[str, Any]:
    """The context as a dict that strict JSON can hold, cut to a fixed size."""
    if context is None:
        return {}
    if not issubclass(type(context), (Mapping, FromTrainer)):  # `isinstance` would wake up a proxy
        context = {"value": context}
    plain = _plain(context, _MOST_ROOM, 0)
    return plain if isinstance(plain, dict) else {"value": plain}


def still_plain(context: object) -> object:
    """`context` itself if a log can hold it as it is, so that nothing is cut twice."""
    with contextlib.suppress(Exception):
        if len(json.dumps(context, allow_nan=False)) <= _MOST_ROOM:
            return context
    return plain_context(context)


def _plain(value: Any, room: int, depth: int) -> Any:
    """`value` as strict JSON can hold it, in at most `room` characters."""
    try:
        return _CUT if depth > _DEEPEST else _converted(value, room, depth)
    except Exception:  # the caller's objects run code of their own
        return _text(_unreadable(value), room)


def _converted(value: Any, room: int, depth: int) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and value.bit_length() <= _WIDEST_INT:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, (str, bytes, bytearray)):
        return _text(value[:room], room)
    if isinstance(value, FromTrainer):
        value = value.read()
    if isinstance(value, Mapping):
        return _dict(value, room, depth)
    if isinstance(value, Tensor):
        value = local_of(value)  # only some ranks may have a DTensor here, so it is not gathered
    if hasattr(value, "tolist") and hasattr(value, "ndim"):  # NumPy's arrays too
        if value.ndim == 0:
            return _plain(value.tolist(), room, depth + 1)
        if value.ndim == 1:
            return _list(value[:room].tolist(), room, depth)
        return _list((value[row] for row in range(len(value))), room, depth)
    if isinstance(value, (Sequence, Set)):
        return _list(value, room, depth)
    return _text(value, room)


def _list(items: Iterable[Any], room: int, depth: int) -> list[Any]:
    kept: list[Any] = []
    room -= _size([_CUT])
    for item in items:
        room -= len(", ")
        if room < _LEAST_ROOM:
            return [*kept, _CUT]
        kept.append(_plain(item, room, depth + 1))
        room -= _size(kept[-1])
    return kept


def _dict(mapping: Mapping[Any, Any], room: int, depth: int) -> dict[str, Any]:
    """`_plain` for a mapping. Each key reserves room, so that a long value crowds out no number."""
    kept: dict[str, Any] = {}
    room -= _size({_CUT: _CUT})
    is_whole = True
    for key, value in mapping.items():
        name = _text(key, _LONGEST_KEY)
        needed = _size(name) + len(": , ") + _LEAST_ROOM
        if room < needed:
            is_whole = False
            break
        kept[name] = value
        room -= needed
    names = list(kept)
    if depth == 0:  # the longest values are the ones to be cut
        names.sort(key=lambda name: _size(_plain(kept[name], _MOST_ROOM, 1)))
    for name in names:
        kept[name] = _plain(kept[name], room + _LEAST_ROOM, depth + 1)
        room += _LEAST_ROOM - _size(kept[name])
    return kept if is_whole else {**kept, _CUT: _CUT}


def _text(value: object, room: int) -> str:
    try:
        text = str(value)[:room]
    except Exception:
        text = _unreadable(value)
    if _size(text) <= room:
        return text
    # An escaped character takes up to twelve.
    too_long = bisect_right(range(len(text)), room, key=lambda n: _size(text[:n] + _CUT))
    return text[: too_long - 1] + _CUT


def _unreadable(value: object) -> str:
    return f"<unreadable {type(value).__name__}>"


def _size(plain: object) -> int:
    return len(json.dumps(plain))
