"""Sort local tensors into batches for the kernels, and join those that touch in memory.

Both FSDP versions cut a unit's gradients out of one buffer. Joined, they are about one tensor a
unit, and every later step is that much shorter. Gradients are new after every backward, so this
is worked out in every call, in passes that run in C.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, count, islice
from operator import add, attrgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.batch import Batch, Form
from .._kernels.memory import form_of, is_ordinary
from .._torch.tensors import PLAIN_TYPES, supports_foreach

_dtype_of, _device_of = attrgetter("dtype"), attrgetter("device")


class Batches(NamedTuple):
    items: list[Batch]
    apart: bool  # all are dense, and known not to overlap
    kinds: list[tuple[torch.device, torch.dtype]]  # of all tensors, the empty ones too


def make_batches(
    tensors: list[Tensor], layouts: Sequence[int], slots: Sequence[int], foreach: bool | None
) -> Batches:
    """`layouts` and `slots` have an entry for each tensor."""
    if not tensors:
        return Batches([], True, [])
    dtypes = list(map(_dtype_of, tensors))
    if _all_simple(tensors, dtypes):
        return _sorted(*_joined(tensors, dtypes, layouts, slots), Form.DENSE, foreach)
    items: list[Batch] = []
    kinds: list[tuple[torch.device, torch.dtype]] = []
    simple = [is_ordinary(t) and not t.is_complex() and t.is_contiguous() for t in tensors]
    forms = [None if easy else form_of(t) for t, easy in zip(tensors, simple, strict=True)]
    for form in dict.fromkeys(forms):
        chosen = [each is form for each in forms]
        own: list[Any] = [list(compress(column, chosen)) for column in (tensors, layouts, slots)]
        part = _sorted(*own, False, form, foreach) if form else make_batches(*own, foreach)  # type: ignore[call-arg]
        items += part.items
        kinds += part.kinds
    return Batches(items, False, kinds)


def _all_simple(tensors: list[Tensor], dtypes: list[torch.dtype]) -> bool:
    if not set(map(type, tensors)) <= PLAIN_TYPES or any(d.is_complex for d in set(dtypes)):
        return False
    try:
        return all(map(Tensor.is_contiguous, tensors))
    except RuntimeError:  # some sparse layouts; asking each tensor for its layout would cost more
        return False


def _joined(
    tensors: list[Tensor], dtypes: list[torch.dtype], layouts: Sequence[int], slots: Sequence[int]
) -> tuple[list[Tensor], Sequence[int], Sequence[int], bool]:
    """Contiguous tensors with their touching neighbours as one, and whether none overlap."""
    storages = list(map(Tensor.untyped_storage, tensors))
    if len(set(storages)) == len(tensors):
        return tensors, layouts, slots, True
    starts = list(map(Tensor.storage_offset, tensors))
    stops = list(map(add, starts, map(Tensor.numel, tensors)))
    before = zip(stops, storages, dtypes, layouts, slots, strict=True)
    after = islice(zip(starts, storages, dtypes, layouts, slots, strict=True), 1, None)
    breaks = list(compress(count(1), map(ne, before, after)))
    firsts, lasts = [0, *breaks], [*(index - 1 for index in breaks), len(tensors) - 1]
    runs = [
        tensors[last]
        if first == last
        else tensors[last].as_strided((stops[last] - starts[first],), (1,), starts[first])
        for first, last in zip(firsts, lasts, strict=True)
    ]
    apart = len(set(map(storages.__getitem__, firsts))) == len(runs) or _are_apart(
        (id(storages[i]), starts[i] * dtypes[i].itemsize, stops[last] * dtypes[i].itemsize)
        for i, last in zip(firsts, lasts, strict=True)
    )
    return runs, [layouts[i] for i in firsts], [slots[i] for i in firsts], apart


def _are_apart(extents: Iterable[tuple[int, int, int]]) -> bool:
    last, reached = 0, 0
    for storage, start, stop in sorted(extents):
        if stop > start:
            if storage == last and start < reached:
                return False
            last, reached = storage, stop
    return True


def _sorted(
    tensors: list[Tensor],
    layouts: Sequence[int],
    slots: Sequence[int],
    apart: bool,
    form: Form,
    foreach: bool | None,
) -> Batches:
    keys = list(zip(layouts, map(_device_of, tensors), map(_dtype_of, tensors), strict=True))
    distinct, sizes = dict.fromkeys(keys), list(map(Tensor.numel, tensors))
    items = []
    for key in distinct:
        chosen = sizes
        if len(distinct) > 1:
            chosen = [size and each == key for each, size in zip(keys, sizes, strict=True)]
        if own := list(compress(tensors, chosen)):
            layout, device, dtype = key
            fused = foreach is not False and supports_foreach(device)
            items.append(Batch(device, dtype, form, fused, own, [*compress(slots, chosen)], layout))
    return Batches(items, apart, [key[1:] for key in distinct])
