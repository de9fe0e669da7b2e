"""Simulated: a later torch has dropped a private name. The norm is right, or the error is clear."""

import math

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdp_clip import GradClipper, clip_grad_norm_

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, shard, start
from ..support.oracle import assert_scaled, error_of, near, snapshot, with_grad


def _groups_of(model):
    states = [unit._get_fsdp_state() for unit in (model, *model.layers)]
    return [state._fsdp_param_group for state in states]


def _without_the_accumulated_gradient(device):
    job = start(device)
    policy = MixedPrecisionPolicy(param_dtype=torch.float64, reduce_dtype=torch.float32)
    shard(job.model, mesh_of(device, dp=2), mp_policy=policy)
    job.backward()
    params = [param for group in _groups_of(job.model) for param in group.fsdp_params]
    for param in params:
        del param.unsharded_accumulated_grad
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
    # There, a gradient that awaits its reduction lies on the unsharded parameter.
    params[0].unsharded_param.grad = torch.ones_like(params[0].unsharded_param)
    assert "has not reduced" in error_of(RuntimeError, clip_grad_norm_, job.model, 1.0)


def test_mixed_precision_without_unsharded_accumulated_grad():
    run_ranks(2, _without_the_accumulated_gradient)


NEEDED = {
    "fsdp2": lambda model: [
        *((_groups_of(model)[0], name) for name in ("_partial_reduce_output", "_sharded_state")),
        (_groups_of(model)[0], "_post_reduce_event"),
        (type(_groups_of(model)[0].fsdp_params[0]), "unsharded_param"),
    ],
    "fsdp1-hybrid_shard": lambda model: [
        *((model._flat_param, name) for name in ("_params", "_post_backward_called")),
        *((model._flat_param, name) for name in ("_param_infos", "_shard_param_infos")),
        (model, "_inter_node_pg"),
    ],
    "ddp": lambda model: [(model, "_join_config")],
}


def _without_each(device, layout):
    job = build(layout, device).backward()
    before = snapshot(job.model.parameters())
    for owner, name in NEEDED[layout](job.model):
        value = vars(owner)[name]
        delattr(owner, name)
        root = torch.nn.ModuleList([job.model])  # a new one, on which no plan is kept
        message = error_of(RuntimeError, GradClipper(root, 1e-3, on_skip=id).clip_)
        assert name in message and "Upgrade fsdp_clip" in message
        setattr(owner, name, value)
    assert_scaled(before, 1)


@pytest.mark.parametrize("layout", NEEDED)
def test_a_name_that_is_needed_gives_a_clear_error(layout):
    run_ranks(4, _without_each, layout)


def test_the_callers_own_attribute_error_passes_through():
    param = with_grad(torch.ones(1))
    optimizer = torch.optim.SGD([param])
    optimizer.register_step_pre_hook(lambda *_: param.no_such_name)
    step = GradClipper(param, 1.0).step
    assert "no_such_name" in error_of(AttributeError, step, optimizer, torch.amp.GradScaler("cpu"))
