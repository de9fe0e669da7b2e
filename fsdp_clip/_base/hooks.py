"""A call before a module's forward, for what can be learnt only then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._torch import compiler
from .._torch.classes import ScriptModule


def before_forward(module: nn.Module, call: Callable[[], None]) -> RemovableHandle | None:
    """Under torch.compile, `call` runs once while the forward is traced, and breaks no graph.

    Returns None for a module that takes no hooks: TorchScript's, or one that is half unpickled.
    """
    if isinstance(module, ScriptModule) or "training" not in vars(module):
        return None
    return module.register_forward_pre_hook(_Hook(call))


class _Hook:
    def __init__(self, call: Callable[[], None]) -> None:
        self.call = compiler.run_when_traced(lambda: call())

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of the model get `{}.get`, which hands `args` back as they are."""
        return getattr, ({}, "get")
