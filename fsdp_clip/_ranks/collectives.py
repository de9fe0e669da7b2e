"""All communication."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import devices
from .._base.devices import CPU, move
from .axis import Axis

_T = TypeVar("_T")
_SAME_BITS = {torch.float64: torch.int64, torch.float32: torch.int32}

Hop = tuple[Axis, torch.device]  # a group, and the device on which it carries tensors


def device_for(
    axis: Axis, home: torch.device, known_type: str | None, index: int | None
) -> torch.device:
    """Where a tensor from `home` has to be for the group of `axis` to carry it.

    A group such as "cpu:gloo,cuda:nccl" picks its backend by the tensor. There the choice cannot
    rest on `home`, or two ranks would wait for each other in different backends. It rests on
    `known_type`, which all ranks know alike, and else falls on the accelerator. `index` is as for
    `own_device`.
    """
    backends = dict(axis.backends)
    if len(set(backends.values())) > 1:
        usable = [kind for kind in backends if kind != "cpu" and devices.is_available(kind)]
        agreed = known_type if known_type in backends else next(iter(usable), "cpu")
        return home if home.type == agreed else own_device(axis, agreed or "cpu", index)
    if home.type in backends or not backends:
        return home
    if home == CPU:  # offloaded gradients, on a group that is nccl only
        return own_device(axis, next(iter(backends)), index)
    return CPU if backends.get("cpu") == "gloo" else home


def own_device(axis: Axis | None, device_type: str, index: int | None) -> torch.device:
    """This rank's device of that type. `index` is the one that the model's wrapper was given.

    Neither `init_process_group(device_id=...)` nor a wrapper makes its device the current one.
    """
    group = axis.ref() if axis and axis.ref else None
    bound = group.bound_device_id if group else None
    if device_type == "cpu":
        return CPU
    if bound is not None and bound.type == device_type:
        return bound
    return devices.current(device_type) if index is None else torch.device(device_type, index)


def bits_of(powers: Tensor) -> Tensor:
    return powers.view(_SAME_BITS[powers.dtype])


def reduce_powers_(powers: Tensor, axis: Axis, maximum: bool, bits: Tensor | None = None) -> None:
    """Sum the non-negative `powers` over `axis` in place, or take their maxima."""
    if maximum:
        # MAX may drop a NaN. As integers, floats without a sign keep their order, NaN on top.
        powers.abs_()
        dist.all_reduce(bits_of(powers) if bits is None else bits, dist.ReduceOp.MAX, axis.group)
    else:
        dist.all_reduce(powers, group=axis.group)


def reduce_terms(terms: Tensor, hop: Hop, operation: str) -> Tensor:
    """Complete a Partial reduction of the 1-D `terms`, which may be overwritten."""
    (axis, device), home, length = hop, terms.device, terms.numel()
    if operation in ("sum", "avg"):
        terms = move(terms, device)
        dist.all_reduce(terms, group=axis.group)
        return move(terms.div_(axis.size) if operation == "avg" else terms, home)
    sign = 1 if operation == "max" else -1
    flagged = move(torch.cat([terms * sign, terms.isnan()]), device)
    dist.all_reduce(flagged, dist.ReduceOp.MAX, group=axis.group)
    return move((flagged[:length] * sign).masked_fill_(flagged[length:] > 0, torch.nan), home)


def gather(local: Tensor, axis: Axis) -> Tensor:
    """Every rank's 1-D `local`, all of one length, as the rows of one tensor."""
    # Newer releases renamed it, and warn about the old name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    rows = local.new_empty(axis.size * local.numel())
    if rows.numel():
        all_gather(rows, local.contiguous(), group=axis.group)
    return rows.view(axis.size, local.numel())


def gather_uneven(local: Tensor, axis: Axis) -> list[Tensor]:
    """Every rank's 1-D `local`, padded for the journey and cut back to its own length."""
    lengths = gather(torch.tensor([local.numel()], device=local.device), axis).flatten().tolist()
    padded = torch.nn.functional.pad(local, (0, max(lengths) - local.numel()))
    return [row[:length] for row, length in zip(gather(padded, axis), lengths, strict=True)]


def gather_objects(value: _T, axis: Axis, device: torch.device) -> list[_T]:
    """`dist.all_gather_object`, which we cannot use because it needs numpy."""
    if {backend for _, backend in axis.backends} == {"fake"}:
        return [value]  # a simulated rank has no peers to hear from
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [pickle.loads(bytes(row.tolist())) for row in gather_uneven(data.to(device), axis)]


def spread(value: _T, hops: Iterable[Hop], merge: Callable[[list[_T]], Any]) -> _T:
    """Merge `value` across the groups in turn. `merge` must not mind meeting a value twice."""
    for axis, device in hops:
        value = merge(gather_objects(value, axis, device))
    return value


def spread_set(items: Iterable[_T], hops: Iterable[Hop]) -> set[_T]:
    """The union of the items of all ranks."""
    return spread(set(items), hops, lambda many: set().union(*many))
