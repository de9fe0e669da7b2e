"""Loops over all the modules, parameters or gradients of a model, which run on every step.

These run in C. Right after a backward, the same loop in Python takes about twice as long.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, TypeVar

_T = TypeVar("_T")


def each(name: str, objects: Iterable[object]) -> list[Any]:
    """The attribute `name` of each object."""
    return list(map(attrgetter(name), objects))


def each_or_none(name: str, objects: Iterable[object]) -> list[Any]:
    return list(map(getattr, objects, repeat(name), repeat(None)))


def identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def pick(items: Sequence[_T], indices: Iterable[int]) -> list[_T]:
    return list(map(items.__getitem__, indices))
