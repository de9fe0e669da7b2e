"""Helpers for tests of the guarded step."""

import torch
from torch.utils._pytree import tree_leaves

from .oracle import local


def bits(*owners):
    """The local bytes of modules' weights and of optimizers' state."""
    tensors = []
    for owner in owners:
        is_module = isinstance(owner, torch.nn.Module)
        tensors += owner.parameters() if is_module else tree_leaves(list(owner.state.values()))
    return [
        local(tensor).detach().cpu().flatten().view(torch.uint8).tolist()
        for tensor in tensors
        if isinstance(tensor, torch.Tensor)
    ]


def poison(model, value):
    """Put `value` into one element of this rank's gradients."""
    grads = (local(param.grad) for param in model.parameters() if param.grad is not None)
    next(grad for grad in grads if grad.numel()).view(-1)[0] = value
