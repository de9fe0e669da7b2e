"""Gradients that autograd places differently from their parameters."""

import math

import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_clip import clip_grad_norm_, clip_grad_value_, validate

from ..support.layouts import mesh_of
from ..support.oracle import ORDERS, error_of, near, true_norm
from ..support.watch import Watch


def _placed(mesh, term, placement):
    param = nn.Parameter(DTensor.from_local(torch.zeros_like(term), mesh, [Replicate()]))
    param.grad = DTensor.from_local(term, mesh, [placement])
    return param


def _from_autograd(device):
    mesh = mesh_of(device, tp=2)
    x, gain, shift = torch.randn(4, 3), torch.randn(3), torch.randn(4, 3)
    twins = [tensor.double().requires_grad_() for tensor in (gain, shift)]
    (x * twins[0] + twins[1]).square().sum().backward()
    params = [nn.Parameter(distribute_tensor(t, mesh, [Replicate()])) for t in (gain, shift)]
    rows = distribute_tensor(x, mesh, [Shard(0)])
    (rows * params[0] + params[1]).square().sum().full_tensor().backward()
    placements = [param.grad.placements for param in params]
    assert placements[0] == (Partial(),)

    for order in ORDERS:
        expected = true_norm([twin.grad for twin in twins], order)
        assert clip_grad_norm_(params, math.inf, order).item() == near(expected)
    assert validate(params).ok
    for ours, theirs in (
        (clip_grad_norm_, torch.nn.utils.clip_grad_norm_),
        (clip_grad_value_, torch.nn.utils.clip_grad_value_),
    ):
        limit = 1.0 if ours is clip_grad_norm_ else 0.1
        ours(params, limit)
        theirs(twins, limit)
        for param, twin in zip(params, twins, strict=True):
            torch.testing.assert_close(param.grad.full_tensor().cpu(), twin.grad.float())
    assert [param.grad.placements for param in params] == placements


def test_partial_and_sharded_gradients_of_replicated_parameters(ranks):
    ranks(2, _from_autograd)


def _coalesced(device):
    mesh, rank = mesh_of(device, tp=2), dist.get_rank()
    terms = torch.tensor([[256.0, -3.0], [1.0, 5.0]], device=device)  # bf16 cannot hold 257
    whole = {"sum": [257, 2], "avg": [128.5, 1], "max": [256, 5], "min": [1, -3]}
    kinds = [*((op, torch.float32) for op in whole), ("sum", torch.bfloat16)] * 3
    params = [_placed(mesh, terms[rank].to(t, copy=True), Partial(op)) for op, t in kinds]
    with Watch() as watch:
        norm = clip_grad_norm_(params, math.inf)
    assert norm.item() == near(true_norm(torch.tensor(whole[op]) for op, _ in kinds))
    assert len(watch.collectives) == 5
    assert validate(params).ok
    clip_grad_value_(params, 2.5)
    for param, (op, _) in zip(params, kinds, strict=True):
        held = [None, None]
        dist.all_gather_object(held, param.grad.to_local().cpu())
        reduce = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}[op]
        assert reduce(torch.stack(held), 0).tolist() == [max(-2.5, min(2.5, x)) for x in whole[op]]

    for op in whole:
        term = torch.tensor([1.0, math.nan if rank else 2.0], device=device)
        assert clip_grad_norm_(_placed(mesh, term, Partial(op)), math.inf).isnan()
    pair = torch.tensor([3.0 if rank else 4j], device=device, dtype=torch.complex64)
    assert clip_grad_norm_(_placed(mesh, pair, Partial()), 1.0) == 5
    return error_of(ValueError, clip_grad_norm_, _placed(mesh, terms[0], Partial("product")), 1.0)


def test_one_reduction_for_each_dtype_and_operation(ranks):
    assert "Redistribute it to Replicate() or Shard() first." in ranks(2, _coalesced)[0]


def _partial_parameter(device):
    mesh = mesh_of(device, tp=2)
    term = torch.tensor([3.0, 4.0], device=device)
    param = nn.Parameter(DTensor.from_local(term * 0, mesh, [Partial()]))
    if dist.get_rank() == 0:
        param.grad = DTensor.from_local(term, mesh, [Partial()])
    with Watch() as watch:
        assert clip_grad_norm_(param, 1.0) == 5
    return watch.summary()


def test_a_rank_without_its_term_still_joins(ranks):
    assert_expected_inline(ranks(2, _partial_parameter)[1], """allreduce[0, 1]""")
