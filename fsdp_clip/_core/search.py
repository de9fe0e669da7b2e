"""Find the modules that hold some parameters, as a parameter has no pointer to its module.

`fully_shard` keeps a table of its units, which leads to all that lies inside them. Other modules,
such as DDP, FSDP1 or a copy of a marked model, are only in the garbage collector's list.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from torch import Tensor, nn

from .internals import FSDPModule, children_of, has_tables, parameters_of
from .warn import warn_once
from .wrappers import fully_shard, kind_of

_remembered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_last_holders: dict[int, list[weakref.ref[nn.Module]]] = {}  # by the id of a parameter


class Registration(NamedTuple):
    """A parameter, a module that holds it, and its name there."""

    param: Tensor
    module: nn.Module
    name: str


def remember(modules: Iterable[nn.Module]) -> None:
    """Keep weak references to `modules`, to find them even if `gc.freeze()` hides them."""
    _remembered.update(modules)


def remembered() -> list[nn.Module]:
    return list(_remembered)


def modules_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """All modules in `roots`, each once. It runs none of their code, as some may be half built."""
    found: dict[int, nn.Module] = {}
    waiting = list(roots)[::-1]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in found and has_tables(module):
            found[id(module)] = module
            waiting += reversed(children_of(module).values())
    return list(found.values())


def sharded_units() -> list[nn.Module]:
    try:
        return fully_shard.all_units()
    except AttributeError:  # the collector's list has them too
        return []


def sharded_modules() -> list[nn.Module]:
    return modules_in(sharded_units())


def all_modules() -> list[nn.Module]:
    """All modules of the process. This takes about as long as a garbage collection."""
    return modules_in([*instances_of(nn.Module), *sharded_modules(), *remembered()])


def unfreeze() -> bool:
    """Let the collector list what `gc.freeze()` has hidden. Returns whether there was any."""
    if not user_has_frozen():
        return False
    gc.unfreeze()
    warn_once(
        "To look for the FSDP1 unit of a list of parameters, fsdp_clip had to undo gc.freeze(). "
        "Pass the module or model.parameters(), or call gc.freeze() again after the first clip.",
        never_raise=True,
    )
    return True


def held_by(module: nn.Module) -> list[Tensor]:
    """The module's own parameters and, if it is a wrapper's unit, all that it manages."""
    own: list[Tensor] = [p for p in parameters_of(module).values() if isinstance(p, nn.Parameter)]
    kind = kind_of(module)
    return own if kind is None else own + kind.managed_by(module)


def outermost_around(inner: list[nn.Module], modules: list[nn.Module]) -> list[nn.Module]:
    """Those of `modules` that have one of `inner` inside them, and lie inside no other."""
    parents = defaultdict(list)
    for module in modules:
        for child in children_of(module).values():
            parents[id(child)].append(module)
    found: dict[int, nn.Module] = {}
    waiting = list(inner)
    while waiting:
        module = waiting.pop()
        if id(module) not in found:
            found[id(module)] = module
            waiting += parents[id(module)]
    # If there is none, a child has registered its own parent.
    return [module for module in found.values() if not parents[id(module)]] or [*found.values()]


def registrations_of(params: Sequence[Tensor]) -> list[Registration]:
    """Where modules hold `params`. A loop of such calls searches the process only once."""
    wanted = set(map(id, params))
    places = _known_registrations(wanted)
    for list_modules in (sharded_modules, all_modules):
        if wanted <= {id(place.param) for place in places}:
            break
        _last_holders.clear()
        for module in list_modules():
            for place in _registrations_in(module):
                _last_holders.setdefault(id(place.param), []).append(weakref.ref(module))
        places = _known_registrations(wanted)
    return places


def _known_registrations(wanted: set[int]) -> list[Registration]:
    holders = {ref() for key in wanted for ref in _last_holders.get(key, ())}
    places = (
        place for module in holders if module is not None for place in _registrations_in(module)
    )
    return [place for place in places if id(place.param) in wanted]


def _registrations_in(module: nn.Module) -> Iterator[Registration]:
    for name, param in parameters_of(module).items():
        if param is not None:
            yield Registration(param, module, name)
    if isinstance(module, FSDPModule):
        with contextlib.suppress(AttributeError):  # then a hidden shard keeps its mark itself
            yield from starmap(Registration, fully_shard.registered_shards(module))


def are_frozen(params: Sequence[Tensor]) -> bool:
    """Whether `gc.freeze()` hides any of them, and so probably its module too."""
    if not (params and user_has_frozen()):
        return False
    return not set(map(id, params)) <= set(map(id, instances_of(Tensor)))


_FROZEN_BY_PYTHON = 1000  # some releases of it freeze a few hundred objects of their own


def user_has_frozen() -> bool:
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON


def instances_of(*kinds: type) -> list[Any]:
    """All objects of these classes in the process, except for any that `gc.freeze()` has hidden.

    This goes by type, as `isinstance` would wake up proxies. And it runs no Python code while it
    holds the collector's list. That would let another thread go on, and a thread that is building a
    tuple fails with a SystemError if anybody else holds that tuple.
    """
    wanted = {id(family) for kind in kinds for family in _subclasses_of(kind)}
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    choose = compress(objects, map(wanted.__contains__, map(id, map(type, objects))))
    let_go: Iterator[Any] = iter(objects.clear, None)
    return list(chain(fill, choose, let_go))


def _subclasses_of(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(each for child in children for each in _subclasses_of(child))]
