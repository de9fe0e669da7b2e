"""How the closure is called, and what happens when it or the call is wrong."""

import copy
import functools
import itertools
import logging
import math
import pickle
import random
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper, ZClip
from fsdp_clip._core import devices

from ...support.layouts import build, mesh_of, shard, start
from ...support.models import Net, batch
from ...support.oracle import error_of, near, true_norm
from ...support.training import bits
from .jobs import MICRO_BATCHES, WORLDS, Failure, Fault, Run, fail_after


def _single(**options):
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1), GradClipper(model, 9.0, **options)


def test_it_runs_in_the_callers_modes_and_without_gradients():
    (model, optimizer, clipper), seen = _single(), []
    outsider = nn.Parameter(torch.ones(1))
    outsider.grad, model.bias.grad = torch.ones(1), torch.ones(1)
    optimizer.add_param_group({"params": [outsider.requires_grad_(False)]})

    def closure():
        seen.append((model.bias.grad, outsider.grad, (loss := model(torch.ones(2))).dtype))
        (loss * (math.nan if len(seen) == 1 else 1)).backward()
        return {"call": len(seen)}

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        result = clipper.step(iter([optimizer]), closure=closure)
    assert seen == [(None, None, torch.bfloat16)] * 2
    assert result.loss == {"call": 2} and model.bias.grad == 1
    assert clipper.step(optimizer).loss is None


def test_a_weights_cast_is_made_anew():
    """Autocast would keep a spoilt one for as long as the caller's block lasts."""
    (model, optimizer, clipper), calls = _single(), []

    def closure():
        calls.append(None)
        weight = model.weight.detach().clone()
        if len(calls) == 1:
            model.weight.data.fill_(math.nan)
        loss = model(torch.ones(1, 2, requires_grad=True)).square().sum()
        model.weight.data.copy_(weight)
        loss.backward()

    with torch.autocast("cpu", torch.bfloat16):
        assert clipper.step(optimizer, closure=closure).incidents[0].replay == "vanished"


def test_the_random_states_of_torch_python_and_numpy(device):
    numpy = pytest.importorskip("numpy")
    model, drawn = nn.Linear(1, 1, device=device), []

    def draw():
        ours = torch.rand(()).item(), torch.rand((), device=device).item()
        return *ours, random.gauss(0, 1), numpy.random.normal()

    def seed():
        for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
            set_seed(0)

    def closure():
        drawn.append(draw())
        (model(torch.ones(1, device=device)) * (math.nan if len(drawn) < 4 else 1)).backward()

    seed()
    clipper = GradClipper(model, 1.0)
    replays = [clipper.step([], closure=closure).incidents[0].replay for _ in range(2)]
    drawn.append(draw())
    seed()
    first, second, third = draw(), draw(), draw()
    assert replays == ["repeated", "vanished"] and drawn == [first, first, second, second, third]


def test_the_random_states_of_an_accelerator_and_of_older_dtensors():
    """Simulated: a process on its second GPU, whose parameters are offloaded."""
    states, tracker = {"cuda:1": 0}, SimpleNamespace(rng_states={"parallel-rng": 0})
    cuda = SimpleNamespace(
        __name__="torch.cuda",
        is_initialized=lambda: True,
        get_rng_state=lambda device: states[str(device)],
        set_rng_state=lambda state, device: states.update({str(device): state}),
    )
    model, optimizer, clipper = _single()

    def closure():
        states["cuda:1"] += 1
        tracker.rng_states["parallel-rng"] += 1
        (model(torch.ones(2)) * math.nan).backward()

    with (
        mock.patch.object(torch, "get_device_module", return_value=cuda),
        mock.patch.object(devices, "current", lambda kind: torch.device(kind, 1)),
        mock.patch.object(sys.modules["torch.distributed.tensor._random"], "_rng_tracker", tracker),
    ):
        assert clipper.step(optimizer, closure=closure).incidents[0].replay == "repeated"
    assert states == {"cuda:1": 1} and tracker.rng_states == {"parallel-rng": 1}


