"""Accelerate's `Accelerator`, which is never imported from here."""

from __future__ import annotations

from typing import Any

from torch import nn


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return accelerator._models


def hides_gradients(accelerator: Any) -> bool:
    return accelerator.distributed_type.name in ("DEEPSPEED", "MEGATRON_LM", "XLA")


def returns_plain_norm(accelerator: Any) -> bool:
    """Older releases hand on what torch's function returns, which may be a DTensor."""
    return hasattr(accelerator, "_clip_grad_norm_dtensor_aware")


def loss_scale(accelerator: Any) -> float:
    """What its `clip_grad_norm_` is about to divide the gradients by."""
    unscales = accelerator.native_amp and accelerator.mixed_precision == "fp16"
    return accelerator.scaler.get_scale() if unscales else 1.0
