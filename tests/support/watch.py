"""Record the operators, collectives and syncs of a call."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Holds on to arguments only under `keep`."""

    def __init__(self, keep=False):
        super().__init__()
        self.keep = keep
        self.computing, self.collectives, self.calls = [], [], []
        self.buffers, self.copies = [], []
        self.syncs = self.dtensor_calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(isinstance(tensor, DTensor) for tensor in tensors) and func.namespace == "aten":
            self.dtensor_calls += 1
        if func.namespace == "c10d":
            group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
            self.collectives.append((name.strip("_"), ranks))
            self.buffers.append(tensors[0])
        elif "c10d" in func.namespace and name != "wait_tensor":
            self.collectives.append((name, None))
        elif func.namespace == "aten" and not func.is_view:
            self.computing.append(name)
        if self.keep:
            self.calls.append((name, args, kwargs or {}))
        if name == "_local_scalar_dense" and args[0].device.type != "cpu":
            self.syncs += 1
        result = func(*args, **(kwargs or {}))
        if name in ("copy_", "_to_copy"):
            source = args[1] if name == "copy_" else args[0]
            if source.device.type != result.device.type:
                self.copies.append((source.device.type, result.device.type, source.numel()))
                blocking = not (kwargs or {}).get("non_blocking", args[2:] == (True,))
                self.syncs += blocking or result.device.type == "cpu"
        return result

    def summary(self):
        return ", ".join(f"{name}{ranks}" for name, ranks in self.collectives) or "none"
