"""Notice a call that has probably missed its gradients."""

from __future__ import annotations

from torch import Tensor

from ._layout import REPLICA, Axis, Layout
from ._memory import is_ordinary
from ._readers.reading import Reading
from ._readers.tensors import local_part
from ._selection import Selection
from ._warn import warn_once

_CURE = (
    "Clip between backward and zero_grad, and pass the module rather than a list of its "
    "parameters: fully_shard swaps them for gradless copies in every forward."
)


def warn_if_missed(selection: Selection, reading: Reading, pipelined: bool) -> None:
    if not reading.pieces:
        if selection.was_used_up or (selection.is_generator and not pipelined):
            warn_once("`parameters` is an empty generator, no gradient clipping will occur.")
        elif not pipelined:
            warn_once(f"No gradient to clip: `parameters` is empty. {_CURE}")
    elif found_nothing(reading, pipelined):
        warn_once(f"No gradient to clip: every `.grad` is None. {_CURE}")
    elif reading.gradless and _has_unsharded_copies(reading):
        warn_once(
            "Some trainable parameters have no gradient and are not sharded like the DTensors "
            f"beside them, so the norm may be too small. {_CURE}"
        )


def found_nothing(reading: Reading, pipelined: bool) -> bool:
    """No gradient at all, and not because of empty shards, idle experts or a frozen stage."""
    return len(reading.gradless) == len(reading.pieces) and any(
        (param.requires_grad or not pipelined) and not layout.marked and local_part(param).numel()
        for param, layout in reading.gradless
    )


def _has_unsharded_copies(reading: Reading) -> bool:
    """Whether gradless parameters look like those that fully_shard shows after a forward.

    Such a copy is plain or, under tensor parallelism, on a part of its original's mesh.
    """
    present = {layout for _, layout, grad in reading.pieces if grad is not None and layout.mesh}
    meshes = {layout.mesh for layout in present}
    idle = {layout for param, layout in reading.gradless if param.requires_grad}
    return any(
        layout.mesh < other.mesh and _axes(layout) <= _axes(other)
        for layout in idle
        if layout.mesh not in meshes and (layout is REPLICA or layout.mesh) and not layout.marked
        for other in present
    )


def _axes(layout: Layout) -> set[Axis]:
    return {*layout.split, *layout.copied}


def check_list_is_current(reading: Reading, alone: bool) -> None:
    """Refuse a kept list whose parameters the model has replaced, where that can be told.

    A rank that is not `alone` may lack gradients for good reason, and its peers wait for it.
    """
    if any(_is_husk(local_part(param)) for param, _ in reading.gradless) or (
        alone and found_nothing(reading, pipelined=False)
    ):
        raise RuntimeError(
            "This GradClipper's list of parameters has no gradients, or is stale: fully_shard, "
            "to_empty and assigning loads replace a model's parameters. Build it from the module, "
            "which it can follow, and clip between backward and zero_grad."
        )


def _is_husk(tensor: Tensor) -> bool:
    """Whether it was never materialised, or is an unsharded copy that fully_shard has freed."""
    freed = is_ordinary(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes()
    return bool(tensor.is_meta or freed)
