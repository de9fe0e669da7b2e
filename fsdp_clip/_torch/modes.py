"""The modes in which a call may find itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

_F = TypeVar("_F", bound=Callable[..., Any])

profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
# The active FakeTensorMode, whose tensors have no values, or None.
fake_mode: Callable[[], Hashable] = partial(
    torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE
)
real_tensors = _disable_current_modes  # to read the bookkeeping that torch keeps in tensors
no_autocast = torch._C._DisableAutocast
# On a DTensor, reading `.grad` or `.requires_grad` is mostly a search for an override.
no_overrides = torch._C.DisableTorchFunctionSubclass


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_F, torch._disable_dynamo(function))
