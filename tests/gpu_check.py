"""The checks of `scripts/check-gpu --quick`, in four launches. They import only torch and pytest."""

import math
import os

import pytest
import torch

from fsdp_clip import GradClipper, clip_grad_norm_

from .support.oracle import assert_clipped, near, snapshot, true_norm, with_grad
from .support.simulation import pose_as_accelerator, use_kernels
from .support.watch import Watch
from .test_gpu import _captured, _job, _syncs


def _matches_the_twin(device, version):
    job = _job(device, version)
    for step, order in enumerate((1, 2, 3, math.inf)):
        before = snapshot(job.backward(step).model.parameters())
        norm = clip_grad_norm_(job.model, 0.02, order, **job.options)
        assert norm.item() == near(job.true_norm(order))
        assert_clipped(before, job.true_norm(order), 0.02)

    clipper = GradClipper(job.backward().model, 0.02, clip_by="layers", **job.options)
    head = true_norm(param.grad for param in job.twins[0].head.parameters())
    before = snapshot(job.model.head.parameters())
    assert clipper.clip_().scales["head"].item() == near(0.02 / (head + 1e-6))
    assert_clipped(before, head, 0.02)


def _long_unaligned_shards(device, path):
    length = 70_003 if device.type == "cpu" else 2**24 + 3
    for dtype in (torch.float32, torch.bfloat16):
        param = with_grad(torch.randn(length, device=device).to(dtype)[1:])
        before, expected = snapshot([param]), true_norm([param.grad])
        with Watch() as watch:
            assert clip_grad_norm_(param, 0.5).item() == near(expected)
        assert ("_foreach_norm" in watch.computing) == (path == "foreach")
        assert_clipped(before, expected, 0.5)


def _check(device, path):
    os.environ["FSDP_CLIP_KERNELS"] = "foreach"
    if device.type == "cpu":
        pose_as_accelerator()
    use_kernels(path, device)
    for version in (1, 2):
        _matches_the_twin(device, version)
    _long_unaligned_shards(device, path)
    _syncs(device, 2)
    _captured(device)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("path", ["foreach", "triton"])
def test_norms_syncs_and_a_cuda_graph(ranks, path, world):
    if path == "triton":
        pytest.importorskip("triton")
    ranks(world, _check, path, deadline=90)
