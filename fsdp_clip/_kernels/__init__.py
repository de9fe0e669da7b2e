"""A kernel does the arithmetic on one batch of local tensors.

To add one, write a module with the functions of `Kernel`, and list it in `_KERNELS`.
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from . import cpu, foreach, general
from .batch import Batch


class Kernel(Protocol):
    def takes(self, batch: Batch) -> bool:
        """Whether it can handle `batch`."""

    def powers(self, batch: Batch, order: float, out: Tensor) -> None:
        """Overwrite each `out[slot]` with the sum of |x| ** order over the tensors of that slot.

        For order inf it is the largest |x|. The same input must give the same bits.
        """

    def scale_(self, batch: Batch, scales: Tensor) -> None:
        """Multiply each tensor by `scales[slot]`, or all by a 0-dim `scales`. None overlap."""


_KERNELS: tuple[Kernel, ...] = (cpu, foreach, general)


def kernel_for(batch: Batch) -> Kernel:
    for kernel in _KERNELS[:-1]:
        if kernel.takes(batch):
            return kernel
    return _KERNELS[-1]
