"""Gradients that lie elsewhere than in `.grad`. Megatron's parameters are simulated."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import (
    GradClipper,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    validate,
)

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of
from ..support.oracle import error_of, near, true_norm
from ..support.training import bits

CURES = {
    "main_grad": "use Megatron's own clipping",
    "decoupled_grad": "turn use_decoupled_grad off",
    "__fsdp_param__": "finish_grad_sync",
}


def kept_in(attribute):
    model = nn.Linear(2, 2)
    for param in model.parameters():
        setattr(param, attribute, torch.ones_like(param))
    return model


@pytest.mark.parametrize("attribute", CURES)
def test_megatrons_gradients_are_refused_with_a_cure(attribute):
    model, cure = kept_in(attribute), CURES[attribute]
    weights, optimizer = bits(model), torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("it has stepped"))
    clipper = GradClipper(model, 1.0)
    for call in (clipper.step, clipper.before_step):
        assert cure in error_of(RuntimeError, call, optimizer)
    assert bits(model) == weights and clipper.state_dict()["accepted_steps"] == 0
    report = validate(model)
    assert not report.ok and cure in str(report)
    for call in (
        clipper.clip_,
        lambda: clip_grad_norm_(model, 1.0),
        lambda: clip_grad_norm_(optimizer, None),
        lambda: clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(2.0)),
        lambda: clip_grad_value_(list(model.parameters()), 1.0),
    ):
        assert cure in error_of(RuntimeError, call)


def test_one_such_parameter_among_plain_ones_is_enough():
    model = kept_in("main_grad")
    model.bias.grad = torch.ones(2)
    error_of(RuntimeError, GradClipper(model, 1.0).step, torch.optim.SGD(model.parameters()))
    assert not validate(model).ok


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("way", ["hook", "torch's"])
def test_an_optimizer_in_the_backward_is_named(way):
    model = nn.Linear(2, 1)
    if way == "hook":
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    else:
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    model(torch.ones(2)).backward()
    assert "an optimizer in the backward" in error_of(RuntimeError, clip_grad_norm_, model, 1.0)
    assert "an optimizer in the backward" in str(validate(model).problems)


def test_a_hook_that_leaves_the_gradients_is_not_blamed_for_a_step_without_any():
    model = nn.Linear(2, 1)
    model.weight.register_post_accumulate_grad_hook(lambda param: None)
    model(torch.ones(2)).backward()
    assert clip_grad_norm_(model, None) == near(3**0.5)
    model.zero_grad()
    with pytest.warns(UserWarning, match="every `.grad` is None"):
        assert clip_grad_norm_(model, 1.0) == 0


def _submodule_of_a_unit(device, path):
    job = build("fsdp2", device)
    part, twin = job.model.get_submodule(path), job.twins[0].get_submodule(path)
    clipper = GradClipper(part, 1e9)
    calls = clipper.clip_, lambda: clip_grad_norm_(part, 1e9), lambda: validate(part)
    params = list(part.parameters())
    for step, syncs in enumerate([True, False, True]):
        job.model.set_requires_gradient_sync(syncs)
        job.loss(step).backward()
        job.twin_backward(step)
        if syncs:
            assert clipper.clip_().total_norm == near(true_norm(p.grad for p in twin.parameters()))
            continue
        for call in (*calls, lambda: validate(params), lambda: clip_grad_norm_(params, 1e9)):
            assert "has not reduced these gradients" in error_of(RuntimeError, call)


@pytest.mark.parametrize("path", ["head", "layers.0.up"])
def test_a_submodule_of_a_unit_whose_last_backward_was_not_synced(ranks, path):
    ranks(2, _submodule_of_a_unit, path)


def _ddp_stages(device):
    mesh, twin = mesh_of(device, pp=2, dp=2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    stage, replica = mesh.get_coordinate()
    module = nn.Linear(2, 2)
    module.load_state_dict(twin[stage].state_dict())
    # Without this option DDP rebuilds its buckets, which fails in torch under a schedule.
    module = DDP(module, process_group=mesh["dp"].get_group(), find_unused_parameters=True)
    part = PipelineStage(module, stage, 2, device, group=mesh["pp"].get_group())
    schedule = Schedule1F1B(part, 2, lambda out, _: out.square().sum(), scale_grads=False)
    for rows in torch.randn(2, 2, 4, 2):
        module.zero_grad()
        twin.double().zero_grad()
        schedule.step(target=rows[replica]) if stage else schedule.step(rows[replica])
        (twin(rows.double()).square().sum() / 2).backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            norm = clip_grad_norm_(module, 1e9, pp_mesh=mesh["pp"])
        assert norm == near(true_norm(param.grad for param in twin.parameters()))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its schedules have no scale_grads")
def test_ddp_stages_under_1f1b_get_no_warning_about_no_sync():
    run_ranks(4, _ddp_stages)
