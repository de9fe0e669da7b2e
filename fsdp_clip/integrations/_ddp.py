"""Accelerate does not keep the DDP wrappers that it makes, and only they name the replicas.

This is the one part of the adapters that needs more than our public names.
"""

from __future__ import annotations

from torch import nn

from .._base.hooks import before_forward
from .._torch.absent import needed_by
from .._torch.ddp import around_this_forward


class AsCalled(nn.Module):
    """Holds `model` and, from its next forward on, the DDP wrapper through which it is called."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with needed_by("the adapter under DDP", "call fsdp_clip.clip_grad_norm_ on the model"):
            around_this_forward()  # or the name would first be missed inside a forward
        self._original_module = model  # the names of parameters leave this attribute out
        self._hook = before_forward(model, self._look)

    def _look(self) -> None:
        wrapper = around_this_forward()
        if wrapper is not None and wrapper.module is self._original_module:
            self._original_module = wrapper
            self.stop_looking()

    def stop_looking(self) -> None:
        if self._hook:
            self._hook.remove()
