"""The calls that the patch replaces: what each one means, and what it has to return."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._api import functions
from .._base.arguments import norm_limit, norm_order
from .._engine.gradients import Gradients, gradients_of
from .._model import search
from .._model.model import Model
from .._model.selection import Selection, selection_of
from .._ranks.axis import world
from .._ranks.layout import UNSCOPED
from .._torch import accelerator as accelerate
from .._torch.classes import DTensor, Replicate
from .._torch.compiler import run_when_traced
from . import filtered, peers


def torch_clip(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given: Any
    params: Iterable[Tensor]
    if torch.compiler.is_dynamo_compiling():
        given = params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(isinstance(param, DTensor) for param in params):
            _require_a_patched_world()
    else:
        given = Selection(parameters)
        # torch takes no module, so nobody counts on the type of its norm.
        roots = [] if isinstance(parameters, nn.Module) else given.roots
        params = chain(given.tensors, *(root.parameters() for root in roots))
        _require_patched_peers(given)
        filtered.check_once(given)
    norm = functions.clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    # Torch's norm is a DTensor if a gradient is, and the caller may count on `.full_tensor()`.
    for param in params:
        if param.is_leaf and isinstance(param.grad, DTensor):
            mesh = param.grad.device_mesh
            return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim)
    return norm


def fsdp1_clip(model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
    _require_patched_peers(model)
    return functions.clip_grad_norm_(model, max_norm, norm_type)


def accelerate_clip(accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    accelerator.unscale_gradients()
    search.remember(accelerate.prepared_models(accelerator))
    norm = torch_clip(parameters, limit, order)
    plain = isinstance(norm, DTensor) and accelerate.returns_plain_norm(accelerator)
    return norm.to_local() if isinstance(norm, DTensor) and plain else norm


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
