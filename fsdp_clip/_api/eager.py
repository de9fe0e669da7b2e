"""The functions outside `torch.compile`. `functions.py` describes them."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.arguments import non_negative, norm_limit, norm_order, number, scalar
from .._base.entry import entry_point
from .._base.warn import warn_once
from .._engine.gradients import Gradients, gradients_of
from .._engine.measure import total_norm
from .._engine.missed import warn_if_missed
from .._engine.scale import clamp_, clip_
from .._model.model import Model
from .._model.selection import Parameters, Selection, selection_of
from .._ranks.axis import Group
from .._ranks.layout import Scope
from .._torch.fsdp1 import FLATTENED


@entry_point
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float | Tensor,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    pp_mesh: Group | None,
    process_group: Group | None,
) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    scope = Scope.of(pp_mesh, process_group)
    model = Model(selection_of(parameters), pipelined=scope.pipelined)
    gradients = gradients_of(model, scope, foreach, by_parameter=order <= 0)
    warn_if_missed(gradients, scope.pipelined)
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
    selection = Selection(tensors)
    if selection.roots:
        raise TypeError(
            "get_total_norm measures tensors, not modules. For the norm of a model's gradients, "
            "call clip_grad_norm_(model, math.inf)."
        )
    if any(hasattr(tensor, FLATTENED) for tensor in selection.tensors):
        warn_once(
            "get_total_norm cannot see how FSDP1 has sharded these parameters, so it gives the "
            "norm of this rank's shards. GradClipper(model, ..., track_weights=True) gives the "
            "norm of the weights, and clip_grad_norm_(model, math.inf) that of the gradients."
        )
    model, scope = Model(selection, as_values=True), Scope.of(pp_mesh, process_group)
    norm, result = total_norm(gradients_of(model, scope, foreach), order, error_if_nonfinite)
    if dtype is None:
        return result
    return torch.empty_like(result, dtype=dtype).fill_(norm)


@entry_point
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float | Tensor, given: Tensor, foreach: bool | None
) -> None:
    limit = norm_limit(max_norm)
    gradients = _local_gradients(parameters, foreach)
    if isinstance(given, Tensor):
        norm = scalar(given, "total_norm")
    else:
        norm = torch.tensor(number(given, "total_norm"), dtype=torch.float64, device="cpu")
    clip_(gradients, limit, norm)


@entry_point
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None) -> None:
    bound = non_negative(clip_value, "clip_value")
    clamp_(_local_gradients(parameters, foreach), bound)


def _local_gradients(parameters: Parameters, foreach: bool | None) -> Gradients:
    # Without pp_mesh, this may be any stage of a pipeline, also an empty one.
    model = Model(Selection(parameters), pipelined="torch.distributed.pipelining" in sys.modules)
    gradients = gradients_of(model, None, foreach)
    warn_if_missed(gradients, pipelined=True)
    return gradients
