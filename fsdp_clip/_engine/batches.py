"""Sort local tensors into batches for the kernels, and join those that touch in memory.

Both FSDP versions cut a unit's gradients out of one buffer. Joined, they are about one tensor a
unit, and every later step is that much shorter. Gradients are new after every backward, so this
is worked out in every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import le
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from .._kernels import kernel_for
from .._kernels.batch import Batch, Form
from .._kernels.memory import form_of
from .._ranks.layout import Layout
from .._torch.classes import FakeTensor
from .._torch.tensors import base_of, supports_foreach
from .plan import Section


class Batches:
    """The batches of the pieces in `sections`. `tensors` has an entry for each piece, or None.

    Attributes:
        dtypes, devices: Those of all the tensors, also of the empty ones, which are in no batch.
        are_apart: It is certain that no two elements share their memory.
    """

    def __init__(
        self, sections: Sequence[Section], tensors: list[Any], foreach: bool | None
    ) -> None:
        self.items: list[Batch] = []
        self.dtypes: set[torch.dtype] = set()
        self.devices: dict[torch.device, None] = {}
        self._foreach = foreach is not False
        self._starts: list[int] = []  # of the stretches of memory that the batches hold
        self._stops: list[int] = []
        self.are_apart = True
        for layout, indices, slots in sections:
            own = tensors if len(indices) == len(tensors) else [tensors[i] for i in indices]
            types = set(map(type, own))
            if NoneType in types:
                slots = [slot for slot, t in zip(slots, own, strict=True) if t is not None]
                own = [tensor for tensor in own if tensor is not None]
                types.remove(NoneType)
            is_plain = types and types <= {Tensor, nn.Parameter}
            if not (is_plain and self._add_alike(layout, own, slots, Tensor.data_ptr)):
                self._add_any(layout, own, slots)
        # Stretches lie apart if, with their ends sorted separately, each stops before the next.
        starts, stops = sorted(self._starts), sorted(self._stops)
        self.are_apart &= all(map(le, stops, starts[1:]))

    def _add_alike(
        self, layout: Layout, tensors: list[Tensor], slots: list[int], address: Callable[..., int]
    ) -> bool:
        """The straight line, for real and contiguous tensors of one dtype and device.

        For any others, it adds nothing and returns False.
        """
        dtype = tensors[0].dtype
        firsts: list[int] = []  # the index at which each run of neighbours begins
        starts: list[int] = []
        stops: list[int] = []
        stop = slot = -1
        try:
            for index, tensor in enumerate(tensors):
                if tensor.dtype is not dtype or not tensor.is_contiguous():
                    return False
                start = address(tensor)
                if start != stop or slots[index] != slot:
                    firsts.append(index)
                    starts.append(start)
                    stops.append(stop)  # of the run before
                    slot = slots[index]
                stop = start + tensor.nbytes
        except RuntimeError:  # a sparse one; asking each tensor for its layout would cost more
            return False
        stops = [*stops[1:], stop]

        runs, run_slots = tensors, slots
        if len(firsts) < len(tensors) or 0 in starts:  # which is the address of an empty tensor
            runs, run_slots = [], []
            ends = [*firsts[1:], len(tensors)]
            for first, end, start, stop in zip(firsts, ends, starts, stops, strict=True):
                if start == stop:
                    continue
                run = tensors[first:end]
                if len(run) > 1:
                    run = _joined(run, start, stop - start)
                runs += run
                run_slots += [slots[first]] * len(run)
        if dtype.is_complex or len(set(map(Tensor.get_device, runs))) > 1:
            return False
        self._starts += starts
        self._stops += stops
        self._append(layout, Form.DENSE, runs[0] if runs else tensors[0], runs, run_slots)
        return True

    def _add_any(self, layout: Layout, tensors: list[Tensor], slots: list[int]) -> None:
        """The general path. It sorts the tensors, and hands the usual ones to the straight line."""
        kinds: dict[tuple[torch.device, torch.dtype, Form, bool], list[int]] = {}
        for index, tensor in enumerate(tensors):
            form = form_of(tensor)
            is_usual = form is Form.DENSE and tensor.is_contiguous() and tensor.numel() > 0
            kinds.setdefault((tensor.device, tensor.dtype, form, is_usual), []).append(index)
        for (_, _, form, is_usual), indices in kinds.items():
            like = tensors[indices[0]]
            indices = [index for index in indices if tensors[index].numel()]
            alike, own_slots = [tensors[i] for i in indices], [slots[i] for i in indices]
            if not (is_usual and self._add_alike(layout, alike, own_slots, _address)):
                self._append(layout, form, like, alike, own_slots)
                if alike:
                    self.are_apart = False

    def _append(
        self, layout: Layout, form: Form, like: Tensor, tensors: list[Tensor], slots: list[int]
    ) -> None:
        device, dtype = like.device, like.dtype
        self.devices[device] = None
        self.dtypes.add(dtype)
        if tensors:
            foreach = self._foreach and supports_foreach(device)
            kernel = kernel_for(like, form, foreach)
            self.items.append(Batch(device, dtype, form, foreach, kernel, tensors, slots, layout))


def _joined(neighbours: list[Tensor], start: int, size: int) -> list[Tensor]:
    """As few tensors as can hold these `size` bytes: one for each storage."""
    head = neighbours[0]
    # Making a view costs five times as much as finding that the whole buffer will do.
    base = base_of(head)
    fills_base = type(base) is Tensor and base.nbytes == size and base.data_ptr() == start
    if fills_base and base.dtype is head.dtype and base.is_contiguous():
        return [base]
    if head.untyped_storage() is neighbours[-1].untyped_storage():
        return [head.as_strided((size // head.itemsize,), (1,))]
    # An allocator has put several storages side by side. Each must come out as it would alone, or
    # equal gradients would be added up in another order, and replicas would drift apart.
    joined = []
    for _, group in groupby(neighbours, Tensor.untyped_storage):
        run = list(group)
        size = sum(tensor.nbytes for tensor in run)
        joined += _joined(run, run[0].data_ptr(), size) if len(run) > 1 else run
    return joined


def _address(tensor: Tensor) -> int:
    if not isinstance(tensor, FakeTensor):
        return tensor.data_ptr()
    # It has none, so its storage's identity stands in.
    return (id(tensor.untyped_storage()) << 64) + int(tensor.storage_offset()) * tensor.itemsize
