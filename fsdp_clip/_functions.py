"""The replacements for the functions of `torch.nn.utils`."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from . import _devices, _readers
from ._entry import entry_point, non_negative, norm_limit, norm_order, number, only_measures, scalar
from ._layout import Group
from ._measure import measure
from ._missed import warn_if_missed
from ._plan import Plan, Scope, check_foreach
from ._runs import Runs, make_runs
from ._scale import clamp_, coefficient, scale_
from ._selection import Parameters, Selection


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
        parameters: A module, a tensor, or an iterable of them. FSDP1 needs the module.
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
    selection = Selection(parameters)
    reading = _readers.read(selection.tree(), by_parameter=order <= 0)
    plan = Plan(reading, Scope.of(pp_mesh, process_group), order, foreach)
    warn_if_missed(selection, reading, plan.scope.pipelined)
    norm, result = _total_norm(plan, error_if_nonfinite)
    if not only_measures(limit):
        scale_(plan.runs, coefficient(limit, norm), foreach)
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
    reading = _readers.read_values(selection.tree())
    plan = Plan(reading, Scope.of(pp_mesh, process_group), order, foreach)
    return _total_norm(plan, error_if_nonfinite)[1]


@entry_point
def clip_grads_with_norm_(
    parameters: Parameters,
    max_norm: float | Tensor,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply the gradients by `min(1, max_norm / (total_norm + 1e-6))`, each rank its own."""
    limit = norm_limit(max_norm)
    runs = _local_runs(parameters, foreach)
    if isinstance(total_norm, Tensor):
        norm = scalar(total_norm, "total_norm")
    else:
        norm = torch.tensor(number(total_norm, "total_norm"), dtype=torch.float64, device="cpu")
    if not only_measures(limit):
        scale_(runs, coefficient(limit, norm.to(_devices.widest(norm.device))), foreach)


@entry_point
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the unsharded gradients to `[-clip_value, clip_value]`, in place.

    This communicates only for `Partial` gradients, which are summed before they are clamped.
    """
    bound = non_negative(clip_value, "clip_value")
    runs = _local_runs(parameters, foreach)
    if any(batch.dtype.is_complex for batch in runs.batches):
        raise ValueError("Complex gradients have no order to clamp by. Use clip_grad_norm_.")
    if bound < math.inf:
        clamp_(runs, bound, foreach)


def _total_norm(plan: Plan, error_if_nonfinite: bool) -> tuple[Tensor, Tensor]:
    """The norm in full precision, and as the caller gets it."""
    norms = measure(plan)
    norm = norms.by_slot[0]
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(  # torch's message, which callers match on
            f"The total norm of order {plan.order} for gradients from `parameters` is non-finite, "
            "so it cannot be clipped. To disable this error and scale the gradients by the "
            "non-finite norm anyway, set `error_if_nonfinite=False`"
        )
    return norm, norm.to(norms.dtype, copy=True)


def _local_runs(parameters: Parameters, foreach: bool | None) -> Runs:
    selection = Selection(parameters)
    reading = _readers.read(selection.tree(), for_norm=False)
    if selection.was_used_up or reading.pieces:  # without pp_mesh, this may be an empty stage
        warn_if_missed(selection, reading, pipelined=True)
    runs = make_runs(reading.pieces)
    check_foreach(foreach, (batch.device for batch in runs.batches))
    return runs
