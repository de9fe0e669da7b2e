"""All communication, and the buffer that the norm's all-reduce reuses."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import _devices, _memo, _private
from ._devices import CPU, move
from ._layout import Axis

_T = TypeVar("_T")
_SAME_BITS = {torch.float64: torch.int64, torch.float32: torch.int32}


@_memo.by_value
def _backends(axis: Axis) -> dict[str, str]:
    pairs = (pair.partition(":") for pair in dist.get_backend_config(axis.group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def device_for(axis: Axis, home: torch.device) -> torch.device:
    """Where a tensor from `home` has to be for the group of `axis` to carry it."""
    backends = _backends(axis)
    if home.type in backends:
        return home
    if home == CPU:  # offloaded gradients, on a group that is nccl only
        return _devices.current(next(iter(backends)))
    return CPU if backends.get("cpu") == "gloo" else home


def meeting_device(axis: Axis, home: torch.device, mesh_type: str | None) -> torch.device:
    """`device_for` between stages, whose parameters may be on unlike devices or missing.

    A group such as "cpu:gloo,cuda:nccl" picks its backend by the tensor, so the choice cannot
    rest on `home`: two stages would wait for each other in different backends.
    """
    backends = _backends(axis)
    if len(set(backends.values())) == 1:
        return device_for(axis, home)
    agreed = mesh_type or next(kind for kind in backends if kind != "cpu")
    return home if home.type == agreed else _devices.current(agreed)


@functools.cache
def _buffer(device: torch.device, length: int, *user: Hashable) -> tuple[Tensor, Tensor]:
    """A buffer and its view as integers. Never freed: a CUDA graph may have its address."""
    with torch.inference_mode(False):
        buffer = torch.empty(length, dtype=_devices.widest(device), device=device)
        return buffer, buffer.view(_SAME_BITS[buffer.dtype])


def reduce_powers(powers: Tensor, axis: Axis, device: torch.device, maximum: bool) -> Tensor:
    """Sum the non-negative `powers` over `axis`, or take maxima. Returns the reused buffer."""
    user = threading.get_ident(), _devices.stream_of(device), _private.fake_mode()
    buffer, bits = _buffer(device, powers.numel(), *user)
    buffer.copy_(move(powers, device))
    if maximum:
        # MAX may drop a NaN. As integers, floats without a sign keep their order, NaN on top.
        buffer.abs_()
        dist.all_reduce(bits, dist.ReduceOp.MAX, group=axis.group)
    else:
        dist.all_reduce(buffer, group=axis.group)
    return buffer


def reduce_terms(terms: Tensor, axis: Axis, operation: str) -> Tensor:
    """Complete a Partial reduction of the 1-D `terms`, which may be overwritten."""
    home, length = terms.device, terms.numel()
    if operation in ("sum", "avg"):
        terms = move(terms, device_for(axis, home))
        dist.all_reduce(terms, group=axis.group)
        return move(terms.div_(axis.size) if operation == "avg" else terms, home)
    sign = 1 if operation == "max" else -1
    flagged = move(torch.cat([terms * sign, terms.isnan()]), device_for(axis, home))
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
    if dist.get_backend(axis.group) == "fake":  # a simulated rank has no peers to hear from
        return [value]
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [pickle.loads(bytes(row.tolist())) for row in gather_uneven(data.to(device), axis)]


def spread(
    value: _T, legs: Iterable[tuple[Axis, torch.device]], merge: Callable[[list[_T]], Any]
) -> _T:
    """Merge `value` across the groups in turn. `merge` must not mind meeting a value twice."""
    for axis, device in legs:
        value = merge(gather_objects(value, axis, device))
    return value
