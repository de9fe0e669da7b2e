"""The collectives on tensors, and the device on which a group carries them."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import devices
from .._base.devices import CPU, move
from .axis import Axis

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
    rows = local.repeat(axis.size)  # the "fake" backend of a dry run may leave it as it is
    all_gather(rows, local, group=axis.group)
    return rows.view(axis.size, local.numel())
