"""Communication beside the norm's own all-reduce, and the device on which a group carries it."""

from __future__ import annotations

import hashlib
import math
import pickle
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import devices
from .devices import CPU, move
from .internals import fake_mode
from .layout import Axis, this_rank

Hop = tuple[Axis, torch.device]  # a group, and the device on which it carries tensors

_T = TypeVar("_T", bound=Hashable)


class Peers:
    """The ranks that must agree, with the means to share facts among them.

    Every one of those ranks must make each call, and each call syncs with the host. So these are
    for reports and rare checks, and never for a normal step.

    Args:
        hops: The groups that, one after another, lead from this rank to all the others.
    """

    def __init__(self, hops: list[Hop]) -> None:
        self._hops = hops

    @property
    def is_alone(self) -> bool:
        return not self._hops

    def largest(self, values: Any) -> Tensor:
        """The elementwise maximum over the ranks, on the CPU in float64. A NaN wins."""
        result = torch.as_tensor(values, dtype=torch.float64, device=CPU)
        for axis, device in self._hops if result.numel() else ():
            flat = result.flatten().to(devices.widest(device))
            result = reduce_terms(flat, (axis, device), "max").view(result.shape).double()
        return result

    def extremes(self, value: float) -> tuple[float, float]:
        """The lowest and the highest of the ranks' values, in one all-reduce for each group."""
        highest, negated_lowest = self.largest([value, -value]).tolist()
        return -negated_lowest, highest

    def is_lowest_rank(self) -> bool:
        return -self.largest([-this_rank()]).item() == this_rank()

    def union(self, items: Iterable[_T]) -> set[_T]:
        """The items of all ranks. Equal items must have the same repr.

        Thousands of ranks mostly hold the same items, so this does not gather a copy from each.
        """
        known = set(items)
        if fake_mode():  # a dry run's tensors have no values
            return known
        for hop in self._hops:
            if not _all_have(known, hop):
                known |= _others_items(known, hop)
        return known


def device_for(
    axis: Axis, home: torch.device, known_type: str | None, index: int | None
) -> torch.device:
    """The device to which a tensor on `home` must move for the group of `axis` to carry it.

    A group such as "cpu:gloo,cuda:nccl" picks its backend by the tensor. There the choice cannot
    rest on `home`, or two ranks would wait for each other in different backends. It rests on
    `known_type`, which is the same on all ranks, and else falls on the accelerator. `index` is as
    for `own_device`.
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


def reduce_terms(terms: Tensor, hop: Hop, operation: str) -> Tensor:
    """All-reduce the 1-D `terms`, which may be overwritten, by "sum", "avg", "max" or "min".

    A backend's MAX may drop a NaN, so NaNs travel as flags of their own.
    """
    (axis, device), home, length = hop, terms.device, terms.numel()
    if operation in ("sum", "avg"):
        terms = move(terms, device)
        dist.all_reduce(terms, group=axis.group)
        return move(terms.div_(axis.size) if operation == "avg" else terms, home)
    sign = 1 if operation == "max" else -1
    flagged = move(torch.cat([terms * sign, terms.isnan()]), device)
    dist.all_reduce(flagged, dist.ReduceOp.MAX, group=axis.group)
    return move((flagged[:length] * sign).masked_fill_(flagged[length:] > 0, torch.nan), home)


def _all_gather(local: Tensor, axis: Axis) -> Tensor:
    """Every rank's 1-D `local`, all of one length, as the rows of one tensor."""
    # Newer releases renamed it, and warn about the old name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    rows = local.repeat(axis.size)  # the "fake" backend of a dry run may leave it as it is
    all_gather(rows, local, group=axis.group)
    return rows.view(axis.size, local.numel())


def _all_have(mine: set[_T], hop: Hop) -> bool:
    """Whether all ranks have the same items, as they mostly do. This all-reduces two numbers."""
    (axis, device), digest = hop, _digest(mine)
    bounds = move(torch.tensor([digest, -digest], device=CPU), device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, axis.group)
    return bounds.tolist() == [digest, -digest]


def _others_items(mine: set[_T], hop: Hop) -> set[_T]:
    """The items that other ranks have. Of the ranks that have the same ones, only one sends them.

    Different sets may still overlap, as those of two ranks with different experts do. So a few
    ranks send at a time, from all over the group, and the others then leave out what has been sent.
    """
    axis, device = hop
    heard: set[_T] = set()
    most = 1
    while True:
        unsent = mine - heard
        data = pickle.dumps(unsent) if unsent else b""
        offer = torch.tensor([_digest(unsent), len(data)], device=CPU)
        digests, sizes = _all_gather(move(offer, device), axis).T.tolist()
        places = {digest: place for place, digest in enumerate(digests)}
        if len(places) == 1:
            return heard
        waiting = [place for place in places.values() if sizes[place]]
        senders = waiting[:: math.ceil(len(waiting) / most)]
        for message in _exchange(data, {place: sizes[place] for place in senders}, hop):
            heard |= pickle.loads(message)
        if senders == waiting:
            return heard
        most *= 8


def _digest(items: set[_T]) -> int:
    text = repr(sorted(map(repr, items))).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")


def _exchange(data: bytes, sizes: dict[int, int], hop: Hop) -> list[bytes]:
    """The `data` of the ranks at the positions in `sizes`, without padding to the longest."""
    axis, device = hop
    own = axis.group.rank()
    parts = [data if place == own else bytes(size) for place, size in sizes.items()]
    joined = move(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), device)
    dist.all_reduce(joined, group=axis.group)
    return [bytes(part.tolist()) for part in joined.cpu().split(list(sizes.values()))]
