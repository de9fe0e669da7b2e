"""Which clips are still to be judged: the first three of each call site and model."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..._torch.modules import parameters_of
from .call import Call

VERDICTS = 3
LOOKS = 32  # at clips that are worth no verdict. A loss scaler may overflow for half as many.
MODELS = 16  # at one site
_MOST_KEYS = 4096


@dataclass(eq=False)
class Budget:
    """A model is known by the ids and shapes of its parameters, as they must not be kept alive."""

    members: set[Hashable] = field(default_factory=set)
    layer: weakref.ref[nn.Module] | None = None  # once it is gone, another model may get those ids
    verdicts: int = 0
    looks: int = 0

    @property
    def is_due(self) -> bool:
        return self.verdicts < VERDICTS and self.looks < LOOKS

    @property
    def is_gone(self) -> bool:
        return self.layer is not None and self.layer() is None


SPENT = Budget(verdicts=VERDICTS)  # for the models that a site has beyond the first ones


class Budgets:
    def __init__(self) -> None:
        self._by_site: dict[str, list[Budget]] = {}
        self._by_key: dict[Hashable, Budget] = {}  # spares most calls a look at every parameter

    def of(self, call: Call) -> Budget:
        """A new one is kept only once it is assigned, as the call may go on with another's clip."""
        budget = self._by_key.get(_key(call))
        if budget is None or budget.is_gone:
            budget = self._find(call)
            if not budget.is_due:
                self.assign(call, budget)
        return budget

    def assign(self, call: Call, budget: Budget) -> None:
        if len(self._by_key) > _MOST_KEYS:
            self._by_key.clear()
        self._by_key[_key(call)] = budget
        known = self._by_site.setdefault(call.site, [])
        if budget is not SPENT:
            budget.members.update(map(_identity, call.items))
            if budget not in known:
                known.append(budget)

    def _find(self, call: Call) -> Budget:
        """A list that is filtered by `.grad` changes from step to step, but mostly stays."""
        members, known = set(map(_identity, call.items)), self._by_site.get(call.site, [])
        for budget in known:
            is_mostly_known = 2 * len(members & budget.members) > len(members)
            if (is_mostly_known or members == budget.members) and not budget.is_gone:
                return budget
        return Budget(layer=_a_layer_of(call)) if len(known) < MODELS else SPENT


def _a_layer_of(call: Call) -> weakref.ref[nn.Module] | None:
    """Not the module itself, which may be a container that is made for each call."""
    root = call.source if call.source is not None else next(iter(call.items), None)
    layers = filter(parameters_of, root.modules()) if isinstance(root, nn.Module) else ()
    return next(map(weakref.ref, layers), None)


def _key(call: Call) -> Hashable:
    if call.is_lone or not call.items:  # neither is a model
        return call.site, call.is_lone
    return call.site, _identity(call.items[0]), id(call.items[-1]), len(call.items)


def _identity(item: Any) -> Hashable:
    return id(item), None if is_lazy(item) else getattr(item, "shape", None)
