"""Process groups and device meshes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from .classes import DeviceMesh, ProcessGroup

_IS_AVAILABLE = dist.is_available()


def is_started() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def registered_groups() -> dict[ProcessGroup, Any]:
    """This rank's live groups, in the order of their creation, which all ranks share."""
    return dist.distributed_c10d._world.pg_map


def was_registered(group: ProcessGroup) -> bool:
    """Whether `init_process_group` or `new_group` made it. Only they give a group a purpose."""
    return type(group) is ProcessGroup and bool(group.group_desc)


def epoch() -> Hashable:
    """A value that changes whenever a group is created or destroyed."""
    c10d = dist.distributed_c10d if _IS_AVAILABLE else None
    if c10d is None or (default := c10d._world.default_pg) is None:
        return None
    return weakref.ref(default), c10d._world.group_count, len(c10d._world.pg_map)


def related_meshes(mesh: DeviceMesh) -> list[DeviceMesh]:
    """The mesh that `mesh` was sliced from, and the meshes flattened out of that one."""
    if hasattr(mesh, "_flatten_mapping"):
        root = mesh._get_root_mesh()
        return [root, *root._flatten_mapping.values()]
    registry: Any = dist.device_mesh._mesh_resources  # older releases keep these globally
    root = registry.get_root_mesh(mesh)
    return [root, *registry.root_to_flatten_mapping.get(root, {}).values()]


def has_groups(mesh: DeviceMesh) -> bool:
    return bool(getattr(mesh, "_dim_group_names", None) or getattr(mesh, "_dim_group_infos", None))


def store() -> Any:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()
