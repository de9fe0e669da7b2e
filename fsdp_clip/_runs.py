"""Sort pieces into batches for the foreach operators, joining those that touch in memory.

Both FSDP versions cut a unit's gradients out of one buffer. Joined, they are about one tensor a
unit, and every later step is that much shorter.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._layout import Layout
from ._memory import stretch
from ._private import PLAIN_TYPES
from ._readers.reading import Piece


class Batch(NamedTuple):
    """Runs that one operator can take. It leaves out empty ones, and so may itself be empty."""

    layout: Layout
    device: torch.device
    dtype: torch.dtype
    simple: bool  # real, contiguous, and neither sparse nor a subclass
    labelled: bool  # their slots are not 0
    tensors: list[Tensor]
    slots: list[int]


class Runs(NamedTuple):
    batches: list[Batch]
    tidy: bool  # all are simple, and known not to overlap


def make_runs(pieces: Iterable[Piece], slots: Iterable[int] | None = None) -> Runs:
    batches: dict[tuple[Layout, torch.device, torch.dtype, bool, bool], Batch] = {}
    ends: dict[object, int] = {}  # how far into each storage the runs so far reach
    tidy = True
    for first, layout, slot, storage, dtype, start, stop, joined in _spans(pieces, slots):
        simple = storage is not None and not dtype.is_complex
        key = layout, first.device, dtype, simple, slot > 0
        batch = batches.get(key)
        if batch is None:
            batch = batches[key] = Batch(*key, [], [])
        if stop > start:
            batch.tensors.append(stretch(first, start, stop) if joined else first)
            batch.slots.append(slot)
            tidy = tidy and simple and ends.get(storage, 0) <= start
            ends[storage] = stop
    return Runs(list(batches.values()), tidy)


def _spans(pieces: Iterable[Piece], slots: Iterable[int] | None) -> list[list[Any]]:
    """Stretches of consecutive pieces that touch, and share a layout and a slot."""
    spans: list[list[Any]] = []
    span: list[Any] = []
    storage = dtype = open_layout = open_slot = stop = None
    for (_, layout, grad), slot in zip(pieces, slots or repeat(0), strict=False):
        if grad is None:
            continue
        # Partial pieces stay apart, and so in an order that their peers share.
        try:
            joinable = type(grad) in PLAIN_TYPES and not layout.partial and grad.is_contiguous()
            here = grad.untyped_storage() if joinable else None
        except RuntimeError:  # sparse; asking each piece for its layout would cost more
            here = None
        if here is None:
            spans.append([grad, layout, slot, None, grad.dtype, 0, grad.numel(), False])
            storage = None
            continue
        start = grad.storage_offset()
        if (
            start == stop
            and here is storage
            and layout is open_layout
            and slot == open_slot
            and grad.dtype is dtype
        ):
            span[6] = stop = start + grad.numel()
            span[7] = True
        else:
            storage, dtype, stop = here, grad.dtype, start + grad.numel()
            open_layout, open_slot = layout, slot
            span = [grad, layout, slot, storage, dtype, start, stop, False]
            spans.append(span)
    return spans
