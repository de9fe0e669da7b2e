"""Tensors and their operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .absent import name_or
from .classes import FakeTensor


def _foreach(name: str) -> Any:
    """These operators are public from torch 2.15 on."""
    return name_or(None, f"torch.foreach:{name}") or getattr(torch, f"_foreach_{name}")


PLAIN_TYPES = frozenset({Tensor, nn.Parameter, FakeTensor})
supports_foreach = functools.cache(
    name_or(
        lambda device: device.type in ("cpu", "cuda"),
        "torch.utils._foreach_utils:_device_has_foreach_support",
    )
)
version_of: Callable[[Tensor], int] = attrgetter("_version")
# Of a view, else None. A clip only uses it to save making a view.
base_of: Callable[[Tensor], Any] = (
    attrgetter("_base") if hasattr(Tensor, "_base") else lambda _: None
)
foreach_norm = _foreach("norm")
foreach_mul_ = _foreach("mul_")
foreach_copy_ = _foreach("copy_")
foreach_zero_ = _foreach("zero_")
_clamp_min_, _clamp_max_ = _foreach("clamp_min_"), _foreach("clamp_max_")


def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    _clamp_min_(tensors, -bound)
    _clamp_max_(tensors, bound)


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
    return torch.cat(list(map(Tensor.flatten, stacked)))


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
