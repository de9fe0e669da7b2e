"""A kernel does the arithmetic on one batch of local tensors.

To add one, write a module with the functions of `Kernel`, and list it in `_KERNELS`.
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from . import cpu, foreach, general, triton
from .batch import Batch, KernelUnavailable


class Kernel(Protocol):
    def takes(self, batch: Batch) -> bool:
        """Whether it can handle `batch`."""

    def powers(self, batch: Batch, order: float, out: Tensor) -> None:
        """Overwrite each `out[slot]` with the sum of |x| ** order over the tensors of that slot.

        For order inf it is the largest |x|. A 0-dim `out` is for the only slot. The same input
        must give the same bits.
        """

    def scale_(self, batch: Batch, scales: Tensor) -> None:
        """Multiply each tensor by `scales[slot]`, or all by a 0-dim `scales`. None overlap."""


_KERNELS: tuple[Kernel, ...] = (triton, cpu, foreach, general)  # the first that takes a batch


def powers(batch: Batch, order: float, out: Tensor) -> None:
    for kernel in _KERNELS:
        if kernel.takes(batch):
            try:
                return kernel.powers(batch, order, out)
            except KernelUnavailable:
                continue


def scale_(batch: Batch, scales: Tensor) -> None:
    for kernel in _KERNELS:
        if kernel.takes(batch):
            try:
                return kernel.scale_(batch, scales)
            except KernelUnavailable:
                continue


def read_settings() -> None:
    """Once in each call, so that a bad FSDP_CLIP_KERNELS raises before it communicates."""
    triton.read_choice()
