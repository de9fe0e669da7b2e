"""What only pipelines have. test_layouts.py has their norms, test_examples.py a real schedule."""

import math

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from fsdp_clip import clip_grad_norm_, get_total_norm, validate

from ..support.layouts import build, mesh_of
from ..support.oracle import assert_scaled, error_of, local, near, snapshot, with_grad


def _inf_in_one_stage(device):
    job = build("pipeline-fsdp2", device).backward()
    if dist.get_rank() == 3:
        local(job.model.head.weight.grad)[0, 0] = math.inf
    before = snapshot(job.model.parameters())
    for options in ({}, {"process_group": dist.group.WORLD}):
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(job.model, 0.1, error_if_nonfinite=True, **job.options, **options)
    assert_scaled(before, 1)


def test_an_inf_in_one_stage_raises_on_all(ranks):
    ranks(4, _inf_in_one_stage)


def _different_stages(device):
    rank, stages = dist.get_rank(), dist.group.WORLD
    parts = [nn.Linear(1, 1, bias=False, device=device) for _ in range((2, 1, 0, 1)[rank])]
    for part in parts:
        part.weight.grad = torch.full_like(part.weight, 2.0)
    if rank == 3:
        parts[0].requires_grad_(False).zero_grad()
    expected = near(math.sqrt(12))
    assert clip_grad_norm_(parts, math.inf, pp_mesh=stages).item() == expected
    generator = (param for part in parts for param in part.parameters())
    assert clip_grad_norm_(generator, math.inf, pp_mesh=stages).item() == expected
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_(generator, math.inf, pp_mesh=stages)
    grads = [part.weight.grad for part in parts if rank != 3]
    assert get_total_norm(grads, pp_mesh=stages).item() == expected
    assert validate(parts, pp_mesh=stages).ok
    error_of(ValueError, clip_grad_norm_, parts, 1, 0, pp_mesh=stages)


def test_several_parts_an_empty_stage_and_a_frozen_one(ranks):
    ranks(4, _different_stages)


def _one_stage_in_float64(device):
    dtype = torch.float64 if dist.get_rank() else torch.float32
    param = with_grad(torch.ones(1, dtype=dtype, device=device))
    norm = clip_grad_norm_(param, 1.0, pp_mesh=mesh_of(device, pp=2))
    return device.type, norm.item()


def test_stages_of_different_dtypes_agree(ranks):
    (kind, first), (_, second) = ranks(2, _one_stage_in_float64)
    assert second == pytest.approx(math.sqrt(2), rel=1e-15, abs=0)
    # Only a host sync could tell an accelerator's float32 stage of the other one.
    assert first == (second if kind == "cpu" else torch.tensor(second, dtype=torch.float32).item())


def _meshes_of_other_stages(device):
    stages = mesh_of(device, pp=2, dp=2)["pp"]
    meshes = [DeviceMesh(device.type, ranks) for ranks in ([0, 1], [2, 3])]
    params = [nn.Parameter(distribute_tensor(torch.ones(8), mesh, [Shard(0)])) for mesh in meshes]
    for param in params:
        param.grad = param.detach()
    assert clip_grad_norm_(params, math.inf, pp_mesh=stages) == 4
    return error_of(ValueError, clip_grad_norm_, params, math.inf)


def test_a_dtensor_of_another_stage_counts_there(ranks):
    assert_expected_inline(
        ranks(4, _meshes_of_other_stages)[0],
        """A DTensor's mesh does not include this rank, so the ranks would reduce different layouts. Pass pp_mesh if the meshes are pipeline stages; otherwise give each rank the slice of the mesh that includes it.""",
    )
