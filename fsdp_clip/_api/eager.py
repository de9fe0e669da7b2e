"""The functions outside `torch.compile`. `functions.py` describes them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.arguments import non_negative, norm_limit, norm_order, number, scalar
from .._base.entry import entry_point
from .._base.warn import warn_once
from .._engine.gradients import Gradients
from .._engine.missed import warn_if_missed
from .._engine.plan import Request, plan_for
from .._model.selection import Parameters, Selection, selection_of
from .._model.survey import Survey
from .._ranks.axis import Group
from .._ranks.layout import Scope
from .._torch.fsdp1 import FLATTENED
from . import steps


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
    survey, scope = Survey(selection_of(parameters)), Scope.of(pp_mesh, process_group)
    plan = plan_for(survey, Request(scope, by_parameter=order <= 0))
    gradients = Gradients(survey, plan, foreach)
    warn_if_missed(gradients, scope.pipelined)
    norm, result = steps.total_norm(gradients, order, error_if_nonfinite)
    steps.clip_(gradients, limit, norm)
    return result


@entry_point
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    pp_mesh: Group | None,
    process_group: Group | None,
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
    survey = Survey(selection, as_values=True)
    plan = plan_for(survey, Request(Scope.of(pp_mesh, process_group)))
    return steps.total_norm(Gradients(survey, plan, foreach), order, error_if_nonfinite)[1]


@entry_point
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float | Tensor, total_norm: Tensor, foreach: bool | None
) -> None:
    limit = norm_limit(max_norm)
    gradients = _local_gradients(parameters, foreach)
    if isinstance(total_norm, Tensor):
        norm = scalar(total_norm, "total_norm")
    else:
        norm = torch.tensor(number(total_norm, "total_norm"), dtype=torch.float64, device="cpu")
    steps.clip_(gradients, limit, norm)


@entry_point
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None) -> None:
    bound = non_negative(clip_value, "clip_value")
    steps.clamp_(_local_gradients(parameters, foreach), bound)


def _local_gradients(parameters: Parameters, foreach: bool | None) -> Gradients:
    survey = Survey(Selection(parameters))
    gradients = Gradients(survey, plan_for(survey, Request()), foreach)
    warn_if_missed(gradients, pipelined=True)  # without pp_mesh, this may be an empty stage
    return gradients
