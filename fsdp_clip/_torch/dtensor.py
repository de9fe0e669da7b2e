"""DTensor. A spec has a `mesh` and `placements`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .classes import AsyncCollectiveTensor, DTensor, Partial

_ALREADY_LOCAL = {Tensor, nn.Parameter, NoneType}
_ORDERS = {"sum": 1.0, "max": math.inf, "min": -math.inf}
LEFT_SPEC = "_st_info"  # DDP turns a DTensor into its shard, and leaves the spec there


def spec_of(tensor: Tensor | None) -> Any:
    """A DTensor's spec, the one that DDP has left on a shard, or None."""
    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, LEFT_SPEC, None)


def local_of(tensor: Tensor) -> Tensor:
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def specs_of(tensors: Sequence[Any]) -> list[Any]:
    """The spec of each DTensor among `tensors`, and None for the rest."""
    types = set(map(type, tensors))
    if types == {DTensor}:
        return [tensor._spec for tensor in tensors]
    if types <= _ALREADY_LOCAL:
        return [None] * len(tensors)
    return [tensor._spec if isinstance(tensor, DTensor) else None for tensor in tensors]


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """`local_of` for each of `tensors`. None stays None."""
    shards = [tensor._local_tensor if type(tensor) is DTensor else tensor for tensor in tensors]
    return shards if set(map(type, shards)) <= _ALREADY_LOCAL else list(map(local_of, shards))


def shards_placed_as(tensors: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """The local part of each DTensor that has that very spec, and None for the others.

    If there is no spec at all, it is each plain tensor itself.
    """
    if not any(specs):
        return [tensor if type(tensor) is Tensor else None for tensor in tensors]
    return [
        tensor._local_tensor if type(tensor) is DTensor and tensor._spec is spec else None
        for tensor, spec in zip(tensors, specs, strict=True)
    ]


def stand_in(dtype: torch.dtype, device: torch.device, mesh: Any, placements: Any) -> Tensor:
    """An empty tensor for which `spec_of` tells this mesh and these placements, if there is one.

    It is of a subclass, as nobody asks a plain tensor for its spec.
    """
    tensor = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
    if mesh is not None:
        setattr(tensor, LEFT_SPEC, SimpleNamespace(mesh=mesh, placements=tuple(placements)))
    return tensor


def own_random_states() -> dict[str, Tensor]:
    """The table in which older releases keep DTensor's. Later ones use the device's generator."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return getattr(tracker, "rng_states", {})


def order_of_terms(placement: Any) -> float:
    """A norm that is placed as this Partial is the norm, of this order, of the ranks' values."""
    return _ORDERS[placement.reduce_op] if type(placement) is Partial else placement.norm_type
