"""Every private torch name that the package uses. tests/test_private.py checks each one.

This is also the one place that imports the distributed classes, which a torch built without
distributed support lacks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.utils._foreach_utils import _device_has_foreach_support
from torch.utils._python_dispatch import _disable_current_modes

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import ProcessGroup, distributed_c10d
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.fsdp._common_utils import TrainingState
    from torch.distributed.tensor import DTensor, Partial
else:

    class _Absent:
        """Stands in for a class that this torch lacks. Nothing is an instance of it."""

    AsyncCollectiveTensor = DeviceMesh = DTensor = FSDPModule = _Absent
    FullyShardedDataParallel = Partial = ProcessGroup = TrainingState = _Absent

_F = TypeVar("_F", bound=Callable[..., Any])

# Tensors and devices

PLAIN_TYPES = frozenset({Tensor, nn.Parameter, FakeTensor})
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
supports_foreach = _device_has_foreach_support
profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
version_of: Callable[[Tensor], int] = attrgetter("_version")


def fake_mode() -> Hashable:
    """The active FakeTensorMode, whose tensors have no values, or None."""
    return torch._C._get_dispatch_mode(_FAKE_MODE)


def real_tensors() -> AbstractContextManager[Any]:
    """Suspend dispatch modes, to read bookkeeping that torch keeps in tensors."""
    return _disable_current_modes()


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_F, torch._disable_dynamo(function))


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)


def foreach_mul_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


def foreach_unscale_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply by a float32 `factor` without rounding it to the tensors' dtype."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def flattened(tensors: list[Tensor]) -> Tensor:
    """One 1-D copy of all, without a Python call to flatten each."""
    if all(tensor.ndim == 1 for tensor in tensors):
        return torch.cat(tensors)
    return torch._utils._flatten_dense_tensors(tensors)


def row_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and population variance, in float32.

    Batch norm's statistics are the one CPU reduction that widens 16-bit values without a copy.
    """
    unused = rows.new_zeros(len(rows), dtype=torch.float32)
    return torch.batch_norm_update_stats(rows[None], unused, unused.clone(), 0.0)


def stored_values(sparse: Tensor) -> Tensor:
    """The memory behind a sparse tensor's values, coalesced or not."""
    return sparse._values() if sparse.is_sparse else sparse.values()


# Modules

# The keys in a module's __dict__. Going through its attributes takes twice as long.
CHILDREN, PARAMETERS = "_modules", "_parameters"
# Where FSDP1, torch.compile, activation checkpointing and Fabric keep the module they wrap.
WRAPPER_ATTRIBUTES = frozenset(
    {
        "_fsdp_wrapped_module",
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)

# Groups and meshes


def live_groups() -> dict[ProcessGroup, Any]:
    """This rank's groups, in the order of their creation, which all ranks share."""
    return distributed_c10d._world.pg_map


def group_epoch() -> Hashable:
    """A value that changes whenever a group is created or destroyed."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    world = distributed_c10d._world
    return weakref.ref(world.default_pg), world.group_count, len(world.pg_map)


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


# DTensor. A spec has a `mesh` and `placements`.

local_of: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")


def spec_of(tensor: Tensor) -> Any:
    """A DTensor's spec, the one that DDP leaves on the local shard of a DTensor, or None."""
    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, "_st_info", None)


def usual_gradients(parameters: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """For each DTensor whose gradient has its very spec, as fully_shard's do, the id of that spec
    and the local gradient. For the others, 0 and None."""
    with torch._C.DisableTorchFunctionSubclass():  # `.grad` is mostly a search for an override
        grads = [
            grad._local_tensor
            if type(param) is DTensor
            and type(grad := param.grad) is DTensor
            and grad._spec is param._spec
            and type(grad._local_tensor) is Tensor
            else None
            for param in parameters
        ]
    return [0 if g is None else id(p._spec) for p, g in zip(parameters, grads, strict=True)], grads


# fully_shard


def param_groups(module: Any) -> Sequence[Any]:
    """A fully_shard module's groups of parameters."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # older releases have at most one
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    return groups


def hidden_shards(group: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """(shown, sharded) for each parameter of a group that is not `is_sharded`."""
    for param in group.fsdp_params:
        home = param._module_info
        yield home.module._parameters[home.param_name], param.sharded_param


def awaits_reduction(group: Any) -> bool:
    for param in group.fsdp_params:
        unsharded = getattr(param, "_unsharded_param", None)
        if unsharded is not None and (
            unsharded.grad is not None or param.unsharded_accumulated_grad is not None
        ):
            return True
    return group._partial_reduce_output is not None


# DDP


def localized_shards(ddp: Any) -> list[Tensor]:
    """Over tensor parallelism, the plain shards that DDP made of the model's DTensors."""
    if getattr(ddp, "device_mesh", None) is None:
        return []
    return [param for param in ddp._module_parameters if spec_of(param) is not None]


# FSDP1. The per-member lists of a flat parameter run in parallel.

FLATTENED = "_fsdp_flattened"  # set on flat parameters and on the originals inside them
members_of: Callable[[Tensor], Sequence[Any]] = attrgetter("_param_infos")  # .module, .param_name
member_specs: Callable[[Tensor], Sequence[Any]] = attrgetter("_param_extensions")
member_spans: Callable[[Tensor], Sequence[Any]] = attrgetter("_shard_param_infos")
originals_of: Callable[[Tensor], Sequence[Tensor] | None] = attrgetter("_params")
padding_of: Callable[[Tensor], int] = attrgetter("_shard_numel_padded")


def is_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, "_shard_param_infos")


def is_view_of_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, FLATTENED) or hasattr(tensor._base, FLATTENED)


def flat_of(unit: Any) -> Tensor | None:
    handle = unit._handle
    return None if handle is None else handle.flat_param


def stand_ins(flat: Any) -> list[Tensor]:
    """All that the modules of `flat` may show as their parameters."""
    if flat._params is None:
        return [flat]
    return [*flat._params, *flat._shared_params, *flat._tensors]


def groups_of(unit: Any) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The groups over which a unit is sharded and replicated."""
    if unit._handle.uses_sharded_strategy:
        return unit.process_group, getattr(unit, "_inter_node_pg", None)
    return None, unit.process_group


def is_idle(unit: Any) -> bool:
    return unit.training_state is TrainingState.IDLE


def is_unreduced(flat: Any) -> bool:
    # Only a synced backward clears this flag.
    return flat._post_backward_called and flat.grad is not None


# GradScaler


def loss_scale(scaler: GradScaler, device: torch.device) -> Tensor:
    """The current scale, without a host sync."""
    if scaler._scale is None:  # a pipeline stage that has no loss to scale
        scaler.scale(torch.ones((), device=device))
    return cast(Tensor, scaler._scale)


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


def record_unscaled(scaler: GradScaler, optimizer: Optimizer, found_inf: Tensor) -> None:
    """Leave `scaler` as if its own `unscale_` had come to the verdict `found_inf`."""
    scaler._per_optimizer_states[id(optimizer)] = {
        "stage": OptState.UNSCALED,
        "found_inf_per_device": {found_inf.device: found_inf},
    }
