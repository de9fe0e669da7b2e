"""Changes that leave as little trace as can be. test_kept_plan.py makes the usual ones at random."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor, Replicate, Shard

import fsdp_clip
from fsdp_clip import GradClipper, clip_grad_norm_

from ..support.harness import run_ranks
from ..support.layouts import mesh_of, wrap
from ..support.oracle import error_of, near, with_grad


def count(given):
    """How many elements the unsharded model has, by the 1-norm of gradients of all ones."""
    return clip_grad_norm_(given, math.inf, 1).item()


def ones(size):
    return with_grad(torch.ones(size))


def layer(size):
    made = nn.Linear(1, 1, bias=False)
    made.weight = ones(size)
    return made


CHANGES = {
    "a leaf's table": lambda net: setattr(net[0], "_parameters", {"weight": ones(9), "bias": None}),
    "a leaf's attributes": lambda net: setattr(net[0], "__dict__", layer(9).__dict__),
    "an empty leaf's table": lambda net: setattr(net[1], "_parameters", {"gain": ones(7)}),
    "an empty leaf's children": lambda net: setattr(net[1], "_modules", {"child": layer(7)}),
    "a bias switched on": lambda net: setattr(net[0], "bias", ones(7)),
    "a weight switched off": lambda net: net[0]._parameters.update(weight=None, bias=ones(9)),
    "a weight renamed": lambda net: net[0]._parameters.update(
        gain=net[0]._parameters.pop("weight"), bias=ones(7)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_within_one_module(change):
    net = nn.Sequential(layer(2), nn.Tanh())
    clipper = GradClipper(net, math.inf, 1)
    assert count(net) == clipper.clip_().total_norm == 2
    CHANGES[change](net)
    assert count(net) == clipper.clip_().total_norm == 9


def test_a_shallow_copy_goes_its_own_way():
    net = nn.Sequential(layer(2))
    assert count(net) == 2
    twin = copy.copy(net)
    twin._modules = {"0": layer(5)}
    assert (count(twin), count(net)) == (5, 2)


def test_tying_and_untying():
    net = nn.Sequential(layer(1), layer(2), layer(4))
    first, second, third = (each.weight for each in net)
    for last, expected in ((third, 7), (first, 3), (second, 3), (third, 7)):
        net[2].weight = last
        assert count(net) == count([each.weight for each in net]) == expected


def _assigned_in_place(device):
    mesh = mesh_of(device, dp=2)
    param = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Replicate()]))
    param.grad = DTensor.from_local(torch.ones(2), mesh, [Replicate()])
    model = nn.ParameterList([param])
    clipper = GradClipper(model, math.inf, 1)

    def counts():
        return {count(model), count([param]), clipper.clip_().total_norm.item()}

    assert counts() == {2}
    param.grad._spec.placements = (Shard(0),)
    assert counts() == {4}
    param.grad._spec = param._spec  # as under fully_shard
    assert counts() == {2}
    param._spec.placements = (Shard(0),)
    assert counts() == {4}
    param._spec.mesh = mesh_of(device, dp=2, tp=1)["tp"]
    assert counts() == {2}


def test_a_spec_that_is_assigned_in_place():
    run_ranks(2, _assigned_in_place)


def _marks_that_move(device):
    net = nn.Sequential(nn.Module(), nn.Module())
    fsdp_clip.mark_sharded(net[1], dist.group.WORLD)
    net[0].weight = ones(3)
    assert count(net) == 3
    net[1].weight = net[0]._parameters.pop("weight")
    assert count(net) == 6

    marked = ones(3)
    fsdp_clip.mark_sharded(marked, dist.group.WORLD)
    data = pickle.dumps(marked)
    for _ in range(4):  # their ids may well come back
        assert count(ones(3)) == 3
        loaded = pickle.loads(data)
        loaded.grad = torch.ones(3)
        assert count(loaded) == 6
        del loaded


def test_a_parameter_that_gains_a_mark_without_a_call_to_mark_it():
    run_ranks(2, _marks_that_move)


def _wrapped_later(device):
    net = nn.Sequential(nn.Linear(2, 2))
    net(torch.ones(2)).sum().backward()
    assert count(net) == 6
    replicate(net[0]).set_requires_gradient_sync(False)
    net(torch.ones(2)).sum().backward()
    assert "has not reduced" in error_of(RuntimeError, count, net)

    inner = nn.Linear(2, 2)
    inner(torch.ones(2)).sum().backward()
    assert count(inner) == count(list(inner.parameters())) == 6
    inner.zero_grad()
    outer = wrap(nn.Sequential(inner), device, use_orig_params=True)  # it keeps the parameters
    outer(torch.ones(2)).sum().backward()
    assert count(inner) == count(list(inner.parameters())) == near(6)


def test_a_wrapper_that_leaves_the_tables_as_they_were():
    run_ranks(2, _wrapped_later)
