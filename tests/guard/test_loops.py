"""Any mix of our calls and the scaler's ends with plain torch's weights, or in a refusal."""

import gc
import logging
import math
import weakref

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import SGD

from fsdp_clip import GradClipper

from ..support.harness import run_ranks
from ..support.layouts import build
from ..support.oracle import assert_same_weights, error_of, near
from . import loops


def test_bare_loops():
    finished = [loops.run(loops.BareLoop, seed) for seed in (*range(150), 574, 1517, 7261, 11872)]
    assert sum(finished) > 0.75 * len(finished)


def _under_accelerate(_):
    logging.disable()
    return [loops.run(loops.AccelerateLoop, seed) for seed in range(200)]


@pytest.mark.slow
def test_loops_under_accelerate():
    pytest.importorskip("accelerate")
    (finished,) = run_ranks(1, _under_accelerate, backend=None)
    assert sum(finished) > 0.6 * len(finished)


def _two_optimizers_in_turn(device, name, call):
    job = build(name, device)
    optimizers, twin_optimizers = (
        [SGD(part, 0.1) for part in (list(model.parameters())[:1], list(model.parameters())[1:])]
        for model in (job.model, job.twin)
    )
    clipper, scaler = GradClipper(job.model, 0.3), GradScaler(device.type, 1024, growth_interval=1)
    for step in range(3):
        job.model.zero_grad()
        job.twin.zero_grad()
        scaler.scale(job.loss(step)).backward()
        job.twin_backward(step)
        for optimizer, twin_optimizer in zip(optimizers, twin_optimizers, strict=True):
            norm = getattr(clipper, call)(optimizer, scaler).total_norm
            if call == "before_step":
                scaler.step(optimizer)
            assert norm.item() == near(job.true_norm(), 1e-4)
            torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
            twin_optimizer.step()
        if call == "before_step":
            scaler.update()
    assert_same_weights(job.model, job.twin)
    assert scaler.get_scale() == 1024 * 2**3


@pytest.mark.parametrize("call", ["step", "before_step"])
@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard"])
def test_a_sharded_model_whose_two_optimizers_come_in_turn(ranks, name, call):
    ranks(2, _two_optimizers_in_turn, name, call)


class Pair:
    """Two weights whose gradients are always 3 and 4, each with its optimizer."""

    def __init__(self):
        self.a, self.b = self.params = [nn.Parameter(torch.zeros(())) for _ in range(2)]
        self.first, self.second = (SGD([param], 1.0) for param in self.params)
        self.scaler = GradScaler("cpu", init_scale=1024.0, growth_interval=1)

    def backward(self, a=3, b=4):
        terms = [p * factor for p, factor in zip(self.params, (a, b), strict=True) if factor]
        self.scaler.scale(sum(terms)).backward()


@pytest.mark.parametrize("was_unscaled", [False, True])
def test_gradients_that_wait_while_the_other_model_takes_two_steps(was_unscaled):
    pair = Pair()
    clipper = GradClipper(pair.a, 100.0)
    pair.backward()
    clipper.step(pair.first, pair.scaler)
    pair.scaler.step(pair.second)
    pair.a.grad = pair.b.grad = None
    pair.backward()
    if was_unscaled:
        pair.scaler.unscale_(pair.second)
    for _ in range(2):
        clipper.step(pair.first, pair.scaler)
        pair.a.grad = None
        pair.backward(b=0)
    pair.scaler.step(pair.second)
    assert [pair.a.item(), pair.b.item()] == [-9, -8]


@pytest.mark.parametrize("to_none", [False, True])
def test_a_step_that_is_dropped_without_an_update_is_refused(to_none):
    pair = Pair()
    clipper = GradClipper(pair.a, 100.0)
    pair.backward()
    clipper.before_step(pair.first, pair.scaler)
    pair.first.zero_grad(set_to_none=to_none)
    pair.backward()
    assert "Call scaler.update()" in error_of(RuntimeError, clipper.step, pair.first, pair.scaler)
    assert "Call scaler.update()" in error_of(RuntimeError, pair.scaler.step, pair.first)
    assert (pair.a.item(), pair.a.grad.item()) == (0, 3 * 1024)


