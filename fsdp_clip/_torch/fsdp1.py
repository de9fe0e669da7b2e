"""FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .absent import require
from .classes import FlatParameter, ProcessGroup
from .tensors import base_of

FLATTENED = "_fsdp_flattened"  # set on flat parameters, and on the originals inside them


class Member(NamedTuple):
    """One of the weights in a flat parameter."""

    module: nn.Module
    name: str
    spec: Any  # its mesh and placements under tensor parallelism, or None
    parameter: Tensor  # its original or, with use_orig_params=False, the flat parameter
    # In the latter case, its start and length in this rank's shard. Padding is in no span.
    span: tuple[int, int] | None


def originals_of(flat: Any) -> Sequence[Tensor] | None:
    return flat._params


def members_of(flat: Any) -> Iterator[Member]:
    for index, info in enumerate(flat._param_infos):
        spec = flat._param_extensions[index]
        if flat._params is None:
            where = flat._shard_param_infos[index]
            span = where.offset_in_shard or 0, where.numel_in_shard or 0
            yield Member(info.module, info.param_name, spec, flat, span)
        else:
            yield Member(info.module, info.param_name, spec, flat._params[index], None)


def is_view_of_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, FLATTENED) or hasattr(base_of(tensor), FLATTENED)


def flat_behind(tensor: Tensor) -> Tensor:
    """The flat parameter of which `tensor` is a view, or else `tensor` itself."""
    base = base_of(tensor) if type(tensor) is Tensor else None
    return base if base is not None and hasattr(base, FLATTENED) else tensor


def hidden_originals(flats: list[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """What a module shows in place of an original, and that original."""
    for flat in flats:
        # This only saves time: a unit keeps its views from a forward until its backward.
        views = getattr(flat, "_tensors", None)
        if not flat._params or (views and views[0] is None):
            continue
        for info, original in zip(flat._param_infos, flat._params, strict=True):
            if (shown := info.module._parameters.get(info.param_name, original)) is not original:
                yield shown, original


def flats_of(units: list[Any]) -> list[Tensor]:
    """The flat parameters of those units that have one."""
    return [flat for unit in units for flat in unit.params]


def stand_ins(flat: Any) -> list[Tensor]:
    """All that the modules of `flat` may show as their parameters."""
    if flat._params is None:
        return [flat]
    # Without the last two, a view counts as a parameter that has no gradient, and an original
    # that is tied to another is refused.
    return [*flat._params, *getattr(flat, "_shared_params", ()), *getattr(flat, "_tensors", ())]


def sharding_group(unit: Any) -> ProcessGroup | None:
    return None if unit.sharding_strategy.name == "NO_SHARD" else unit.process_group


def replicating_group(unit: Any) -> ProcessGroup | None:
    if unit.sharding_strategy.name == "NO_SHARD":
        return unit.process_group
    return unit._inter_node_pg if "HYBRID" in unit.sharding_strategy.name else None


def device_of(unit: Any) -> torch.device:
    """Without this name, offloaded gradients reduce on the process's current device."""
    return getattr(unit, "compute_device", unit.params[0].device)


def any_unreduced(flats: list[Any]) -> bool:
    # Only a synced backward clears this flag.
    return any(flat.grad is not None for flat in flats if flat._post_backward_called)


def drop_unreduced(units: list[Any]) -> None:
    for flat in flats_of(units):
        flat.grad = None
        vars(flat).pop("_saved_grad_shard", None)


def require_for_closure(units: list[Any]) -> None:
    require(torch, "distributed.fsdp._runtime_utils._post_backward_final_callback")
    for unit in units:
        require(unit, "_is_root", "_handle._use_sharded_views", "training_state")


def abandon_pass(units: list[Any]) -> None:
    """End it as a backward would that had reached no parameter."""
    if not busy_states(units):
        return
    drop_unreduced(units)
    for flat in flats_of(units):
        vars(flat)["_post_backward_called"] = False
    for unit in units:
        if unit._is_root:
            torch.distributed.fsdp._runtime_utils._post_backward_final_callback(unit, unit)
    for unit in units:
        if any(map(originals_of, unit.params)):  # NO_SHARD still shows its views
            unit._handle._use_sharded_views()


def has_gradient(flat: Any) -> bool:
    """During a backward, the gradient so far lies on the side. Only `blame` needs to know."""
    return flat.grad is not None or hasattr(flat, "_saved_grad_shard")


def is_built(unit: Any) -> bool:
    """False for what is left of a unit whose constructor raised, or is still running."""
    return {"params", "_modules"} <= vars(unit).keys()


def shard_of(param: Any) -> Tensor:
    """This rank's weights, also while a flat parameter shows the gathered ones."""
    if not is_flat(param):
        return param
    if param.grad is None:  # the first forward sets this name, and nothing is gathered before
        return getattr(param, "_local_shard", param)
    return param._local_shard


def busy_states(units: list[Any]) -> set[str]:
    return {unit.training_state._name_ for unit in units} - {"IDLE"}


def is_flat(tensor: Tensor) -> bool:
    return isinstance(tensor, FlatParameter)
