"""The result of a walk over some modules, kept for as long as they provably have not changed.

Right after a backward, the caches of the CPU are cold, and a walk in Python waits for memory at
every module. Checking kept tables in a few tight loops in C is about twice as fast.

Note [A snapshot keeps no model alive]
  It refers to the inner modules, but to no root, and is dropped as soon as a root dies. An inner
  module may lead back to its root, as under FSDP. Only the garbage collector could free such a
  model in any case, so all snapshots are dropped when a full collection starts.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Hashable
from itertools import chain, compress
from operator import itemgetter
from typing import Any

from torch import nn

from .._base.memo import identities
from .._torch.modules import CHILDREN, PARAMETERS
from .readers import READERS, Reader
from .selection import walk

_MOST = 64
_tables_of = itemgetter(CHILDREN, PARAMETERS)
_snapshots: dict[bytes, Snapshot] = {}


class Snapshot:
    def __init__(self, roots: list[nn.Module]) -> None:
        modules, self.parameters, trail = walk(roots)
        self.key = identities(trail)
        self.notes: dict[Hashable, Any] = {}  # what others derive from exactly these modules
        self._inner = modules[len(roots) :]
        self._units = []
        for reader in READERS:
            kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, reader.UNIT)}
            if is_unit := kinds and [type(module) in kinds for module in modules]:
                self._units.append((reader, list(compress(range(len(modules)), is_unit))))
        self._attributes = list(map(vars, self._inner))
        self._tables: list[Any] = []  # all that the fingerprint names is held, so no id comes back
        self._fingerprint = self._take_fingerprint(roots, keep=True)
        self._refs: list[weakref.ref[nn.Module]] = []

    def _take_fingerprint(self, roots: list[nn.Module], keep: bool = False) -> object:
        attributes = [*map(vars, roots), *self._attributes]
        try:
            tables = list(chain.from_iterable(map(_tables_of, attributes)))
        except KeyError:
            return None
        if keep:
            if not all(isinstance(table, dict) for table in tables):
                return None  # TorchScript keeps its modules' contents out of sight
            self._tables = tables
        # The collector lists a module's class and attributes, and a table's values.
        contents = gc.get_referents(*self._inner, *self._tables)
        sizes = list(map(len, chain(attributes, self._tables)))
        return identities((*map(type, roots), *tables, *contents)), sizes

    def fits(self, roots: list[nn.Module]) -> bool:
        return self._fingerprint is not None and self._fingerprint == self._take_fingerprint(roots)

    def modules(self, roots: list[nn.Module]) -> list[nn.Module]:
        return roots + self._inner

    def units(self, roots: list[nn.Module]) -> list[tuple[Reader, list[Any]]]:
        """Each reader that has units among the modules, with those units."""
        modules = self.modules(roots) if self._units else []
        return [(reader, [modules[index] for index in indices]) for reader, indices in self._units]

    def keep(self, key: bytes, roots: list[nn.Module]) -> None:
        self._refs = [weakref.ref(root, lambda _: _snapshots.pop(key, None)) for root in roots]
        for old in list(_snapshots)[: 1 - _MOST]:
            _snapshots.pop(old, None)
        _snapshots[key] = self
        if _before_collection not in gc.callbacks:
            gc.callbacks.append(_before_collection)


def snapshot_of(roots: list[nn.Module]) -> Snapshot:
    """`roots` has each module once."""
    key = identities(roots)
    snapshot = _snapshots.get(key)
    if snapshot is None or not snapshot.fits(roots):
        snapshot = Snapshot(roots)
        snapshot.keep(key, roots)
    return snapshot


def _before_collection(phase: str, info: dict[str, int], snapshots: Any = _snapshots) -> None:
    if phase == "start" and info["generation"] == 2:
        snapshots.clear()
