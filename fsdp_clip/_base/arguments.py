"""Checks of the numbers that callers pass."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._torch.classes import DTensor
from . import devices


def number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}.") from None


def operand(value: Any, name: str) -> float:
    """For a rule's option, which goes into tensor arithmetic as it is. There text would fail."""
    if not isinstance(value, (numbers.Real, Tensor)):
        raise TypeError(f"{name} must be a number, not {value!r}. Convert it with float().")
    return number(value, name)


def non_negative(value: Any, name: str) -> float:
    result = number(value, name)
    if not result >= 0:
        raise ValueError(f"{name} must be 0 or more, not {result}. Pass math.inf for no limit.")
    return result


def is_flag(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # Python's and NumPy's


def whole_number(value: Any, name: str, least: int) -> int:
    if not isinstance(value, int) or is_flag(value) or value < least:
        raise ValueError(f"{name} must be an int of {least} or more, not {value!r}.")
    return value


def norm_order(norm_type: Any) -> float:
    order = norm_type if type(norm_type) is float else number(norm_type, "norm_type")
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


def norm_limit(max_norm: float | Tensor | None) -> float | Tensor:
    """`max_norm`, checked wherever that costs no host sync."""
    if type(max_norm) is float and max_norm >= 0:
        return max_norm
    if max_norm is None:
        return math.inf
    if not isinstance(max_norm, Tensor):
        return non_negative(max_norm, "max_norm")
    limit = scalar(max_norm, "max_norm")
    return non_negative(limit, "max_norm") if devices.is_host(limit.device) else limit


def only_measures(limit: object) -> bool:
    return isinstance(limit, float) and limit == math.inf


def skip_flag(skip: Any, device: torch.device) -> bool | Tensor:
    """`skip` as a bool, or as a tensor on `device` where reading it would cost a host sync."""
    if isinstance(skip, Tensor) and skip.numel() == 1:
        flag = scalar(skip, "skip")
        return bool(flag) if devices.is_host(flag.device) else devices.move(flag != 0, device)
    if skip is None or isinstance(skip, int) or is_flag(skip):
        return bool(skip)
    raise TypeError(f"skip must be a bool or a 0-dim tensor, such as loss > limit, not {skip!r}.")
