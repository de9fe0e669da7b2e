"""What every public call does first: set the modes, and check the numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import _devices, _private
from ._private import DTensor

_F = TypeVar("_F", bound=Callable[..., Any])


def entry_point(function: _F) -> _F:
    """Run without autograd, outside torch.compile, and in a named range of the profiler."""
    name = f"fsdp_clip::{function.__qualname__}"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if not _private.profiler_is_on():
                return function(*args, **kwargs)
            with torch.profiler.record_function(name):
                return function(*args, **kwargs)

    return _private.never_compiled(cast(_F, call))


def number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}.") from None


def non_negative(value: Any, name: str) -> float:
    result = number(value, name)
    if not result >= 0:
        raise ValueError(f"{name} must be 0 or more, not {result}. Pass math.inf for no limit.")
    return result


def norm_order(norm_type: Any) -> float:
    order = number(norm_type, "norm_type")
    if math.isnan(order):
        raise ValueError("norm_type is NaN. Pass an order such as 2.0 or math.inf.")
    return order


def scalar(tensor: Tensor, name: str) -> Tensor:
    """A plain 0-dim tensor of the same value."""
    if tensor.numel() != 1:
        raise ValueError(
            f"{name} must be a number or a 0-dim tensor, but has shape {tuple(tensor.shape)}."
        )
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().reshape(())


def norm_limit(max_norm: float | Tensor) -> float | Tensor:
    """`max_norm`, checked wherever that costs no host sync."""
    if not isinstance(max_norm, Tensor):
        return non_negative(max_norm, "max_norm")
    limit = scalar(max_norm, "max_norm")
    return non_negative(limit, "max_norm") if _devices.is_host(limit.device) else limit


def only_measures(limit: object) -> bool:
    return isinstance(limit, float) and limit == math.inf
