"""Which group carries the all-reduce, when there is a choice or it is an unusual one."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

import fsdp_clip
from fsdp_clip import GradClipper, clip_grad_norm_, mark_sharded

from ..support.harness import run_ranks
from ..support.layouts import build
from ..support.oracle import near, with_grad


def _groups_used(call):
    used, original = [], dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: (
        used.append(kwargs["group"]) or original(*args, **kwargs)
    )
    call()
    dist.all_reduce = original
    return used


def _twin_groups(_):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    models = [nn.ParameterList([with_grad(torch.full((2,), value))]) for value in (1.0, 10.0)]
    for model, group in zip(models, groups, strict=True):
        mark_sharded(model, group)
    for model, group in zip(models, groups, strict=True):
        assert _groups_used(lambda model=model: clip_grad_norm_(model, math.inf)) == [group]
        assert _groups_used(lambda model=model: clip_grad_norm_(model[0], math.inf)) == [group]

    def measure(model):
        return {clip_grad_norm_(model, math.inf).item() for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(measure, models)) == [{2}, {20}]


def test_marks_for_two_groups_of_the_same_ranks_keep_their_own():
    run_ranks(2, _twin_groups)


def _unused_group(device):
    unused = dist.new_group([0, 1])
    job = build("fsdp2", device).backward()
    expert = nn.ParameterList([with_grad(torch.zeros(2))])
    mark_sharded(expert, unused)
    used = _groups_used(lambda: clip_grad_norm_([expert, job.model], math.inf))
    assert used == [job.model.gain.device_mesh.get_group()]


def test_a_group_that_training_uses_is_preferred():
    run_ranks(2, _unused_group)


def _outside_the_registry(_):
    rank = dist.get_rank()
    store = dist.FileStore(os.path.join(os.environ["RENDEZVOUS_FOLDER"], "foreign"), 2)
    group = dist.ProcessGroup(store, rank, 2)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, 2))
    group._set_default_backend(gloo)
    model = nn.ParameterList([with_grad(torch.full((2,), 1.0 + rank))])
    assert clip_grad_norm_(model, math.inf, 1, pp_mesh=group) == 6
    assert clip_grad_norm_(model, math.inf, 1, process_group=group) == 3  # as replicas
    mark_sharded(model, group)
    assert clip_grad_norm_(model, math.inf, 1) == 6
    clipper = GradClipper(model, 1.0, 1, track="parameters", process_group=group)
    assert clipper.clip_().norms["0"] == 6
    assert fsdp_clip.validate(model).ok
    # torch 2.6 holds the GIL while it joins the group's threads, which need it to drop a tensor.
    time.sleep(0.1)


def test_a_live_group_outside_torchs_registry():
    run_ranks(2, _outside_the_registry)


def _frozen_stages(device):
    rank, stages = dist.get_rank(), dist.group.WORLD
    params = [nn.Parameter(torch.empty(2, device="meta"), requires_grad=False)]
    params += [with_grad(torch.tensor([3.0, 4.0]))] if rank == 0 else []
    assert clip_grad_norm_(params, math.inf, pp_mesh=stages) == 5
    optimizers = [torch.optim.SGD(params[1:], 1.0)] if rank == 0 else []
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=1)
    result = GradClipper(params, 2.5, pp_mesh=stages).step(optimizers, scaler)
    assert (result.total_norm.item(), scaler.get_scale()) == (5, 2)
    assert rank or params[1].tolist() == near([-1.5, -2.0])


def test_a_stage_with_a_meta_parameter_and_no_optimizer_still_joins():
    run_ranks(2, _frozen_stages)


def test_ascend_reduces_in_float32():
    class Npu:
        type = "npu"

    assert fsdp_clip._core.devices.widest(Npu()) == torch.float32