@pytest.mark.parametrize("unscales", [False, True])
def test_a_spike_under_a_scaler_against_plain_torch(unscales):
    model, optimizer, clipper = _single(skip_above=100.0)
    twin = copy.deepcopy(model)
    theirs, calls = torch.optim.SGD(twin.parameters(), 0.1), []
    scaler, their_scaler = (torch.amp.GradScaler("cpu", growth_interval=2) for _ in range(2))

    def closure():
        calls.append(None)
        scaler.scale(model(torch.ones(2)) * (1e3 if len(calls) in (1, 4) else 1)).backward()
        if unscales:
            scaler.unscale_(optimizer)

    for _ in range(4):
        assert not clipper.step(optimizer, scaler, closure=closure).skipped
        theirs.zero_grad()
        their_scaler.scale(twin(torch.ones(2))).backward()
        their_scaler.step(theirs)
        their_scaler.update()
        assert (bits(model), scaler.state_dict()) == (bits(twin), their_scaler.state_dict())
    assert len(calls) == 6


def test_only_a_fault_that_repeats_counts_towards_the_patience():
    (model, optimizer, clipper), factors = _single(max_consecutive_skips=0), [math.nan, 1]

    def closure():
        (model(torch.ones(2)) * (factors.pop(0) if factors else math.nan)).backward()

    with mock.patch.object(logging.getLogger("fsdp_clip"), "warning") as warning:
        result = clipper.step(optimizer, closure=closure)
    warning.assert_called_once_with("%s", *result.incidents)
    assert pickle.loads(pickle.dumps(result)).incidents[0].replay == "vanished"
    assert "1 steps in a row" in error_of(RuntimeError, clipper.step, optimizer, closure=closure)


@pytest.mark.filterwarnings("error::UserWarning")
def test_spikes_that_vanish_give_no_warning_of_too_many_skips():
    (model, optimizer, clipper), factors = _single(skip_above=9.0), itertools.cycle([1e3, 1.0])
    for _ in range(20):
        clipper.step(optimizer, closure=lambda: (model(torch.ones(2)) * next(factors)).backward())
    assert clipper.state_dict()["accepted_steps"] == 20


def test_the_clipper_keeps_neither_the_loss_nor_a_gradient():
    (model, optimizer, clipper), factors = _single(), [math.nan, 1]

    def closure():
        (loss := model(torch.ones(2)) * factors.pop(0)).backward()
        return loss

    kept = weakref.ref(clipper.step(optimizer, closure=closure).loss), weakref.ref(model.bias.grad)
    optimizer.zero_grad()
    assert [ref() for ref in kept] == [None, None]


def test_a_vanished_fault_has_the_context_of_the_first_run():
    (model, optimizer, clipper), context, factors = _single(), {}, [math.inf, 1]

    def closure():
        context["factor"] = factors.pop(0)
        (model(torch.ones(2)) * context["factor"]).backward()

    (incident,) = clipper.step(optimizer, closure=closure, context=context).incidents
    assert incident.context == {"factor": "inf"} and incident.total_norm == math.inf
    assert "The second run had the norm 1.732" in str(incident)


def test_a_bad_call_changes_no_gradient_and_runs_nothing():
    model, optimizer, clipper = _single()
    model(torch.ones(2)).backward()
    closure, lbfgs = mock.Mock(), torch.optim.LBFGS(model.parameters())
    message = error_of(TypeError, clipper.step, optimizer, closure=model(torch.ones(2)))
    assert "closure must be a function" in message and "not Tensor" in message
    assert "skip must be" in error_of(TypeError, clipper.step, optimizer, closure=closure, skip="")
    assert "scaler must be" in error_of(TypeError, clipper.step, optimizer, 2.0, closure=closure)
    assert "needs an argument" in error_of(TypeError, clipper.step, lbfgs, closure=closure)
    with mock.patch.object(devices, "is_capturing", return_value=True):
        assert "CUDA graph" in error_of(RuntimeError, clipper.step, optimizer, closure=closure)
    assert model.bias.grad == 1 and not closure.called


