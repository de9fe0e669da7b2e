"""Host syncs and collectives of a step with a closure."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fsdp_clip import GradClipper, Sigmas

from ...support.accelerator import _ValueReads, expect_syncs
from ...support.harness import run_ranks
from ...support.layouts import build, mesh_of, world_size
from ...support.models import Net, batch
from ...support.simulation import pose_as_accelerator
from ...support.watch import Watch
from ..test_traffic import BYTES_A_RANK, Traffic
from .jobs import traces_of


def _normal_step(device, name):
    if device.type == "cpu":
        pose_as_accelerator()
    job = build(name, device)
    job.model.register_buffer("table", torch.ones(2**16, device=device))
    optimizer = torch.optim.SGD(job.model.parameters())
    options = {"skip_above": Sigmas(), "blame": True, **job.options}
    clipper, tokens = GradClipper(job.model, 1.0, **options), batch(0, 0).to(device)

    def closure():
        traces.append(traces_of(job.model))
        job.model(tokens).backward()

    traces = []
    for _ in range(2):
        clipper.step(optimizer, closure=closure)
    traces.clear()
    with Watch() as plain:
        optimizer.zero_grad()
        closure()
        clipper.step(optimizer, skip=False)
    with Watch() as watch, expect_syncs(device, 1):
        clipper.step(optimizer, closure=closure)
    assert watch.collectives == plain.collectives and traces[0] == traces[1]
    assert "aminmax" not in watch.computing and "equal" not in watch.computing


@pytest.mark.parametrize("name", ["fsdp2", "hsdp", "ddp", "fsdp1-full_shard", "pipeline-fsdp2"])
def test_a_normal_step_has_one_sync_the_collectives_of_skip_and_no_probes(ranks, name):
    ranks(world_size(name), _normal_step, name)


def _syncs_of_a_repeated_fault(_, depth, micro_batches):
    pose_as_accelerator()
    model, during = Net(depth), []
    model.head.register_forward_hook(lambda _, args, output: output * math.nan)

    def closure():
        before = len(reads.places)
        for index in range(micro_batches):
            model(batch(index, 0)).backward()
        during.append(len(reads.places) - before)

    with _ValueReads() as reads:
        (incident,) = GradClipper(model, 1.0, blame=True).step([], closure=closure).incidents
    assert incident.explanation.first_module == "head" and during == [0, 0]
    return len(reads.places)


def test_the_probes_syncs_do_not_grow_with_the_modules():
    """The larger run fills more than one page of readings."""
    few, many = (
        run_ranks(1, _syncs_of_a_repeated_fault, *size, backend=None) for size in ((1, 1), (30, 8))
    )
    assert few == many


def _all_are_faulty(device):
    model = fully_shard(Net(), mesh=mesh_of(device, dp=dist.get_world_size()))
    model.head.register_forward_hook(lambda _, args, output: output * math.nan)
    clipper = GradClipper(model, 1.0)
    with Traffic() as traffic:
        result = clipper.step([], closure=lambda: model(batch(0, 0)).backward())
    assert result.incidents[0].explanation.suspect_ranks == list(range(dist.get_world_size()))
    assert len(str(result.incidents[0]).splitlines()) < 22
    return traffic.total


@pytest.mark.slow
def test_a_report_grows_with_the_ranks_alone():
    few, many = (max(run_ranks(world, _all_are_faulty)) for world in (4, 8))
    assert many - few <= 4 * 2 * BYTES_A_RANK