def test_gradients_may_be_edited_before_the_scalers_own_step():
    pair = Pair()
    pair.backward(b=0)
    GradClipper(pair.a, 100.0).before_step(pair.first, pair.scaler)
    pair.a.grad /= 2
    pair.backward(a=0)
    pair.scaler.step(pair.first)
    pair.scaler.step(pair.second)
    assert [pair.a.item(), pair.b.item()] == [-1.5, -4]


@pytest.mark.parametrize("is_shared", [False, True])
def test_optimizers_that_live_for_one_call(is_shared):
    pair = Pair()
    clippers = [GradClipper(pair.params if is_shared else param, 100.0) for param in pair.params]
    for _ in range(20):
        pair.a.grad = pair.b.grad = None
        pair.backward()
        for param, clipper in zip(pair.params, clippers, strict=True):
            clipper.step(SGD([param], 1.0), pair.scaler)
    assert [pair.a.item(), pair.b.item(), pair.scaler.get_scale()] == [-60, -80, 2**30]


@pytest.mark.parametrize("call", ["step", "before_step"])
def test_the_scaler_keeps_no_optimizer_alive_nor_forgets_a_freed_ones_overflow(call):
    pair = Pair()
    pair.backward(a=math.inf)
    for param in pair.params:
        optimizer = SGD([param], 1.0)
        getattr(GradClipper(param, 100.0), call)(optimizer, pair.scaler)
        if call == "before_step" and param is pair.b:
            pair.scaler.step(optimizer)
            pair.scaler.update()
        ref = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        assert ref() is None
    assert [pair.a.item(), pair.b.item(), pair.scaler.get_scale()] == [0, -4, 512]


def test_such_optimizers_on_a_stage_that_scales_no_loss():
    pair = Pair()
    clipper = GradClipper(pair.a, 100.0)
    for _ in range(5):
        pair.a.grad = torch.tensor(3 * pair.scaler.get_scale())
        clipper.step(SGD([pair.a], 1.0), pair.scaler)
    assert [pair.a.item(), pair.scaler.get_scale()] == [-15, 2**15]


@pytest.mark.parametrize("then", ["step", "scaler.step", "update"])
def test_a_scalers_state_that_is_loaded_between_two_calls_remains(then):
    pair, loaded = Pair(), GradScaler("cpu", init_scale=8.0, growth_interval=1).state_dict()
    pair.backward()
    GradClipper(pair.a, 100.0).step(pair.first, pair.scaler)
    pair.scaler.load_state_dict(loaded)
    if then == "step":
        GradClipper(pair.b, 100.0).step(pair.second, pair.scaler)
    elif then == "scaler.step":
        pair.scaler.step(pair.second)
    else:
        pair.scaler.update()
    assert pair.scaler.state_dict() == loaded
    assert [pair.a.item(), pair.b.item()] == [-3, 0 if then == "update" else -4]


def test_an_optimizer_that_the_clipper_holds_in_part_is_refused_by_the_scaler():
    pair, loose = Pair(), nn.Parameter(torch.zeros(()))
    pair.second.add_param_group({"params": [loose]})
    pair.scaler.scale(3 * pair.a + 4 * pair.b + loose).backward()
    GradClipper(pair.params, 100.0).step(pair.first, pair.scaler)
    assert "only some of" in error_of(RuntimeError, pair.scaler.step, pair.second)
    assert pair.b == 0 == loose


def test_an_overflow_is_not_forgotten_by_a_second_call():
    pair = Pair()
    clipper = GradClipper(pair.a, 100.0)
    pair.backward(a=math.inf)
    clipper.before_step(pair.first, pair.scaler)
    pair.a.grad = torch.zeros(())
    clipper.before_step(pair.first, pair.scaler)
    pair.scaler.update()
    assert pair.scaler.get_scale() == 512


@pytest.mark.parametrize("call", ["step", "before_step"])
def test_a_backward_that_is_replayed_without_a_call_of_scale(call):
    """As a CUDA graph does it: into the same memory, and unknown to the tensors' versions."""
    pair = Pair()
    pair.backward()
    clippers = [GradClipper(param, 100.0) for param in pair.params]
    for turn in range(6):
        index = turn % 2 if call == "before_step" and turn > 1 else 0
        optimizer = (pair.first, pair.second)[index]
        pair.params[index].grad.data.fill_(3 * pair.scaler.get_scale())
        assert getattr(clippers[index], call)(optimizer, pair.scaler).total_norm == 3
        if call == "before_step":
            pair.scaler.step(optimizer)
            pair.scaler.update()
    assert pair.a + pair.b == -18
