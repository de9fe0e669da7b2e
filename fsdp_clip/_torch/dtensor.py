"""DTensor. A spec has a `mesh` and `placements`.

Its private fields are only faster than its public properties, which take over if they are lost.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .classes import AsyncCollectiveTensor, DTensor, Partial

_ALREADY_LOCAL = {Tensor, nn.Parameter, NoneType}
_ORDERS = {"sum": 1.0, "max": math.inf, "min": -math.inf}
LEFT_SPEC = "_st_info"  # DDP turns a DTensor into its shard, and leaves the spec there


class _PublicSpec(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]


def spec_of(tensor: Tensor | None) -> Any:
    """A DTensor's spec, the one that DDP has left on a shard, or None."""
    if not isinstance(tensor, DTensor):
        return getattr(tensor, LEFT_SPEC, None)
    try:
        spec = tensor._spec
        _ = spec.mesh, spec.placements  # these are private too
    except AttributeError:
        return _PublicSpec(tensor.device_mesh, tensor.placements)
    return spec


def local_of(tensor: Tensor) -> Tensor:
    try:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    except AttributeError:
        with torch.no_grad():
            local = tensor.to_local()  # type: ignore[attr-defined]
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def specs_of(tensors: Sequence[Any], types: set[type] | None = None) -> list[Any]:
    """The spec of each DTensor among `tensors`, and None for the rest. `types` are theirs."""
    types = types or set(map(type, tensors))
    if types <= _ALREADY_LOCAL:
        return [None] * len(tensors)
    try:
        if types == {DTensor}:
            specs = [tensor._spec for tensor in tensors]
        else:
            specs = [tensor._spec if isinstance(tensor, DTensor) else None for tensor in tensors]
        if sample := next(filter(None, specs), None):
            _ = sample.mesh, sample.placements
    except AttributeError:
        return [spec_of(tensor) if isinstance(tensor, DTensor) else None for tensor in tensors]
    return specs


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """`local_of` for each of `tensors`. None stays None."""
    try:
        shards = [each._local_tensor if type(each) is DTensor else each for each in tensors]
    except AttributeError:
        shards = list(tensors)
    return shards if set(map(type, shards)) <= _ALREADY_LOCAL else list(map(local_of, shards))


def shards_placed_as(tensors: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """The local part of each DTensor that has that very spec, and None for the others.

    If there is no spec at all, it is each plain tensor itself.
    """
    if not any(specs):
        return [tensor if type(tensor) is Tensor else None for tensor in tensors]
    try:
        return [
            tensor._local_tensor if type(tensor) is DTensor and tensor._spec is spec else None
            for tensor, spec in zip(tensors, specs, strict=True)
        ]
    except AttributeError:
        return [None] * len(tensors)


def stand_in(dtype: torch.dtype, device: torch.device, mesh: Any, placements: Any) -> Tensor:
    """An empty tensor for which `spec_of` tells this mesh and these placements, if there is one.

    It is of a subclass, as nobody asks a plain tensor for its spec.
    """
    tensor = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
    if mesh is not None:
        setattr(tensor, LEFT_SPEC, _PublicSpec(mesh, tuple(placements)))
    return tensor


def own_random_states() -> dict[str, Tensor]:
    """The table in which older releases keep DTensor's. Later ones use the device's generator."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return getattr(tracker, "rng_states", {})


def order_of_terms(placement: Any) -> float:
    """A norm that is placed as this Partial is the norm, of this order, of the ranks' values."""
    return _ORDERS[placement.reduce_op] if type(placement) is Partial else placement.norm_type
