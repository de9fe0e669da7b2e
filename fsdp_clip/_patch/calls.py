"""The calls that the patch replaces: what each one means, and what it has to return."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._api import functions
from .._base.arguments import norm_limit, norm_order
from .._base.entry import entry_point
from .._engine.gradients import Gradients, gradients_of
from .._engine.measure import total_norm
from .._engine.scale import clip_
from .._model.model import Model
from .._model.selection import Selection, selection_of
from .._model.tree import walk
from .._model.wrappers import FSDP1, FullyShard, Wrapper
from .._ranks.axis import world
from .._ranks.layout import UNSCOPED
from .._torch import accelerator as accelerate
from .._torch.classes import DTensor, Replicate
from .._torch.compiler import run_when_traced
from . import peers, trainable


def _holds(module: nn.Module, kind: type[Wrapper]) -> bool:
    tree, _ = walk(module)
    tree.keep_on(module)  # the next step asks again
    return any(isinstance(wrapper, kind) for wrapper in tree.wrappers)


def torch_clip(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        given = params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(isinstance(param, DTensor) for param in params):
            _require_a_patched_world()
    else:
        given, params = _read(parameters)
        _require_patched_peers(given)
        if isinstance(given, Selection):
            trainable.check_once(given)
    norm = functions.clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    # Torch's norm is a DTensor if a gradient is, and the caller may count on `.full_tensor()`.
    for param in params:
        if isinstance(param.grad, DTensor):
            mesh = param.grad.device_mesh
            return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim)
    return norm


def _read(parameters: Any) -> tuple[Any, list[Tensor]]:
    """What to clip, and what torch would see. `module.parameters()` stands for a sharded module."""
    selection = Selection(parameters)
    selection.may_omit_frozen = True
    if selection.source is not None and _holds(selection.source, FullyShard):
        return selection.source, selection.tensors
    return selection, selection.tensors


def fsdp1_clip(model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
    _require_patched_peers(model)
    return functions.clip_grad_norm_(model, max_norm, norm_type)


def fsdp1_models(accelerator: Any) -> list[nn.Module]:
    if accelerator.distributed_type.name != "FSDP":
        return []
    return [m for m in accelerate.prepared_models(accelerator) if _holds(m, FSDP1)]


def accelerate_clip(accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    accelerator.unscale_gradients()
    if around := fsdp1_models(accelerator):
        return _clip_part(around, Selection(parameters).tensors, limit, order)
    norm = torch_clip(parameters, limit, order)
    plain = isinstance(norm, DTensor) and accelerate.returns_plain_norm(accelerator)
    return norm.to_local() if isinstance(norm, DTensor) and plain else norm


@entry_point
def _clip_part(
    around: list[nn.Module], part: list[Tensor], limit: float | Tensor, order: float
) -> Tensor:
    """With the FSDP1 models `around` it, a rank that has passed none of the part still joins."""
    model, given = Model(Selection([*around, *part])), set(map(id, part))
    grads = [param.grad if id(param) in given else None for param in model.parameters]
    gradients = gradients_of(model, UNSCOPED, by_parameter=order <= 0, grads=grads)
    if not peers.are_all_known():
        _require_peers_of(gradients)
    norm, result = total_norm(gradients, order, error_if_nonfinite=False)
    clip_(gradients, limit, norm)
    return result


def _require_patched_peers(given: Any) -> None:
    if not (torch.compiler.is_dynamo_compiling() or peers.are_all_known()):
        _require_peers_of(gradients_of(Model(selection_of(given)), UNSCOPED))


def _require_peers_of(gradients: Gradients) -> None:
    plan = gradients.plan
    summed = [axis for layout in plan.layouts for axis, _ in layout.partial]
    peers.require([*plan.route.common, *plan.route.by_row, *summed])


@run_when_traced
def _require_a_patched_world() -> None:
    """A trace cannot tell which groups the call will use."""
    if not peers.are_all_known():
        peers.require(filter(None, [world()]))
