"""DDP and `replicate`: their parameters are plain replicas, once the gradients are synced."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from ..._base.warn import warn_once
from ..._ranks.axis import axis_of
from ..._ranks.layout import Layout
from ..._torch.classes import Replicated
from ..._torch.ddp import averaged_by, ddp_of, group_of, has_ever_reduced, reset_unfinished_reducer
from ..._torch.dtensor import local_of
from ..._torch.tensors import version_of
from .wrapper import Source, Wrapper, plain_sources


class DDP(Wrapper):
    UNIT = (DistributedDataParallel, Replicated)

    def check_reduced(self, pipelined: bool) -> None:
        for ddp in map(ddp_of, self.units):
            if ddp is not None and not ddp.require_forward_param_sync:
                _check_synced(ddp, pipelined)

    def layouts(self) -> list[Layout]:
        layouts = []
        for unit in self.units:
            layout, ddp = Layout(copied=(axis_of(group_of(unit)),)), ddp_of(unit)
            layouts.append(layout if ddp is None else layout.on(ddp.device))
        return layouts

    def abandon_pass(self) -> None:
        for ddp in filter(None, map(ddp_of, self.units)):
            reset_unfinished_reducer(ddp)

    def sources(self) -> list[Source]:
        sources = []
        for unit in self.units:
            found, ddp = plain_sources(unit, (axis_of(group_of(unit)),)), ddp_of(unit)
            if ddp is not None:  # it may have been told to ignore some, such as experts
                averaged = set(map(id, averaged_by(ddp)))
                found = [source for source in found if id(source.target) in averaged]
            sources += found
        return sources


def _check_synced(ddp: DistributedDataParallel, pipelined: bool) -> None:
    # The last forward ran under no_sync or under no_grad; DDP keeps no record of which. But a
    # sync writes to each gradient, so gradients that were never written to have had none.
    grads = [local_of(param.grad) for param in ddp.parameters() if param.grad is not None]
    if grads and not (ddp.require_backward_grad_sync and any(map(version_of, grads))):
        raise RuntimeError(
            "DDP has not reduced these gradients: the last backward ran under no_sync(). Clip "
            "after the backward that runs outside it."
        )
    # torch's schedules run every forward under no_sync, and start the reducer themselves.
    if grads and not (pipelined and has_ever_reduced(ddp)):
        warn_once(
            "DDP's last forward ran under no_sync() or no_grad(). If it was no_sync(), the "
            "gradients are not reduced yet: clip right after the backward that runs outside it."
        )
