"""The models and the wrappers around parameters that were given without them.

Note [The index of owners]
  The first call with an unknown parameter searches for its model, and enters all of that model's
  parameters in an index, by their ids. Later calls, with any list of them, only look them up.
  An id can come back for another parameter. So an entry ends with its model, all end when a module
  is sharded or marked, and each call checks that its first parameter is still where it was. The
  index holds modules and wrappers weakly, and no parameter.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import marks, search
from .internals import FLATTENED, groups_version, parameters_of
from .layout import world_size
from .wrappers import fsdp1, fully_shard, kind_of, wrappers_of
from .wrappers.base import Wrapper
from .wrappers.ddp import DDP
from .wrappers.fsdp1 import FSDP1

_WRAPPERS_ATTRIBUTE = "_fsdp_clip_wrappers"
_MOST_KEPT, _MOST_UNOWNED = 64, 2**16


class Owners(NamedTuple):
    """The models and wrappers around some parameters. It must not outlive the call."""

    models: Sequence[nn.Module] = ()  # the outermost modules, in the order of their parameters
    wrappers: Sequence[Wrapper] = ()  # of the units that manage any of the parameters
    other_wrappers: Sequence[Wrapper] = ()  # of those models' other units
    marked: Sequence[nn.Module] = ()  # the models that have marks
    flattened: Sequence[nn.Module] = ()  # those that have units of FSDP1
    has_unowned: bool = False  # no module holds some of the parameters
    key: Hashable = None  # for a plan
    weak: WeakOwners | None = None  # which may be kept


NO_OWNERS = Owners()


@dataclass(frozen=True, eq=False)
class _Entry:
    """The models and units around one parameter. Parameters with the same ones share an entry."""

    models: tuple[weakref.ref[nn.Module], ...]
    units: tuple[weakref.ref[nn.Module], ...]

    def is_dead(self) -> bool:
        return any(ref() is None for ref in self.models + self.units)


_UNOWNED = _Entry((), ())


class _KeptWrappers(deque[list[Wrapper]]):
    """Wrappers hold their units' records, so they are kept on their model, as a `Tree` is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


class WeakOwners:
    """`Owners` in a form that may be kept, for all lists whose parameters have these entries."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = entries
        self._gather()

    def _gather(self) -> None:
        entries = self._entries
        models = _alive(dict.fromkeys(ref for entry in entries for ref in entry.models))
        managing = set(_alive(ref for entry in entries for ref in entry.units))
        wrappers, others, marked, flattened = [], [], [], []
        for model in models:
            modules = search.modules_in([model])
            units = [module for module in modules if kind_of(module)]
            own = wrappers_of([unit for unit in units if unit in managing], for_a_list=True)
            rest = wrappers_of([unit for unit in units if unit not in managing], for_a_list=True)
            _keep_on(model, own + rest)
            wrappers += own
            others += rest
            if any(map(marks.has_marks, modules)):
                marked.append(model)
            if FSDP1 in map(kind_of, units):
                flattened.append(model)
        fields: list[list[Any]] = [models, wrappers, others, marked, flattened]
        self._refs = _weak(chain(*fields))
        self._slices = list(starmap(slice, pairwise(accumulate(map(len, fields), initial=0))))
        self._has_unowned = _UNOWNED in entries
        # A plan has read the models, and the groups of DDP. All else shows in the parameters.
        replicating = [unit for each in wrappers if isinstance(each, DDP) for unit in each.units]
        self._key = _weak([*models, *replicating])

    def get(self) -> Owners | None:
        """The owners, or None if a model has been freed."""
        alive = _alive(self._refs)
        if len(alive) < len(self._refs):
            if any(map(_Entry.is_dead, self._entries)):
                return None
            self._gather()  # a model has dropped these wrappers for newer ones
            return self.get()
        models, wrappers, others, marked, flattened = map(alive.__getitem__, self._slices)
        return Owners(
            models, wrappers, others, marked, flattened, self._has_unowned, self._key, self
        )


class _Index:
    """See Note [The index of owners]."""

    def __init__(self, version: object) -> None:
        self.version = version
        self.entries: dict[Hashable, _Entry] = {}
        self.holders: dict[int, weakref.ref[nn.Module]] = {}  # the module that showed each
        self.flattened: set[int] = set()  # the ids that FSDP1 had tagged when they were entered
        self.kept: dict[tuple[Any, ...], WeakOwners] = {}  # by the entries of a list
        self.by_list: dict[int, WeakOwners] = {}  # by the hash of its ids, which is faster still

    def find(self, keys: Iterable[Hashable]) -> Owners | None:
        kept = self.kept.get(tuple(dict.fromkeys(map(self.entries.get, keys))))
        return kept.get() if kept else None

    def keep(self, keys: list[Hashable]) -> Owners:
        entries = tuple(dict.fromkeys(map(self.entries.__getitem__, keys)))
        if len(self.kept) > _MOST_KEPT:
            self.kept.clear()
        kept = self.kept[entries] = WeakOwners(entries)
        return kept.get() or NO_OWNERS

    def knows(self, key: Hashable) -> bool:
        return key in self.entries and not self.entries[key].is_dead()

    def check(self, key: int) -> None:
        """Drop the entry for this id if its parameter is no longer in its module."""
        if (holder := self.holders.get(key)) is None:
            return
        if (module := holder()) is not None and key in map(id, parameters_of(module).values()):
            return
        if key not in _held_by(_alive(self.entries[key].units)):
            del self.entries[key], self.holders[key]
            self.by_list.clear()

    def learn(self, params: list[Tensor], models: list[nn.Module]) -> None:
        """Enter `params`, and all other parameters of `models`, which are those that hold any."""
        self.by_list.clear()
        self._forget(set(map(weakref.ref, models)))
        owners: dict[int, tuple[dict[Any, None], dict[Any, None]]] = {}
        for model in models:
            for module in search.modules_in([model]):
                kind = kind_of(module)
                for param in search.held_by(module):
                    around, _ = owners.setdefault(id(param), ({}, {}))
                    around[weakref.ref(model)] = None
                    self.holders[id(param)] = weakref.ref(module)  # the innermost comes last
                    if hasattr(param, FLATTENED):
                        self.flattened.add(id(param))
                for param in kind.managed_by(module) if kind else ():
                    _, units = owners[id(param)]
                    units[weakref.ref(module)] = None
        shared: dict[Any, _Entry] = {}
        for key in set(map(id, params)) - owners.keys():
            self.entries[key] = _UNOWNED
            self.holders.pop(key, None)
        for key, (around, units) in owners.items():
            both = tuple(around), tuple(units)
            self.entries[key] = shared.setdefault(both, _Entry(*both))
        self.flattened.update(id(param) for param in params if hasattr(param, FLATTENED))

    def _forget(self, models: set[weakref.ref[nn.Module]]) -> None:
        """Drop the entries of these models, of freed ones, and of empty lists."""
        entries = list(self.entries.values())
        old = {each for each in set(entries) if each.is_dead() or models.intersection(each.models)}
        if entries.count(_UNOWNED) > _MOST_UNOWNED:
            old.add(_UNOWNED)
        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if isinstance(key, int) and entry not in old
        }
        self.flattened.intersection_update(self.entries)
        self.holders = {key: ref for key, ref in self.holders.items() if key in self.entries}


_index = _Index(None)


def _current_index() -> _Index:
    global _index
    if _index.version != (version := (marks.version, fully_shard.newest_unit())):
        _index = _Index(version)
    return _index


def owners_of(params: list[Tensor], ids: list[int], has_flattened: bool) -> Owners:
    """The owners of `params`, whose ids are `ids`. With `has_flattened`, some may be FSDP1's."""
    index, key = _current_index(), hash((has_flattened, *ids))
    index.check(ids[0])
    if (kept := index.by_list.get(key)) and (owners := kept.get()):
        return owners

    tagged = {id(p) for p in params if hasattr(p, FLATTENED)} if has_flattened else set()
    newly_tagged = tagged - index.flattened  # FSDP1 has since wrapped them where they were
    if not newly_tagged and (owners := index.find(ids)) and owners.weak:
        if len(index.by_list) > _MOST_KEPT:
            index.by_list.clear()
        index.by_list[key] = owners.weak
        return owners

    # No module holds any other tensor for good, but FSDP1 may show a view of its flat parameter.
    params = [each for each in map(fsdp1.flat_behind, params) if isinstance(each, nn.Parameter)]
    if newly_tagged or not all(map(index.knows, map(id, params))):
        index.learn(params, _models_holding(params))
    return index.find(map(id, params)) or index.keep(list(map(id, params)))


