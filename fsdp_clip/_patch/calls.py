"""The three calls that `patch` takes over: what each one means, and what it has to return."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._api import functions
from .._base.arguments import norm_limit, norm_order
from .._base.entry import entry_point
from .._engine.gradients import gradients_of
from .._engine.measure import total_norm
from .._engine.scale import clip_
from .._model.model import Model
from .._model.selection import Selection
from .._model.tree import walk
from .._model.wrappers import FSDP1, FullyShard, Wrapper
from .._ranks.layout import UNSCOPED
from .._torch import accelerator as accelerate
from .._torch.classes import DTensor, Replicate


class Call(NamedTuple):
    """One call of somebody else's clipper."""

    name: str
    selection: Selection  # what was passed
    norm_type: Any
    # FSDP1 models that hold what was passed. With them, a rank that passed none of it still joins.
    around: list[nn.Module]
    loss_scale: float = 1.0

    def read(self) -> tuple[Model, list[Tensor | None]]:
        """The model, and for each of its parameters the gradient, if the call is about it."""
        selection, source = self.selection, self.selection.source
        if self.around:
            model = Model(Selection([*self.around, *selection.tensors]))
            given = set(map(id, selection.tensors))
            return model, [p.grad if id(p) in given else None for p in model.parameters]
        if source is not None and _holds(source, FullyShard):  # it may be showing copies
            selection = Selection(source)
        model = Model(selection)
        return model, [param.grad for param in model.parameters]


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
    if selection.source is not None and _holds(selection.source, FullyShard):
        return selection.source, Model(Selection(selection.source), checked=False).parameters
    return selection, selection.tensors


def fsdp1_clip(model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
    return functions.clip_grad_norm_(model, max_norm, norm_type)


def fsdp1_models(accelerator: Any) -> list[nn.Module]:
    if accelerator.distributed_type.name != "FSDP":
        return []
    return [m for m in accelerate.prepared_models(accelerator) if _holds(m, FSDP1)]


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
    model, grads = call.read()
    gradients = gradients_of(model, UNSCOPED, by_parameter=call.norm_type <= 0, grads=grads)
    norm, result = total_norm(gradients, call.norm_type, error_if_nonfinite=False)
    clip_(gradients, limit, norm)
    return result
