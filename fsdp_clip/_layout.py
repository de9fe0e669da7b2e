"""How one gradient is spread over the ranks.

Note [Vocabulary]
  piece   What this rank holds of one parameter's gradient, as a local tensor.
  axis    A set of ranks that includes this one: a line of a mesh, an FSDP1 group, a mark.
  layout  The axes along which a gradient is split, and those along which it is copied.
  weight  The share of a piece that this rank contributes, chosen so that every element of the
          unsharded gradient counts once in the sum over the ranks that reduce.
  route   The all-reduces to run, and each layout's weight under them.
  run     Pieces that touch in memory, viewed as one tensor.
  slot    A position in the reduction buffer. Slot 0 is the total; tracked labels follow.

Note [Invariants]
  1. A route follows from layouts and arguments, never from which gradients exist.
  2. Whatever can be wrong with a call is raised before its first collective.
  3. No tensor of the user's outlives a call.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from . import _memo, _private
from ._private import DeviceMesh, ProcessGroup

Group = DeviceMesh | ProcessGroup


class Axis(NamedTuple):
    ranks: frozenset[int]
    ref: weakref.ref[ProcessGroup] | None  # None for a mark that has outlived its group

    @property
    def size(self) -> int:
        return len(self.ranks)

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
        ranks = [str(rank) for rank in sorted(self.ranks)]
        shown = ranks if len(ranks) <= 8 else [*ranks[:3], "...", ranks[-1]]
        return f"ranks [{', '.join(shown)}]"


@dataclass(frozen=True, eq=False)
class Layout:
    """See Note [Vocabulary]. Made by `layout`, so that equal ones are the same object."""

    split: tuple[Axis, ...] = ()  # the ranks hold different elements
    marked: tuple[Axis, ...] = ()  # those of `split` that only a mark tells of
    partial: tuple[tuple[Axis, str], ...] = ()  # the ranks hold terms of this reduction
    copied: tuple[Axis, ...] = ()  # the ranks hold replicas; validate compares them
    tied: tuple[Axis, ...] = ()  # pipeline stages hold the same values
    mesh: frozenset[int] = frozenset()  # the ranks of its whole mesh
    related: tuple[Axis, ...] = ()  # other groups of that mesh's family
    elsewhere: bool = False  # on a mesh without this rank

    @property
    def shards(self) -> int:
        return math.prod(axis.size for axis in self.split)


REPLICA = Layout()


def layout(base: Layout = REPLICA, **changes: Any) -> Layout:
    fields = vars(base) | changes
    return base if fields == vars(base) else _interned(*fields.values())


_interned = _memo.by_value(Layout)


@_memo.by_identity
def axis_of(group: ProcessGroup) -> Axis:
    if group not in _private.live_groups():
        raise ValueError(
            "This process group has been destroyed. Pass a group made after the latest "
            "init_process_group, and wrap FSDP1 and DDP models anew."
        )
    return Axis(frozenset(dist.get_process_group_ranks(group)), weakref.ref(group))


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
