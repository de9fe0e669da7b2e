"""Sort local tensors into batches for the kernels, and join those that touch in memory.

Both FSDP versions cut a unit's gradients out of one buffer. Joined, they are about one tensor a
unit, and every later step is that much shorter. Gradients are new after every backward, so this
is worked out in every call, in passes that run in C.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, count, groupby, pairwise, repeat
from operator import add, is_not, le, ne, not_, or_
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.passes import each, pick
from .._kernels.batch import Batch, Form
from .._kernels.memory import form_of
from .._ranks.layout import Layout
from .._torch.tensors import PLAIN_TYPES, FakeTensor, supports_foreach
from .plan import Section

_K = TypeVar("_K", bound=Hashable)


class Batches:
    """The batches of the pieces in `sections`. `tensors` has an entry for each piece, or None.

    Attributes:
        dtypes, devices: Those of all the tensors, also of the empty ones, which are in no batch.
    """

    def __init__(
        self, sections: Sequence[Section], tensors: Sequence[Tensor | None], foreach: bool | None
    ) -> None:
        self.items: list[Batch] = []
        self.dtypes: set[torch.dtype] = set()
        self.devices: dict[torch.device, None] = {}
        self._foreach = foreach is not False
        self._starts: list[int] = []  # of the stretches of memory that the batches hold
        self._stops: list[int] = []
        self._are_all_simple = True
        for section in sections:
            self._add(section.layout, pick(tensors, section.indices), section.slots)

    def are_apart(self) -> bool:
        """Whether no two tensors are known to share memory, and none has to be looked into."""
        # Stretches lie apart if, with their ends sorted separately, each stops before the next.
        starts, stops = sorted(self._starts), sorted(self._stops)
        return self._are_all_simple and all(map(le, stops, starts[1:]))

    def _add(self, layout: Layout, tensors: list[Any], slots: list[int]) -> None:
        types = set(map(type, tensors))
        if NoneType in types:
            tensors, slots = _only(list(map(is_not, tensors, repeat(None))), tensors, slots)
            types.remove(NoneType)
        for dtype, alike, own_slots in _split_by(each("dtype", tensors), tensors, slots):
            self.dtypes.add(dtype)
            if types <= PLAIN_TYPES and not dtype.is_complex and _are_contiguous(alike):
                self._add_simple(layout, alike, own_slots, is_fake=FakeTensor in types)
            else:
                self._add_any(layout, alike, own_slots)

    def _add_simple(
        self, layout: Layout, tensors: list[Tensor], slots: list[int], is_fake: bool
    ) -> None:
        """The straight line: real and contiguous tensors of one dtype."""
        sizes = each("nbytes", tensors)
        if 0 in sizes:
            self._note_devices(compress(tensors, map(not_, sizes)))
            tensors, slots = _only(sizes, tensors, slots)
            sizes = list(filter(None, sizes))
        starts = list(map(_fake_address if is_fake else Tensor.data_ptr, tensors))
        stops = list(map(add, starts, sizes))

        differs = map(ne, stops, starts[1:])
        if len(set(slots)) > 1:
            differs = map(or_, differs, map(ne, slots, slots[1:]))
        cuts = list(compress(count(1), differs))
        if len(cuts) + 1 < len(tensors):
            tensors, slots, starts, stops = _joined(cuts, tensors, slots, starts, stops)
        self._starts += starts
        self._stops += stops
        self._append(layout, Form.DENSE, tensors, slots)

    def _add_any(self, layout: Layout, tensors: list[Tensor], slots: list[int]) -> None:
        """The general path, for a list with strided, complex or sparse tensors, or subclasses."""
        self._are_all_simple = False
        self._note_devices(tensors)
        tensors, slots = _only([tensor.numel() for tensor in tensors], tensors, slots)
        for form, alike, own_slots in _split_by(list(map(form_of, tensors)), tensors, slots):
            is_simple = [form is Form.DENSE and tensor.is_contiguous() for tensor in alike]
            is_fake = FakeTensor in map(type, alike)
            self._add_simple(layout, *_only(is_simple, alike, own_slots), is_fake)
            self._append(layout, form, *_only(list(map(not_, is_simple)), alike, own_slots))

    def _append(self, layout: Layout, form: Form, tensors: list[Tensor], slots: list[int]) -> None:
        for device, local, own_slots in _split_by(each("device", tensors), tensors, slots):
            self.devices[device] = None
            foreach = self._foreach and supports_foreach(device)
            dtype = local[0].dtype
            self.items.append(Batch(device, dtype, form, foreach, local, own_slots, layout))

    def _note_devices(self, tensors: Any) -> None:
        self.devices |= dict.fromkeys(each("device", tensors))


def _only(
    chosen: Sequence[object], tensors: list[Tensor], slots: list[int]
) -> tuple[list[Tensor], list[int]]:
    return list(compress(tensors, chosen)), list(compress(slots, chosen))


def _split_by(
    keys: list[_K], tensors: list[Tensor], slots: list[int]
) -> Iterator[tuple[_K, list[Tensor], list[int]]]:
    """Each distinct key, with its tensors and their slots."""
    distinct = dict.fromkeys(keys)
    for key in distinct:
        if len(distinct) == 1:
            yield key, tensors, slots
        else:
            yield key, *_only([other == key for other in keys], tensors, slots)


def _are_contiguous(tensors: list[Tensor]) -> bool:
    try:
        return all(map(Tensor.is_contiguous, tensors))
    except RuntimeError:  # some sparse layouts; asking each tensor for its layout would cost more
        return False


def _fake_address(tensor: Tensor) -> int:
    """Stands in for the address, which a fake tensor lacks."""
    return (id(tensor.untyped_storage()) << 64) + int(tensor.storage_offset()) * tensor.itemsize


def _joined(
    cuts: list[int], tensors: list[Tensor], slots: list[int], starts: list[int], stops: list[int]
) -> tuple[list[Tensor], list[int], list[int], list[int]]:
    """The same four lists, with one view for the tensors between each two `cuts`."""
    views, firsts, lasts = [], [], []
    itemsize = tensors[0].itemsize
    for first, last in _runs(cuts, tensors):
        view = tensors[first]
        if last > first:
            view = view.as_strided(((stops[last] - starts[first]) // itemsize,), (1,))
        views.append(view)
        firsts.append(first)
        lasts.append(last)
    return views, pick(slots, firsts), pick(starts, firsts), pick(stops, lasts)


def _runs(cuts: list[int], tensors: list[Tensor]) -> Iterator[tuple[int, int]]:
    """The first and the last index of each run of neighbours within one storage."""
    for first, end in pairwise([0, *cuts, len(tensors)]):
        last = end - 1
        if first == last or tensors[first].untyped_storage() is tensors[last].untyped_storage():
            yield first, last
            continue
        # An allocator has put several storages side by side.
        for _, run in groupby(range(first, end), key=lambda i: tensors[i].untyped_storage()):
            indices = list(run)
            yield indices[0], indices[-1]
