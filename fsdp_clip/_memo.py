"""Local memos of what follows from the process groups alone.

A memo holds no tensor, mesh or group alive. Filling one never communicates, so ranks may
disagree about what they remember.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from . import _private

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


class _Memos(threading.local):
    def __init__(self) -> None:
        self.epoch: Hashable = None
        self.tables: defaultdict[object, dict[Any, Any]] = defaultdict(dict)


_memos = _Memos()
_generation = 0


def invalidate() -> None:
    """Make every thread's next `refresh` forget everything."""
    global _generation
    _generation += 1


def refresh() -> Hashable:
    """Forget everything if groups or marks have changed. Returns a token of their state."""
    epoch = _private.group_epoch(), _generation
    if epoch != _memos.epoch:
        _memos.epoch = epoch
        _memos.tables.clear()
    return epoch


def by_value(function: _F) -> _F:
    """Remember the result for equal arguments."""

    @functools.wraps(function)
    def remembered(*arguments: Hashable) -> Any:
        table = _memos.tables[function]
        found = table.get(arguments)
        if found is None:
            found = table[arguments] = function(*arguments)
        return found

    return cast(_F, remembered)


def by_identity(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Remember the result for this very object, for as long as it lives."""

    @functools.wraps(function)
    def remembered(owner: Any) -> _T:
        table, key = _memos.tables[remembered], id(owner)
        found = table.get(key)
        if found is None:
            found = table[key] = function(owner), weakref.ref(owner, lambda _: table.pop(key, None))
        return found[0]

    return remembered


def known(remembered: Callable[[Any], _T]) -> dict[int, tuple[_T, object]]:
    """A `by_identity` function's results so far, by id, for a loop that cannot afford calls."""
    return _memos.tables[remembered]
