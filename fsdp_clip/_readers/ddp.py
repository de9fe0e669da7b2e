"""DistributedDataParallel: its parameters are plain replicas, once their gradients are synced."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from .. import _private
from .._layout import axis_of, layout
from .._warn import warn_once
from .reading import Reading
from .tensors import local_part


def read_unit(reading: Reading, ddp: DistributedDataParallel) -> None:
    reading.layouts[layout(copied=(axis_of(ddp.process_group),))] = None
    if any(id(shard) not in reading.tree.parameters for shard in _private.localized_shards(ddp)):
        raise ValueError(
            "Over tensor parallelism, DDP drops the sharded parameters from its modules in the "
            "first forward. Pass a list(model.parameters()) that was taken before then."
        )
    if ddp.require_forward_param_sync:
        return
    # The last forward ran under no_sync or under no_grad; DDP keeps no record of which. But a
    # sync writes to each gradient, so gradients that were never written to have had none.
    grads = [local_part(param.grad) for param in ddp.parameters() if param.grad is not None]
    if grads and not (ddp.require_backward_grad_sync and any(map(_private.version_of, grads))):
        raise RuntimeError(
            "DDP has not reduced these gradients: the last backward ran under no_sync(). Clip "
            "after the backward that runs outside it."
        )
    if grads:
        warn_once(
            "DDP's last forward ran under no_sync() or no_grad(). If it was no_sync(), the "
            "gradients are not reduced yet: clip right after the backward that runs outside it."
        )
