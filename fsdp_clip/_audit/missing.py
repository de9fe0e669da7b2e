"""Find the gradients that a script's clip should have been given, and was not.

The core refuses such a call of ours where it is sure (see `_core/missing.py`). The audit may also
voice a doubt, and can afford to search the whole process.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Size, Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._core import search
from .._core.arguments import has_gradients, parameters_in
from .._core.internals import DTensor, parameters_of
from .._core.missing import with_gradients
from .._core.wrappers import fully_shard
from .._core.wrappers.fully_shard import FullyShard
from .call import ClipCall, Consumed
from .summary import Problem

_USED_UP = Problem(
    "the iterator that it was given had been used up before, so it clips nothing.", is_certain=True
)
_PARTLY_USED = Problem(
    "the generator that it was given had been started, and lacks some parameters."
)
_COPIES = Problem(
    "after a forward, fully_shard shows copies of its parameters that have no gradient.",
    is_certain=True,
)
FILTERED_COPIES = Problem(
    "fully_shard is showing copies that have no gradient, and the list lacks their originals."
)
_STALE = (
    "its list is stale: it has parameters that the model has since replaced, as fully_shard, "
    "to_empty and assigning loads do."
)
_MAYBE_STALE = "it leaves out the parameters that have been replaced, so its list may be stale."
_FROZEN = Problem(
    "some parameters have no gradient, and gc.freeze() hides whether the list is stale.",
    cure="Audit a run without gc.freeze().",
)
_NOTHING = Problem("this rank has gradients, but its list has none of them.", needs_a_norm=True)


def with_shards_for_copies(params: list[Any]) -> tuple[list[Any], list[Problem]]:
    """The parameters that the caller meant, and the problem if it has passed unsharded copies."""
    units = fully_shard.all_units()
    shards = FullyShard(units).shards_by_copy()
    meant = [shards.get(id(param), param) for param in params]
    if any(id(param) in shards and shards[id(param)].grad is not None for param in params):
        return meant, [_COPIES]
    given = set(map(id, meant))
    for root in units:
        if not given.isdisjoint(map(id, root.parameters())) and _hides_a_whole_unit(root, given):
            return meant, [FILTERED_COPIES]
    return meant, []


def _hides_a_whole_unit(root: nn.Module, given: set[int]) -> bool:
    """Whether a unit's hidden shards are all missing, as they are after a filter by `.grad`."""
    for unit in set(fully_shard.all_units()).intersection(root.modules()):
        shards = FullyShard([unit]).replaced_parameters().values()
        if given.isdisjoint(map(id, shards)) and has_gradients(shards):
            return True
    return False


def signs_of_missed(call: ClipCall, params: list[Tensor]) -> Iterator[Problem]:
    if call.use is Consumed.ALL:
        yield _USED_UP
    elif call.use is Consumed.SOME:
        yield _PARTLY_USED
    elif not params:
        if ProcessParameters().with_gradients():
            yield _USED_UP if call.use is Consumed.UNKNOWN else _NOTHING
    elif gradless := [param for param in params if param.requires_grad and param.grad is None]:
        process = ProcessParameters()
        if not process.is_frozen(gradless[0]):
            yield from _signs_of_a_stale_list(params, gradless, process)
        elif call.source is None:
            yield _FROZEN


def _signs_of_a_stale_list(
    params: list[Tensor], gradless: list[Tensor], process: ProcessParameters
) -> Iterator[Problem]:
    """Tell replaced parameters from unused ones and empty shards, which lack gradients too."""
    given, trained = set(map(id, params)), process.in_optimizers
    has_none = not has_gradients(params)
    replaced = [param for param in gradless if id(param) not in process.in_modules]
    is_orphaned = has_none and process.in_modules.keys().isdisjoint(given)
    if has_none and trained and trained.keys().isdisjoint(given):  # the old model may be alive
        replaced = gradless
    others = {key: param for key, param in process.with_gradients().items() if key not in given}
    if any(id(param) in trained for param in replaced):  # unless the optimizer is stale too
        others = {key: param for key, param in others.items() if key not in trained}

    if replaced and others:
        shapes = {param.shape for param in others.values()}
        has_heirs = any(param.shape in shapes for param in replaced)
        yield Problem(_STALE, is_certain=has_heirs or is_orphaned)


class LeftOut:
    """The model's other parameters that have gradients. Each call of a clip takes its own off."""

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
            process = ProcessParameters()
            self._shapes = {id(param): param.shape for param in process.left_out_of(self._given)}
            self._orphans = Counter(param.shape for param in process.orphans())
        for key in given:
            self._shapes.pop(key, None)

    def signs(self) -> list[Problem]:
        """A stale list that is filtered by `.grad` shows only by its old parameters living on."""
        have_heirs = self._orphans and self._orphans <= Counter(self._shapes.values())
        return [Problem(_MAYBE_STALE)] if have_heirs else []


class ProcessParameters:
    """All the parameters of this process, by their ids. It must not outlive the call."""

    def __init__(self) -> None:
        found = search.instances_of(nn.Module, Optimizer, nn.Parameter, DTensor)
        self._modules = search.modules_in(each for each in found if isinstance(each, nn.Module))
        self._held = {id(each): _by_id(parameters_of(each).values()) for each in self._modules}
        self._all = _by_id(each for each in found if isinstance(each, nn.Parameter))
        for unit in fully_shard.all_units():
            wrapper = FullyShard([unit])
            self._held.setdefault(id(unit), {}).update(
                _by_id(wrapper.replaced_parameters().values())
            )
            for copy in wrapper.shards_by_copy():
                self._all.pop(copy, None)
        self.in_modules = _by_id(param for held in self._held.values() for param in held.values())
        built = (each for each in found if isinstance(each, Optimizer))
        self.in_optimizers = _by_id(parameters_in(o for o in built if "param_groups" in vars(o)))

    def is_frozen(self, param: Tensor) -> bool:
        """Whether `gc.freeze()` hides it, and so probably its module too."""
        return search.user_has_frozen() and id(param) not in self._all

    def with_gradients(self) -> dict[int, Tensor]:
        return with_gradients([*self.in_modules.values(), *self.in_optimizers.values()])

    def left_out_of(self, given: set[int]) -> list[Tensor]:
        """The other parameters with gradients, in the models that hold the `given` ones."""
        holders = [each for each in self._modules if not given.isdisjoint(self._held[id(each)])]
        modules = search.modules_in(search.outermost_around(holders, self._modules))
        found = with_gradients(p for module in modules for p in self._held[id(module)].values())
        return [param for key, param in found.items() if key not in given]

    def orphans(self) -> list[Tensor]:
        """The trainable parameters that have no gradient, and that no module holds."""
        loose = (param for key, param in self._all.items() if key not in self.in_modules)
        return [p for p in loose if not is_lazy(p) and p.requires_grad and p.grad is None]


def _by_id(params: Iterable[Tensor | None]) -> dict[int, Tensor]:
    return {id(param): param for param in params if param is not None}
