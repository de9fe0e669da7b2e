"""Notice a call that has probably missed its gradients."""

from __future__ import annotations

from torch import Tensor, nn

from .._base.warn import warn_once
from .._kernels.memory import is_ordinary
from .._model.wrappers.fully_shard import FullyShard, units_around
from .._ranks.layout import REPLICA
from .._torch import modes
from .._torch.classes import DTensor
from .._torch.dtensor import local_of, locals_of
from . import elsewhere
from .gradients import Gradients

_CURE = (
    "Clip between backward and zero_grad, and pass the module rather than a list of its "
    "parameters: fully_shard swaps them for gradless copies in every forward."
)
NO_GRADIENT = f"No gradient to clip: every `.grad` is None. {_CURE}"
_COPIES = (
    "Some trainable parameters have no gradient and are not sharded like the DTensors beside "
    f"them, so the norm may be too small. {_CURE}"
)


def warn_if_missed(gradients: Gradients, pipelined: bool) -> None:
    selection = gradients.model.selection
    if not gradients.plan.own_count:
        if selection.was_used_up or (selection.is_generator and not pipelined):
            warn_once("`parameters` is an empty generator, no gradient clipping will occur.")
        elif not pipelined:
            warn_once(f"No gradient to clip: `parameters` is empty. {_CURE}")
    elif gradients.idle:
        with modes.no_overrides():
            complaint = _look_at_missing(gradients, pipelined)
        if complaint:
            warn_once(complaint)


def check_none_is_kept_aside(gradients: Gradients) -> None:
    """For a call that guards a step, which would go ahead on gradients that it has not seen."""
    idle = [gradients.model.parameters[position] for position in gradients.idle]
    with modes.no_overrides():
        if cause := elsewhere.kept_aside(idle, len(idle) == len(gradients.model.parameters)):
            raise RuntimeError(cause)


def out_of_sight(gradients: Gradients) -> str | None:
    """For `validate`: why this rank's norm leaves gradients out, if it does."""
    idle = _idle_parameters(gradients)
    are_all = len(idle) == gradients.model.own_count
    if cause := elsewhere.kept_aside(idle, are_all) or elsewhere.used_up(idle, are_all):
        return cause
    if not gradients.model.selection.tensors:  # a module leads to the shards
        return None
    # A clip can only guess which of them are such copies. Here there is time to look.
    ids = set(map(id, idle))
    sources = FullyShard(units_around(ids)).sources()
    if any(id(source.target) in ids and source.has_gradient() for source in sources):
        return f"Some of these parameters are copies, and their gradients are left out. {_CURE}"
    return None


def _look_at_missing(gradients: Gradients, pipelined: bool) -> str | None:
    idle = _idle_parameters(gradients)
    # Only `replicate` and DDP make the shard inside a DTensor parameter require a gradient.
    requiring = [p for p, shard in zip(idle, locals_of(idle), strict=True) if shard.requires_grad]
    if any(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in requiring):
        raise ValueError(
            "replicate() has replaced these tensor-parallel parameters with shards that no module "
            "lists, and their gradients went there. Use DDP or fully_shard in its place."
        )
    are_all = len(idle) == gradients.model.own_count
    if cause := elsewhere.kept_aside(idle, are_all) or elsewhere.used_up(idle, are_all):
        return cause
    if len(gradients.idle) == len(gradients.model.parameters) and not any(map(_is_weight, idle)):
        return (
            "No gradient to clip: these tensors look like gradients themselves, and have no "
            "`.grad`. Pass the module, or its parameters."
        )
    if found_nothing(gradients, pipelined):
        return NO_GRADIENT
    if any(param.requires_grad for param in idle) and _has_unsharded_copies(gradients):
        return _COPIES
    return None


def _idle_parameters(gradients: Gradients) -> list[Tensor]:
    """Not those of the outsiders."""
    model = gradients.model
    return [model.parameters[at] for at in gradients.idle if at < model.own_count]


def _is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter)


def found_nothing(gradients: Gradients, pipelined: bool) -> bool:
    """No gradient at all, and not because of empty shards, idle experts or a frozen stage."""
    plan, idle = gradients.plan, _idle_parameters(gradients)
    if len(idle) < gradients.model.own_count:
        return False
    # With LoRA under FSDP1, a rank may well hold nothing but frozen shards.
    frozen_count = not (pipelined or any(param.requires_grad for param in idle))
    own = zip(plan.pieces[: plan.own_count], gradients.parameters, strict=False)
    return any(
        (param.requires_grad or frozen_count)
        and not piece.layout.marked
        and local_of(param).numel()
        for piece, param in own
    )


def _has_unsharded_copies(gradients: Gradients) -> bool:
    """Whether gradless parameters look like those that fully_shard shows after a forward.

    Such a copy is plain or, under tensor parallelism, on a part of its original's mesh.
    """
    if len(gradients.plan.layouts) == 1:
        return False
    plan, grads, params = gradients.plan, gradients.tensors, gradients.parameters
    present, idle = [], []
    for layout, indices, _ in plan.sections + plan.outsider_sections:
        if layout.mesh and any(grads[index] is not None for index in indices):
            present.append(layout)
        if any(grads[index] is None and params[index].requires_grad for index in indices):
            idle.append(layout)
    meshes = {layout.mesh for layout in present}
    return any(
        layout.mesh < other.mesh and set(layout.axes) <= set(other.axes)
        for layout in idle
        if layout.mesh not in meshes and (layout.mesh or layout == REPLICA) and not layout.marked
        for other in present
    )


def check_list_is_current(gradients: Gradients) -> None:
    """Refuse a kept list whose parameters the model has replaced, where that can be told.

    A rank that reduces with others may lack gradients for good reason, and they wait for it.
    """
    idle = _idle_parameters(gradients)
    scope = gradients.plan.route.scope
    if any(_has_no_memory(param, scope.pipelined) for param in idle) or (
        gradients.plan.route.is_local and found_nothing(gradients, pipelined=False)
    ):
        raise RuntimeError(
            "This GradClipper's list of parameters has no gradients, or is stale: fully_shard, "
            "to_empty and assigning loads replace a model's parameters. Build it from the module, "
            "which it can follow, and clip between backward and zero_grad."
        )


def _has_no_memory(param: Tensor, pipelined: bool) -> bool:
    """Whether it was never materialised, or is an unsharded copy that fully_shard has freed."""
    shard = local_of(param)
    if shard.is_meta:  # a stage may keep a frozen placeholder for another stage's weight
        return param.requires_grad or not pipelined
    return bool(is_ordinary(shard) and shard.numel() and not shard.untyped_storage().nbytes())
