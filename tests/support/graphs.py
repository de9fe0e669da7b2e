"""CUDA graphs, with a stand-in for a CPU that poses as an accelerator."""

import os
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_clip._core import devices


class _Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the same memory, and runs none of our Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "c10d") or func.is_view:
            return func(*args, **kwargs)
        assert func is not torch.ops.aten._local_scalar_dense.default, "a sync under capture"
        self.overwritten += [(each, each.clone()) for each in _tensors((args, kwargs))]
        result = func(*args, **kwargs)
        self.calls.append((func, args, kwargs, result))
        return result

    def undo(self):
        """A capture computes nothing."""
        for tensor, old in reversed(self.overwritten):
            if 0 not in tensor.stride():
                tensor.data.copy_(old)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, first in self.calls:
            result = func(*args, **kwargs)
            if func.namespace == "c10d":
                torch.distributed.Work.unbox(result[-1]).wait()
            elif not func._schema.is_mutable:
                for old, new in zip(_tensors(first), _tensors(result), strict=True):
                    old.copy_(new)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def record(device, call):
    """Capture `call` without running it, and return a function that replays it."""
    if device.type == "cpu":
        graph = _Tape()
        with mock.patch.object(devices, "is_capturing", return_value=True), graph:
            result = call()
        graph.undo()
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # on a stream of its own, as in PyTorch's recipe
            result = call()

    def replay():
        graph.replay()
        return result

    return replay


def warm_up(device, call):
    if device.type == "cpu":
        return call()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = call()
    torch.cuda.synchronize()
    return result


def capture(device, call):
    """Warm `call` up, and return a function that replays it."""
    warm_up(device, call)
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return call  # the interpreter's kernels are no operators, so no tape would hold them
    return record(device, call)
