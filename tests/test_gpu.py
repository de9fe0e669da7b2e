"""What only a real GPU can show. Each test runs on one GPU, and again on two ranks."""

import math

import pytest
import torch
import torch.distributed as dist

from fsdp_clip import GradClipper, ZClip, clip_grad_norm_

from .support.accelerator import expect_syncs
from .support.graphs import capture
from .support.layouts import build, mesh_of, shard, start, wrap
from .support.oracle import (
    ORDERS,
    assert_clipped,
    assert_scaled,
    local,
    near,
    snapshot,
    true_norm,
    with_grad,
)

worlds = pytest.mark.parametrize("world", [1, 2])


def _job(device, version=2, **options):
    job = start(device, options={"process_group": dist.group.WORLD})
    if version == 1:
        job.model = wrap(job.model, device, **options)
    else:
        shard(job.model, mesh_of(device, dp=dist.get_world_size()), **options)
    dist.all_reduce(torch.zeros(1, device=device))  # nccl connects on first use
    return job.backward()


def _syncs(device, version):
    job = _job(device, version)
    for order in ORDERS:
        with expect_syncs(device, 0):
            norm = clip_grad_norm_(job.model, 1e9, order, **job.options)
        assert norm.item() == near(job.true_norm(order))
    with expect_syncs(device, 1):
        clip_grad_norm_(job.model, 1e9, error_if_nonfinite=True, **job.options)

    fused = torch.optim.AdamW(job.model.parameters(), fused=True)
    plain = torch.optim.SGD(job.model.parameters())
    fused.step()
    scaler = torch.amp.GradScaler(device.type)
    for options, optimizer, count in (
        ({"track": "layers", "skip_above": 5.0}, fused, 0),
        ({"track": "parameters", "norm_type": math.inf}, fused, 0),
        ({"max_consecutive_skips": 3}, fused, 0),
        ({"max_consecutive_skips": 0}, fused, 1),  # which any step could pass
        ({}, plain, 1),
        ({"max_consecutive_skips": 3}, plain, 1),
    ):
        clipper = GradClipper(job.model, ZClip(), **options, **job.options)
        for given in (None, scaler):
            with expect_syncs(device, count):
                result = clipper.step(optimizer, given)
        with expect_syncs(device, 1):
            result.metrics()


@worlds
@pytest.mark.parametrize("version", [1, 2])
def test_host_syncs(gpu_ranks, world, version):
    gpu_ranks(world, _syncs, version)


def _offloaded(device):
    job = _job(device, offload_policy=torch.distributed.fsdp.CPUOffloadPolicy())
    before = snapshot(job.model.parameters())
    with expect_syncs(device, 1):
        norm = clip_grad_norm_(job.model, 0.1, error_if_nonfinite=True, **job.options)
    assert norm.device.type == "cpu" and norm.item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


@worlds
def test_offloaded_gradients_cost_one_sync(gpu_ranks, world):
    gpu_ranks(world, _offloaded)


def _captured(device):
    job = _job(device)
    clipper = GradClipper(job.model, ZClip(0.1), track="layers", **job.options)
    grads = [local(param.grad) for param in job.model.parameters()]
    original, norm = [grad.clone() for grad in grads], job.true_norm()
    for call in (
        lambda: clip_grad_norm_(job.model, 0.1, **job.options),
        lambda: clipper.clip_().total_norm,
    ):
        replay = capture(device, call)
        for factor in (1.0, 7.0, 0.001):
            for grad, source in zip(grads, original, strict=True):
                grad.copy_(source * factor)
            before = snapshot(job.model.parameters())
            assert replay().item() == near(norm * factor)
            assert_clipped(before, norm * factor, 0.1)
    assert clipper.state_dict()["accepted_steps"] == 4


@worlds
def test_a_warm_call_can_be_captured_in_a_cuda_graph(gpu_ranks, world):
    gpu_ranks(world, _captured)


def _kernels_and_memory(device):
    def kernels(tensors):
        params = [
            with_grad(torch.ones(64, dtype=torch.bfloat16, device=device)) for _ in range(tensors)
        ]
        clip_grad_norm_(params, 1.0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            clip_grad_norm_(params, 0.5)
            torch.cuda.synchronize()
        return sum(event.device_type.name == "CUDA" for event in profile.events())

    assert 0 < kernels(1000) < 80  # a launch takes about a hundred tensors
    params = [with_grad(torch.ones(2**26, dtype=torch.bfloat16, device=device))]
    params += [with_grad(torch.ones(4, dtype=torch.bfloat16, device=device)) for _ in range(2000)]
    for order in ORDERS:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        clip_grad_norm_(params, 0.5, order)
        assert torch.cuda.max_memory_allocated() - before <= 16 * 2**20


def test_the_kernels_are_fused_and_memory_is_bounded(gpu_ranks):
    gpu_ranks(1, _kernels_and_memory)


def _two_devices(device):
    params = [with_grad(torch.tensor([3.0])), with_grad(torch.tensor([4.0], device=device))]
    before = snapshot(params)
    norm = clip_grad_norm_(params, 1.0, process_group=dist.group.WORLD)
    assert norm.device == device and norm == 5
    assert_clipped(before, 5, 1.0)

    half = with_grad(torch.full((2,), 2.0**15, dtype=torch.float16, device=device))
    before, scaler = snapshot([half]), torch.amp.GradScaler(init_scale=2.0**26)
    result = GradClipper(half, 1.0).step(torch.optim.SGD([half]), scaler)
    assert_scaled(before, 2.0**-26)  # a factor that float16 cannot hold
    assert result.total_norm.item() == near(true_norm([half.grad]))


def test_gradients_on_two_devices_and_a_large_loss_scale(gpu_ranks):
    gpu_ranks(1, _two_devices)


def _two_backends(device):
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    home = (device, "cpu", None)[dist.get_rank()]
    params = [with_grad(torch.ones(8, device=home))] if home else []
    assert clip_grad_norm_(params, 1.0, pp_mesh=group) == 4
    job = build("fsdp2-3-ranks", device).backward()
    assert clip_grad_norm_(job.model, 1.0, process_group=group).item() == near(job.true_norm())


def test_stages_on_different_devices_meet_in_one_backend(gpu_ranks):
    gpu_ranks(3, _two_backends)
