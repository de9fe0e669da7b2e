"""Gradients that share memory. Autograd can give two parameters the same, or overlapping, views."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import kernel_for
from .._kernels.batch import Batch
from .._kernels.memory import form_of, is_dense, is_ordinary
from .._torch import modes
from .._torch.tensors import stored_values


class _Item(NamedTuple):
    tensor: Tensor
    slot: int
    foreach: bool


def separated(batches: list[Batch], by_slot: bool) -> Iterator[Batch]:
    """Batches that hold each element once, for the caller to change.

    Dense tensors that overlap become one. Others are changed in copies, which are written
    back after the last batch. If slots have scales of their own, shared memory then takes the
    smallest.
    """
    given = {
        (id(tensor), slot * by_slot): _Item(_writable(tensor), slot * by_slot, batch.foreach)
        for batch in batches
        for tensor, slot in zip(batch.tensors, batch.slots, strict=True)
    }
    items = [item for item in given.values() if item.tensor.numel()]
    apart = dict(enumerate(items))
    entangled: dict[int, _Item] = {}
    for cluster in _overlapping(items):
        members = [items[index] for index in cluster]
        are_alike = len({(member.slot, member.tensor.dtype) for member in members}) == 1
        are_dense = all(is_ordinary(m.tensor) and is_dense(m.tensor) for m in members)
        for index in cluster:
            apart.pop(index, None)
        if are_alike and are_dense:
            apart[cluster[0]] = members[0]._replace(tensor=_union([m.tensor for m in members]))
        else:
            entangled.update(zip(cluster, members, strict=True))
    copies = [item._replace(tensor=item.tensor.clone()) for item in entangled.values()]

    found: dict[tuple[object, ...], Batch] = {}
    for tensor, slot, foreach in (*apart.values(), *copies):
        form = form_of(tensor)
        key = tensor.device, tensor.dtype, form, foreach
        batch = found.setdefault(key, Batch(*key, kernel_for(tensor, form, foreach), [], []))
        batch.tensors.append(tensor)
        batch.slots.append(slot)
    yield from found.values()

    for item, changed in zip(entangled.values(), copies, strict=True):
        tensor, copy = item.tensor, changed.tensor
        tensor.copy_(torch.where(copy.abs() < tensor.abs(), copy, tensor) if by_slot else copy)


def _writable(tensor: Tensor) -> Tensor:
    """A view of the memory that holds the values of `tensor`, to which torch will write."""
    if tensor.layout is not torch.strided:
        tensor = stored_values(tensor)
    if not is_ordinary(tensor):
        return tensor
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:  # the repeats of `expand`
            tensor = tensor.narrow(dim, 0, 1)
    return tensor.conj() if tensor.is_conj() else tensor  # a real factor is blind to a conjugate


def _overlapping(items: list[_Item]) -> Iterator[list[int]]:
    """The indices of items whose stretches of memory overlap, in clusters of two or more."""
    storages = []  # kept, so that their ids stay theirs
    extents = []
    for index, item in enumerate(items):
        for storage, start, stop in _extents(item.tensor):
            storages.append(storage)
            extents.append((id(storage), start, stop, index))
    cluster: dict[int, None] = {}
    last = reached = 0
    for key, start, stop, index in [*sorted(extents), (0, 0, 0, 0)]:
        if key != last or start >= reached:
            if len(cluster) > 1:
                yield list(cluster)
            cluster, last, reached = {}, key, stop
        cluster[index], reached = None, max(reached, stop)


def _extents(tensor: Tensor) -> list[tuple[object, int, int]]:
    """The storages behind `tensor`, each with its first byte and the one past its last."""
    inner = [] if is_ordinary(tensor) else vars(tensor).values()
    if wrapped := [value for value in inner if isinstance(value, Tensor)]:
        return [extent for each in wrapped for extent in _extents(_writable(each))]
    with modes.no_overrides():
        if not tensor.numel():
            return []
        start, size = int(tensor.storage_offset()), tensor.element_size()
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return [(tensor.untyped_storage(), start * size, (start + last + 1) * size)]


def _union(dense: list[Tensor]) -> Tensor:
    start = min(int(tensor.storage_offset()) for tensor in dense)
    stop = max(int(tensor.storage_offset()) + tensor.numel() for tensor in dense)
    return dense[0].as_strided((stop - start,), (1,), start)
