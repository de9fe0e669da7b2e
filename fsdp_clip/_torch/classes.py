"""Classes that a torch may lack, as one built without distributed support does."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from .absent import name_or


class _Absent:
    """Stands in for a class that this torch lacks. Nothing is an instance of it."""


# Without these, a model under `replicate` counts as the plain replica that it is, and the two
# kinds of tensor go through their own operators, as other subclasses do.
Replicated = name_or(_Absent, "torch.distributed._composable.replicate:DDP")
AsyncCollectiveTensor = name_or(
    _Absent, "torch.distributed._functional_collectives:AsyncCollectiveTensor"
)
FakeTensor = name_or(_Absent, "torch._subclasses.fake_tensor:FakeTensor")
ScriptModule = name_or(_Absent, "torch.jit:ScriptModule")  # TorchScript is being removed

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FlatParameter, FSDPModule, FullyShardedDataParallel
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.distributed.tensor import DTensor, Partial, Replicate
else:
    DeviceMesh = DTensor = FlatParameter = FSDPModule = FullyShardedDataParallel = _Absent
    Partial = ProcessGroup = Replicate = ShardedGradScaler = _Absent

__all__ = [
    "AsyncCollectiveTensor",
    "DTensor",
    "DeviceMesh",
    "FSDPModule",
    "FakeTensor",
    "FlatParameter",
    "FullyShardedDataParallel",
    "Partial",
    "ProcessGroup",
    "Replicate",
    "Replicated",
    "ScriptModule",
    "ShardedGradScaler",
]
