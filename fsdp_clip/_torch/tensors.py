"""Tensors and their operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils._foreach_utils import _device_has_foreach_support
from torch.utils.hooks import RemovableHandle

PLAIN_TYPES = frozenset({Tensor, nn.Parameter, FakeTensor})
supports_foreach = functools.cache(_device_has_foreach_support)
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Any] = attrgetter("_base")  # of a view, else None
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_


def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


def foreach_unscale_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply by a float32 `factor` without rounding it to the tensors' dtype."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def flattened(tensors: list[Tensor]) -> Tensor:
    """All their elements in one 1-D tensor, in any order. Flattening each would cost more."""
    if tensors[0].dim() == 1 and set(map(Tensor.dim, tensors)) == {1}:
        return torch.cat(tensors)
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for tensor in tensors:
        by_shape.setdefault(tensor.shape, []).append(tensor)
    stacked = [torch.stack(alike) if len(alike) > 1 else alike[0] for alike in by_shape.values()]
    return torch._utils._flatten_dense_tensors(stacked)


def row_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and population variance, in float32.

    Batch norm's statistics are the one CPU reduction that widens 16-bit values without a copy.
    """
    unused = rows.new_zeros(len(rows), dtype=torch.float32)
    return torch.batch_norm_update_stats(rows[None], unused, unused.clone(), 0.0)


def stored_values(sparse: Tensor) -> Tensor:
    """The memory behind a sparse tensor's values, coalesced or not."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_hooked_by(tensor: Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (tensor._backward_hooks or ())


# These three only choose the words of a complaint, so no harm is done if their names go.


def is_under_megatron_fsdp(param: Tensor) -> bool:
    return hasattr(param, "_megatron_fsdp_model") or hasattr(param, "__fsdp_param__")


def has_optimizer_in_backward(param: Tensor) -> bool:
    return hasattr(param, "_in_backward_optimizers")


def has_hook_after_accumulation(param: Tensor) -> bool:
    return bool(getattr(param, "_post_accumulate_grad_hooks", None))
