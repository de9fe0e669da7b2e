"""Should a call's norm be off: the likeliest cause, and which cures would work for its script."""

from __future__ import annotations

from ..._engine.gradients import Gradients
from ..._torch import accelerator as accelerate
from ..._torch import dtensor
from .call import Call

TWICE = "its list has some parameters twice, so they count twice and are scaled twice."


def layout_cause(call: Call, gradients: Gradients) -> str | None:
    plan, model = gradients.plan, gradients.model
    layouts = [section.layout for section in plan.sections]
    if model.selection.roots and any(len(layout.split) > 1 or layout.marked for layout in layouts):
        return "FSDP1's method reduces over one group, but this model is split over others too."
    if model.tensors and any(piece.is_flattened and piece.layout.split for piece in plan.pieces):
        return "FSDP1's parameters are plain shards, so each rank measured only its own."
    if len(model.parameters) < len(model.tensors):
        return TWICE
    if call.norm is not None:
        return None
    grads = [param.grad for param in model.parameters if param.grad is not None]
    if len({spec and id(spec.mesh) for spec in dtensor.specs_of(grads)}) > 1:
        return "the gradients lie on different meshes, or only some are DTensors."
    if any(layout.marked or layout.partial for layout in layouts):
        return "some gradients are split or summed over ranks in a way that it does not follow."
    return None


def advice_for(call: Call) -> str:
    """What else it takes to call fsdp_clip in its place."""
    if call.accelerator is not None and accelerate.loss_scale(call.accelerator) != 1:
        return " Before our function, call accelerator.unscale_gradients()."
    return ""
