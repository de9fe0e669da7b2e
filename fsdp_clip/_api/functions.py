"""The replacements for the functions of `torch.nn.utils`."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._compile.tracing import is_tracing, listed, trace
from .._engine.factors import MultiplyBy
from .._model.selection import Parameters
from .._ranks.axis import Group
from .._torch.compiler import traced_if_possible
from . import eager


@traced_if_possible
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float | Tensor | None,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: Group | None = None,
    *,
    process_group: Group | None = None,
    multiply_by: MultiplyBy = None,
) -> Tensor:
    """Scale the gradients in place so that the unsharded model's norm is at most `max_norm`.

    Every rank that holds the model must call this.

    Args:
        parameters: A module, a tensor, an optimizer, a parameter group, or an iterable of them.
        max_norm: A number or a 0-dim tensor. `None` and `math.inf` only measure.
        norm_type: The order of the norm, or `math.inf`.
        error_if_nonfinite: Raise on every rank for a NaN or inf norm. Costs one host sync.
        foreach: Whether to use foreach operators. `None` does wherever the device has them.
        pp_mesh: The 1-D mesh or group that holds one rank of each pipeline stage.
        process_group: All ranks that hold this model. Makes any layout take one all-reduce.
        multiply_by: As if the gradients were first multiplied by this, in the same pass. It is a
            number, a 0-dim tensor, or a mapping from modules to those. A parameter then gets the
            product over the modules that hold it.

    Returns:
        The norm before clipping, as a plain 0-dim tensor: float32, or float64 for float64
        parameters.
    """
    norm_type = math.inf if norm_type == "inf" else norm_type
    max_norm = math.inf if max_norm is None else max_norm
    if is_tracing(max_norm, norm_type) and norm_type > 0:
        parameters, groups = listed(parameters), (pp_mesh, process_group)
        if (call := trace(parameters, foreach, groups, multiply_by=multiply_by)) is not None:
            norm, result = call.total_norm(norm_type, error_if_nonfinite, max_norm)
            call.clip_(max_norm, norm)
            return result
    return eager.clip_grad_norm_(
        parameters,
        max_norm,
        norm_type,
        error_if_nonfinite,
        foreach,
        pp_mesh,
        process_group,
        multiply_by,
    )


@traced_if_possible
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: Group | None = None,
    *,
    process_group: Group | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The norm of `tensors` as one vector, each sharded as its own placements say.

    Gradients show neither marks nor FSDP1. To measure a model, call
    `clip_grad_norm_(model, None)`, where the arguments are described. `dtype` is that of the
    result, and does not change its accuracy before that rounding.
    """
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise TypeError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    norm_type = math.inf if norm_type == "inf" else norm_type
    if is_tracing(norm_type) and norm_type > 0:
        tensors = listed(tensors)
        if (call := trace(tensors, foreach, (pp_mesh, process_group), as_values=True)) is not None:
            norm, result = call.total_norm(norm_type, error_if_nonfinite)
            return result if dtype is None else norm.to(dtype)
    return eager.get_total_norm(
        tensors, norm_type, error_if_nonfinite, foreach, pp_mesh, process_group, dtype
    )


@traced_if_possible
def clip_grads_with_norm_(
    parameters: Parameters,
    max_norm: float | Tensor | None,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply the gradients by `min(1, max_norm / (total_norm + 1e-6))`, each rank its own.

    It refuses an untouched result of `get_total_norm` that cannot be the whole model's norm.
    """
    max_norm = math.inf if max_norm is None else max_norm
    if is_tracing(max_norm, total_norm):
        parameters = listed(parameters)
        if (call := trace(parameters, foreach, None)) is not None:
            return call.clip_(max_norm, total_norm)
    return eager.clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)


@traced_if_possible
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the unsharded gradients to `[-clip_value, clip_value]`, in place.

    This communicates only for `Partial` gradients, which are summed before they are clamped.
    """
    if is_tracing(clip_value):
        parameters = listed(parameters)
        if (call := trace(parameters, foreach, None)) is not None:
            return call.clamp_(clip_value)
    return eager.clip_grad_value_(parameters, clip_value, foreach)
