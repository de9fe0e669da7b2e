"""What a kernel is given."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor


class Form(enum.IntEnum):
    DENSE = enum.auto()  # real, and filling a stretch of memory
    GAPPED = enum.auto()  # real, with gaps or repeats between its elements
    OTHER = enum.auto()  # complex, sparse, or a subclass


class Batch(NamedTuple):
    """Tensors of one device, dtype and form. None of them is empty."""

    device: torch.device
    dtype: torch.dtype
    form: Form
    foreach: bool  # whether foreach operators may be used
    tensors: list[Tensor]
    slots: list[int]  # for each tensor, which power it adds to and which scale it takes
    layout: int = 0  # an index into the plan's layouts, of no concern to a kernel

    def by_slot(self) -> dict[int, list[Tensor]]:
        found: dict[int, list[Tensor]] = {}
        for tensor, slot in zip(self.tensors, self.slots, strict=True):
            found.setdefault(slot, []).append(tensor)
        return found


class KernelUnavailable(Exception):
    """A kernel has found that it cannot run. It has changed nothing, and takes no more batches."""
