"""`get_total_norm`, and then `clip_grads_with_norm_`."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from fsdp_clip import clip_grads_with_norm_, get_total_norm

from ..support.layouts import build, mesh_of, start, world_size, wrap
from ..support.models import Net
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot
from ..support.watch import Watch


def _grads(params):
    return [param.grad for param in params if param.grad is not None]


def _untouched(device, name, evaluates):
    job = build(name, device)
    saved = list(job.model.parameters())
    job.backward()
    if evaluates:
        job.loss(1)
    before = snapshot(saved)
    # That layout's other gradients take the largest value to all ranks, so it is right.
    for order in (1, 2) if name == "experts-by-hand-fsdp2" else (1, 2, math.inf):
        for given in (job.model, job.model.parameters(), saved, torch.optim.SGD(saved)):
            with torch.inference_mode(order == 1):
                norm = get_total_norm(_grads(job.model.parameters()), order)
            if dist.get_rank() == 0:
                norm.item()
            message = error_of(ValueError, clip_grads_with_norm_, given, 0.01, norm.detach())
            assert "has not measured these gradients whole" in message
    assert_scaled(before, 1)


@pytest.mark.parametrize(
    ("name", "evaluates"),
    [
        ("fsdp1-full_shard", False),
        ("fsdp1-hybrid_shard-orig", False),
        ("experts-by-hand-fsdp2", False),
        ("experts-one-without-tokens", False),
        ("fsdp2", True),
    ],
)
def test_a_norm_that_is_not_whole_is_refused_on_every_rank(ranks, name, evaluates):
    ranks(world_size(name), _untouched, name, evaluates)


def _with_an_empty_list(device):
    net = Net().requires_grad_(False)
    net.head.bias.requires_grad_(True)  # rank 1 holds all of it
    job = start(device, net)
    job.model = wrap(job.model, device, use_orig_params=True)
    params = [param for param in job.backward().model.parameters() if param.grad is not None]
    error_of(ValueError, clip_grads_with_norm_, params, 0.01, get_total_norm(_grads(params)))

    norm, before = get_total_norm(_grads(params), 1), snapshot(params)
    dist.all_reduce(norm)  # which changes nothing on rank 1
    clip_grads_with_norm_(params, 0.01, norm)
    assert_clipped(before, job.true_norm(1), 0.01)


def test_a_rank_with_an_empty_list_does_as_the_others(ranks):
    ranks(2, _with_an_empty_list)


def _in_place(norm):
    dist.all_reduce(norm.pow_(2))
    return norm.sqrt_()


def _in_new_tensors(norm):
    squares = norm**2
    dist.all_reduce(squares)
    return squares.sqrt()


def _through_data(norm):
    _in_place(norm.data)
    return norm


def _reduced(operation):
    def correct(norm):
        dist.all_reduce(norm, operation)
        return norm

    return correct


def _corrected(device):
    job = build("fsdp1-full_shard-orig", device)
    for order, correct, communicates in (
        (2, _in_place, False),
        (2, _in_new_tensors, False),
        (2, _through_data, True),
        (1, _reduced(dist.ReduceOp.SUM), True),
        (math.inf, _reduced(dist.ReduceOp.MAX), True),
    ):
        params = list(job.backward().model.parameters())
        norm, before = correct(get_total_norm(_grads(params), order)), snapshot(params)
        with Watch() as watch:
            clip_grads_with_norm_(params, 0.01, norm)
        assert_clipped(before, job.true_norm(order), 0.01)
        assert len(watch.collectives) == communicates

    job.model.zero_grad(set_to_none=False)
    clip_grads_with_norm_(params, 0.01, get_total_norm(_grads(params)))  # 0 is right as it is


def test_a_norm_that_was_corrected_by_hand_is_taken(ranks):
    ranks(2, _corrected)


def _whole_after_all(device):
    job = build("fsdp2", device)
    saved = list(job.model.parameters())
    job.backward().loss(1)
    before = snapshot(saved)
    clip_grads_with_norm_(job.model.parameters(), 0.01, get_total_norm(_grads(saved)))
    assert_clipped(before, job.true_norm(), 0.01)

    job = build("experts-by-hand", device).backward()
    experts, expected = job.model.experts, job.twins[0].experts.weight.grad.norm().item()
    norm = get_total_norm(
        DTensor.from_local(experts.weight.grad, mesh_of(device, ep=2), [Shard(0)])
    )
    before = snapshot(experts.parameters())
    clip_grads_with_norm_(list(experts.parameters()), 0.001, norm)
    assert norm.item() == near(expected)
    assert_clipped(before, expected, 0.001)


def test_a_norm_that_was_measured_whole_is_taken(ranks):
    ranks(2, _whole_after_all)
