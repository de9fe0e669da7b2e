"""A closure that raises, or that cannot run the same step twice."""

import copy
import json
import math
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD

from fsdp_clip import GradClipper

from ...integrations.training import warnings_logged
from ...support.layouts import build
from ...support.oracle import assert_same_weights, error_of
from ...support.training import bits, poison
from ...support.watch import Watch
from .jobs import Failure, buffer_bits


def _with_a_late_peer(device):
    """Rank 0 is through the next backward before its peer lets the old all-reduce finish."""
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).to(device)
    twin, model = copy.deepcopy(net), DDP(net, bucket_cap_mb=0.01)
    clipper, optimizer = GradClipper(model, 1e3), SGD(model.parameters(), 0.1)
    data, fails = torch.randn(4, 2, 64, device=device), []

    def fail(_):
        if fails:
            raise fails.pop()

    def closure():
        loss = model(data[step, dist.get_rank()]).square().sum()
        if fails and dist.get_rank():
            time.sleep(0.5)
        loss.backward()

    net[0].weight.register_hook(fail)
    for step in range(4):
        if step == 2:
            fails.append(Failure())
            error_of(Failure, clipper.step, optimizer, closure=closure)
            continue
        clipper.step(optimizer, closure=closure)
        twin.zero_grad()
        (twin(data[step]).square().sum() / 2).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1e3)
        SGD(twin.parameters(), 0.1).step()
    assert_same_weights(net, twin, 1e-3)


def test_the_all_reduces_of_a_backward_that_raised_do_not_reach_the_next_step(ranks):
    ranks(2, _with_a_late_peer)


def _used_up(device, name, log):
    job = build(name, device)
    clipper, weights = GradClipper(job.model, 1.0, incident_log=log), bits(job.model)
    steps = iter([0])

    def closure():
        for step in steps:
            job.loss(step).backward()
            if dist.get_rank():
                poison(job.model, math.nan)

    optimizer = torch.optim.AdamW(job.model.parameters())
    assert "now used up" in error_of(RuntimeError, clipper.step, optimizer, closure=closure)
    assert bits(job.model) == weights and clipper.state_dict()["accepted_steps"] == 0


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp1-full_shard-orig"])
def test_a_second_run_without_a_backward_is_refused_on_every_rank(ranks, name, tmp_path):
    ranks(2, _used_up, name, tmp_path / "log")
    line = json.loads((tmp_path / "log").read_text())
    assert (line["reason"], line["skipped"], line["replay"]) == ("nonfinite", True, None)


def test_the_first_runs_incident_outlives_an_error_in_the_second(tmp_path):
    model, factors = nn.Linear(1, 1), [math.nan]
    clipper, weights = GradClipper(model, 1.0, incident_log=tmp_path / "log"), bits(model)

    def closure():
        (model(torch.ones(1)) * factors.pop()).backward()

    with warnings_logged() as reports:
        error_of(IndexError, clipper.step, SGD(model.parameters()), closure=closure)
    assert json.loads((tmp_path / "log").read_text())["nonfinite"] == ["bias", "weight"]
    assert "Step 1 was skipped (nonfinite)" in reports[0] and bits(model) == weights


def _fails_alone(device):
    job, calls = build("ddp", device), []

    def closure():
        calls.append(1)
        if len(calls) == 2:
            watch.collectives.clear()
            raise Failure
        (job.loss() * math.nan).backward()

    clipper = GradClipper(job.model, 1.0, on_skip=lambda _: dist.barrier())
    with Watch() as watch:
        error_of(Failure, clipper.step, [], closure=closure)
    assert watch.collectives == []


def test_a_rank_whose_closure_raises_waits_for_no_other(ranks):
    ranks(2, _fails_alone)


def test_a_closure_that_raises_on_a_nan_loss_leaves_the_buffers_as_they_were():
    model = nn.BatchNorm1d(2)
    before = buffer_bits(model)

    def closure():
        if model(torch.full((3, 2), math.nan)).isnan().any():
            raise Failure

    error_of(Failure, GradClipper(model, 1.0).step, [], closure=closure)
    assert buffer_bits(model) == before


def test_after_such_an_error_a_clipper_of_a_list_mends_the_statistics_in_its_next_step():
    model = nn.BatchNorm1d(2)
    clipper = GradClipper(list(model.parameters()), 1.0)

    def closure():
        model(torch.full((3, 2), math.nan))
        raise Failure

    error_of(Failure, clipper.step, [], closure=closure)
    clipper.step([], closure=lambda: model(torch.randn(3, 2)).sum().backward())
    assert (model.running_mean.tolist(), model.running_var.tolist()) == ([0, 0], [1, 1])


class Quantiser(nn.Module):
    def __init__(self, size, in_place):
        super().__init__()
        self.weight, self.in_place = nn.Parameter(torch.ones(1)), in_place
        self.codebook = nn.Parameter(torch.ones(size), requires_grad=False)

    def forward(self, x):
        if self.in_place:
            self.codebook.data.lerp_(x, 0.5)
        else:
            self.codebook.data = self.codebook.lerp(x, 0.5)
        return (self.weight * self.codebook.mean() * x).sum()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_frozen_parameter_that_the_forward_updates_is_restored(size, in_place):
    model, twin = Quantiser(size, in_place), Quantiser(size, in_place)
    clipper, optimizer = GradClipper(model, None), SGD([model.weight], 0.1)
    values = [math.nan, 2.0, 3.0, math.nan, 4.0]
    for value in values[:]:
        if not math.isnan(value):
            clipper.step(optimizer, closure=lambda: model(torch.tensor(values.pop(0))).backward())
            twin.zero_grad()
            twin(torch.tensor(value)).backward()
            SGD([twin.weight], 0.1).step()
            assert_same_weights(model, twin)


def test_a_frozen_backbone_is_not_copied():
    model = Quantiser(3, in_place=True)
    model.backbone = nn.Parameter(torch.empty(2**24 + 1), requires_grad=False)
    with Watch(keep=True) as watch:
        GradClipper(model, 1.0).step([], closure=lambda: model(torch.ones(())).backward())
    assert not any(args[0] is model.backbone for name, args, _ in watch.calls if name == "clone")
    assert "_foreach_copy_" in watch.computing