def test_a_closure_that_leaves_no_gradient_warns_at_the_callers_line():
    model, optimizer, clipper = _single()
    with pytest.warns(UserWarning, match="No gradient to clip") as caught:
        result = clipper.step(optimizer, closure=lambda: model(torch.ones(2)))
    assert caught[0].filename == __file__ and result.total_norm == 0 and not result.incidents


def test_a_lazy_model():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    closure = lambda: model(torch.randn(3, 2))[0].sum().backward()  # noqa: E731
    assert GradClipper(model, 1.0).step([], closure=closure).total_norm > 0


def _raises(device, layout):
    options = {"max_norm": ZClip(warmup_steps=1), "blame": True, "scaled": True, "skip_above": 50.0}
    run, normal = Run(device, layout, **options), Run(device, layout, **options)
    places = ["between", "forward", "backward"]
    if isinstance(run.model, FSDPModule) and not hasattr(run.model, "reset_iter_state"):
        places.remove("backward")
    # Before the last micro-batch, gradients await their sync. In the last, that has begun.
    cases = itertools.product(places, ("first run", "second run"), (1, MICRO_BATCHES - 1))
    for step, (where, when, micro_batch) in enumerate(cases):
        waiting = [None] * (micro_batch + MICRO_BATCHES * (when == "second run"))
        target = run.model if where == "between" else run.switch.module
        hook = functools.partial(fail_after, waiting, where == "backward")
        with target.register_forward_hook(hook), pytest.raises(Failure):
            run.closure_step(step, Fault("backward", True, 1e5))
        assert not any("_call_impl" in vars(module) for module in run.model.modules())

        if layout == "ddp" and (where, micro_batch) == ("between", MICRO_BATCHES - 1):
            normal.model(batch(0, 0).to(device))  # after which DDP syncs even under no_sync
        for buffer in (*run.model.buffers(), *normal.model.buffers()):
            buffer.zero_()
        torch.manual_seed(0)
        result = run.closure_step(step)
        torch.manual_seed(0)
        normal.plain_step(step)
        assert not result.incidents and run.everything() == normal.everything()


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2-bf16"])
def test_an_error_goes_through_and_the_next_step_is_right(ranks, layout):
    ranks(WORLDS[layout], _raises, layout)


def _inside_a_unit(device):
    job = build("fsdp2", device)
    clipper = GradClipper(job.model.head, math.inf)

    def closure(fails):
        job.model.set_requires_gradient_sync(not fails)
        job.loss().backward()
        if fails:
            raise Failure

    error_of(Failure, clipper.step, [], closure=lambda: closure(True))
    job.twin_backward()
    expected = true_norm([param.grad for param in job.twins[0].head.parameters()])
    assert clipper.step([], closure=lambda: closure(False)).total_norm.item() == near(expected)


def test_a_submodule_keeps_no_unsynced_gradient_of_a_closure_that_raised(ranks):
    ranks(2, _inside_a_unit)


def test_an_error_after_the_closure_has_unscaled():
    (model, optimizer, clipper), scaler = _single(), torch.amp.GradScaler("cpu")

    def closure(fails):
        scaler.scale(model(torch.ones(2))).backward()
        scaler.unscale_(optimizer)
        if fails:
            raise Failure

    for _ in range(2):
        error_of(Failure, clipper.step, optimizer, scaler, closure=lambda: closure(True))
        result = clipper.step(optimizer, scaler, closure=lambda: closure(False))
        assert result.total_norm.item() == near(math.sqrt(3))


