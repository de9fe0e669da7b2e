import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import clip_grad_norm_

from ..support.layouts import mesh_of, split_layers, start
from ..support.oracle import assert_clipped, error_of, near, snapshot
from ..support.watch import Watch


def _unsynced(device, bucket_views):
    job = start(device)
    job.model = DDP(job.model, gradient_as_bucket_view=bucket_views)
    with job.model.no_sync():
        job.loss(0).backward()
    message = error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    with job.model.no_sync():
        job.loss(1).backward()
        error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    with Watch() as watch:  # DDP's own state is now as after an evaluation
        assert error_of(RuntimeError, clip_grad_norm_, job.model, 0.1) == message
    assert len(watch.collectives) == 1
    job.loss(2).backward()
    for step in range(3):
        job.twin_backward(step)
    before = snapshot(job.model.parameters())
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)

    job.backward()
    with torch.no_grad():
        job.loss(1)
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    job.model.module.gain.grad.fill_(math.nan)
    assert clip_grad_norm_(job.model, None).isnan()
    with job.model.join():
        assert "under Join" in error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    return message


@pytest.mark.parametrize("bucket_views", [False, True])
def test_gradients_under_no_sync_never_pass_in_silence(ranks, bucket_views):
    assert_expected_inline(
        ranks(2, _unsynced, bucket_views)[0],
        """DDP has not reduced these gradients: the last backward ran under no_sync(). Clip after the backward that runs outside it.""",
    )


def _over_tensor_parallelism(device):
    mesh = mesh_of(device, dp=2, tp=2)
    job = start(device, data=mesh["dp"])
    split_layers(job.model.layers, mesh["tp"])
    job.model = DDP(job.model, device_mesh=mesh["dp"])
    params = list(job.model.parameters())  # plain tensors, though some are shards
    job.backward()
    before = snapshot(params)
    for given in (job.model, job.model.parameters(), list(job.model.parameters())):
        assert "taken before then" in error_of(ValueError, clip_grad_norm_, given, 0.1)
    assert clip_grad_norm_(params, 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


def test_shards_that_ddp_has_made_plain_still_count_as_shards(ranks):
    ranks(4, _over_tensor_parallelism)


def _finalized_by_hand(device):
    job = start(device)
    job.model = DDP(job.model)
    job.model.require_manual_backward_finalization = True
    for step in range(3):  # DDP makes its buckets anew after the first
        job.backward(step)
        assert "finalize_backward()" in error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
        job.model.finalize_backward()
        before = snapshot(job.model.parameters())
        assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
        assert_clipped(before, job.true_norm(), 0.1)


@pytest.mark.skipif(not hasattr(DDP, "finalize_backward"), reason="it came with torch 2.15")
def test_gradients_that_await_a_manual_finalization_are_refused(ranks):
    ranks(2, _finalized_by_hand)
