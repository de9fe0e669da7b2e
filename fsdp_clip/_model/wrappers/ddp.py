"""DDP and `replicate`: their parameters are plain replicas, once the gradients are synced."""

from __future__ import annotations

import contextlib

from torch.nn.parallel import DistributedDataParallel

from ..._base.warn import warn_left_out, warn_once
from ..._ranks.axis import axis_of
from ..._ranks.layout import Layout
from ..._torch import ddp as internals
from ..._torch.classes import Replicated
from ..._torch.ddp import ddp_of, group_of
from ..._torch.dtensor import local_of
from ..._torch.tensors import version_of
from .wrapper import SYNC_CHECK, Source, Wrapper, plain_sources


class DDP(Wrapper):
    UNIT = (DistributedDataParallel, Replicated)

    def check_reduced(self, pipelined: bool) -> None:
        try:
            for ddp in filter(None, map(ddp_of, self.units)):
                if not ddp.require_forward_param_sync:
                    _check_synced(ddp, pipelined)
                if internals.awaits_finalization(ddp):
                    raise RuntimeError(
                        "DDP has not reduced these gradients: require_manual_backward_finalization "
                        "is on. Call model.finalize_backward() before the clip."
                    )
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
    if grads and not (pipelined and internals.has_ever_reduced(ddp)):
        warn_once(
            "DDP's last forward ran under no_sync() or no_grad(). If it was no_sync(), the "
            "gradients are not reduced yet: clip right after the backward that runs outside it."
        )
