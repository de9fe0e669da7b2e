"""Refuse a patched call whose peers are not patched: their collectives would not match ours."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .._ranks.axis import Axis, named, this_rank, world_size
from . import roll_call


@dataclass
class _Known:
    patched: set[int]
    spare_looks: int = 8  # in calls that need no more peers, to learn that all are patched


_by_world: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def announce() -> None:
    """As early as there is a store, so that a rank which is merely slow is never refused."""
    if roll_call.has_peers() and dist.group.WORLD not in _by_world:
        store = roll_call.job_store("patched")
        _by_world[dist.group.WORLD] = _Known({this_rank()})
        if store.add(str(this_rank()), 1) == 1:
            store.add("count", 1)


def are_all_known() -> bool:
    """From then on, a call need not find out who its peers are."""
    if not roll_call.has_peers():
        return True
    announce()
    return len(_by_world[dist.group.WORLD].patched) == world_size()


def require(axes: Iterable[Axis]) -> None:
    """Call it only if not `are_all_known`."""
    known, store = _by_world[dist.group.WORLD], roll_call.job_store("patched")
    wanted = {rank for axis in axes if not axis.foreign for rank in axis.ranks}

    def are_patched() -> bool:
        unknown = wanted - known.patched
        if store.add("count", 0) == world_size():
            known.patched.update(range(world_size()))
        elif unknown and store.check(list(map(str, unknown))):
            known.patched.update(unknown)
        return wanted <= known.patched

    known.spare_looks -= 1
    if wanted <= known.patched and known.spare_looks < 0:
        return
    if not roll_call.wait_until(are_patched, roll_call.PATIENCE):
        missing = [rank for rank in wanted if not store.check([str(rank)])]
        raise RuntimeError(
            f"The clip is patched on this rank, but not on {named(missing)}, so their collectives "
            "would not match. Start every rank with `python -m fsdp_clip`, or call "
            "fsdp_clip.patch() on each of them."
        )
