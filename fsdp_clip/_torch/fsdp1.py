"""FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .classes import FlatParameter, ProcessGroup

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
    return hasattr(tensor, FLATTENED) or hasattr(tensor._base, FLATTENED)


def flats_of(units: list[Any]) -> list[Tensor]:
    """The flat parameters of those units that have one."""
    return [handle.flat_param for unit in units if (handle := unit._handle) is not None]


def stand_ins(flat: Any) -> list[Tensor]:
    """All that the modules of `flat` may show as their parameters."""
    if flat._params is None:
        return [flat]
    return [*flat._params, *flat._shared_params, *flat._tensors]


def groups_of(unit: Any) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The groups over which a unit is sharded and replicated."""
    if unit._handle.uses_sharded_strategy:
        is_hybrid = "HYBRID" in unit.sharding_strategy.name
        return unit.process_group, unit._inter_node_pg if is_hybrid else None
    return None, unit.process_group


def any_unreduced(flats: list[Any]) -> bool:
    # Only a synced backward clears this flag.
    return any(flat.grad is not None for flat in flats if flat._post_backward_called)


def drop_unreduced(units: list[Any]) -> None:
    for flat in flats_of(units):
        flat.grad = None
        vars(flat).pop("_saved_grad_shard", None)


def abandon_pass(units: list[Any]) -> None:
    """End it as a backward would that had reached no parameter."""
    from torch.distributed.fsdp._runtime_utils import _post_backward_final_callback

    if not busy_states(units):
        return
    drop_unreduced(units)
    for flat in flats_of(units):
        vars(flat)["_post_backward_called"] = False
    for unit in units:
        if unit._is_root:
            _post_backward_final_callback(unit, unit)
    for unit in units:
        if unit._handle is not None and unit._use_orig_params:  # NO_SHARD still shows its views
            unit._handle._use_sharded_views()


def has_gradient(flat: Any) -> bool:
    """During a backward, the gradient so far lies on the side. Only `blame` needs to know."""
    return flat.grad is not None or hasattr(flat, "_saved_grad_shard")


def is_built(unit: Any) -> bool:
    """False for what is left of a unit whose constructor raised, or is still running."""
    return {"_handle", "_modules"} <= vars(unit).keys()


def may_be_root(unit: Any) -> bool:
    """A unit learns whether it lies inside another in the first forward."""
    return unit._is_root is not False


def shard_of(param: Any) -> Tensor:
    """This rank's weights, also while a flat parameter shows the gathered ones."""
    if not is_flat(param):
        return param
    return getattr(param, "_local_shard", param)  # nothing is gathered before that is set


def busy_states(units: list[Any]) -> set[str]:
    return {unit.training_state._name_ for unit in units} - {"IDLE"}


def is_flat(tensor: Tensor) -> bool:
    return isinstance(tensor, FlatParameter)
