"""A kernel does the arithmetic on one batch of local tensors.

To add one, write a module with the functions of `Kernel`, and choose it in `kernel_for`.
"""

from __future__ import annotations

import os

from torch import Tensor

from .._base import devices
from . import cpu, foreach, general, triton
from .batch import Form, Kernel


def kernel_for(like: Tensor, form: Form, fused: bool) -> Kernel:
    """Batches are made before a call communicates, so a bad setting raises in time."""
    choice, device = os.environ.get("FSDP_CLIP_KERNELS"), like.device
    if choice and choice not in ("triton", "foreach"):
        raise ValueError(
            f"FSDP_CLIP_KERNELS is {choice!r}. Set it to triton or foreach, or leave it unset."
        )
    if form is Form.OTHER:
        return general
    wants_triton = choice == "triton" if choice else triton.is_default_on(device)
    if wants_triton and fused and triton.takes(like, form):
        return triton
    return cpu if devices.is_host(device) else foreach
