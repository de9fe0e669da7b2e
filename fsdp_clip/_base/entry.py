"""The modes in which every public call runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._torch import absent, modes

_F = TypeVar("_F", bound=Callable[..., Any])


def entry_point(function: _F) -> _F:
    """Run without autograd, autocast or torch.compile, in a named range of the profiler."""
    name = f"fsdp_clip::{function.__qualname__.replace('._', '.')}"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.set_grad_enabled(False), modes.no_autocast():
                if not modes.profiler_is_on():
                    return function(*args, **kwargs)
                with torch.profiler.record_function(name):
                    return function(*args, **kwargs)
        except AttributeError as error:
            if absent.is_lost_name(error):
                cure = "try clip_grad_norm_ on the module, which needs the fewest such names"
                raise absent.refusal(error.name, "this call", cure) from error
            raise

    return modes.never_compiled(cast(_F, call))
