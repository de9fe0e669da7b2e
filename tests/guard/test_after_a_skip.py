"""A skip moves no optimizer, and leaves nothing behind that spoils what follows."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, AdamW

from fsdp_clip import GradClipper

from ..diagnostics.replay.jobs import buffer_bits
from ..support import graphs
from ..support.accelerator import expect_syncs
from ..support.layouts import mesh_of, wrap
from ..support.optimizers import Eager, TwoSteps
from ..support.oracle import assert_same_weights, error_of, near
from ..support.simulation import pose_as_accelerator
from ..support.training import bits
from ..support.watch import Watch

FACTORS = [math.nan, 1, 1, math.nan, 1e6, 1]


def rows(step, factor=1, device=None):
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(4, 3, generator=generator) * factor).to(device)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("steps", ["always", "with a closure", "unless skipped"])
@pytest.mark.filterwarnings("error")
def test_after_before_step_a_skip_holds_for_any_optimizer(scaled, steps):
    net = nn.Linear(3, 1)
    twin, scaler = copy.deepcopy(net), GradScaler("cpu", 8.0, enabled=scaled)
    optimizer, twin_optimizer = Eager(net.parameters()), Eager(twin.parameters())
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    clipper = GradClipper(net, 1.0, skip_above=100.0)
    for step, factor in enumerate(FACTORS):
        scaler.scale(net(rows(step, factor)).sum()).backward()
        result = clipper.before_step(optimizer, scaler)
        if steps == "with a closure":
            assert optimizer.step(lambda: 7) == 7
        elif steps == "always" or not result.skipped:
            scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        if factor == 1:
            twin(rows(step)).sum().backward()
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            twin_optimizer.step()
            twin_optimizer.zero_grad()
        assert_same_weights(net, twin)


def test_an_optimizer_steps_again_once_it_has_gradients_and_can_still_be_copied():
    net = nn.Linear(3, 1)
    optimizer = Eager(net.parameters())
    net(rows(0, math.nan)).sum().backward()
    GradClipper(net, 1.0).before_step(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert b"fsdp_clip" not in pickle.dumps(optimizer)
    before = bits(net)
    net(rows(0)).sum().backward()
    optimizer.step()
    assert bits(net) != before


@pytest.mark.parametrize("call", ["step", "before_step"])
def test_sam_is_refused(call):
    net = nn.Linear(3, 1)
    method = getattr(GradClipper(net, 1.0), call)
    assert "moves the weights between" in error_of(TypeError, method, TwoSteps(net.parameters()))


def _weights_of_a_loss(device, fused, stepped, scaled):
    """The loop clears either its optimizer's gradients or its model's, and neither has them all."""
    if device.type == "cpu":
        pose_as_accelerator()
    model, twin = (nn.ModuleList([nn.Linear(3, 1), nn.Linear(1, 1)]).to(device) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    clipped, held = (slice(1), slice(2)) if stepped else (slice(2), slice(1))
    ours = AdamW(model[held].parameters(), 0.1, eps=1.0, fused=fused)
    theirs = AdamW(twin[held].parameters(), 0.1, eps=1.0)
    clipper = GradClipper(model[clipped], 0.5, skip_above=1e3)
    scaler = GradScaler(device.type, 8.0, enabled=scaled)
    for step, factor in enumerate(FACTORS):
        scaler.scale(model[1](model[0](rows(step, factor, device))).square().sum()).backward()
        with warnings.catch_warnings(), expect_syncs(device, not fused):
            warnings.filterwarnings("ignore", "The optimizers hold 2 trainable")
            clipper.step(ours, scaler)
        model[0].zero_grad()
        if factor == 1:
            twin[1](twin[0](rows(step, 1, device))).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(twin[clipped].parameters(), 0.5)
            theirs.step()
        (twin if factor != 1 or scaled else twin[0]).zero_grad()
        if scaled and factor == 1:  # or they would mix two scales
            model.zero_grad()
        assert_same_weights(model, twin)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_no_nan_stays_in_a_gradient_that_the_loop_does_not_clear(ranks, fused, stepped, scaled):
    ranks(1, _weights_of_a_loss, fused, stepped, scaled)


def test_an_optimizer_that_has_retired_clears_nothing_but_one_that_comes_next_needs_its_nan():
    first, second = params = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    clipper, optimizers = GradClipper(params, None), [Eager([param]) for param in params]

    def take_turns(factor, count):
        (first + second * factor).backward()
        for optimizer in optimizers[:count]:
            clipper.step(optimizer)
        weights = first.item(), second.item()
        for optimizer in optimizers[:count]:
            optimizer.zero_grad()
        return weights

    assert take_turns(1, 2) == take_turns(math.nan, 2) == near((0.9, 0.9))
    assert take_turns(1, 1) == take_turns(math.nan, 1) != take_turns(1, 1)


def normed(device=None):
    torch.manual_seed(0)
    norms = nn.BatchNorm1d(3), nn.BatchNorm1d(2, momentum=None, affine=False)
    return nn.Sequential(norms[0], nn.Linear(3, 2), norms[1], nn.Linear(2, 1)).to(device)


def take_step(model, clipper, data, call="step", scaler=None, fused=False):
    optimizer = SGD(model.parameters(), 0.1, fused=fused)
    scaler = scaler or GradScaler("cpu", enabled=False)

    def closure():
        scaler.scale(model(data).square().sum()).backward()

    if call == "closure":
        return clipper.step(optimizer, scaler, closure=closure)
    optimizer.zero_grad()
    closure()
    if call == "step":
        return clipper.step(optimizer, scaler)
    result = clipper.clip_() if call == "clip_" else clipper.before_step(optimizer)
    if not result.skipped:
        optimizer.step()
    return result


def assert_like_a_run_without_the_bad_batches(model, twin, step_with, device=None):
    for step, factor in enumerate([math.nan, 1, 1, math.inf, math.nan, 1]):
        step_with(rows(step, factor, device))
        if factor == 1:
            twin.zero_grad()
            twin(rows(step, 1, device)).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            SGD(twin.parameters(), 0.1).step()
        torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("call", "scaled"),
    [
        *((call, scaled) for call in ("step", "closure") for scaled in (False, True)),
        ("before_step", False),
        ("clip_", False),
    ],
)
def test_running_statistics_get_their_earlier_values_back(device, call, scaled):
    model, scaler = normed(device), GradScaler(device.type, 64.0, enabled=scaled)
    clipper = GradClipper(model, 1.0)
    assert_like_a_run_without_the_bad_batches(
        model, normed(device), lambda data: take_step(model, clipper, data, call, scaler), device
    )


def _sharded_statistics(device, layout):
    model = normed(device)
    if layout == "fsdp2":
        fully_shard(model, mesh=mesh_of(device, dp=2))
    else:
        model = DDP(model) if layout == "ddp" else wrap(model, device)
    clipper = GradClipper(model, 1.0)
    assert_like_a_run_without_the_bad_batches(
        model, normed(device), lambda data: take_step(model, clipper, data), device
    )
    take_step(model, clipper, rows(9, math.nan if dist.get_rank() else 1, device))
    with torch.no_grad():
        assert model.eval()(rows(0, 1, device)).isfinite().all()


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_running_statistics_of_a_wrapped_model(ranks, layout):
    ranks(2, _sharded_statistics, layout)


def _statistics_on_the_device(device, captured):
    if device.type == "cpu":
        pose_as_accelerator()
    model, twin = normed(device), normed(device)
    clipper, optimizer = GradClipper(model, 1.0), SGD(model.parameters(), 0.1, fused=True)

    def step():
        with expect_syncs(device, 0):
            clipper.step(optimizer)

    def step_with(data):
        model.zero_grad(set_to_none=False)
        model(data).square().sum().backward()
        step()

    if captured:
        graphs.warm_up(device, lambda: step_with(rows(0, math.nan, device)))
        step = graphs.record(device, lambda: clipper.step(optimizer))
    assert_like_a_run_without_the_bad_batches(model, twin, step_with, device)


@pytest.mark.parametrize("captured", [False, True])
def test_running_statistics_without_a_sync_and_in_a_cuda_graph(ranks, captured):
    ranks(1, _statistics_on_the_device, captured)


def _trained():
    model = normed()
    model(rows(0))
    return model


def _loads_in_place(model, clipper):
    for ours, stored in zip(model.buffers(), _trained().buffers(), strict=True):
        ours.copy_(stored)
    clipper.load_state_dict(clipper.state_dict())


CHANGES = {
    "load": lambda model, _: model.load_state_dict(_trained().state_dict()),
    "assign": lambda model, _: model.load_state_dict(_trained().state_dict(), assign=True),
    "as dcp loads": _loads_in_place,
    "cast": lambda model, _: model.double().float(),
    "new layer": lambda model, _: model.insert(0, nn.BatchNorm1d(3)),
}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_the_earlier_values_are_those_that_the_model_had_last(change, steps_before):
    model = normed()
    clipper = GradClipper(model, 1.0)
    for step in range(steps_before):
        take_step(model, clipper, rows(step))
    CHANGES[change](model, clipper)
    before = buffer_bits(model)
    assert take_step(model, clipper, rows(5, math.nan)).skipped and buffer_bits(model) == before


def test_a_model_that_gets_its_memory_late_goes_back_to_the_first_values():
    with torch.device("meta"):
        late = nn.BatchNorm1d(3)
    model = nn.Sequential(late, nn.LazyBatchNorm1d())
    clipper = GradClipper(model, 1.0)
    late.to_empty(device="cpu").reset_parameters()
    assert take_step(model, clipper, rows(0, math.nan)).skipped
    assert buffer_bits(model[0]) == buffer_bits(model[1]) == buffer_bits(nn.BatchNorm1d(3))


@pytest.mark.parametrize("given", [list, SGD])
def test_the_statistics_of_layers_whose_parameters_come_in_a_list(given):
    model = _trained()[:2]
    clipper, before = GradClipper(given(model.parameters()), 1.0), buffer_bits(model)
    assert take_step(model, clipper, rows(0, math.nan)).skipped and buffer_bits(model) == before


def test_a_variance_that_overflows_takes_its_huge_mean_along():
    model = _trained()
    clipper, before = GradClipper(model, 1.0), buffer_bits(model)
    model(rows(1, 1e25)).sum().backward()
    assert model[0].running_mean.isfinite().all() and model[0].running_var.isinf().all()
    clipper.clip_(skip=True)
    assert buffer_bits(model) == before


def test_a_nan_from_a_batch_that_the_loop_has_dropped_is_mended_too():
    model = _trained()
    clipper = GradClipper(model, 1.0)
    model(rows(1, math.nan))
    assert not take_step(model, clipper, rows(2)).skipped
    assert model.eval()(rows(3)).isfinite().all()


def test_copies_of_the_model_are_plain_and_those_of_the_clipper_remember():
    model = _trained()
    clipper, before, file = GradClipper(model, 1.0), buffer_bits(model), io.BytesIO()
    torch.save(model, file)
    assert b"fsdp_clip" not in file.getvalue()
    copy.deepcopy(model).load_state_dict(normed().state_dict())
    for its_model, its_clipper in (pickle.loads(pickle.dumps((model, clipper))), (model, clipper)):
        take_step(its_model, its_clipper, rows(0, math.nan))
        assert buffer_bits(its_model) == before
    del clipper, its_clipper
    assert not model[0]._load_state_dict_pre_hooks


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_and_one_that_is_scripted_after_training():
    model = torch.jit.script(plain := _trained())
    clipper, before = GradClipper(model, 1.0), buffer_bits(model)
    assert take_step(model, clipper, rows(0, math.nan)).skipped and buffer_bits(model) == before

    clipper = GradClipper(plain, 1.0)
    take_step(plain, clipper, rows(0))
    assert torch.jit.script(plain)(rows(1)).isfinite().all()


def test_a_layer_that_drops_its_statistics():
    plain = _trained()
    clipper = GradClipper(plain, 1.0)
    take_step(plain, clipper, rows(0))
    del plain[0].running_mean, plain[0].running_var
    plain[0].running_mean = plain[0].running_var = None
    before = buffer_bits(plain[2])
    assert take_step(plain, clipper, rows(0, math.nan)).skipped and buffer_bits(plain[2]) == before


def _operators(device, layers):
    if device.type == "cpu":
        pose_as_accelerator()
    model = nn.Sequential(nn.Linear(3, 3), *layers).to(device)
    clipper = GradClipper(model, 1.0)
    for step in range(2):
        model(rows(step, 1, device)).sum().backward()
        with Watch() as watch:
            clipper.clip_()
    return watch.computing


def test_their_cost_does_not_grow_with_the_layers_and_other_buffers_cost_nothing(ranks):
    table = nn.Identity()
    table.register_buffer("frequencies", torch.ones(3))
    norms = [nn.BatchNorm1d(3, affine=False) for _ in range(20)]
    assert ranks(1, _operators, [table]) == ranks(1, _operators, [])
    assert ranks(1, _operators, norms) == ranks(1, _operators, norms[:1])
