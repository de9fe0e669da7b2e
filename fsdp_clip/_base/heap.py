"""Find the objects of some classes, where nothing leads to them."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

_FROZEN_BY_PYTHON = 1000  # some releases of it freeze a few hundred objects of their own


def user_has_frozen() -> bool:
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON


def instances_of(*kinds: type) -> list[Any]:
    """Those of the whole process, except for any that `gc.freeze()` has hidden.

    This goes by type, as `isinstance` would wake up proxies. And it runs no Python code while it
    holds the collector's list. That would let another thread go on, and a thread that is building
    a tuple fails with a SystemError if anybody else holds that tuple.
    """
    wanted = {id(family) for kind in kinds for family in _family_of(kind)}
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    choose = compress(objects, map(wanted.__contains__, map(id, map(type, objects))))
    let_go: Iterator[Any] = iter(objects.clear, None)
    return list(chain(fill, choose, let_go))


def _family_of(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(each for child in children for each in _family_of(child))]
