"""The parameters of this whole process. A list does not tell what it has left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..._base.heap import instances_of, user_has_frozen
from ..._torch import fully_shard
from ..._torch.classes import DTensor
from ..._torch.modules import children_of, has_tables, parameters_of


class Process:
    """It must not outlive the call. Parameters are listed by their ids."""

    def __init__(self) -> None:
        self._held: dict[int, list[Tensor]] = defaultdict(list)  # by the id of a module
        self._parents: dict[int, list[int]] = defaultdict(list)
        self._children: dict[int, list[int]] = defaultdict(list)
        self.in_optimizers: dict[int, Tensor] = {}
        self._all: dict[int, Tensor] = {}  # whoever holds them, but for fully_shard's copies
        for each in instances_of(nn.Module, Optimizer, nn.Parameter, DTensor):
            if isinstance(each, nn.Parameter):
                self._all[id(each)] = each
            elif isinstance(each, Optimizer):
                for group in vars(each).get("param_groups", ()):
                    self.in_optimizers.update(_by_id(group["params"]))
            elif has_tables(each):
                self._enter(each)
        for unit in fully_shard.all_units():
            groups = fully_shard.param_groups(unit)
            self._held[id(unit)] += [shard for _, shard in fully_shard.hidden_shards(groups)]
            for copy in fully_shard.shards_by_copy(groups):
                self._all.pop(copy, None)
        self.in_modules = _by_id(param for held in self._held.values() for param in held)

    def _enter(self, module: nn.Module) -> None:
        self._held[id(module)] += _by_id(parameters_of(module).values()).values()
        for child in children_of(module).values():
            if child is not None:
                self._parents[id(child)].append(id(module))
                self._children[id(module)].append(id(child))

    def is_frozen(self, param: Tensor) -> bool:
        """Whether `gc.freeze()` hides it, and so probably its module too."""
        return user_has_frozen() and id(param) not in self._all

    def with_gradients(self) -> dict[int, Tensor]:
        return _with_gradients([*self.in_modules.values(), *self.in_optimizers.values()])

    def left_out_of(self, given: set[int]) -> list[Tensor]:
        """The other parameters with gradients, in the models that hold the `given` ones."""
        owners = {key for key, held in self._held.items() if not given.isdisjoint(map(id, held))}
        models = _reached(_reached(owners, self._parents), self._children)
        found = _with_gradients(param for key in models for param in self._held[key])
        return [param for key, param in found.items() if key not in given]

    def orphans(self) -> list[Tensor]:
        """Trainable parameters without a gradient, which no module holds."""
        loose = (param for key, param in self._all.items() if key not in self.in_modules)
        return [p for p in loose if not is_lazy(p) and p.requires_grad and p.grad is None]


def _by_id(params: Iterable[Tensor | None]) -> dict[int, Tensor]:
    return {id(param): param for param in params if param is not None}


def _with_gradients(params: Iterable[Tensor]) -> dict[int, Tensor]:
    return _by_id(param for param in params if param.is_leaf and param.grad is not None)


def _reached(start: set[int], neighbours: dict[int, list[int]]) -> set[int]:
    found, newest = set(start), start
    while newest:
        newest = {other for key in newest for other in neighbours[key]} - found
        found |= newest
    return found
