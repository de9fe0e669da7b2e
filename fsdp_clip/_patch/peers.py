"""Refuse a patched call whose peers are not patched: their collectives would not match ours."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from .._ranks.axis import Axis, named, this_rank, world_size
from . import roll_call

# For each world, the ranks that are known to be patched.
_patched: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def announce() -> None:
    """As early as there is a store, so that a rank which is merely slow is never refused."""
    if roll_call.has_peers() and dist.group.WORLD not in _patched:
        _patched[dist.group.WORLD] = {this_rank()}
        store = roll_call.job_store("patched")
        if store.add(str(this_rank()), 1) == 1:
            store.add("count", 1)


def are_all_known() -> bool:
    return (
        len(_patched.get(dist.group.WORLD, ())) == world_size() if roll_call.has_peers() else True
    )


def require(axes: Iterable[Axis]) -> None:
    announce()
    known, store = _patched[dist.group.WORLD], roll_call.job_store("patched")
    wanted = {rank for axis in axes if not axis.foreign for rank in axis.ranks}

    def are_patched() -> bool:
        if store.add("count", 0) == world_size():
            known.update(range(world_size()))
        elif store.check(list(map(str, wanted - known))):
            known.update(wanted)
        return wanted <= known

    if not (wanted <= known or roll_call.wait_until(are_patched, roll_call.PATIENCE)):
        missing = [rank for rank in wanted if not store.check([str(rank)])]
        raise RuntimeError(
            f"The clip is patched on this rank, but not on {named(missing)}, so their collectives "
            "would not match. Start every rank with `python -m fsdp_clip`, or call "
            "fsdp_clip.patch() on each of them."
        )
