"""One rank of a large job on an accelerator, in one process that has neither."""

import contextlib
import os
import warnings
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import fsdp_clip

from .oracle import with_grad
from .watch import Watch

CPU = torch.device("cpu")


def accelerator():
    """A device for fake tensors. Call it once, in a process of its own."""
    if torch.version.cuda:
        return torch.device("cuda", 0)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim")
    return torch.device("sim", 0)


@contextlib.contextmanager
def simulate(rank=0, accelerator_only=False, **sizes):
    """Yields the accelerator and a mesh. Tensors made inside have no values to sync on."""
    device = accelerator()
    world = torch.Size(sizes.values()).numel()
    backend = f"{device.type}:fake" if accelerator_only else "fake"
    dist.init_process_group(backend, rank=rank, world_size=world, store=FakeStore())
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    slices = {name: mesh[name] for name in sizes}
    # The meshes say "cpu" while they are made, as there is no real device to select.
    for each in (mesh, *slices.values()):
        vars(each)["_device_type" if hasattr(each, "_device_type") else "device_type"] = device.type
    with FakeTensorMode():
        yield device, mesh, slices


def sharded(shard, mesh, placements):
    """A DTensor parameter whose gradient is `shard`, wherever that lies."""
    param = nn.Parameter(DTensor.from_local(torch.empty_like(shard), mesh, placements))
    param.grad = DTensor.from_local(torch.empty_like(shard), mesh, placements)
    param._local_tensor, param.grad._local_tensor = torch.empty_like(shard), shard
    return param


def pose_as_accelerator():
    """Send real CPU tensors the accelerator's way: foreach kernels, and no look at a value."""
    fsdp_clip._core.devices.is_host = lambda device: False
    with Watch() as watch:
        fsdp_clip.clip_grad_norm_(with_grad(torch.ones(1)), 9.0)
    assert "_foreach_mul_" in watch.computing, "the CPU's kernel would have skipped it"


def interpret_triton():
    """Triton reads TRITON_INTERPRET as it is imported, which torch's compiler has already done."""
    os.environ.update(FSDP_CLIP_KERNELS="triton", TRITON_INTERPRET="1")
    standard = import_module("triton.language.standard")
    for name in ("sum", "max"):
        setattr(
            import_module("triton.language"),
            name,
            import_module("triton").jit(getattr(standard, name).fn),
        )


def use_kernels(path, device=CPU):
    """Make this process's gradients take one of the three paths. A GPU has only the last two."""
    warnings.filterwarnings("error", "The Triton kernels")
    if device != CPU:
        os.environ["FSDP_CLIP_KERNELS"] = "triton" if path == "triton" else "foreach"
    elif path == "foreach":
        pose_as_accelerator()
    elif path == "triton":
        interpret_triton()
        warnings.filterwarnings("ignore", category=RuntimeWarning)  # numpy's, about inf and NaN
        with Watch() as watch:
            fsdp_clip.clip_grad_norm_(with_grad(torch.ones(1)), 0.5)
        assert not any("foreach" in name for name in watch.computing), "it fell back to foreach"


KERNEL_PATHS = [
    "cpu",
    "foreach",
    pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="no Triton")),
]
