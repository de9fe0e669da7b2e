"""What a device can do, and moving small tensors between devices."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from . import _private

CPU = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Whether reading a value on `device` is free."""
    return device == CPU and _private.fake_mode() is None


@functools.cache
def widest(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device without it."""
    if device.type == "mps":
        return torch.float32
    module = getattr(torch, device.type, None)
    if module and hasattr(module, "get_device_properties") and module.is_available():
        has_float64 = getattr(module.get_device_properties(device), "has_fp64", True)
        return torch.float64 if has_float64 else torch.float32
    return torch.float64


def current(device_type: str) -> torch.device:
    """This process's device of that type."""
    module = getattr(torch, device_type, None)
    if device_type == "cpu":
        return CPU
    usable = module and hasattr(module, "current_device") and module.is_available()
    return torch.device(device_type, module.current_device() if module and usable else 0)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, which it reaches without a host sync unless that is the CPU."""
    if tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64:
        tensor = tensor.to(widest(device))
    return tensor.to(device, non_blocking=device != CPU)


def stream_of(device: torch.device) -> object:
    """The stream on which work for `device` is now queued, if it has streams."""
    module = None if device == CPU else getattr(torch, device.type, None)
    if module and hasattr(module, "current_stream") and _private.fake_mode() is None:
        return module.current_stream(device)
    return None
