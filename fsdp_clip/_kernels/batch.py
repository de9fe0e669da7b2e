"""What a kernel is, and what it is given."""

from __future__ import annotations

import enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._ranks.layout import REPLICA, Layout


class Form(enum.IntEnum):
    DENSE = enum.auto()  # real, and filling a stretch of memory
    GAPPED = enum.auto()  # real, with gaps or repeats between its elements
    OTHER = enum.auto()  # complex, sparse, or a subclass


class Kernel(Protocol):
    def powers(self, batch: Batch, order: float, out: Tensor) -> None:
        """Overwrite each `out[slot]` with the sum of |x| ** order over the tensors of that slot.

        For order inf it is the largest |x|. A 0-dim `out` is for the only slot. The same input
        must give the same bits.
        """

    def scale_(self, batch: Batch, scales: Tensor) -> None:
        """Multiply each tensor by `scales[slot]`, or all by a 0-dim `scales`. None overlap."""


class Batch(NamedTuple):
    """Tensors of one device, dtype and form. None of them is empty."""

    device: torch.device
    dtype: torch.dtype
    form: Form
    foreach: bool  # whether foreach operators may be used
    kernel: Kernel
    tensors: list[Tensor]
    slots: list[int]  # for each tensor, which power it adds to and which scale it takes
    layout: Layout = REPLICA  # of no concern to a kernel

    @property
    def kind(self) -> tuple[torch.device, torch.dtype, Form, bool]:
        """Batches of one kind can go to a kernel together."""
        return self.device, self.dtype, self.form, self.foreach

    def by_slot(self) -> dict[int, list[Tensor]]:
        found: dict[int, list[Tensor]] = {}
        for tensor, slot in zip(self.tensors, self.slots, strict=True):
            found.setdefault(slot, []).append(tensor)
        return found
