"""Layouts from a DTensor's mesh and placements."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .. import _memo, _private
from .._layout import Axis, Layout, axis_of, layout
from .._private import DeviceMesh, Partial

_OPERATIONS = ("sum", "avg", "max", "min")


@_memo.by_identity
def layout_of(spec: Any) -> Layout:
    axes, base = _read_mesh(spec.mesh)
    return _placed(base, axes, tuple(spec.placements))


@_memo.by_value
def _placed(base: Layout, axes: tuple[Axis | None, ...], placements: tuple[Any, ...]) -> Layout:
    split, partial, copied = [], [], []
    for axis, placement in zip(axes, placements, strict=True):
        if axis is None:
            continue
        if placement.is_replicate():
            copied.append(axis)
        elif placement.is_partial():
            partial.append((axis, _operation(placement)))
        else:  # Shard, and its strided and ragged relatives
            split.append(axis)
    return layout(base, split=tuple(split), partial=tuple(partial), copied=tuple(copied))


def _operation(placement: Any) -> str:
    if type(placement) is not Partial or placement.reduce_op not in _OPERATIONS:
        raise ValueError(
            f"A gradient placed as {placement!r} cannot be scaled shard by shard. Redistribute "
            "it to Replicate() or Shard() first."
        )
    return placement.reduce_op


@_memo.by_identity
def _read_mesh(mesh: DeviceMesh) -> tuple[tuple[Axis | None, ...], Layout]:
    """An axis for each of the mesh's own that has several ranks, and what its tensors share."""
    if mesh.get_coordinate() is None:
        return (None,) * mesh.ndim, layout(elsewhere=True)
    with _private.real_tensors():
        ranks = frozenset(mesh.mesh.flatten().tolist())
        related = [axis for other in _private.related_meshes(mesh) for axis in _real_axes(other)]
    axes = (axis_of(mesh.get_group(i)) if mesh.size(i) > 1 else None for i in range(mesh.ndim))
    return tuple(axes), layout(mesh=ranks, related=tuple(related))


def _real_axes(mesh: DeviceMesh) -> list[Axis]:
    if not _private.has_groups(mesh):
        return []
    try:
        groups = mesh.get_all_groups()
    except RuntimeError:  # destroyed since; these groups are optional
        return []
    # Frameworks give the "fake" backend to axes that they never reduce over. Its all-reduce
    # returns at once, having done nothing.
    simulated = dist.get_backend() == "fake"
    return [axis_of(group) for group in groups if simulated or dist.get_backend(group) != "fake"]
