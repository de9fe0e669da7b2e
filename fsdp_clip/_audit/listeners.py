"""Each function that the audit listens to, under the original's own signature."""

from __future__ import annotations

from typing import Any

from .audit import Audit
from .call import ClipCall, listed
from .events import calling_site


def torch_clip(
    audit: Audit,
    original: Any,
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = ClipCall("torch.nn.utils.clip_grad_norm_", calling_site(), [], max_norm, norm_type)
    call.read(parameters)
    return audit.run(call, lambda: original(call.parameters, max_norm, norm_type, *args, **kwargs))


def fsdp1_clip(audit: Audit, original: Any, model: Any, max_norm: Any, norm_type: Any = 2.0) -> Any:
    call = ClipCall("FSDP1's clip_grad_norm_", calling_site(), [model], max_norm, norm_type)
    return audit.run(call, lambda: original(model, max_norm, norm_type))


def accelerate_clip(
    audit: Audit,
    original: Any,
    accelerator: Any,
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = ClipCall("accelerator.clip_grad_norm_", calling_site(), [], max_norm, norm_type)
    call.accelerator = accelerator
    call.read(parameters)
    return audit.run(
        call, lambda: original(accelerator, call.parameters, max_norm, norm_type, *args, **kwargs)
    )


def get_total_norm(
    audit: Audit, original: Any, tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any
) -> Any:
    tensors = listed(tensors)
    result = original(tensors, norm_type, *args, **kwargs)
    audit.note_measured(tensors, float(norm_type))
    return result


def clip_grads_with_norm_(
    audit: Audit,
    original: Any,
    parameters: Any,
    max_norm: Any,
    total_norm: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = ClipCall("clip_grads_with_norm_", calling_site(), [], max_norm, norm=total_norm)
    call.read(parameters)
    return audit.run(call, lambda: original(call.parameters, max_norm, total_norm, *args, **kwargs))
