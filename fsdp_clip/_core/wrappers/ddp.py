"""DDP, and the composable `replicate`, which has a DDP inside.

Their parameters are plain replicas, so all that matters is whether the gradients have been synced.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.parallel import DistributedDataParallel

from .. import devices
from ..collectives import Peers, device_for
from ..internals import Replicated, local_of, require_attributes, version_of
from ..kernels import quick_norm
from ..layout import Axis, Layout, axis_of
from ..warn import warn_left_out
from .base import SYNC_CHECK, GradientSource, Wrapper, plain_sources

_CAN_DEFER = hasattr(DistributedDataParallel, "finalize_backward")  # from torch 2.15 on
_UNSYNCED = (
    "DDP has not reduced these gradients: the last backward ran under no_sync(). Clip after the "
    "backward that runs outside it."
)


class DDP(Wrapper):
    UNIT = (DistributedDataParallel, Replicated)

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        if isinstance(module, DistributedDataParallel):  # its constructor may have raised
            return {"process_group", "device"} <= vars(module).keys()
        return isinstance(module, Replicated)

    @staticmethod
    def managed_by(unit: Any) -> list[Tensor]:
        params = list(unit.parameters())
        with contextlib.suppress(AttributeError):
            params += unit._module_parameters  # tensor-parallel shards, which the modules drop
        return params

    def _instances(self) -> Iterator[Any]:
        return filter(None, map(_instance_of, self.units))

    def check_reduced(self) -> None:
        try:
            for ddp in self._instances():
                if not ddp.require_forward_param_sync:
                    _check_synced(ddp)
                if _CAN_DEFER and ddp.require_manual_backward_finalization and _is_reducing(ddp):
                    raise RuntimeError(
                        "DDP has not reduced these gradients: require_manual_backward_finalization "
                        "is on. Call model.finalize_backward() before the clip."
                    )
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)

    def confirm_reduced(self, pipelined: bool) -> None:
        try:
            for ddp in self._instances():
                if ddp.require_forward_param_sync:
                    continue
                # Pipeline schedules run every forward under no_sync, and start the reducer by hand.
                if not (pipelined and any(ddp.reducer.get_backward_stats())):
                    _compare_replicas(ddp)
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)

    def layouts(self) -> list[Layout]:
        layouts = []
        for unit in self.units:
            with contextlib.suppress(AttributeError):  # the norm is the same without the replicas
                layouts.append(Layout(copied=(replicas_of_unit(unit),)))
                if (ddp := _instance_of(unit)) is not None:
                    layouts[-1] = layouts[-1].on(ddp.device)
        return layouts

    def require_replicas(self) -> None:
        for unit in self.units:
            _group_of(unit)
        self.units_under_join()

    def require_for_closure(self) -> None:
        for ddp in self._instances():
            require_attributes(ddp, "reducer._check_reducer_finalized", "reducer._reset_state")

    def abandon_pass(self) -> None:
        for ddp in filter(_is_reducing, self._instances()):  # it would refuse the next forward
            dist.barrier(ddp.process_group)  # or its all-reduces would write into new gradients
            ddp.reducer._reset_state()

    def sources(self) -> list[GradientSource]:
        sources = []
        for unit in self.units:
            found = plain_sources(unit, (replicas_of_unit(unit),))
            if (ddp := _instance_of(unit)) is not None:  # it may ignore some, such as experts
                averaged = set(map(id, ddp._module_parameters))
                found = [source for source in found if id(source.target) in averaged]
            sources += found
        return sources

    def units_under_join(self) -> list[Any]:
        """The units that have been given to `Join`. They still look so after it has ended."""
        return list(filter(_is_under_join, self.units))

    def names_of_hooks(self) -> list[str]:
        """The names of the communication hooks, for an error message."""
        hooks = [hook for ddp in self._instances() for hook, _ in getattr(ddp, "_comm_hooks", ())]
        return [getattr(hook, "__name__", type(hook).__name__) for hook in hooks]


def replicas_of_unit(unit: Any) -> Axis:
    return axis_of(_group_of(unit))


def has_left_a_join(unit: Any) -> bool:
    """Whether a `Join` has ended for it. It may have entered another since."""
    return hasattr(unit, "_authoritative_rank")


def running_wrapper() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def shard_behind(tensor: Tensor) -> Tensor | None:
    """The parameter from which DDP has built this DTensor for its forward, if it has."""
    for node, _ in tensor.grad_fn.next_functions if tensor.grad_fn else ():
        leaf = getattr(node, "variable", None)
        if type(leaf) is nn.Parameter:
            return leaf
    return None


def _state_of(unit: Any) -> Any:
    return dist._composable.replicate.state(unit)


def _instance_of(unit: Any) -> Any:
    """The unit's DistributedDataParallel. `replicate` has none before its first forward."""
    if not isinstance(unit, Replicated):
        return unit
    state = _state_of(unit)
    return state._ddp if state.has_initialized else None


def _group_of(unit: Any) -> Any:
    if (ddp := _instance_of(unit)) is not None:
        return ddp.process_group
    options = _state_of(unit)._init_kwargs
    if options.get("device_mesh") is not None:
        return options["device_mesh"].get_group(0)
    return options.get("process_group") or dist.group.WORLD


def _is_under_join(unit: Any) -> bool:
    if not isinstance(unit, DistributedDataParallel):
        return False
    return unit._join_config.enable and not unit._join_config.throw_on_early_termination


def _is_reducing(ddp: Any) -> bool:
    """Whether it has begun all-reduces whose results are not in the gradients yet."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _check_synced(ddp: Any) -> None:
    """Raise if the gradients cannot have been synced.

    The last forward ran under no_sync or under no_grad, and DDP does not record which. But a sync
    writes to each gradient, so gradients that were never written to have had none.
    """
    grads = [local_of(param.grad) for param in ddp.parameters() if param.grad is not None]
    if grads and not (ddp.require_backward_grad_sync and any(map(version_of, grads))):
        raise RuntimeError(_UNSYNCED)


def _compare_replicas(ddp: Any) -> None:
    """Raise if the replicas' norms differ. This takes an all-reduce and a host sync.

    After several backwards, nothing else tells `no_sync` from an evaluation under `no_grad`.
    DDP's forward is a collective, so all replicas get here together.
    """
    if _is_under_join(ddp):
        raise RuntimeError(
            "DDP may not have reduced these gradients: its last forward ran under no_sync() or "
            "no_grad(), and under Join the ranks cannot compare them. Clip right after the "
            "backward that runs outside no_sync()."
        )
    grads = [local_of(param.grad) for param in ddp._module_parameters if param.grad is not None]
    values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
    norms = [devices.move(quick_norm(each), ddp.device) for each in values]
    norm = vector_norm(torch.stack(norms)).item() if norms else 0.0
    norm = norm if math.isfinite(norm) else -1.0  # a sync gives a NaN to all
    axis = axis_of(ddp.process_group)
    peers = Peers([(axis, device_for(axis, ddp.device, ddp.device.type, ddp.device.index))])
    lowest, highest = peers.extremes(norm)
    if highest - lowest > 1e-5 * abs(highest):
        raise RuntimeError(_UNSYNCED)
