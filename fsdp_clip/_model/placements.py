"""Layouts from a DTensor's mesh and placements."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .._ranks.axis import Axis, axis_of
from .._ranks.layout import REPLICA, Layout
from .._torch import groups, modes
from .._torch.classes import DeviceMesh, Partial

_OPERATIONS = ("sum", "avg", "max", "min")


class Layouts:
    """Reads each kind of spec once. It holds the specs, so it must not outlive the call."""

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
    """An axis for each of the mesh's own that has several ranks, and what its tensors share."""
    if mesh.get_coordinate() is None:
        return (None,) * mesh.ndim, Layout(elsewhere=True)
    with modes.real_tensors():
        ranks = frozenset(mesh.mesh.flatten().tolist())
        related = [axis for other in groups.related_meshes(mesh) for axis in _real_axes(other)]
    axes = (axis_of(mesh.get_group(i)) if mesh.size(i) > 1 else None for i in range(mesh.ndim))
    return tuple(axes), Layout(mesh=ranks, related=tuple(related), device_type=mesh.device_type)


def _real_axes(mesh: DeviceMesh) -> list[Axis]:
    try:
        own = list(filter(groups.is_registered, mesh.get_all_groups()))
    except (RuntimeError, IndexError):  # never made, or destroyed since; these groups are optional
        return []
    # Frameworks give the "fake" backend to axes that they never reduce over. Its all-reduce
    # returns at once, having done nothing.
    simulated = dist.get_backend() == "fake"
    return [axis_of(group) for group in own if simulated or dist.get_backend(group) != "fake"]
