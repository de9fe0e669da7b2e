"""The three calls that `patch` takes over: what each one means, and what it has to return."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._api import functions, steps
from .._base.arguments import norm_limit, norm_order
from .._base.entry import entry_point
from .._engine.gradients import Gradients
from .._engine.plan import Request, plan_for
from .._model.selection import Selection, walk
from .._model.survey import Survey
from .._ranks.layout import UNSCOPED
from .._torch import accelerator as accelerate
from .._torch.classes import DTensor, FSDPModule, FullyShardedDataParallel, Replicate


class Call(NamedTuple):
    """One call of somebody else's clipper."""

    name: str
    selection: Selection  # what was passed
    norm_type: Any
    # FSDP1 models that hold what was passed. With them, a rank that passed none of it still joins.
    around: list[nn.Module]
    loss_scale: float = 1.0

    def gradients(self, any_subset: bool = False) -> Gradients:
        selection, source = self.selection, self.selection.source
        if self.around:
            selection = Selection([*self.around, *selection.tensors])
        elif source is not None and _holds(source, FSDPModule):  # it may be showing copies
            selection = Selection(source)
        survey = Survey(selection)
        plan = plan_for(survey, Request(UNSCOPED, by_parameter=True, any_subset=any_subset))
        if not self.around:
            return Gradients(survey, plan)
        given = set(map(id, self.selection.tensors))
        params = plan.by_piece(survey.parameters)
        return Gradients(survey, plan, values=[p.grad if id(p) in given else None for p in params])


def _holds(module: nn.Module, kind: type) -> bool:
    return any(issubclass(each, kind) for each in set(map(type, walk([module]).modules)))


def torch_clip(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        given = params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    else:
        given, params = _read(parameters)
    norm = functions.clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    # As torch does, so that the caller's `.full_tensor()` works.
    for param in params:
        if isinstance(param, DTensor):
            mesh = param.device_mesh
            return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim)
    return norm


def _read(parameters: Any) -> tuple[Any, list[Tensor]]:
    """What to clip, and the parameters. `module.parameters()` stands for a fully_shard module."""
    selection = Selection(parameters)
    if selection.source is not None and _holds(selection.source, FSDPModule):
        return selection.source, Survey(Selection(selection.source), checked=False).parameters
    return selection, selection.tensors


def fsdp1_clip(model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
    return functions.clip_grad_norm_(model, max_norm, norm_type)


def fsdp1_models(accelerator: Any) -> list[nn.Module]:
    if accelerator.distributed_type.name != "FSDP":
        return []
    return [
        m for m in accelerate.prepared_models(accelerator) if _holds(m, FullyShardedDataParallel)
    ]


def accelerate_clip(accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    accelerator.unscale_gradients()
    if around := fsdp1_models(accelerator):
        return _clip_part(Call("", Selection(parameters), order, around), limit)
    norm = torch_clip(parameters, limit, order)
    plain = isinstance(norm, DTensor) and accelerate.returns_plain_norm(accelerator)
    return norm.to_local() if isinstance(norm, DTensor) and plain else norm


@entry_point
def _clip_part(call: Call, limit: float | Tensor) -> Tensor:
    gradients = call.gradients()
    norm, result = steps.total_norm(gradients, call.norm_type, error_if_nonfinite=False)
    steps.clip_(gradients, limit, norm)
    return result