def owners_of_an_empty_list(pipelined: bool) -> Owners:
    """The models in which a filter by `.grad` may leave this rank nothing, and other ranks some."""
    index, key = _current_index(), ("empty", pipelined, groups_version())
    if not index.knows(key):
        models = _models_with_uneven_gradients(pipelined)
        # An empty stage, or a job under fully_shard, is not worth undoing the user's gc.freeze().
        if not (models or pipelined or search.sharded_modules()) and search.unfreeze():
            models = _models_with_uneven_gradients(pipelined)
        index.entries[key] = _Entry(_weak(models), ()) if models else _UNOWNED
    return index.find([key]) or index.keep([key])


def _models_holding(params: list[Tensor]) -> list[nn.Module]:
    wanted = set(map(id, params))
    tagged = {id(param) for param in params if hasattr(param, FLATTENED)}
    modules = search.sharded_modules()
    is_enough = wanted <= _held_by(modules) and set(modules).issuperset(search.remembered())
    if tagged or not (is_enough or world_size() == 1):
        modules = search.all_modules()
    if not tagged <= _held_by(m for m in modules if kind_of(m) is FSDP1) and search.unfreeze():
        modules = search.all_modules()
    holders = [module for module in modules if not wanted.isdisjoint(_held_by([module]))]
    return search.outermost_around(holders, modules)


def _models_with_uneven_gradients(pipelined: bool) -> list[nn.Module]:
    modules = search.all_modules()
    units = [m for m in modules if kind_of(m) is FSDP1 and fsdp1.trains_sharded_originals(m)]
    # An empty stage may well hold the other stages' marked modules, from before the split.
    marked = [] if pipelined else filter(marks.has_shards, modules)
    return search.outermost_around([*units, *marked], modules)


def _held_by(modules: Iterable[nn.Module]) -> set[int]:
    return {id(param) for module in modules for param in search.held_by(module)}


def _keep_on(model: nn.Module, wrappers: list[Wrapper]) -> None:
    if wrappers:
        if not isinstance(vars(model).get(_WRAPPERS_ATTRIBUTE), _KeptWrappers):
            vars(model)[_WRAPPERS_ATTRIBUTE] = _KeptWrappers(maxlen=_MOST_KEPT)
        vars(model)[_WRAPPERS_ATTRIBUTE].append(wrappers)


def _weak(objects: Iterable[Any]) -> tuple[weakref.ref[Any], ...]:
    return tuple(map(weakref.ref, objects))


def _alive(refs: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [each for ref in refs if (each := ref()) is not None]
