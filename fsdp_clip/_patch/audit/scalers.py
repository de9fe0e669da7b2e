"""Follow the loss scalers, as a gradient does not show that it still carries their scale."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.classes import ShardedGradScaler

# The scalers that have scaled a loss since their last update, and what they have unscaled since.
_in_use: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class LossScale(NamedTuple):
    value: float = 1.0
    unscaled: frozenset[int] = frozenset()  # the ids of the parameters that are rid of it

    def of(self, param: Tensor) -> float:
        return 1.0 if id(param) in self.unscaled else self.value


def loss_scale() -> LossScale:
    optimizers = [optimizer for unscaled in _in_use.values() for optimizer in unscaled]
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    unscaled = frozenset(id(param) for group in groups for param in group["params"])
    waiting = [scaler for scaler, done in _in_use.items() if not done] or list(_in_use)
    return LossScale(waiting[-1].get_scale(), unscaled) if waiting else LossScale()


def forget() -> None:
    _in_use.clear()


def _scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        _in_use.setdefault(scaler, weakref.WeakSet())
    return original(scaler, *args, **kwargs)


def _unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler in _in_use:
        _in_use[scaler].add(optimizer)
    return original(scaler, optimizer, *args, **kwargs)


def _update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _in_use.pop(scaler, None)
    return original(scaler, *args, **kwargs)


WATCHED = [
    (kind, name, watch)
    for kind in (torch.amp.GradScaler, ShardedGradScaler)
    for name, watch in [("scale", _scale), ("unscale_", _unscale), ("update", _update)]
    if name in vars(kind)
]
