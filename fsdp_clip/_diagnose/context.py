"""Make plain values of the caller's facts about a step. Whatever they are, this never raises."""

from __future__ import annotations

import contextlib
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.dtensor import local_of

_MOST_ROOM = 8192  # characters of JSON for a whole context
_LEAST_ROOM = 48  # for a value; any number fits
_LONGEST_KEY, _DEEPEST, _WIDEST_INT = 100, 8, 128
_CUT = "..."


class FromTrainer(NamedTuple):
    """What an adapter passes as the context."""

    step: int | None  # the trainer's own number, which takes the place of the clipper's
    read: Callable[[], Mapping[str, Any]]  # this may sync, so it waits for an incident


Context = Mapping[str, Any] | FromTrainer | None


def trainers_step(context: object) -> int | None:
    return context.step if type(context) is FromTrainer else None


def plain_context(context: object) -> dict[str, Any]:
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
    """As strict JSON can hold it, in at most `room` characters."""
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
    """Each key reserves some room, so that a long value crowds out no number."""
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
