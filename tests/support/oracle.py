"""The right answer: torch's own clip, on unsharded float64 tensors."""

import math

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

ORDERS = (1.0, 2.0, 3.0, 8.0, math.inf)


def widened(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(wide, copy=True).to_dense()


def true_norm(gradients, order=2.0):
    twins = [with_grad(widened(grad)) for grad in gradients if grad is not None and grad.numel()]
    return torch.nn.utils.clip_grad_norm_(twins, math.inf, order).item()


class near:
    """`pytest.approx`, which by itself cannot read a tensor on a GPU."""

    def __init__(self, expected, rel=1e-5):
        self._approx = pytest.approx(_on_cpu(expected), rel=rel, abs=1e-12, nan_ok=True)

    def __eq__(self, actual):
        return self._approx == _on_cpu(actual)

    def __repr__(self):
        return repr(self._approx)


def _on_cpu(values):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, values)


def with_grad(grad):
    param = torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    param.grad = grad
    return param


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def snapshot(parameters):
    return [(p, None if p.grad is None else widened(local(p.grad))) for p in parameters]


def assert_scaled(before, factor):
    """The gradients are those of the snapshot times `factor`, to within their dtype's rounding."""
    for param, old in before:
        if old is None:
            assert param.grad is None
            continue
        limits = torch.finfo(param.grad.dtype)
        rtol, atol = (0, 0) if factor == 1 else (2e-5 + limits.eps, limits.tiny)
        new = widened(local(param.grad))
        torch.testing.assert_close(new, old * factor, rtol=rtol, atol=atol, equal_nan=True)


def assert_clipped(before, norm, max_norm):
    assert_scaled(before, min(1.0, max_norm / (norm + 1e-6)))


def error_of(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def whole_weights(model):
    """The unsharded weights, flat and in float64."""
    with FullyShardedDataParallel.summon_full_params(model):
        weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        return torch.cat([widened(weight).flatten() for weight in weights])


def assert_same_weights(model, twin, tolerance=1e-5):
    torch.testing.assert_close(whole_weights(model), whole_weights(twin), rtol=0, atol=tolerance)
