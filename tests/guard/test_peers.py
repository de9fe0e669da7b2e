"""Ranks that hold the model but that no parameter names, and replicas that are meant to differ."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper, ZClip, clip_grad_norm_, validate

from ..support.accelerator import expect_syncs
from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, shard, start, world_size
from ..support.oracle import assert_same_weights, assert_scaled, error_of, near, snapshot, with_grad
from ..support.simulation import pose_as_accelerator
from ..support.training import bits, poison
from ..support.watch import Watch


def _sequence_parallel(device):
    """The script has forgotten its sum over sp."""
    job = start(device)
    shard(job.model, mesh_of(device, sp=2, dp=2)["dp"])
    return job.backward()


def _fault_on_one_rank(job, clipper, culprit, fault):
    """Returns the collectives of that step. The next is normal, and must be the twin's first."""
    optimizer, weights = torch.optim.SGD(job.model.parameters(), 0.1), bits(job.model)
    job.backward()
    if dist.get_rank() == culprit:
        poison(job.model, fault)
    with Watch() as watch:
        clipper.step(optimizer)
    assert bits(job.model) == weights
    job.backward(1)
    clipper.step(optimizer)
    torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
    torch.optim.SGD(job.twin.parameters(), 0.1).step()
    assert_same_weights(job.model, job.twin)
    return len(watch.collectives)


def _replicas(device, name):
    for fault in (math.nan, 1e3):
        job = build(name, device)
        clipper = GradClipper(job.model, 0.3, skip_above=None if math.isnan(fault) else 50.0)
        job.backward()
        with Watch() as plain:
            clip_grad_norm_(job.model, None)
        count = _fault_on_one_rank(job, clipper, dist.get_world_size() - 1, fault)
        assert count == len(plain.collectives) + 1


@pytest.mark.parametrize("name", ["ddp", "hsdp", "fsdp1-no_shard", "fsdp1-hybrid_shard-orig"])
def test_a_fault_in_one_replica_skips_on_all_with_no_option(ranks, name):
    ranks(world_size(name), _replicas, name)


def _two_axes_of_replicas(device):
    mesh = mesh_of(device, a=2, b=2)
    model = nn.ParameterList([distribute_tensor(torch.zeros(2), mesh, [Replicate()] * 2)])
    model[0].grad = torch.ones_like(model[0])
    if dist.get_rank() == 3:
        poison(model, math.nan)
    with Watch() as watch:
        GradClipper(model, 1.0).step(torch.optim.SGD(model.parameters(), foreach=False))
    assert len(watch.collectives) == 1 and model[0].to_local().tolist() == [0, 0]


def test_replicas_along_two_axes_take_one_all_reduce(ranks):
    ranks(4, _two_axes_of_replicas)


def _without_a_sync(device):
    if device.type == "cpu":
        pose_as_accelerator()
    job = build("ddp", device).backward()
    optimizer, weights = torch.optim.AdamW(job.model.parameters(), fused=True), bits(job.model)
    if dist.get_rank():
        poison(job.model, math.nan)
    with expect_syncs(device, 0):
        GradClipper(job.model, 1.0).step(optimizer)
    assert bits(job.model) == weights


def test_replicas_agree_without_a_sync(ranks):
    ranks(2, _without_a_sync)


def _assert_refused(job, clipper, reached):
    before = snapshot(job.model.parameters())
    for call in (clipper.clip_, lambda: clipper.step([]), lambda: clipper.before_step([])):
        message = error_of(ValueError, call)
        assert f"reach only {reached} of 4 ranks" in message and "pass pp_mesh" in message
    assert_scaled(before, 1)


def _beside_an_unnamed_axis(device):
    job = _sequence_parallel(device)
    _assert_refused(job, GradClipper(job.model, 0.3), reached=2)

    mesh = mesh_of(device, sp=2, dp=2)
    job = start(device, data=mesh["dp"])
    shard(job.model, mesh["dp"])
    cured = GradClipper(job.model, 0.3, process_group=dist.group.WORLD)
    assert _fault_on_one_rank(job, cured, 3, math.nan) == 1


def test_a_decision_that_does_not_reach_all_ranks_is_refused_with_a_cure(ranks):
    ranks(4, _beside_an_unnamed_axis)


def _pipelines(device):
    job = build("pipeline-fsdp2", device).backward()
    _assert_refused(job, GradClipper(job.model, 0.3), reached=2)
    if job.options["pp_mesh"].get_local_rank():
        job.model = nn.Identity()
    _assert_refused(job, GradClipper(job.model, 0.3, **job.options), reached=2)


def test_a_forgotten_pp_mesh_and_a_stage_without_a_group_raise_on_every_rank(ranks):
    ranks(4, _pipelines, deadline=40)


def _plain_model(device):
    job = start(device).backward()
    weights = bits(job.model)
    if dist.get_rank():
        poison(job.model, math.nan)
    with Watch() as watch:
        GradClipper(job.model, 1.0).step(torch.optim.SGD(job.model.parameters(), 0.1))
    assert not watch.collectives
    return bits(job.model) == weights


def test_a_plain_model_decides_alone(ranks):
    assert ranks(2, _plain_model) == [False, True]


