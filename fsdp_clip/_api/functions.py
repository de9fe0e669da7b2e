"""The replacements for the functions of `torch.nn.utils`."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._base import devices
from .._base.arguments import non_negative, norm_limit, norm_order, number, only_measures, scalar
from .._base.entry import entry_point
from .._base.warn import warn_once
from .._engine.gradients import Gradients
from .._engine.measure import measure
from .._engine.missed import warn_if_missed
from .._engine.plan import Request, plan_for
from .._engine.scale import clamp_, coefficient, scale_
from .._model.selection import Parameters, Selection
from .._model.survey import Survey
from .._ranks.axis import Group
from .._ranks.layout import Scope
from .._torch.fsdp1 import FLATTENED


@entry_point
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: Group | None = None,
    *,
    process_group: Group | None = None,
) -> Tensor:
    """Scale the gradients in place so that the unsharded model's norm is at most `max_norm`.

    Every rank that holds the model must call this.

    Args:
        parameters: A module, a tensor, or an iterable of them. The module is the safest.
        max_norm: A number or a 0-dim tensor. `math.inf` only measures.
        norm_type: The order of the norm, or `math.inf`.
        error_if_nonfinite: Raise on every rank for a NaN or inf norm. Costs one host sync.
        foreach: Whether to use foreach operators. `None` does wherever the device has them.
        pp_mesh: The 1-D mesh or group that holds one rank of each pipeline stage.
        process_group: All ranks that hold this model. Makes any layout take one all-reduce.

    Returns:
        The norm before clipping, as a plain 0-dim tensor: float32, or float64 for float64
        parameters.
    """
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    survey, scope = Survey(Selection(parameters)), Scope.of(pp_mesh, process_group)
    gradients = Gradients(
        survey, plan_for(survey, Request(scope, by_parameter=order <= 0)), foreach
    )
    warn_if_missed(gradients, scope.pipelined)
    norm, result = _total_norm(gradients, order, error_if_nonfinite)
    if not only_measures(limit):
        scale_(gradients.batches, coefficient(limit, norm))
    return result


@entry_point
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: Group | None = None,
    *,
    process_group: Group | None = None,
) -> Tensor:
    """The norm of `tensors` as one vector, each sharded as its own placements say.

    Gradients show neither marks nor FSDP1. To measure a model, call
    `clip_grad_norm_(model, math.inf)`, where the arguments are described.
    """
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
    return _total_norm(Gradients(survey, plan, foreach), order, error_if_nonfinite)[1]


@entry_point
def clip_grads_with_norm_(
    parameters: Parameters,
    max_norm: float | Tensor,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply the gradients by `min(1, max_norm / (total_norm + 1e-6))`, each rank its own."""
    limit = norm_limit(max_norm)
    gradients = _local_gradients(parameters, foreach)
    if isinstance(total_norm, Tensor):
        norm = scalar(total_norm, "total_norm")
    else:
        norm = torch.tensor(number(total_norm, "total_norm"), dtype=torch.float64, device="cpu")
    if not only_measures(limit):
        scale_(gradients.batches, coefficient(limit, norm.to(devices.widest(norm.device))))


@entry_point
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the unsharded gradients to `[-clip_value, clip_value]`, in place.

    This communicates only for `Partial` gradients, which are summed before they are clamped.
    """
    bound = non_negative(clip_value, "clip_value")
    gradients = _local_gradients(parameters, foreach)
    if any(dtype.is_complex for _, dtype in gradients.batches.kinds):
        raise ValueError("Complex gradients have no order to clamp by. Use clip_grad_norm_.")
    if bound < math.inf:
        clamp_(gradients, bound)


def _total_norm(
    gradients: Gradients, order: float, error_if_nonfinite: bool
) -> tuple[float | Tensor, Tensor]:
    """The norm in full precision, and as the caller gets it."""
    norms = measure(gradients, order)
    # A few operators on tensors take longer than all the arithmetic for a small model.
    norm = norms.values.tolist()[0] if devices.is_host(gradients.device) else norms.values[0]
    if error_if_nonfinite and not float(norm) <= norms.largest:
        raise RuntimeError(  # torch's message, which callers match on
            f"The total norm of order {order} for gradients from `parameters` is non-finite, "
            "so it cannot be clipped. To disable this error and scale the gradients by the "
            "non-finite norm anyway, set `error_if_nonfinite=False`"
        )
    if isinstance(norm, Tensor):
        return norm, norm.to(norms.dtype, copy=True)
    return norm, torch.tensor(norm, dtype=norms.dtype, device=devices.CPU)


def _local_gradients(parameters: Parameters, foreach: bool | None) -> Gradients:
    survey = Survey(Selection(parameters))
    gradients = Gradients(survey, plan_for(survey, Request()), foreach)
    warn_if_missed(gradients, pipelined=True)  # without pp_mesh, this may be an empty stage
    return gradients
