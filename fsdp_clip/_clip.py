"""The clipping functions, which replace those of `torch.nn.utils`.

Each public function goes into the graph if `torch.compile` is tracing it. Otherwise it calls its
private twin, further down, which shows the whole course of a call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._compile import CAN_TRACE, as_lists, trace, traced_if_possible
from ._core import two_calls
from ._core.arguments import (
    Factors,
    MultiplyBy,
    Parameters,
    Selection,
    as_number,
    as_scalar,
    non_negative,
    norm_limit,
    norm_order,
    selection_of,
)
from ._core.gradients import Gradients, gradients_of
from ._core.internals import FLATTENED, entry_point
from ._core.layout import Group, Scope, world_size
from ._core.missing import check_filter
from ._core.model import Model
from ._core.norms import total_norm
from ._core.scale import clamp_, clip_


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
    if _is_tracing(max_norm, norm_type) and norm_type > 0:
        parameters, groups = as_lists(parameters), (pp_mesh, process_group)
        if (call := trace(parameters, foreach, groups, multiply_by=multiply_by)) is not None:
            norm, result = call.total_norm(norm_type, error_if_nonfinite, max_norm)
            call.clip_(max_norm, norm)
            return result
    return _clip_grad_norm_(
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
    """Compute the norm of some tensors as if they were one vector.

    Each counts as sharded by its own placements. A gradient does not show FSDP1 or a mark, so to
    measure a model, call `clip_grad_norm_(model, None)`.

    Args:
        tensors: A tensor or an iterable of them, usually gradients. All ranks pass the same list.
        norm_type, error_if_nonfinite, foreach, pp_mesh, process_group: As for `clip_grad_norm_`.
        dtype: That of the result. The norm is computed just as accurately with it as without.

    Returns:
        The norm, as a plain 0-dim tensor.
    """
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise TypeError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    norm_type = math.inf if norm_type == "inf" else norm_type
    if _is_tracing(norm_type) and norm_type > 0:
        tensors = as_lists(tensors)
        if (call := trace(tensors, foreach, (pp_mesh, process_group), as_values=True)) is not None:
            norm, result = call.total_norm(norm_type, error_if_nonfinite)
            return result if dtype is None else norm.to(dtype)
    return _get_total_norm(
        tensors, norm_type, error_if_nonfinite, foreach, pp_mesh, process_group, dtype
    )


@traced_if_possible
def clip_grads_with_norm_(
    parameters: Parameters,
    max_norm: float | Tensor | None,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply the gradients in place by `min(1, max_norm / (total_norm + 1e-6))`.

    Args:
        parameters, max_norm, foreach: As for `clip_grad_norm_`.
        total_norm: The whole model's norm. A result of `get_total_norm` is refused if it has missed
            some of these gradients, and the caller has not corrected it.
    """
    max_norm = math.inf if max_norm is None else max_norm
    if _is_tracing(max_norm, total_norm):
        parameters = as_lists(parameters)
        if (call := trace(parameters, foreach, None)) is not None:
            return call.clip_(max_norm, total_norm)
    return _clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)


@traced_if_possible
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the unsharded gradients to `[-clip_value, clip_value]`, in place.

    This communicates only for `Partial` gradients, which are summed before they are clamped.

    Args:
        parameters, foreach: As for `clip_grad_norm_`.
        clip_value: The bound, which is 0 or more.
    """
    if _is_tracing(clip_value):
        parameters = as_lists(parameters)
        if (call := trace(parameters, foreach, None)) is not None:
            return call.clamp_(clip_value)
    return _clip_grad_value_(parameters, clip_value, foreach)


def _is_tracing(*numbers: Any) -> bool:
    """Whether torch.compile is tracing this call, and can take these arguments."""
    if not (torch.compiler.is_dynamo_compiling() and CAN_TRACE):
        return False
    return all(isinstance(number, (int, float, Tensor)) for number in numbers)


@entry_point
def _clip_grad_norm_(
    parameters: Parameters | Selection,
    max_norm: float | Tensor | None,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    pp_mesh: Group | None,
    process_group: Group | None,
    multiply_by: MultiplyBy,
) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    scope = Scope.of(pp_mesh, process_group)
    model = Model(selection_of(parameters), pipelined=scope.pipelined)
    factors = Factors.of(multiply_by, model.selection)
    if model.selection.may_be_filtered:
        check_filter(model)
    gradients = gradients_of(model, scope, foreach, by_parameter=order <= 0, factors=factors)
    gradients.check_complete(scope.pipelined)
    norm, result = total_norm(gradients, order, error_if_nonfinite)
    clip_(gradients, limit, norm)
    return result


@entry_point
def _get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    pp_mesh: Group | None,
    process_group: Group | None,
    dtype: torch.dtype | None,
) -> Tensor:
    order = norm_order(norm_type)
    selection = Selection(tensors, as_modules=False)
    if selection.roots or selection.has_groups:
        raise TypeError(
            "get_total_norm measures tensors, not modules or optimizers. For the norm of their "
            "gradients, call clip_grad_norm_(model, None)."
        )
    if any(hasattr(tensor, FLATTENED) for tensor in selection.tensors) and world_size() > 1:
        raise ValueError(
            "get_total_norm cannot see how FSDP1 has sharded these parameters. GradClipper(model, "
            "..., track_weights=True) gives the norm of the weights, and clip_grad_norm_(model, "
            "None) that of the gradients. For this rank's shards alone, detach() them."
        )
    model, scope = Model(selection, as_values=True), Scope.of(pp_mesh, process_group)
    values = gradients_of(model, scope, foreach)
    norm, result = total_norm(values, order, error_if_nonfinite)
    if dtype is not None:
        result = torch.empty_like(result, dtype=dtype).fill_(norm)
    return two_calls.remembered(result, values, order)


@entry_point
def _clip_grads_with_norm_(
    parameters: Parameters, max_norm: float | Tensor | None, given: Tensor, foreach: bool | None
) -> None:
    limit = norm_limit(max_norm)
    if isinstance(given, Tensor):
        norm = as_scalar(given, "total_norm")
    else:
        norm = torch.tensor(as_number(given, "total_norm"), dtype=torch.float64, device="cpu")
    measurement = two_calls.untouched(norm)
    gradients = _local_gradients(parameters, foreach, not measurement or measurement.pipelined)
    two_calls.check_norm(gradients, norm)
    clip_(gradients, limit, norm)


@entry_point
def _clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None) -> None:
    bound = non_negative(clip_value, "clip_value")
    clamp_(_local_gradients(parameters, foreach), bound)


def _local_gradients(
    parameters: Parameters, foreach: bool | None, pipelined: bool = True
) -> Gradients:
    """The checked gradients, for a function that changes them without measuring them."""
    # Without pp_mesh, this may be any stage of a pipeline, also an empty one.
    model = Model(Selection(parameters), pipelined=pipelined)
    check_filter(model)
    gradients = gradients_of(model, None, foreach)
    gradients.check_none_missing(pipelined=True)
    model.confirm_reduced(pipelined=False)  # which is right for a stage too, if slower
    return gradients
