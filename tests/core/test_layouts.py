"""Every layout, from a real backward, against its unsharded float64 twin."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.nn.parallel import DistributedDataParallel as DDP

import fsdp_clip

from ..guard.test_groups import check_fixed_limits
from ..support.harness import run_ranks
from ..support.layouts import WORLD_SIZE, build, mesh_of, shard, split_layers, world_size
from ..support.models import Job, Net, batch, twin_of
from ..support.oracle import ORDERS, assert_clipped, assert_scaled, near, snapshot
from ..support.watch import Watch

# What rank 0 sends for one clip, without `process_group`.
COLLECTIVES = {
    "ddp": "none",
    "fsdp2": "allreduce[0, 1]",
    "fsdp2-3-ranks": "allreduce[0, 1, 2]",
    "fsdp2-tied-frozen-checkpointed": "allreduce[0, 1]",
    "fsdp2-ignored": "allreduce[0, 1]",
    "fsdp2-offload": "allreduce[0, 1]",
    "hsdp": "allreduce[0, 1]",
    "tp": "allreduce[0, 1]",
    "fsdp2-tp": "allreduce[0, 1, 2, 3]",
    "fsdp2-tp-some-layers": "allreduce[0, 1, 2, 3]",
    "hsdp-tp": "allreduce[0, 1, 2, 3, 4, 5, 6, 7]",
    "fsdp1-full_shard": "allreduce[0, 1]",
    "fsdp1-full_shard-orig": "allreduce[0, 1]",
    "fsdp1-shard_grad_op": "allreduce[0, 1]",
    "fsdp1-shard_grad_op-orig": "allreduce[0, 1]",
    "fsdp1-no_shard": "none",
    "fsdp1-no_shard-orig": "none",
    "fsdp1-hybrid_shard": "allreduce[0, 1]",
    "fsdp1-hybrid_shard-orig": "allreduce[0, 1]",
    "fsdp1-hybrid_shard_zero2": "allreduce[0, 1]",
    "fsdp1-hybrid_shard_zero2-orig": "allreduce[0, 1]",
    "fsdp1-ignored": "allreduce[0, 1, 2]",
    "fsdp1-ignored-tied-frozen-orig": "allreduce[0, 1, 2]",
    "fsdp1-offload": "allreduce[0, 1]",
    "fsdp1-offload-orig": "allreduce[0, 1]",
    "fsdp1-tp": "allreduce[0, 1, 2, 3]",
    "fsdp1-different-groups": "allreduce[0, 1, 2, 3]",
    "experts-own-mesh": "allreduce[0, 1, 2, 3]",
    "experts-by-hand-fsdp2": "allreduce[0, 1, 2, 3]",
    "experts-by-hand-fsdp1": "allreduce[0, 1, 2, 3]",
    "experts-by-hand": "allreduce[0, 1]",
    "experts-one-without-tokens": "allreduce[0, 1]",
    "experts-dtensor-beside-fsdp1": "allreduce[0, 1]",
    "experts-dtensor-without-tokens": "allreduce[0, 1]",
    "pipeline": "allreduce[0, 1]",
    "pipeline-empty-stage": "allreduce[0, 1, 2]",
    "pipeline-tied": "allreduce[0, 1, 2]",
    "pipeline-fsdp2": "allreduce[0, 1], allreduce[0, 2]",
    "pipeline-fsdp2-tied": "allreduce[0, 1], allreduce[0, 2]",
    "pipeline-fsdp2-tp": "allreduce[0, 2], allreduce[0, 1], allreduce[0, 4]",
}
# Those whose norm needs no word from some ranks. A decision does.
WITH_REPLICAS = {name for name in WORLD_SIZE if re.search("ddp|hsdp$|no_shard|hybrid_shard", name)}


def _check_layout(device, name):
    job = build(name, device).backward()
    before = snapshot(job.model.parameters())
    with Watch() as cold:
        norm = fsdp_clip.clip_grad_norm_(job.model, math.inf, **job.options)
    assert (type(norm), norm.shape, norm.dtype) == (torch.Tensor, (), torch.float32)
    assert norm.device.type == ("cpu" if "offload" in name else device.type)

    whole = job.options | {"process_group": dist.group.WORLD}
    for order in ORDERS:
        for options, count in ((job.options, len(cold.collectives)), (whole, 1)):
            with Watch() as watch:
                measured = fsdp_clip.clip_grad_norm_(job.model, math.inf, order, **options)
            assert measured.item() == near(job.true_norm(order))
            assert len(watch.collectives) == count
    report = fsdp_clip.validate(job.model, **job.options)
    assert report.ok, report
    assert report.reference_norm == near(job.true_norm())
    assert_scaled(before, 1)

    _check_tracking(job, len(cold.collectives), name in WITH_REPLICAS)
    with Watch() as warm:
        clipped = fsdp_clip.clip_grad_norm_(job.model, 0.1, **job.options)
    assert clipped == norm and job.true_norm() > 0.2
    assert_clipped(before, job.true_norm(), 0.1)
    assert warm.collectives == cold.collectives
    assert warm.dtensor_calls == 0
    assert warm.syncs == ("offload" in name and device.type != "cpu")
    torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.1)
    check_fixed_limits(job)
    return cold.summary(), norm.item(), report


def _check_tracking(job, collectives, has_replicas):
    """Equal names on different stages are one entry, and tied weights go by their first name."""
    expected = {}
    for name, param in job.twin.named_parameters():
        square = 0.0 if param.grad is None else param.grad.square().sum().item()
        label = name.partition(".")[2]
        expected[label] = expected.get(label, 0.0) + square
    clipper = fsdp_clip.GradClipper(job.model, math.inf, track="parameters", **job.options)
    clipper.clip_()  # in which the stages of a pipeline compare how far they reach
    with Watch() as watch:
        result = clipper.clip_()
    assert len(watch.collectives) == collectives + has_replicas
    norms = {label: norm.item() for label, norm in result.norms.items()}
    assert norms == near({label: math.sqrt(square) for label, square in expected.items()})
    assert clipper.explain(top=1).largest[0][0] == max(expected, key=expected.get)


@pytest.mark.parametrize("name", WORLD_SIZE)
def test_layout_matches_its_twin(ranks, name):
    summaries, norms, reports = zip(*ranks(world_size(name), _check_layout, name), strict=True)
    assert_expected_inline(summaries[0], COLLECTIVES[name])
    assert len(set(norms)) == 1
    assert all(report == reports[0] for report in reports)


def _train_beside_ddp(device, name):
    job = build(name, device)
    peer = DDP(Net().to(device))
    optimizers = [torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (job.model, peer)]
    clipped = 0
    for step in range(10):
        losses = job.loss(step), peer(batch(step, job.data_rank).to(device))
        for loss in losses:
            loss.backward()
        ours = fsdp_clip.clip_grad_norm_(job.model, 0.6).item()
        theirs = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.6).item()
        assert ours == near(theirs, 1e-4)
        assert losses[0].item() == near(losses[1].item(), 1e-4)
        clipped += theirs > 0.6
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert 0 < clipped < 10


@pytest.mark.parametrize(
    "name", ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1-full_shard", "fsdp1-shard_grad_op-orig"]
)
def test_ten_steps_match_ddp_with_torchs_clip(ranks, name):
    ranks(world_size(name), _train_beside_ddp, name)


def _one_of_two_jobs(device):
    mesh = mesh_of(device, job=2, dp=2, tp=2)
    own, _ = dist.new_subgroups(4)
    if mesh["job"].get_local_rank() == 1:
        return None
    net = Net()
    job = Job(net, [twin_of(net)], device, mesh["dp"].get_local_rank(), 2)
    split_layers(net.to(device).layers, mesh["tp"])
    shard(net, mesh["dp"])
    job.backward()
    with Watch() as watch:
        for options in ({}, {"process_group": own}):
            norm = fsdp_clip.clip_grad_norm_(net, math.inf, **options)
            assert norm.item() == near(job.true_norm())
    assert fsdp_clip.validate(net).ok and fsdp_clip.validate(net, process_group=own).ok
    clipper = fsdp_clip.GradClipper(net, 1.0, track="layers", process_group=own)
    assert clipper.clip_().total_norm == norm
    return watch.summary()


def test_a_job_never_waits_for_another_job(ranks):
    assert_expected_inline(
        ranks(8, _one_of_two_jobs)[0], """allreduce[0, 2], allreduce[0, 1], allreduce[0, 1, 2, 3]"""
    )


def _flattened_later(device):
    job = build("pipeline-fsdp2-tp", device).backward()
    fsdp_clip.clip_grad_norm_(job.model, math.inf, **job.options)
    mesh = job.model.layers[0].up.weight.device_mesh
    root = fsdp_clip._core.internals.related_meshes(mesh)[0]
    root["dp", "tp"]._flatten("stage")
    with Watch() as watch:
        norm = fsdp_clip.clip_grad_norm_(job.model, math.inf, **job.options)
    assert norm.item() == near(job.true_norm())
    return watch.summary()


def test_a_flattened_mesh_is_used_as_soon_as_it_exists():
    assert_expected_inline(
        run_ranks(8, _flattened_later)[0], """allreduce[0, 1, 2, 3], allreduce[0, 4]"""
    )
