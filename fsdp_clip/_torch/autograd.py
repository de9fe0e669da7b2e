"""Autograd's graph and its engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from .absent import require

_tracker = ModuleTracker()  # never entered, so it hooks nothing


def require_names() -> None:
    require(torch, "_C._are_functorch_transforms_active", "Tensor._backward_hooks")


def is_in_backward() -> bool:
    return _tracker.is_bw


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def leaf_behind(node: Any) -> Any:
    """The node that accumulates a leaf's gradient, if `node` is that or a mere cast of the leaf.

    Autocast keeps such a cast for all the forwards under it, just as the leaf keeps its own node.
    """
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node if node.name() == "torch::autograd::AccumulateGrad" else None


def hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """`register_hook`, ahead of the hooks that are there. They run in their order of insertion."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle
