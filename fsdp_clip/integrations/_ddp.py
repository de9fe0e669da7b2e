"""Accelerate does not keep the DDP wrappers that it makes, and only they name the replicas."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch import nn

from .._base.heap import instances_of
from .._base.hooks import before_forward
from .._torch.absent import needed_by
from .._torch.ddp import around_this_forward
from ._adapter import replaced


class AsCalled(nn.Module):
    """Holds `model` and, from its next forward on, the DDP wrapper through which it is called."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with needed_by("the adapter under DDP", "call fsdp_clip.clip_grad_norm_ on the model"):
            around_this_forward()  # or the name would first be missed inside a forward
        self._original_module = model  # the names of parameters leave this attribute out
        self._local_sgd: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hook = before_forward(model, self._look)

    def _look(self) -> None:
        wrapper = around_this_forward()
        if wrapper is not None and wrapper.module is self._original_module:
            self._original_module = wrapper
            self.stop_looking()

    def accepting_local_sgd(self) -> contextlib.AbstractContextManager[None]:
        """Accelerate's `LocalSGD` trains under `no_sync`, whose gradients are otherwise refused."""
        from accelerate.local_sgd import LocalSGD

        wrapper = self._original_module
        if getattr(wrapper, "require_backward_grad_sync", True):
            return contextlib.nullcontext()
        if not self._local_sgd:  # nothing leads from the model to it
            found = instances_of(LocalSGD)
            self._local_sgd.update(each for each in found if vars(each).get("model") is wrapper)
        if not self._local_sgd:
            return contextlib.nullcontext()
        return replaced(wrapper, "require_forward_param_sync", True)

    def stop_looking(self) -> None:
        if self._hook:
            self._hook.remove()
