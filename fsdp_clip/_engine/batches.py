"""Sort local tensors into batches for the kernels, and join those that touch in memory.

Both FSDP versions cut a unit's gradients out of one buffer. Joined, they are about one tensor a
unit, and every later step is that much shorter. Gradients are new after every backward, so this
is worked out in every call.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count, islice
from operator import add, attrgetter, le, ne, or_, sub
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.batch import Batch, Form
from .._kernels.memory import form_of
from .._torch.tensors import PLAIN_TYPES, supports_foreach

_dtype_of, _bytes_of = attrgetter("dtype"), attrgetter("nbytes")
_Run = tuple[Tensor, int, Form]  # with the index of its first tensor


class Batches(NamedTuple):
    items: list[Batch]
    apart: bool  # all are dense, and known not to overlap
    kinds: list[tuple[torch.device, torch.dtype]]  # of all tensors, the empty ones too


def make_batches(
    tensors: list[Tensor], layouts: Sequence[int], slots: Sequence[int], foreach: bool | None
) -> Batches:
    """`layouts` and `slots` have an entry for each tensor."""
    runs, apart = _find_runs(tensors, layouts, slots) if tensors else ([], True)
    batches: dict[tuple[int, torch.device, torch.dtype, Form], Batch] = {}
    for tensor, index, form in runs:
        key = layouts[index], tensor.device, tensor.dtype, form
        batch = batches.get(key)
        if batch is None:
            fused = foreach is not False and supports_foreach(tensor.device)
            batch = batches[key] = Batch(*key[1:], fused, [], [], key[0])
        if tensor.numel():
            batch.tensors.append(tensor)
            batch.slots.append(slots[index])
    items = [batch for batch in batches.values() if batch.tensors]
    return Batches(items, apart, [key[1:3] for key in batches])


def _find_runs(
    tensors: list[Tensor], layouts: Sequence[int], slots: Sequence[int]
) -> tuple[list[_Run], bool]:
    """The tensors, with neighbours that touch viewed as one, and whether none of them overlap.

    This sees every gradient of every step, so each question is one pass that runs in C.
    """
    types, dtypes = set(map(type, tensors)), list(map(_dtype_of, tensors))
    if not _are_simple(tensors, types, dtypes):
        return _with_unusual(tensors, layouts, slots), False
    starts = list(map(Tensor.data_ptr if types == {Tensor} else _address, tensors))
    stops = list(map(add, starts, map(_bytes_of, tensors)))
    breaks = map(ne, stops, islice(starts, 1, None))
    for column in (dtypes, layouts, slots):
        if column.count(column[0]) < len(column):
            breaks = map(or_, breaks, map(ne, column, islice(column, 1, None)))
    firsts = [0, *compress(count(1), breaks)]
    lasts = [*(first - 1 for first in firsts[1:]), len(tensors) - 1]
    lows, highs = list(map(starts.__getitem__, firsts)), list(map(stops.__getitem__, lasts))

    runs: list[_Run] = []
    dense = Form.DENSE
    for first, last, length in zip(firsts, lasts, map(sub, highs, lows), strict=True):
        tensor = tensors[first]
        if first == last:
            runs.append((tensor, first, dense))
        elif tensor.untyped_storage() is tensors[last].untyped_storage():
            runs.append((tensor.as_strided((length // tensor.itemsize,), (1,)), first, dense))
        else:  # an allocator has put them side by side
            runs += ((tensors[index], index, dense) for index in range(first, last + 1))
    # Stretches lie apart if, with their ends sorted separately, each ends before the next starts.
    return runs, all(map(le, sorted(highs), islice(sorted(lows), 1, None)))


def _are_simple(tensors: list[Tensor], types: set[type], dtypes: list[torch.dtype]) -> bool:
    """Whether all are real and contiguous, and none is sparse or a subclass."""
    if not types <= PLAIN_TYPES or any(dtype.is_complex for dtype in set(dtypes)):
        return False
    try:
        return all(map(Tensor.is_contiguous, tensors))
    except RuntimeError:  # some sparse layouts; asking each tensor for its layout would cost more
        return False


def _address(tensor: Tensor) -> int:
    """Stands in for the address, which a fake tensor lacks."""
    return (id(tensor.untyped_storage()) << 64) + int(tensor.storage_offset()) * tensor.itemsize


def _with_unusual(
    tensors: list[Tensor], layouts: Sequence[int], slots: Sequence[int]
) -> list[_Run]:
    runs: list[_Run] = []
    simple = []
    for index, tensor in enumerate(tensors):
        if (form := form_of(tensor)) is Form.DENSE and tensor.is_contiguous():
            simple.append(index)
        else:
            runs.append((tensor, index, form))
    if simple:
        joined, _ = _find_runs(*([each[i] for i in simple] for each in (tensors, layouts, slots)))  # type: ignore[arg-type]
        runs += ((tensor, simple[index], form) for tensor, index, form in joined)
    return runs
