"""DDP and `replicate`: their parameters are plain replicas, once the gradients are synced."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.parallel import DistributedDataParallel

from ..._base import devices
from ..._base.warn import warn_left_out
from ..._kernels.foreach import at_least_float32
from ..._ranks import collectives, exchange
from ..._ranks.axis import axis_of
from ..._ranks.layout import Layout
from ..._torch import ddp as internals
from ..._torch.classes import Replicated
from ..._torch.ddp import ddp_of, group_of
from ..._torch.dtensor import local_of
from ..._torch.tensors import version_of
from .wrapper import SYNC_CHECK, Source, Wrapper, plain_sources

_UNSYNCED = (
    "DDP has not reduced these gradients: the last backward ran under no_sync(). Clip after the "
    "backward that runs outside it."
)


class DDP(Wrapper):
    UNIT = (DistributedDataParallel, Replicated)

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        return isinstance(module, Replicated) or (
            isinstance(module, DistributedDataParallel) and internals.is_built(module)
        )

    @staticmethod
    def managed_by(unit: Any) -> list[Tensor]:
        """Over tensor parallelism, the modules no longer list the shards."""
        params = list(unit.parameters())
        with contextlib.suppress(AttributeError):
            params += internals.averaged_by(unit)
        return params

    def check_reduced(self) -> None:
        try:
            for ddp in filter(None, map(ddp_of, self.units)):
                if not ddp.require_forward_param_sync:
                    _check_synced(ddp)
                if internals.awaits_finalization(ddp):
                    raise RuntimeError(
                        "DDP has not reduced these gradients: require_manual_backward_finalization "
                        "is on. Call model.finalize_backward() before the clip."
                    )
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)

    def confirm_reduced(self, pipelined: bool) -> None:
        try:
            for ddp in filter(None, map(ddp_of, self.units)):
                if ddp.require_forward_param_sync:
                    continue
                # torch's schedules run every forward under no_sync, and start the reducer
                # themselves.
                if not (pipelined and internals.has_ever_reduced(ddp)):
                    _compare_replicas(ddp)
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)

    def layouts(self) -> list[Layout]:
        layouts = []
        for unit in self.units:
            with contextlib.suppress(AttributeError):  # the norm is the same without the replicas
                layouts.append(Layout(copied=(axis_of(group_of(unit)),)))
                if (ddp := ddp_of(unit)) is not None:
                    layouts[-1] = layouts[-1].on(ddp.device)
        return layouts

    def require_replicas(self) -> None:
        for unit in self.units:
            group_of(unit)
            internals.is_under_join(unit)

    def require_for_closure(self) -> None:
        for ddp in filter(None, map(ddp_of, self.units)):
            internals.require_for_closure(ddp)

    def abandon_pass(self) -> None:
        for ddp in filter(None, map(ddp_of, self.units)):
            internals.reset_unfinished_reducer(ddp)

    def sources(self) -> list[Source]:
        sources = []
        for unit in self.units:
            found, ddp = plain_sources(unit, (axis_of(group_of(unit)),)), ddp_of(unit)
            if ddp is not None:  # it may have been told to ignore some, such as experts
                averaged = set(map(id, internals.averaged_by(ddp)))
                found = [source for source in found if id(source.target) in averaged]
            sources += found
        return sources


def _check_synced(ddp: DistributedDataParallel) -> None:
    # The last forward ran under no_sync or under no_grad; DDP keeps no record of which. But a
    # sync writes to each gradient, so gradients that were never written to have had none.
    grads = [local_of(param.grad) for param in ddp.parameters() if param.grad is not None]
    if grads and not (ddp.require_backward_grad_sync and any(map(version_of, grads))):
        raise RuntimeError(_UNSYNCED)


def _compare_replicas(ddp: DistributedDataParallel) -> None:
    """After several backwards, only this tells `no_sync` from an evaluation under `no_grad`.

    It takes an all-reduce and a host sync. DDP's forward is a collective, so all replicas get here.
    """
    if internals.is_under_join(ddp):
        raise RuntimeError(
            "DDP may not have reduced these gradients: its last forward ran under no_sync() or "
            "no_grad(), and under Join the ranks cannot compare them. Clip right after the "
            "backward that runs outside no_sync()."
        )
    axis = axis_of(ddp.process_group)
    grads = [local_of(p.grad) for p in internals.averaged_by(ddp) if p.grad is not None]
    values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
    norms = [vector_norm(each, dtype=at_least_float32(each.dtype)) for each in values]
    norms = [devices.move(norm, ddp.device) for norm in norms]
    norm = vector_norm(torch.stack(norms)).item() if norms else 0.0
    norm = norm if math.isfinite(norm) else -1.0  # a sync gives a NaN to all
    hop = axis, collectives.device_for(axis, ddp.device, ddp.device.type, ddp.device.index)
    highest, negated_lowest = exchange.largest([norm, -norm], [hop]).tolist()
    if highest + negated_lowest > 1e-5 * abs(highest):
        raise RuntimeError(_UNSYNCED)
