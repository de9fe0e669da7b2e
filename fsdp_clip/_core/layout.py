"""A layout says along which axes a tensor is split, and along which it is copied.

An axis is a set of ranks that includes this one: a line of a mesh, an FSDP1 group, or a mark's.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .internals import (
    DeviceMesh,
    Partial,
    ProcessGroup,
    is_distributed,
    is_registered,
    real_tensors,
    related_meshes,
    was_registered,
)

Group = DeviceMesh | ProcessGroup


class Axis(NamedTuple):
    """The ranks of one process group. It holds the group weakly, and can outlive it."""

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
        return ranks_text(self.ranks)


def ranks_text(ranks: Iterable[int]) -> str:
    """Some ranks for a message, cut short if there are many."""
    every = [str(rank) for rank in sorted(ranks)]
    shown = every if len(every) <= 8 else [*every[:3], "...", every[-1]]
    return f"ranks [{', '.join(shown)}]"


@functools.lru_cache(maxsize=64)  # it is asked for each parameter, and there may be many ranks
def _place_among(ranks: frozenset[int], rank: int) -> int:
    return sorted(ranks).index(rank)


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def this_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_axis() -> Axis | None:
    return axis_of(dist.group.WORLD) if is_distributed() and dist.group.WORLD else None


def is_live(group: ProcessGroup) -> bool:
    """Whether `group` has not been destroyed."""
    return is_registered(group) or not was_registered(group)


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
    if not is_registered(group):
        ranks = (this_rank() + (place - group.rank()) * id(group) for place in range(group.size()))
        return Axis(frozenset(ranks), weakref.ref(group), foreign=True)
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    backends = tuple((device_type, backend) for device_type, _, backend in pairs)
    members = frozenset(dist.get_process_group_ranks(group))
    return Axis(members, weakref.ref(group), backends=backends)


def axis_from_argument(given: Group, name: str) -> Axis:
    """The axis of a mesh or group that the user has passed as the argument `name`."""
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


class Layout(NamedTuple):
    """How one tensor lies on the ranks. The default is that of a plain replica."""

    split: tuple[Axis, ...] = ()  # the ranks hold different elements
    marked: tuple[Axis, ...] = ()  # those of `split` that only a mark tells of
    partial: tuple[tuple[Axis, str], ...] = ()  # the ranks hold terms of this reduction
    copied: tuple[Axis, ...] = ()  # the ranks hold replicas
    tied: tuple[Axis, ...] = ()  # pipeline stages hold the same values
    mesh: frozenset[int] = frozenset()  # the ranks of its whole mesh
    related: tuple[Axis, ...] = ()  # the other groups of that mesh's family
    off_mesh: bool = False  # it is on a mesh without this rank
    device_type: str | None = None  # on which its mesh or wrapper communicates
    device_index: int | None = None  # if its wrapper was told of one

    @property
    def shards(self) -> int:
        """Into how many different parts the tensor is split."""
        return math.prod(axis.size for axis in self.split)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """All the axes along which it lies within one stage."""
        return (*self.split, *(axis for axis, _ in self.partial), *self.copied)

    def on(self, device: torch.device) -> Layout:
        return self._replace(device_type=device.type, device_index=device.index)

    def gathered(self) -> Layout:
        """The layout of the whole tensor, of which each of the same ranks holds a copy."""
        return self._replace(split=(), partial=(), copied=self.axes)


REPLICA = Layout()


class Scope(NamedTuple):
    """The arguments `pp_mesh` and `process_group`, as the axes `stages` and `whole`."""

    stages: Axis | None = None
    whole: Axis | None = None
    device_type: str | None = None  # if either argument is a mesh

    @classmethod
    def of(cls, pp_mesh: Group | None, process_group: Group | None) -> Scope:
        if pp_mesh is None and process_group is None:
            return UNSCOPED
        meshes = [given for given in (pp_mesh, process_group) if isinstance(given, DeviceMesh)]
        return cls(
            None if pp_mesh is None else axis_from_argument(pp_mesh, "pp_mesh"),
            None if process_group is None else axis_from_argument(process_group, "process_group"),
            meshes[0].device_type if meshes else None,
        )

    @property
    def pipelined(self) -> bool:
        return self.stages is not None and self.stages.size > 1

    @property
    def stage(self) -> int:
        return self.stages.position if self.stages else 0


UNSCOPED = Scope()

_OPERATIONS = ("sum", "avg", "max", "min")


class LayoutReader:
    """Makes layouts of DTensors' specs. It caches the specs, so it must not outlive the call."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, Layout]] = []  # few, and faster to compare than to hash

    def of(self, spec: Any) -> Layout:
        """The layout of a tensor with this spec, which is None for a plain one."""
        if spec is None:
            return REPLICA
        for other, layout in self._known:
            if spec.mesh is other.mesh and spec.placements == other.placements:
                return layout
        layout = _layout_of(spec)
        self._known.append((spec, layout))
        return layout


def _layout_of(spec: Any) -> Layout:
    axes, base = _read_mesh(spec.mesh)
    split, partial, copied = [], [], []
    for axis, placement in zip(axes, spec.placements, strict=True):
        if axis is None:
            continue
        if placement.is_replicate():
            copied.append(axis)
        elif placement.is_partial():
            partial.append((axis, _operation(placement)))
        else:  # Shard, and its strided and ragged relatives
            split.append(axis)
    return base._replace(split=tuple(split), partial=tuple(partial), copied=tuple(copied))


def _operation(placement: Any) -> str:
    if type(placement) is not Partial or placement.reduce_op not in _OPERATIONS:
        raise ValueError(
            f"A gradient placed as {placement!r} cannot be scaled shard by shard. Redistribute "
            "it to Replicate() or Shard() first."
        )
    return placement.reduce_op


def _read_mesh(mesh: DeviceMesh) -> tuple[tuple[Axis | None, ...], Layout]:
    """The axis of each dimension, or None if it has one rank, and what the mesh's layouts share."""
    if mesh.get_coordinate() is None:
        return (None,) * mesh.ndim, Layout(off_mesh=True)
    with real_tensors():
        ranks = frozenset(mesh.mesh.flatten().tolist())
        related = [axis for other in related_meshes(mesh) for axis in _real_axes(other)]
    axes = (axis_of(mesh.get_group(i)) if mesh.size(i) > 1 else None for i in range(mesh.ndim))
    return tuple(axes), Layout(mesh=ranks, related=tuple(related), device_type=mesh.device_type)


def _real_axes(mesh: DeviceMesh) -> list[Axis]:
    """The axes of `mesh` whose groups exist and really communicate."""
    try:
        own = list(filter(is_registered, mesh.get_all_groups()))
    except (RuntimeError, IndexError):  # never made, or destroyed since; these groups are optional
        return []
    # Frameworks give the "fake" backend to axes that they never reduce over. Its all-reduce
    # returns at once, having done nothing.
    simulated = dist.get_backend() == "fake"
    return [axis_of(group) for group in own if simulated or dist.get_backend(group) != "fake"]
