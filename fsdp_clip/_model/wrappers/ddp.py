"""DDP and `replicate`: their parameters are plain replicas, once the gradients are synced."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..._base.warn import warn_once
from ..._ranks.axis import Axis, axis_of
from ..._ranks.layout import Layout
from ..._torch.classes import DTensor, Replicated
from ..._torch.ddp import ddp_of, group_of
from ..._torch.dtensor import local_of
from ..._torch.tensors import version_of
from .wrapper import Wrapper


class DDP(Wrapper):
    UNIT = (DistributedDataParallel, Replicated)

    def check_reduced(self) -> None:
        for ddp in map(ddp_of, self.units):
            if ddp is not None and not ddp.require_forward_param_sync:
                _check_synced(ddp)

    def layouts(self) -> list[Layout]:
        layouts = []
        for unit in self.units:
            layout, ddp = Layout(copied=(axis_of(group_of(unit)),)), ddp_of(unit)
            layouts.append(layout if ddp is None else layout.on(ddp.device))
        return layouts

    @staticmethod
    def before_reduction(unit: Any) -> list[Tensor | None]:
        # DTensors inside belong to fully_shard, which has hooks of its own.
        return [param for param in unit.parameters() if not isinstance(param, DTensor)]

    @staticmethod
    def data_axes(unit: Any) -> list[Axis]:
        return [axis_of(group_of(unit))]


def _check_synced(ddp: DistributedDataParallel) -> None:
    # The last forward ran under no_sync or under no_grad; DDP keeps no record of which. But a
    # sync writes to each gradient, so gradients that were never written to have had none.
    grads = [local_of(param.grad) for param in ddp.parameters() if param.grad is not None]
    if grads and not (ddp.require_backward_grad_sync and any(map(version_of, grads))):
        raise RuntimeError(
            "DDP has not reduced these gradients: the last backward ran under no_sync(). Clip "
            "after the backward that runs outside it."
        )
    if grads:
        warn_once(
            "DDP's last forward ran under no_sync() or no_grad(). If it was no_sync(), the "
            "gradients are not reduced yet: clip right after the backward that runs outside it."
        )
