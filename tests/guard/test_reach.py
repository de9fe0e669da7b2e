"""Ranks that hold the model but that no parameter names, and replicas that are meant to differ."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper, ZClip, validate

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, shard, start
from ..support.oracle import near, with_grad
from ..support.training import bits, poison


def _sequence_parallel(device):
    """The script has forgotten its sum over sp."""
    job = start(device)
    shard(job.model, mesh_of(device, sp=2, dp=2)["dp"])
    return job.backward()


def _skip_beside_an_unnamed_axis(device, option, log):
    job, asks = _sequence_parallel(device), dist.get_rank() == 0
    optimizer = torch.optim.SGD(job.model.parameters(), 0.1)
    options, call = ({}, {"skip": asks}) if option == "skip" else ({"incident_log": log}, {})
    clipper = GradClipper(job.model, 1.0, **options)
    with pytest.warns(UserWarning, match="reaches only 2 of 4 ranks.*Pass process_group") as given:
        for _ in range(2):
            clipper.clip_(**call)
    assert len(given) == 1

    weights = bits(job.model)
    if asks and option != "skip":
        poison(job.model, math.nan)
    cured = GradClipper(job.model, 1.0, process_group=dist.group.WORLD, **options)
    with warnings.catch_warnings(record=True) as given:
        assert cured.step(optimizer, **call).skipped and bits(job.model) == weights
    assert not given


@pytest.mark.parametrize("option", ["skip", "incident_log"])
def test_a_decision_that_does_not_reach_all_ranks_warns_once_with_a_cure(ranks, option, tmp_path):
    ranks(4, _skip_beside_an_unnamed_axis, option, tmp_path / "log")
    assert option == "skip" or len((tmp_path / "log").read_text().splitlines()) == 1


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
            assert GradClipper(job.model, 1.0).clip_().total_norm == near(job.true_norm())
            clipper = GradClipper(job.model, 1.0, process_group=mesh["dp"])
            assert clipper.clip_(skip=dist.get_rank() == 3).skipped
            assert validate(job.model, process_group=mesh["dp"]).ok
    assert not given


def test_separate_jobs_in_one_world_keep_working(ranks):
    ranks(4, _separate_jobs)


def _after_a_join(device):
    job = build("ddp", device)
    clipper = GradClipper(job.model, 1.0, on_skip=id)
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
def test_under_local_sgd_a_log_changes_no_sound_step(ranks, limit, clip_by, tmp_path):
    if clip_by and isinstance(limit, ZClip):
        limit = ZClip(5.0, warmup_steps=3)
    options = {"incident_log": tmp_path / "log", "clip_by": clip_by}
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
