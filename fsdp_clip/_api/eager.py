"""The functions outside `torch.compile`. `functions.py` describes them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.arguments import non_negative, norm_limit, norm_order, number, scalar
from .._base.entry import entry_point
from .._engine import two_calls
from .._engine.factors import Factors, MultiplyBy
from .._engine.gradients import Gradients, gradients_of
from .._engine.measure import total_norm
from .._engine.missed import check_filter, check_gradients, check_missing
from .._engine.scale import clamp_, clip_
from .._model.model import Model
from .._model.selection import Parameters, Selection, selection_of
from .._ranks.axis import Group, world_size
from .._ranks.layout import Scope
from .._torch.fsdp1 import FLATTENED


@entry_point
def clip_grad_norm_(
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
    factors = Factors.of(multiply_by, model)
    check_filter(model)
    gradients = gradients_of(model, scope, foreach, by_parameter=order <= 0, factors=factors)
    check_gradients(gradients, scope.pipelined)
    norm, result = total_norm(gradients, order, error_if_nonfinite)
    clip_(gradients, limit, norm)
    return result


@entry_point
def get_total_norm(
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
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float | Tensor | None, given: Tensor, foreach: bool | None
) -> None:
    limit = norm_limit(max_norm)
    if isinstance(given, Tensor):
        norm = scalar(given, "total_norm")
    else:
        norm = torch.tensor(number(given, "total_norm"), dtype=torch.float64, device="cpu")
    measurement = two_calls.untouched(norm)
    gradients = _local_gradients(parameters, foreach, not measurement or measurement.pipelined)
    two_calls.check_norm(gradients, norm)
    clip_(gradients, limit, norm)


@entry_point
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None) -> None:
    bound = non_negative(clip_value, "clip_value")
    clamp_(_local_gradients(parameters, foreach), bound)


def _local_gradients(
    parameters: Parameters, foreach: bool | None, pipelined: bool = True
) -> Gradients:
    # Without pp_mesh, this may be any stage of a pipeline, also an empty one.
    model = Model(Selection(parameters), pipelined=pipelined)
    check_filter(model)
    gradients = gradients_of(model, None, foreach)
    check_missing(gradients, pipelined=True)
    model.confirm_reduced(pipelined=False)  # which is right for a stage too, if slower
    return gradients
