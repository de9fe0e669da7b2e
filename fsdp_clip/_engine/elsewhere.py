"""Frameworks that keep a parameter's gradient elsewhere than in `.grad`, or use it up early."""

from __future__ import annotations

from torch import Tensor

from .._torch import tensors
from .._torch.dtensor import local_of


def kept_aside(idle: list[Tensor], are_all: bool) -> str | None:
    """Why an optimizer would step on gradients that these gradless parameters do not show.

    `are_all` says that no other parameter has a gradient either.
    """
    tagged = [param for param in idle if param.__dict__]
    trained = (param for param in tagged if param.requires_grad and local_of(param).numel())
    if any(getattr(param, "decoupled_grad", None) is not None for param in tagged):
        return (
            "Some parameters keep their gradient in `decoupled_grad`, which is neither measured "
            "nor clipped. Use Megatron's own clipping, or turn use_decoupled_grad off."
        )
    if are_all and any(map(tensors.is_under_megatron_fsdp, trained)):
        return (
            "Megatron-FSDP has not handed these parameters their gradients, so they are neither "
            "measured nor clipped. Call model.finish_grad_sync() after the last backward, or set "
            "sync_model_each_microbatch=True."
        )
    if any(getattr(param, "main_grad", None) is not None for param in tagged):
        return (
            "Some parameters keep their gradient in `main_grad`, which is neither measured nor "
            "clipped. It may be reduced only in part, so use Megatron's own clipping."
        )
    return None


def used_up(idle: list[Tensor], has_never_had_any: bool) -> str | None:
    """A hook alone may be innocent, so that counts only if it has never left a gradient."""
    is_stepped = any(tensors.has_optimizer_in_backward(param) for param in idle if param.__dict__)
    hooked = filter(tensors.has_hook_after_accumulation, idle)
    if is_stepped or (has_never_had_any and any(local_of(param).numel() for param in hooked)):
        return (
            "No gradient to clip in some parameters: a hook has used it up, as an optimizer in the "
            "backward does. A norm needs all gradients at once, so step after the backward."
        )
    return None