def _never_synced(device):
    job = build("ddp", device)
    optimizer, weights = torch.optim.SGD(job.model.parameters(), 0.1), bits(job.model)
    with job.model.no_sync():
        for step in range(2):
            job.loss(step).backward()
    assert "has not reduced" in error_of(RuntimeError, GradClipper(job.model, 1.0).step, optimizer)
    assert bits(job.model) == weights


def test_two_backwards_under_no_sync_are_not_stepped_on(ranks):
    ranks(2, _never_synced)


def _validate_beside_an_unnamed_axis(device):
    job, first = _sequence_parallel(device), dist.get_rank() // 2 * 2
    with pytest.warns(UserWarning, match="has covered only ranks .* of 4.*Pass process_group"):
        report = validate(job.model)
    assert (report.ranks, report.world_size) == ([first, first + 1], 4)
    assert str(report).endswith(f"on ranks [{first}, {first + 1}] of 4")
    report = validate(job.model, process_group=dist.group.WORLD)
    assert not report.ok and report.ranks == [0, 1, 2, 3] and "replicas differ" in str(report)


def test_validate_says_which_ranks_it_has_covered(ranks):
    ranks(4, _validate_beside_an_unnamed_axis)


def _separate_jobs(device):
    mesh = mesh_of(device, job=2, dp=2)
    job = start(device, data=mesh["dp"])
    shard(job.model, mesh["dp"])
    job.backward()
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        if mesh["job"].get_local_rank():  # the other job makes no call at all
            clipper = GradClipper(job.model, 1.0, process_group=mesh["dp"])
            assert clipper.clip_().total_norm == near(job.true_norm())
            assert clipper.clip_(skip=dist.get_rank() == 3).skipped
            assert validate(job.model, process_group=mesh["dp"]).ok
    assert not given


def test_separate_jobs_in_one_world_pass_their_own_groups(ranks):
    ranks(4, _separate_jobs)


def _after_a_join(device):
    job = build("ddp", device)
    clipper = GradClipper(job.model, 1.0)
    with job.model.join():
        for step in range(1 + dist.get_rank()):
            job.loss(step).backward()
            clipper.clip_()
    job.backward()
    with pytest.warns(UserWarning, match=r"decides alone.*model.join\(enable=False\)"):
        clipper.clip_()
    job.model.join(enable=False)
    job.backward()
    if dist.get_rank():
        poison(job.model, math.nan)
    assert clipper.clip_().skipped


def test_after_a_join_it_warns_and_its_cure_makes_replicas_agree_again():
    run_ranks(2, _after_a_join, deadline=40)


def _local_sgd(device, limit, options):
    """Each replica keeps its own gradients. Returns the weight, and what the clipper says."""
    model = DDP(nn.Linear(1, 1, bias=False, device=device))

    def keep(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    keep.__annotations__ = {"bucket": dist.GradBucket}
    model.register_comm_hook(None, keep)
    nn.init.zeros_(model.module.weight)
    clipper = GradClipper(model, limit, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.tensor([(3.0, 20.0)[dist.get_rank()]], device=device)).backward()
    norm = clipper.step(optimizer).total_norm.item()
    state = {key: value.tolist() for key, value in clipper.state_dict().items()}
    return model.module.weight.item(), (norm, state, clipper.explain().largest[0][1])


@pytest.mark.parametrize("clip_by", [None, "parameters"])
@pytest.mark.parametrize("limit", [1.0, 5.0, ZClip(5.0)])
def test_under_local_sgd_each_replica_is_clipped_by_its_own_norm(ranks, limit, clip_by):
    if clip_by and isinstance(limit, ZClip):
        limit = ZClip(5.0, warmup_steps=3)
    options = {"clip_by": clip_by}
    weights, said = zip(*ranks(2, _local_sgd, limit, options), strict=True)
    threshold = limit if isinstance(limit, float) else 5.0
    assert list(weights) == near([-0.1 * min(3.0, threshold), -0.1 * threshold])
    assert said[0][:2] == said[1][:2] and [said[0][0], said[0][2]] == near([20, 20])


def _outsider_on_one_rank(device, name, call):
    job, extra = build(name, device), with_grad(torch.ones(1, device=device))
    held = [*job.model.parameters(), *([extra] if dist.get_rank() == 0 else [])]
    optimizer, seen = torch.optim.SGD(held, 0.1, foreach=False), []
    clipper = GradClipper(job.model, 1.0, on_skip=seen.append, **job.options)
    warnings.filterwarnings("ignore", "The optimizers hold 1 trainable")
    for value in (math.nan, 1.0):
        weights = bits(job.backward().model)
        extra.grad = torch.full_like(extra, value)
        result = getattr(clipper, call)(optimizer)
        assert result.skipped == math.isnan(value) and result.total_norm == near(job.true_norm())
        if call == "before_step":
            optimizer.step()
        assert (bits(job.model) == weights) == math.isnan(value)
    assert seen[0].explanation.nonfinite == ["parameters[0] outside the clipper"]


@pytest.mark.parametrize("call", ["step", "before_step"])
@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "ddp"])
def test_a_parameter_that_only_one_ranks_optimizer_holds(ranks, name, call):
    ranks(2, _outsider_on_one_rank, name, call, deadline=40)
