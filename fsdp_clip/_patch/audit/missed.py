"""Find the gradients that a call should have been given, and was not.

A deliberate subset has nothing else wrong with it. So each sign here starts from what was passed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Size, Tensor, nn

from ..._torch import fully_shard
from .call import Call, Use
from .holding import Finding
from .process import Process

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
FILTERED_COPIES = Finding(
    "fully_shard is showing copies that have no gradient, and the list lacks their originals."
)
_STALE = (
    "its list is stale: it has parameters that the model has since replaced, as fully_shard, "
    "to_empty and assigning loads do."
)
_MAYBE_STALE = "it leaves out the parameters that have been replaced, so its list may be stale."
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
            return meant, [FILTERED_COPIES]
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
        if Process().with_gradients():
            yield _USED_UP if call.use is Use.UNKNOWN else _NOTHING
    elif idle := [param for param in params if param.requires_grad and param.grad is None]:
        process = Process()
        if not process.is_frozen(idle[0]):
            yield from _signs_of_a_stale_list(params, idle, process)
        elif call.source is None:
            yield _FROZEN


def _signs_of_a_stale_list(
    params: list[Tensor], idle: list[Tensor], process: Process
) -> Iterator[Finding]:
    """An unused parameter, or an empty shard, has no gradient either. But it is still in use."""
    given, trained = set(map(id, params)), process.in_optimizers
    has_none = all(param.grad is None for param in params)
    replaced = [param for param in idle if id(param) not in process.in_modules]
    is_orphaned = has_none and process.in_modules.keys().isdisjoint(given)
    if has_none and trained and trained.keys().isdisjoint(given):  # the old model may be alive
        replaced = idle
    others = {key: param for key, param in process.with_gradients().items() if key not in given}
    if any(id(param) in trained for param in replaced):  # unless the optimizer is stale too
        others = {key: param for key, param in others.items() if key not in trained}

    if replaced and others:
        shapes = {param.shape for param in others.values()}
        has_heirs = any(param.shape in shapes for param in replaced)
        yield Finding(_STALE, is_certain=has_heirs or is_orphaned)


class LeftOut:
    """The model's other parameters that have gradients, as the calls of one clip take theirs."""

    def __init__(self) -> None:
        self._given: set[int] = set()
        self._shapes: dict[int, Size] = {}  # by id
        self._orphans: Counter[Size] = Counter()

    def __len__(self) -> int:
        return len(self._shapes)

    def take(self, params: list[Tensor]) -> None:
        given = set(map(id, params))
        self._given |= given
        if not given <= self._shapes.keys():
            process = Process()
            self._shapes = {id(param): param.shape for param in process.left_out_of(self._given)}
            self._orphans = Counter(param.shape for param in process.orphans())
        for key in given:
            self._shapes.pop(key, None)

    def signs(self) -> list[Finding]:
        """A stale list that is filtered by `.grad` shows only in that its old parameters live."""
        have_heirs = self._orphans and self._orphans <= Counter(self._shapes.values())
        return [Finding(_MAYBE_STALE)] if have_heirs else []