def _static_graph(device):
    job, waiting = start(device), [None] * 3
    model = DDP(job.model, static_graph=True)
    clipper, job.model = GradClipper(model, math.inf), model
    with model.module.embed.register_forward_hook(functools.partial(fail_after, waiting, True)):
        for _ in range(3):
            clipper.step([], closure=lambda: job.loss().backward())
        error_of(Failure, clipper.step, [], closure=lambda: job.loss().backward())
    job.twin_backward()
    for _ in range(3):
        result = clipper.step([], closure=lambda: job.loss().backward())
        assert result.total_norm.item() == near(job.true_norm())


def test_an_error_in_the_backward_of_a_static_graph(ranks):
    ranks(2, _static_graph)


def _one_rank_tries_again(device, layout):
    run = Run(device, layout)
    for step in range(4):
        with torch.no_grad():
            run.model(batch(0, 0).to(device))  # which leaves fully_shard's root unsharded
        if dist.get_rank() == 1:
            closure = mock.Mock(side_effect=StopIteration)
            error_of(StopIteration, run.clipper.step, run.optimizer, closure=closure)
        assert not run.closure_step(step).skipped


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_an_error_before_the_model_on_one_rank_hangs_no_other(ranks, layout):
    ranks(2, _one_rank_tries_again, layout, deadline=30)


def _refused(clipper, model):
    closure, optimizer = mock.Mock(), torch.optim.SGD([nn.Parameter(torch.ones(1), False)])
    before = [param.grad for param in model.parameters()]
    messages = {error_of(ValueError, clipper.step, optimizer, closure=closure) for _ in range(2)}
    assert not closure.called
    assert all(param.grad is grad for param, grad in zip(model.parameters(), before, strict=True))
    (message,) = messages
    return message


def _out_of_reach(device):
    mesh = mesh_of(device, other=2, dp=2)
    for model, reached in ((Net().to(device), 1), (shard(Net().to(device), mesh["dp"]), 2)):
        model(batch(0, 0).to(device)).backward()
        message = _refused(GradClipper(model, 1.0), model)
        assert f"only {reached} of 4" in message and "Pass process_group" in message

    # Given their groups, these are two jobs, and only the one with the fault runs again.
    calls, is_faulty = [], mesh["other"].get_local_rank() == 1

    def closure():
        calls.append(None)
        (model(batch(0, 0).to(device)) * (math.nan if dist.get_rank() == 3 else 1)).backward()

    GradClipper(model, 1.0, process_group=mesh["dp"]).step([], closure=closure)
    assert len(calls) == 1 + is_faulty

    # The second stage's ranks do not know of each other, and the first's cannot see that.
    stage = nn.Linear(1, 1, device=device)
    stage = stage if is_faulty else fully_shard(stage, mesh=mesh["dp"])
    assert "only 2 of 4" in _refused(GradClipper(stage, 1.0, pp_mesh=mesh["other"]), stage)


def test_every_rank_refuses_a_closure_that_only_some_would_run_again(ranks):
    ranks(4, _out_of_reach)


def _under_join(device):
    model = build("ddp", device).model
    with Join([model]):
        assert "Under DDP's Join" in _refused(GradClipper(model, 1.0), model)


def test_it_is_refused_under_join(ranks):
    ranks(2, _under_join)


def _frozen_stage(device):
    mesh, calls = mesh_of(device, pp=2), []
    model = nn.Linear(1, 1, device=device) if dist.get_rank() else nn.Identity()

    def closure():
        calls.append(None)
        if dist.get_rank():
            (model(torch.ones(1, device=device)) * math.nan).backward()

    clipper, scaler = GradClipper(model, 1.0, pp_mesh=mesh), torch.amp.GradScaler(device.type, 1.0)
    (incident,) = clipper.step([], scaler, closure=closure).incidents
    assert (len(calls), incident.explanation.suspect_ranks, scaler.get_scale()) == (2, [1], 0.5)

    scaler = torch.amp.GradScaler(device.type) if dist.get_rank() else None
    (incident,) = clipper.step([], scaler, closure=closure).incidents
    assert (len(calls), incident.replay) == (3, None)


def test_an_empty_stage_runs_again_only_with_the_others(ranks):
    ranks(2, _frozen_stage)
