"""Process groups and device meshes."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable
from typing import Any

import torch.distributed as dist

from .classes import DeviceMesh, ProcessGroup

_IS_AVAILABLE = dist.is_available()


def is_started() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def registered_groups() -> Collection[ProcessGroup]:
    """This rank's live groups, in the order of their creation, which all ranks share.

    Without torch's table, ties between layouts go by the order of the parameters, and a group
    that is destroyed between two calls gets torch's error in place of ours.
    """
    try:
        return dist.distributed_c10d._world.pg_map
    except AttributeError:
        return ()


def is_registered(group: ProcessGroup) -> bool:
    """False for a group that has been destroyed, or that was made outside torch.distributed."""
    try:
        dist.get_group_rank(group, dist.get_rank())
    except ValueError:
        return False
    return True


def was_registered(group: ProcessGroup) -> bool:
    """Whether `init_process_group` or `new_group` made it. Only they give a group a purpose."""
    return type(group) is ProcessGroup and bool(group.group_desc)


def epoch() -> Hashable:
    """A value that changes whenever a group is created or destroyed."""
    if not _IS_AVAILABLE or (default := dist.group.WORLD) is None:
        return None
    return weakref.ref(default), dist.get_pg_count(), len(registered_groups())


def related_meshes(mesh: DeviceMesh) -> list[DeviceMesh]:
    """The mesh that `mesh` was sliced from, and the meshes flattened out of that one."""
    try:
        if hasattr(mesh, "_flatten_mapping"):
            root = mesh._get_root_mesh()
            return [root, *root._flatten_mapping.values()]
        registry: Any = dist.device_mesh._mesh_resources  # older releases keep these globally
        root = registry.get_root_mesh(mesh)
        return [root, *registry.root_to_flatten_mapping.get(root, {}).values()]
    except AttributeError:  # their groups only save an all-reduce
        return [mesh]


def store() -> Any:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()
