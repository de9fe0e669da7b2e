"""One call of somebody else's clipper, and what the script has done before it."""

from __future__ import annotations

import enum
import inspect
import operator
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.arguments import module_behind, parameters_in
from .._core.internals import ShardedGradScaler


class Consumed(enum.Enum):
    """How much of `parameters` had been read before the call."""

    NONE = enum.auto()
    SOME = enum.auto()
    ALL = enum.auto()
    UNKNOWN = enum.auto()  # an iterator that does not tell


@dataclass(slots=True)
class ClipCall:
    """The call's arguments. Every step makes one, so this checks nothing."""

    name: str
    site: str
    items: list[Any]  # the parameters, or FSDP1's module
    max_norm: Any
    norm_type: Any = None
    source: nn.Module | None = None  # the module whose `parameters()` was passed
    use: Consumed = Consumed.NONE
    is_generator: bool = False
    is_lone: bool = False  # one tensor, and no list
    accelerator: Any = None  # if this is its call
    norm: Any = None  # if this is the second half of a clip in two calls

    def read(self, parameters: Any) -> None:
        if isinstance(parameters, Iterator):
            self.use = _use_of(parameters)
        if isinstance(parameters, GeneratorType):
            self.is_generator, self.source = True, module_behind(parameters)
        self.items, self.is_lone = listed(parameters), isinstance(parameters, Tensor)

    @property
    def parameters(self) -> Any:
        """The parameters to pass to the original, which warns of an empty generator."""
        if self.is_generator and not self.items:
            return (item for item in self.items)
        return self.items


def listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _use_of(iterator: Any) -> Consumed:
    while type(iterator) is filter:  # pickling is the one way to ask for what it reads from
        iterator = iterator.__reduce__()[1][1]
    if not isinstance(iterator, GeneratorType):
        return Consumed.NONE if operator.length_hint(iterator) else Consumed.UNKNOWN
    states = {inspect.GEN_CREATED: Consumed.NONE, inspect.GEN_CLOSED: Consumed.ALL}
    return states.get(inspect.getgeneratorstate(iterator), Consumed.SOME)


_MOST = 2**17  # a script may measure for ever, and never clip


class MeasuredTensors:
    """The ids of what `get_total_norm` has been given since the last clip."""

    def __init__(self) -> None:
        self._by_order: dict[float, set[int]] = {}
        self._scaled: set[int] = set()
        self._is_used = False

    def add(self, tensors: list[Any], order: float) -> None:
        if tensors and tensors[0].requires_grad:  # the norm of the weights, for a log
            return
        if self._is_used or len(self._by_order.get(order, ())) > _MOST:
            self._by_order, self._scaled, self._is_used = {}, set(), False
        self._by_order.setdefault(order, set()).update(map(id, tensors))

    def mark_used(self) -> None:
        """The next measurement is for another clip. Until then, other models may be scaled."""
        self._is_used = True

    def order_of(self, grads: set[int]) -> float | None:
        """The order in which `grads` were measured, or None if there is not exactly one."""
        orders = [order for order, ids in self._by_order.items() if ids & grads]
        orders = orders or list(self._by_order)  # it may have been given views of them
        return orders[0] if len(orders) == 1 else None

    def leaves_some_unscaled(self, grads: set[int]) -> bool:
        """Whether more calls are likely to follow the one that has scaled `grads`."""
        self._scaled |= grads
        measured = set().union(*self._by_order.values())
        return bool(measured & self._scaled and measured - self._scaled)


# The scalers that have scaled a loss since their last update, and what they have unscaled since.
_in_use: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class LossScale(NamedTuple):
    """The loss scale that gradients still carry. They do not show it, so we follow the scalers."""

    value: float = 1.0
    unscaled: frozenset[int] = frozenset()  # the ids of the parameters that are rid of it

    def of(self, param: Tensor) -> float:
        return 1.0 if id(param) in self.unscaled else self.value


def current_loss_scale() -> LossScale:
    optimizers = [optimizer for unscaled in _in_use.values() for optimizer in unscaled]
    unscaled = frozenset(map(id, parameters_in(optimizers)))
    waiting = [scaler for scaler, done in _in_use.items() if not done] or list(_in_use)
    return LossScale(waiting[-1].get_scale(), unscaled) if waiting else LossScale()


def forget_scalers() -> None:
    _in_use.clear()


def _on_scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        _in_use.setdefault(scaler, weakref.WeakSet())
    return original(scaler, *args, **kwargs)


def _on_unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler in _in_use:
        _in_use[scaler].add(optimizer)
    return original(scaler, optimizer, *args, **kwargs)


def _on_update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _in_use.pop(scaler, None)
    return original(scaler, *args, **kwargs)


SCALER_LISTENERS = [
    (kind, name, watch)
    for kind in (torch.amp.GradScaler, ShardedGradScaler)
    for name, watch in [("scale", _on_scale), ("unscale_", _on_unscale), ("update", _on_update)]
    if name in vars(kind)
]


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return accelerator._models


def returns_plain_norm(accelerator: Any) -> bool:
    """Whether Accelerate returns a plain tensor. Older releases may hand on a DTensor."""
    return hasattr(accelerator, "_clip_grad_norm_dtensor_aware")


def accelerate_loss_scale(accelerator: Any) -> float:
    """What Accelerate's `clip_grad_norm_` is about to divide the gradients by."""
    unscales = accelerator.native_amp and accelerator.mixed_precision == "fp16"
    return accelerator.scaler.get_scale() if unscales else 1.0
