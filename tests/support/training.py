"""Helpers for tests of the guarded step."""

import hashlib

import torch
from torch.utils._pytree import tree_leaves

from .oracle import local


def digest(tensor):
    """Of its local bytes. In CI, pytest would take hours to show how two long lists differ."""
    own = local(tensor).detach().cpu().flatten().clone()
    return hashlib.sha256(bytes(own.view(torch.uint8).tolist())).hexdigest()


def bits(*owners):
    """The digests of modules' weights and of optimizers' state."""
    tensors = []
    for owner in owners:
        is_module = isinstance(owner, torch.nn.Module)
        tensors += owner.parameters() if is_module else tree_leaves(list(owner.state.values()))
    return [digest(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]


def poison(model, value):
    """Put `value` into one element of this rank's gradients."""
    grads = (local(param.grad) for param in model.parameters() if param.grad is not None)
    next(grad for grad in grads if grad.numel()).view(-1)[0] = value
