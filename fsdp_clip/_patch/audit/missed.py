"""Find the gradients that a call should have been given, and was not.

A deliberate subset has nothing else wrong with it. So each sign here starts from what was passed.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch import fully_shard
from ..._torch.modules import parameters_of
from .call import Call, Use
from .holding import Finding

_USED_UP = Finding(
    "the iterator that it was given had been used up before, so it clips nothing.", is_certain=True
)
_PARTLY_USED = Finding(
    "the generator that it was given had been started, and lacks some parameters."
)
_COPIES = Finding(
    "after a forward, fully_shard shows copies of its parameters that have no gradient.",
    is_certain=True,
)
_FILTERED_COPIES = Finding(
    "fully_shard is showing copies that have no gradient, and the list lacks their originals."
)
_STALE = (
    "its list is stale: it has parameters that the model has since replaced, as fully_shard, "
    "to_empty and assigning loads do."
)
_FROZEN = Finding(
    "some parameters have no gradient, and gc.freeze() hides whether the list is stale.",
    cure="Audit a run without gc.freeze().",
)
_NOTHING = Finding("this rank has gradients, but its list has none of them.", needs_a_norm=True)


def with_shards_for_copies(params: list[Any]) -> tuple[list[Any], list[Finding]]:
    """The parameters that the caller meant."""
    units = fully_shard.all_units()
    groups = [group for unit in units for group in fully_shard.param_groups(unit)]
    shards = fully_shard.shards_by_copy(groups)
    meant = [shards.get(id(param), param) for param in params]
    if any(id(param) in shards and shards[id(param)].grad is not None for param in params):
        return meant, [_COPIES]
    given = set(map(id, meant))
    for root in units:
        if not given.isdisjoint(map(id, root.parameters())) and _hides_a_whole_unit(root, given):
            return meant, [_FILTERED_COPIES]
    return meant, []


def _hides_a_whole_unit(root: nn.Module, given: set[int]) -> bool:
    """A filter by `.grad` drops all the copies, and then looks like a deliberate subset."""
    for unit in set(fully_shard.all_units()).intersection(root.modules()):
        shards = [shard for _, shard in fully_shard.hidden_shards(fully_shard.param_groups(unit))]
        if given.isdisjoint(map(id, shards)) and any(shard.grad is not None for shard in shards):
            return True
    return False


def signs_of_missed(call: Call, params: list[Tensor]) -> Iterator[Finding]:
    if call.use is Use.ALL:
        yield _USED_UP
    elif call.use is Use.SOME:
        yield _PARTLY_USED
    elif not params:
        if has_gradients():
            yield _USED_UP if call.use is Use.UNKNOWN else _NOTHING
    elif idle := [param for param in params if param.requires_grad and param.grad is None]:
        yield from _signs_of_a_stale_list(params, idle)


def _signs_of_a_stale_list(params: list[Tensor], idle: list[Tensor]) -> Iterator[Finding]:
    """An unused parameter, or an empty shard, has no gradient either. But it is still in use."""
    heap = _Heap()
    in_use = heap.in_modules
    has_none = all(param.grad is None for param in params)
    if has_none and heap.in_optimizers:  # an old model may be alive, but nothing trains it
        in_use = heap.in_optimizers
    replaced = [p for p in idle if id(p) not in in_use and id(p) not in heap.in_optimizers]
    given = set(map(id, params))
    left_out = {param.shape for param in heap.with_gradients() if id(param) not in given}
    if replaced and left_out:
        has_heirs = any(param.shape in left_out for param in replaced)
        is_orphaned = has_none and heap.in_modules.keys().isdisjoint(given)
        yield Finding(_STALE, is_certain=has_heirs or is_orphaned)
    elif replaced and not heap.lists(replaced[0]):
        yield _FROZEN


def has_gradients() -> bool:
    return bool(_Heap().with_gradients())


class _Heap:
    """The parameters of this process, by id. A stale list does not lead to its successors."""

    def __init__(self) -> None:
        self.in_modules: dict[int, Tensor] = {}
        self.in_optimizers: dict[int, Tensor] = {}
        self._loose: set[int] = set()
        for each in gc.get_objects():
            kind = type(each)  # `isinstance` would wake up proxies
            if issubclass(kind, Tensor):
                self._loose.add(id(each))
            elif issubclass(kind, nn.Module) and "training" in vars(each):
                self.in_modules.update(_by_id(parameters_of(each).values()))
            elif issubclass(kind, Optimizer):
                for group in vars(each).get("param_groups", ()):
                    self.in_optimizers.update(_by_id(group["params"]))
        for unit in fully_shard.all_units():
            hidden = fully_shard.hidden_shards(fully_shard.param_groups(unit))
            self.in_modules.update(_by_id(shard for _, shard in hidden))

    def lists(self, tensor: Tensor) -> bool:
        return id(tensor) in self._loose

    def with_gradients(self) -> list[Tensor]:
        params = (self.in_modules | self.in_optimizers).values()
        return [param for param in params if param.is_leaf and param.grad is not None]


def _by_id(params: Any) -> dict[int, Tensor]:
    return {id(param): param for param in params if param is not None}
