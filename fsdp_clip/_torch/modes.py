"""The modes in which a call may find itself. A clip is right without any of these names."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch

from .absent import name_or

_F = TypeVar("_F", bound=Callable[..., Any])

_get_mode = name_or(None, "torch._C:_get_dispatch_mode")
_FAKE = name_or(None, "torch._C:_TorchDispatchModeKey.FAKE")
# The active FakeTensorMode, whose tensors have no values, or None.
fake_mode: Callable[[], Hashable] = (
    (lambda: None) if _get_mode is None or _FAKE is None else partial(_get_mode, _FAKE)
)
# To read the bookkeeping that torch keeps in tensors, also under such a mode.
real_tensors = name_or(nullcontext, "torch.utils._python_dispatch:_disable_current_modes")

profiler_is_on: Callable[[], bool] = name_or(lambda: True, "torch._C._autograd:_profiler_enabled")
# The public way is slower. Only the CPU's autocast refuses any of our operators.
no_autocast = name_or(partial(torch.autocast, "cpu", enabled=False), "torch._C:_DisableAutocast")
# On a DTensor, reading `.grad` or `.requires_grad` is mostly a search for an override.
no_overrides = name_or(nullcontext, "torch._C:DisableTorchFunctionSubclass")
_disable = name_or(torch.compiler.disable, "torch:_disable_dynamo")


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_F, _disable(function))
