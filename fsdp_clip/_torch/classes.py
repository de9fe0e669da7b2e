"""The distributed classes, which a torch built without distributed support lacks."""

from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import ProcessGroup
    from torch.distributed._composable.replicate import DDP as Replicated
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FlatParameter, FSDPModule, FullyShardedDataParallel
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.distributed.tensor import DTensor, Partial, Replicate
else:

    class _Absent:
        """Stands in for a class that this torch lacks. Nothing is an instance of it."""

    AsyncCollectiveTensor = DeviceMesh = DTensor = FlatParameter = FSDPModule = _Absent
    FullyShardedDataParallel = Partial = ProcessGroup = Replicate = Replicated = _Absent
    ShardedGradScaler = _Absent

__all__ = [
    "AsyncCollectiveTensor",
    "DTensor",
    "DeviceMesh",
    "FSDPModule",
    "FlatParameter",
    "FullyShardedDataParallel",
    "Partial",
    "ProcessGroup",
    "Replicate",
    "Replicated",
    "ShardedGradScaler",
]
