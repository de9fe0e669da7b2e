"""Let all ranks along some hops learn the same facts, for a report. These sync with the host.

Nothing here gathers more than two numbers from every rank. Thousands of ranks mostly hold the same
names, and a copy from each would cost their number times the model's size.
"""

from __future__ import annotations

import hashlib
import math
import pickle
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import devices
from .._base.devices import CPU, move
from .._torch import modes
from . import collectives
from .collectives import Hop

_T = TypeVar("_T", bound=Hashable)


def largest(values: Any, hops: Iterable[Hop]) -> Tensor:
    """The largest that any rank has in each place, or NaN. All pass numbers in the same shape."""
    result = torch.as_tensor(values, dtype=torch.float64, device=CPU)
    for axis, device in hops if result.numel() else ():
        flat = result.flatten().to(devices.widest(device))
        result = collectives.reduce_terms(flat, (axis, device), "max").view(result.shape).double()
    return result


def union(items: Iterable[_T], hops: Iterable[Hop]) -> set[_T]:
    """The items of all ranks. Equal items must have the same repr."""
    known = set(items)
    if modes.fake_mode():  # a dry run's tensors have no values, and it has no peers to hear from
        return known
    for hop in hops:
        if not _all_have(known, hop):
            known |= _news(known, hop)
    return known


def _all_have(mine: set[_T], hop: Hop) -> bool:
    """Whether all ranks have the same items, as they mostly do. That takes two numbers."""
    (axis, device), digest = hop, _digest(mine)
    bounds = move(torch.tensor([digest, -digest], device=CPU), device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, axis.group)
    return bounds.tolist() == [digest, -digest]


def _news(mine: set[_T], hop: Hop) -> set[_T]:
    """The ranks compare digests, and of those that have the same items only one sends them.

    Unlike sets may still overlap, as those of two ranks with different experts do. So a few send
    at a time, from all over the group, and the others then leave out what has been sent.
    """
    axis, device = hop
    heard: set[_T] = set()
    most = 1
    while True:
        unsent = mine - heard
        data = pickle.dumps(unsent) if unsent else b""
        offer = torch.tensor([_digest(unsent), len(data)], device=CPU)
        digests, sizes = collectives.gather(move(offer, device), axis).T.tolist()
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
    """The `data` of the ranks at some places of the group, without padding to the longest."""
    axis, device = hop
    own = axis.group.rank()
    parts = [data if place == own else bytes(size) for place, size in sizes.items()]
    joined = move(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), device)
    dist.all_reduce(joined, group=axis.group)
    return [bytes(part.tolist()) for part in joined.cpu().split(list(sizes.values()))]
