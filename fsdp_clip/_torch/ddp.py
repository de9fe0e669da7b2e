"""DistributedDataParallel, and the composable `replicate`, which keeps one of those inside."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .absent import require
from .classes import ProcessGroup, Replicated

_CAN_DEFER = hasattr(DistributedDataParallel, "finalize_backward")  # from torch 2.15 on


def _state_of(unit: Any) -> Any:
    return dist._composable.replicate.state(unit)


def ddp_of(unit: Any) -> Any:
    """The DistributedDataParallel of `unit`. `replicate` has none before its first forward."""
    if not isinstance(unit, Replicated):
        return unit
    state = _state_of(unit)
    return state._ddp if state.has_initialized else None


def is_built(ddp: Any) -> bool:
    """False for what is left of one whose constructor raised, or is still running."""
    return {"process_group", "device"} <= vars(ddp).keys()


def group_of(unit: Any) -> ProcessGroup:
    if (ddp := ddp_of(unit)) is not None:
        return ddp.process_group
    options = _state_of(unit)._init_kwargs
    if options.get("device_mesh") is not None:
        return options["device_mesh"].get_group(0)
    group: Any = options.get("process_group") or dist.group.WORLD
    return group


def shard_behind(tensor: Tensor) -> Tensor | None:
    """The parameter from which DDP has built this DTensor for its forward, if it has."""
    if tensor.grad_fn is None:
        return None
    for node, _ in tensor.grad_fn.next_functions:
        leaf = getattr(node, "variable", None)
        if type(leaf) is nn.Parameter:
            return leaf
    return None


def is_under_join(unit: Any) -> bool:
    """Whether `unit` is a DDP that has been given to `Join`. That stays so after its end."""
    if not isinstance(unit, DistributedDataParallel):
        return False
    config = unit._join_config
    return config.enable and not config.throw_on_early_termination


def has_left_a_join(unit: Any) -> bool:
    """It may since have entered another. Without this name, only a warning would be lost."""
    return hasattr(unit, "_authoritative_rank")


def _is_unfinished(ddp: Any) -> bool:
    """Whether its reducer has begun all-reduces whose results are not yet in the gradients."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def awaits_finalization(ddp: Any) -> bool:
    return _CAN_DEFER and ddp.require_manual_backward_finalization and _is_unfinished(ddp)


def require_for_closure(ddp: Any) -> None:
    require(ddp, "reducer._check_reducer_finalized", "reducer._reset_state")


def reset_unfinished_reducer(ddp: Any) -> None:
    """It would refuse the next forward. All its ranks must call this."""
    if _is_unfinished(ddp):
        dist.barrier(ddp.process_group)  # or its all-reduces would write into the next gradients
        ddp.reducer._reset_state()


def averaged_by(ddp: Any) -> list[Tensor]:
    return ddp._module_parameters


def has_ever_reduced(ddp: Any) -> bool:
    return any(ddp.reducer.get_backward_stats())


def names_of_hooks(unit: Any) -> list[str]:
    """Of its communication hooks. They only add to the words of an error."""
    hooks = getattr(ddp_of(unit), "_comm_hooks", ())
    return [getattr(hook, "__name__", type(hook).__name__) for hook, _ in hooks]


def around_this_forward() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()
