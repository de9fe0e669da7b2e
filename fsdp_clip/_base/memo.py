"""The one cache of the package. It holds plans, and the parts from which they are made.

Note [The memo]
  1. A key holds everything that its value depends on, except the process groups and the marks.
     When those change, the whole memo is emptied.
  2. A key names an object by its id. That object is then an owner of the entry, and the entry
     dies with it. Nothing here keeps a model, a parameter, a mesh or a group alive.
  3. Filling an entry never communicates, so ranks may disagree about what they remember.
  4. Each thread has a memo of its own, which forgets what it has used least recently.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from typing import Any, TypeVar

from .._torch import groups

_T = TypeVar("_T")

# Sizes count parameters. The memo holds about 200 small entries, or a few of any size.
_CAPACITY, _OVERHEAD, _FEW = 50_000, 250, 16


class Compared(list[Any]):
    """A part of a key that is compared but not hashed, because hashing its items is slow."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


def identities(objects: Iterable[object]) -> bytes:
    """The ids of `objects`, for a key. A tuple holds them side by side, so no int need be made."""
    held = tuple(objects)
    return ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)


class _Entry:
    def __init__(self, value: Any, owners: Iterable[object], size: int) -> None:
        self.value, self.size, self.last_use = value, size + _OVERHEAD, _memo.clock
        self.dead_owners: list[object] = []
        note_death = self.dead_owners.append
        self.owners = [weakref.ref(owner, note_death) for owner in owners]


class _Memo(threading.local):
    def __init__(self) -> None:
        self.epoch: Hashable = None
        self.clock = 0
        self.entries: dict[Hashable, _Entry] = {}


class _Version:
    """A new one stands for each state of the marks. It is an object, which a compiler guards."""


_memo = _Memo()
_version = _Version()


def invalidate() -> None:
    """Make the next `refresh` of every thread forget everything."""
    global _version
    _version = _Version()


def marks_version() -> object:
    return _version


def refresh() -> None:
    """Forget everything if groups or marks have changed. Every call starts with this."""
    epoch = groups.epoch(), _version
    if epoch != _memo.epoch:
        _memo.epoch, _memo.entries = epoch, {}


def recall(key: Hashable) -> Any:
    """The value that was stored for `key`, or None."""
    entry = _memo.entries.get(key)
    if entry is None or entry.dead_owners:
        return None
    entry.last_use = _memo.clock = _memo.clock + 1
    return entry.value


def store(key: Hashable, value: _T, owners: Iterable[object] = (), size: int = 0) -> _T:
    entries = _memo.entries
    _memo.clock += 1
    entries[key] = _Entry(value, owners, size)
    total = sum(entry.size for entry in entries.values())
    if total > _CAPACITY and len(entries) > _FEW:
        uses = [(0 if e.dead_owners else e.last_use, e.size, k) for k, e in entries.items()]
        for _, freed, old in sorted(uses, key=itemgetter(0))[:-_FEW]:
            if total > _CAPACITY // 2:  # well below the limit, so that this runs seldom
                total -= freed
                del entries[old]
    return value


def remembered(key: Hashable, make: Callable[[], _T], *owners: object) -> _T:
    value = recall(key)
    return store(key, make(), owners) if value is None else value
