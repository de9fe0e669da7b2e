"""Collectives, host syncs and operators of `watch_ranks`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp_clip import GradClipper
from fsdp_clip._core import devices

from ...support.accelerator import expect_syncs
from ...support.harness import run_ranks
from ...support.layouts import build, mesh_of, world_size
from ...support.oracle import error_of
from ...support.simulation import pose_as_accelerator, simulate
from ...support.watch import Watch
from ..test_traffic import BYTES_A_PARAMETER, BYTES_A_RANK, Traffic, Wide, needs_fake_ranks


def _beside_skip(device, name):
    if device.type == "cpu":
        pose_as_accelerator()
    job = build(name, device)
    clipper = GradClipper(job.model, 1.0, watch_ranks=True, **job.options)
    plain = GradClipper(job.backward().model, 1.0, **job.options)
    for _ in range(2):  # in the first step, a pipeline's stages compare how far they reach
        with Watch() as skipping:
            plain.clip_(skip=False)
    for step in range(1, 122):
        if step in (2, 20):
            job.backward()
        if step == 100 or (step == 1 and "pipeline" in name):
            clipper.clip_()
            continue
        # Step 101 is the first that could be one too many skips in a row.
        with Watch() as watch, expect_syncs(device, step % 20 == 0 or step == 101):
            result = clipper.clip_(context={"loss": torch.ones((), device=device)})
        assert watch.collectives == skipping.collectives
    with expect_syncs(device, 1):
        result.metrics()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2", "hsdp", "ddp", "fsdp1-hybrid_shard", "pipeline-fsdp2"])
def test_the_collectives_of_skip_and_one_sync_in_20(ranks, name):
    ranks(world_size(name), _beside_skip, name)


def _one_of_many(_, world, parameters):
    """Simulated. The operators of a step and of a block's last, and the bytes of the 100th."""
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    pose_as_accelerator()
    mesh = mesh_of(torch.device("cpu"), replicate=world // 2, shard=2)
    model = fully_shard(Wide(parameters), mesh=mesh)
    clipper, operators = GradClipper(model, 1.0, watch_ranks=True), []
    for step in range(1, 100):
        if step in (19, 20) or step == 1:
            model.zero_grad()
            model(torch.ones(1)).backward()
        with Watch() as watch:
            clipper.clip_().metrics()
        if step in (19, 20):
            operators.append(watch.computing)
    with Traffic() as traffic:
        clipper.clip_()
    return operators, traffic.total


@needs_fake_ranks
def test_operators_do_not_grow_with_the_ranks_nor_bytes_with_ranks_times_parameters():
    (few,), (many,) = (run_ranks(1, _one_of_many, n, 60, backend=None) for n in (8, 4096))
    assert few[0] == many[0]
    assert many[1] - few[1] <= BYTES_A_RANK * (4096 - 8)


def _without_values(_):
    with simulate(dp=4096) as (device, mesh, _):
        model = nn.Linear(2, 1, device=device)
        clipper = GradClipper(model, 1.0, watch_ranks=True, process_group=mesh)
        for param in model.parameters():
            param.grad = torch.empty_like(param)
        clipper.clip_()
        with Watch() as watch:
            results = [clipper.clip_() for _ in range(18)]
        assert (results[-1].rank_norms.device, results[-1].rank_norms.shape) == (device, (4096,))
    return watch.syncs, watch.copies, len(watch.collectives)


@needs_fake_ranks
def test_within_a_block_nothing_leaves_a_simulated_accelerator():
    assert run_ranks(1, _without_values, backend=None) == [(0, [], 18)]


def _all_have_drifted(_, parameters):
    model = DDP(Wide(parameters))
    model(torch.ones(1)).backward()
    clipper = GradClipper(model, 1.0, watch_ranks=True)
    if dist.get_rank() == 1:
        torch._foreach_neg_([param.detach() for param in model.parameters()])
    for _ in range(99):
        clipper.clip_()
    with Traffic() as traffic:
        (incident,) = clipper.clip_().incidents
    found = incident.explanation
    assert (len(found.drifted), found.suspect_ranks) == (parameters, [1])
    assert len(str(incident)) < 400
    return traffic.total


@pytest.mark.slow
def test_a_report_of_drift_grows_with_the_parameters_plus_the_ranks():
    few, many = (max(run_ranks(world, _all_have_drifted, 400)) for world in (4, 8))
    assert few <= 2 * BYTES_A_PARAMETER * 400 and many - few <= 4 * 2 * BYTES_A_RANK


def test_a_cuda_graph_cannot_hold_it():
    """Simulated. A replay would run none of the Python that counts the steps."""
    model = nn.Linear(1, 1)
    clipper = GradClipper(model, 1e-3, watch_ranks=True)
    model(torch.ones(1)).backward()
    with mock.patch.object(devices, "is_capturing", return_value=True):
        assert "and watch_ranks" in error_of(RuntimeError, clipper.clip_)
    assert model.bias.grad == 1
