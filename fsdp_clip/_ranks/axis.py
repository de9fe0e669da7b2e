"""An axis is a set of ranks that includes this one: a line of a mesh, an FSDP1 group, a mark."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist

from .._torch import groups
from .._torch.classes import DeviceMesh, ProcessGroup

Group = DeviceMesh | ProcessGroup


class Axis(NamedTuple):
    ranks: frozenset[int]
    ref: weakref.ref[ProcessGroup] | None  # None for a mark that has outlived its group
    # A group made outside torch's registry, as by torchft, does not tell its global ranks. Its
    # `ranks` are then invented, except for this one's, so that it overlaps no other axis.
    foreign: bool = False
    backends: tuple[tuple[str, str], ...] = ()  # for each type of device; a foreign group has none

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def position(self) -> int:
        """This rank's place along the axis."""
        return _place_among(self.ranks, this_rank())

    @property
    def group(self) -> ProcessGroup:
        group = self.ref() if self.ref else None
        if group is None:
            raise ValueError(
                f"Parameters are marked for {self}, but that group no longer exists: the model "
                "was unpickled, or the process group was made again. Repeat the mark_sharded "
                "or mark_tied call, or pass process_group."
            )
        return group

    def __str__(self) -> str:
        if self.foreign:
            return f"a group of {self.size} ranks"
        return named(self.ranks)


def named(ranks: Iterable[int]) -> str:
    every = [str(rank) for rank in sorted(ranks)]
    shown = every if len(every) <= 8 else [*every[:3], "...", every[-1]]
    return f"ranks [{', '.join(shown)}]"


@functools.lru_cache(maxsize=64)  # it is asked for each parameter, and there may be many ranks
def _place_among(ranks: frozenset[int], rank: int) -> int:
    return sorted(ranks).index(rank)


def world_size() -> int:
    return dist.get_world_size() if groups.is_started() else 1


def this_rank() -> int:
    return dist.get_rank() if groups.is_started() else 0


def world() -> Axis | None:
    return axis_of(dist.group.WORLD) if groups.is_started() and dist.group.WORLD else None


def is_live(group: ProcessGroup) -> bool:
    return groups.is_registered(group) or not groups.was_registered(group)


# Listing a group's ranks takes time in proportion to their number.
_axes: weakref.WeakKeyDictionary[ProcessGroup, Axis] = weakref.WeakKeyDictionary()


def axis_of(group: ProcessGroup) -> Axis:
    if not is_live(group):
        raise ValueError(
            "This process group has been destroyed. Pass a group made after the latest "
            "init_process_group, and wrap FSDP1 and DDP models anew."
        )
    if group not in _axes:
        _axes[group] = _read_group(group)
    return _axes[group]


def _read_group(group: ProcessGroup) -> Axis:
    if not groups.is_registered(group):
        ranks = (this_rank() + (place - group.rank()) * id(group) for place in range(group.size()))
        return Axis(frozenset(ranks), weakref.ref(group), foreign=True)
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    backends = tuple((device_type, backend) for device_type, _, backend in pairs)
    members = frozenset(dist.get_process_group_ranks(group))
    return Axis(members, weakref.ref(group), backends=backends)


def axis_from_argument(given: Group, name: str) -> Axis:
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(
                f"{name} must be a 1-D DeviceMesh or a ProcessGroup, but this mesh has "
                f'{given.ndim} axes. Select one, as in mesh["name"].'
            )
        if given.get_coordinate() is not None:
            return axis_of(given.get_group())
    elif isinstance(given, ProcessGroup):
        return axis_of(given)
    elif not (dist.is_available() and given == dist.GroupMember.NON_GROUP_MEMBER):
        raise TypeError(
            f"{name} must be a 1-D DeviceMesh or a ProcessGroup, not {type(given).__name__}."
        )
    raise ValueError(f"This rank is not a member of {name}. Pass the group that includes it.")
