"""DTensor. A spec has a `mesh` and `placements`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .classes import AsyncCollectiveTensor, DTensor

_local_of: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
_spec_of: Callable[[Tensor], Any] = attrgetter("_spec")
_LEFT_SPEC = "_st_info"  # DDP turns a DTensor into its shard, and leaves the spec there


def spec_of(tensor: Tensor) -> Any:
    """A DTensor's spec, the one that DDP has left on a shard, or None."""
    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, _LEFT_SPEC, None)


def local_of(tensor: Tensor) -> Tensor:
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def specs_of(tensors: Sequence[Tensor], types: set[type]) -> list[Any]:
    """`spec_of` for each of `tensors`, which have these `types`, at the speed of C."""
    if types == {DTensor}:
        return list(map(_spec_of, tensors))
    if any(issubclass(each, DTensor) for each in types):
        return list(map(spec_of, tensors))
    return list(map(getattr, tensors, repeat(_LEFT_SPEC), repeat(None)))


def locals_of(tensors: list[Tensor], types: set[type]) -> list[Tensor]:
    """`local_of` for each of `tensors`, which have these `types`, at the speed of C."""
    if types == {DTensor}:
        tensors = list(map(_local_of, tensors))
        types = set(map(type, tensors))
    return tensors if types == {Tensor} else list(map(local_of, tensors))


def zeros_placed_like(tensor: Any) -> Tensor:
    """`torch.zeros_like` would turn a Partial placement into Replicate."""
    zeros = torch.zeros_like(local_of(tensor))
    if not isinstance(tensor, DTensor):
        return zeros
    place = tensor.device_mesh, tensor.placements
    return DTensor.from_local(zeros, *place, shape=tensor.shape, stride=tensor.stride())


def stand_in(dtype: torch.dtype, device: torch.device, mesh: Any, placements: Any) -> Tensor:
    """An empty tensor for which `spec_of` tells this mesh and these placements, if there is one."""
    tensor = torch.empty(0, dtype=dtype, device=device)
    if mesh is not None:
        setattr(tensor, _LEFT_SPEC, SimpleNamespace(mesh=mesh, placements=tuple(placements)))
    return tensor
