"""Non-finite values, lost ranks, and the modes that a call may find itself in."""

import gc
import math
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from fsdp_clip import GradClipper, clip_grad_norm_

from ..support.harness import die, restart_group, run_ranks
from ..support.layouts import build
from ..support.oracle import ORDERS, assert_scaled, error_of, local, near, snapshot
from ..support.watch import Watch


def _nan_on_last_rank(device):
    job = build("fsdp2-3-ranks", device).backward()
    for value in (math.nan, -math.nan, -math.inf):
        if dist.get_rank() == 2:
            local(job.model.head.weight.grad)[0, 0] = value
        for order in ORDERS:
            assert clip_grad_norm_(job.model, math.inf, order).item() == near(abs(value))
    assert clip_grad_norm_(job.backward().model, 1.0).item() == near(job.true_norm())


def test_a_nan_on_the_last_rank_reaches_all(ranks):
    ranks(3, _nan_on_last_rank)


def _lose_a_rank(device, how):
    job = build("fsdp2", device).backward()
    dist.barrier()
    if dist.get_rank() == 1:
        return die() if how == "dies" else time.sleep(1)
    before = snapshot(job.model.parameters())
    with pytest.raises(RuntimeError, match=r"(?i)timed out|connection|closed"):
        clip_grad_norm_(job.model, 0.01)
    assert_scaled(before, 1)
    return "raised"


@pytest.mark.parametrize("how", ["dies", "never calls"])
@pytest.mark.slow
def test_a_lost_rank_ends_in_the_backends_error(how):
    assert run_ranks(2, _lose_a_rank, how, timeout=4, deadline=30, may_die=[1])[0] == "raised"


def _after_reinitialising(device):
    old = None
    for index, name in enumerate(("hsdp", "fsdp2-tp", "fsdp1-hybrid_shard", "hsdp")):
        job = build(name, device).backward()
        assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
        if old is not None and name == "hsdp":
            assert "has been destroyed" in error_of(ValueError, clip_grad_norm_, old.model, 1.0)
        old = job
        restart_group(f"after-{index}")


def test_calls_work_after_the_process_group_is_made_again(ranks):
    ranks(4, _after_reinitialising)


def _group_is_freed(device):
    group = dist.new_group([0, 1])
    param = torch.nn.Linear(1, 1)
    param(torch.ones(1)).backward()
    clip_grad_norm_(param, 1.0, process_group=group)
    dist.barrier()
    dist.destroy_process_group(group)
    gone = weakref.ref(group)
    del group
    gc.collect()
    assert gone() is None


def test_no_destroyed_group_is_kept_alive():
    run_ranks(2, _group_is_freed)


def _first_under_inference_mode(device):
    job = build("fsdp2", device).backward()
    with torch.inference_mode():
        clipper = GradClipper(job.model, 100.0, track="layers")
        assert clipper.clip_().total_norm.item() == near(job.true_norm())
        assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    job.backward(1)
    with Watch() as watch:
        assert clipper.clip_().total_norm.item() == near(job.true_norm())
        for _ in range(2):
            assert clip_grad_norm_(job.model, 100.0).item() == near(job.true_norm())
    assert watch.buffers[1].data_ptr() == watch.buffers[2].data_ptr()


def test_a_first_call_under_inference_mode(ranks):
    ranks(2, _first_under_inference_mode)
