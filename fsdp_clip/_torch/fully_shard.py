"""fully_shard. Each of its modules has groups of parameters that communicate together."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import modes
from .absent import require
from .classes import FSDPModule

_IS_AVAILABLE = dist.is_available()
_NO_UNITS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def param_groups(module: Any) -> Sequence[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # older releases have at most one
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    return groups


def require_records(groups: Sequence[Any]) -> None:
    """The names that lead from a module to the shards that it hides."""
    for record in [record for group in groups for record in group.fsdp_params[:1]]:
        require(record, "sharded_param", "_module_info.module", "_module_info.param_name")


def hidden_shards(groups: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """In the groups that are unsharded for now: what a module shows, and the sharded parameter."""
    # `is_sharded` only saves the look at each parameter.
    for group in [group for group in groups if not getattr(group, "is_sharded", False)]:
        for param in group.fsdp_params:
            home = param._module_info
            if (shown := home.module._parameters[home.param_name]) is not param.sharded_param:
                yield shown, param.sharded_param


def accumulating_parameters(groups: Sequence[Any]) -> list[Any]:
    """Those that may keep a gradient that is not yet reduced in another dtype, on the side.

    From torch 2.15 on there is no such side, and the name is a property that reads `.grad`.
    `reduce_dtype`, which the first forward sets, only shortens the list.
    """
    records = (record for group in groups for record in group.fsdp_params)
    with_side = (record for record in records if "unsharded_accumulated_grad" in vars(record))
    return [record for record in with_side if getattr(record, "reduce_dtype", True) is not None]


def await_reduction(groups: Sequence[Any], unsharded: list[Any], accumulating: list[Any]) -> bool:
    """Whether any of the three places for a gradient that is not yet reduced holds one."""
    with modes.no_overrides():
        waiting = [param for param in unsharded if param.grad is not None]
    waiting += [param for param in accumulating if param.unsharded_accumulated_grad is not None]
    return bool(waiting or [group for group in groups if group._partial_reduce_output is not None])


def is_finalized_by_hand(unit: Any) -> bool:
    """That came with torch 2.15. It only chooses the words of an error."""
    shared = getattr(unit._get_fsdp_state(), "_state_ctx", None)
    return getattr(shared, "manual_backward_finalization", False)


def drop_unreduced(groups: Sequence[Any]) -> None:
    """Empty the places that `await_reduction` looks at."""
    for param in unsharded_parameters(groups):
        if param is not None:
            param.grad = None
    for group in groups:
        group._partial_reduce_output = None
    for record in accumulating_parameters(groups):
        record.unsharded_accumulated_grad = None


def require_for_closure(units: Sequence[Any]) -> None:
    for unit in units:
        state = unit._get_fsdp_state()
        require(state, "_is_root", "_state_ctx.iter_forward_root")
        require(state, "_state_ctx.post_backward_final_callback_queued")


def abandon_pass(units: Sequence[Any]) -> None:
    """Older releases have no way to. Their next step is then as it would be without us."""
    for unit in units:
        state = unit._get_fsdp_state()
        if state._is_root and hasattr(unit, "reset_iter_state"):
            shared = state._state_ctx
            if shared.iter_forward_root or shared.post_backward_final_callback_queued:
                unit.reset_iter_state()


def wait_for_reductions(groups: Sequence[Any]) -> None:
    """Wait, where a backward has not: it was not the last, or is finalized asynchronously."""
    for group in [group for group in groups if group._post_reduce_event is not None]:
        group.device_handle.current_stream().wait_event(group._post_reduce_event)
        for param in group.fsdp_params:
            if param.grad_offload_event is not None:
                param.grad_offload_event.synchronize()


def unsharded_parameters(groups: Sequence[Any]) -> list[Tensor | None]:
    """None for each that has not had its first forward."""
    params = [param for group in groups for param in group.fsdp_params]
    if params:  # or a new name would pass for a model that has never run
        _ = type(params[0]).unsharded_param
    return [getattr(param, "unsharded_param", None) for param in params]


def shards_by_copy(groups: Sequence[Any]) -> dict[int, Tensor]:
    """The sharded parameters, by the ids of the unsharded copies that forwards have made."""
    records = [record for group in groups for record in group.fsdp_params]
    pairs = zip(unsharded_parameters(groups), records, strict=True)
    return {id(copy): record.sharded_param for copy, record in pairs if copy is not None}


def places_of_shards(unit: Any) -> Iterator[tuple[Tensor, Any, str]]:
    """Each sharded parameter, shown or hidden, with its module and its name there."""
    for record in (record for group in param_groups(unit) for record in group.fsdp_params):
        yield record.sharded_param, module_of(record), record._module_info.param_name


def records_in(group: Any) -> list[Any]:
    """Its own record of each parameter."""
    return group.fsdp_params


def module_of(record: Any) -> Any:
    return record._module_info.module


def data_mesh_of(record: Any) -> Any:
    return record.mesh_info.mesh


def has_gradient(group: Any, record: Any) -> bool:
    """Whether one has been accumulated, reduced or not."""
    unsharded = getattr(record, "unsharded_param", None)
    return (
        record.sharded_param.grad is not None
        or (unsharded is not None and unsharded.grad is not None)
        or getattr(record, "unsharded_accumulated_grad", None) is not None
        or group._partial_reduce_output is not None
    )


def all_units() -> list[Any]:
    """Those of the whole process. The same table lists the modules of `replicate`."""
    return [module for module in list(_registry()) if isinstance(module, FSDPModule)]


def newest_unit() -> object:
    """A value that changes whenever a module is sharded. It keeps none alive."""
    try:
        return _registry().keyrefs()[-1:]
    except AttributeError:
        return is_in_use()


def is_in_use() -> bool:
    """From public names alone: `fully_shard` gives each module that it shards a new class."""
    return bool(FSDPModule.__subclasses__())


def managed_by(unit: Any) -> list[Any]:
    """Its parameters in both their forms, and the modules that show them."""
    groups = param_groups(unit)
    found: list[Any] = [param for param in unsharded_parameters(groups) if param is not None]
    for record in (record for group in groups for record in group.fsdp_params):
        found += record.sharded_param, module_of(record), *record._module_info.shared_modules
    return found


def _registry() -> Any:
    return dist._composable_state._module_state_mapping if _IS_AVAILABLE else _NO_UNITS
