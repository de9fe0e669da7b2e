"""GradClipper.step under a loss scaler."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import SGD, AdamW

from fsdp_clip import GradClipper

from ..support.layouts import build
from ..support.oracle import near, with_grad
from ..support.training import bits, poison
from ..support.watch import Watch


def _scaled_steps(device, name):
    for kind, fused, by_caller in itertools.product(
        (GradScaler, ShardedGradScaler), (False, True), (0, 1, 2)
    ):
        job = build(name, device)
        params = list(job.model.parameters())
        optimizers = [AdamW(part, 0.01, eps=1e-3, fused=fused) for part in (params[:1], params[1:])]
        twin_optimizer = AdamW(job.twin.parameters(), 0.01, eps=1e-3)
        scaler = kind(device.type, init_scale=1024.0, growth_interval=3)
        clipper, scales = GradClipper(job.model, 0.3, skip_above=50.0), []
        for step, fault in enumerate([None, math.inf, 1e9, None, None]):
            job.model.zero_grad()
            scaler.scale(job.loss(step)).backward()
            if fault and dist.get_rank() == 1:
                poison(job.model, fault)
            for optimizer in optimizers[:by_caller]:
                scaler.unscale_(optimizer)
            before = bits(job.model, *optimizers)
            result = clipper.step(optimizers, scaler)
            assert (bits(job.model, *optimizers) == before) == bool(fault) == result.skipped
            scales.append(scaler.get_scale())
            if not fault:
                twin_optimizer.zero_grad()
                job.twin_backward(step)
                assert result.total_norm.item() == near(job.true_norm(), 1e-4)
                torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
                twin_optimizer.step()
        assert scales == [1024, 512, 512, 512, 1024]


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "fsdp1-full_shard-orig"])
def test_the_norm_is_unscaled_and_all_ranks_keep_one_scale(ranks, name):
    ranks(2, _scaled_steps, name)


def _stage_without_a_loss(device):
    param = with_grad(torch.tensor([math.inf if dist.get_rank() else 8.0], device=device))
    scaler = GradScaler(device.type, init_scale=8.0)  # whose scale() is never called
    clipper = GradClipper(param, 1.0, pp_mesh=dist.group.WORLD)
    with Watch() as watch:
        assert clipper.step(SGD([param]), scaler).skipped
    assert len(watch.collectives) == 1
    return scaler.get_scale()


def test_a_stage_that_scales_no_loss_follows_the_others(ranks):
    assert ranks(2, _stage_without_a_loss) == [4, 4]


def test_a_disabled_scaler_changes_nothing():
    param = with_grad(torch.tensor([3.0, 4.0]))
    GradClipper(param, 10.0).step(SGD([param], 1.0), GradScaler("cpu", enabled=False))
    assert param.tolist() == [-3, -4]


def test_the_scaler_is_usable_after_too_many_skips():
    param, scaler = with_grad(torch.tensor([math.inf])), GradScaler("cpu", init_scale=8.0)
    clipper, optimizer = GradClipper(param, 10.0, max_consecutive_skips=0), SGD([param])
    with pytest.raises(RuntimeError, match="in a row"):
        clipper.step(optimizer, scaler)
    param.grad.fill_(12.0)
    assert clipper.step(optimizer, scaler).total_norm == 3
