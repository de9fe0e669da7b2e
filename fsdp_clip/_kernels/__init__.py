"""A kernel does the arithmetic on one batch of local tensors.

To add one, write a module with the functions of `Kernel`, and choose it in `kernel_for`.
"""

from __future__ import annotations

import os

import torch

from .._base import devices
from . import cpu, foreach, general, triton
from .batch import Form, Kernel


def kernel_for(device: torch.device, dtype: torch.dtype, form: Form, fused: bool) -> Kernel:
    """Batches are made before a call communicates, so a bad setting raises in time."""
    # Triton is not the default, because it has never been timed on a GPU.
    choice = os.environ.get("FSDP_CLIP_KERNELS") or "foreach"
    if choice not in ("triton", "foreach"):
        raise ValueError(
            f"FSDP_CLIP_KERNELS is {choice!r}. Set it to triton or foreach, or leave it unset."
        )
    if form is Form.OTHER:
        return general
    if choice == "triton" and fused and triton.takes(device, dtype, form):
        return triton
    return cpu if devices.is_host(device) else foreach
