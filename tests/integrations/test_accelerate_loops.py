"""Loops that leave steps out, train two models, or use one accelerator for several runs."""

import gc
import logging
import math
import shutil
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

accelerate = pytest.importorskip("accelerate")

from fsdp_clip import Sigmas
from fsdp_clip.integrations.accelerate import attach

from ..support.harness import ROOT, run_ranks
from ..support.oracle import assert_same_weights, error_of, near, true_norm
from ..support.training import bits, poison
from .test_accelerate import start
from .training import Regression, samples


def _leaves_bad_steps_out(device, version, asks):
    logging.disable()
    accelerator, model, twin = start(device, version), Regression(), Regression().double()
    accelerator.gradient_accumulation_steps = 1
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    twin_optimizer, clipper = torch.optim.SGD(twin.parameters(), 0.1), attach(accelerator).clipper
    for rows in zip(samples(2)[::2], samples(2)[1::2], strict=True):
        accelerator.backward(model(**rows[dist.get_rank()])["loss"])
        for row in rows:
            (twin(**{key: value.double() for key, value in row.items()})["loss"] / 2).backward()
        expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        for _ in range(1 if expected.isfinite() else 2):  # asking again counts nothing
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
            assert norm.item() == near(expected.item(), 1e-4)
        if norm.isfinite() if asks == "the norm" else not accelerator.optimizer_step_was_skipped:
            optimizer.step()
        if expected.isfinite():
            twin_optimizer.step()
        optimizer.zero_grad()
        twin_optimizer.zero_grad()
    assert_same_weights(model, twin)
    assert [clipper.state_dict()[f"{key}_steps"] for key in ("accepted", "skipped")] == [11, 1]


@pytest.mark.parametrize("asks", ["the norm", "the flag"])
@pytest.mark.parametrize("version", [None, 1, 2])
def test_a_loop_that_leaves_a_bad_step_out_goes_on(version, asks):
    run_ranks(2, _leaves_bad_steps_out, version, asks)


class Pair:
    """An actor and a critic, whose gradients have whatever norm a test asks for."""

    def __init__(self, **options):
        logging.disable()
        self.accelerator, self.logs = accelerate.Accelerator(cpu=True), []
        self.accelerator.log = self.logs.append
        self.prepare()
        self.attachment = attach(self.accelerator, **options)

    def prepare(self):
        models = [nn.Linear(1, 1), nn.Linear(1, 1)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        self.models = self.accelerator.prepare(*models)
        self.optimizers = self.accelerator.prepare(*optimizers)

    def step(self, **norms):
        """One call for all that are named. Returns whether each one's weights have moved."""
        chosen = [("actor", "critic").index(name) for name in norms]
        before = [bits(self.models[index]) for index in chosen]
        for index, norm in zip(chosen, norms.values(), strict=True):
            self.accelerator.backward(self.models[index].weight.sum() * norm)
        params = [param for index in chosen for param in self.models[index].parameters()]
        expected = true_norm(param.grad for param in params)
        assert self.accelerator.clip_grad_norm_(params, 1.0).item() == near(expected)
        for index in chosen:
            self.optimizers[index].step()
            self.optimizers[index].zero_grad()
        return [bits(self.models[i]) != old for i, old in zip(chosen, before, strict=True)]

    def warm_up(self):
        for step in range(40):
            assert (
                self.step(actor=100.0 + step % 7) == self.step(critic=1 + step % 5 / 50) == [True]
            )

    def metrics(self):
        self.accelerator.log({})
        return self.logs[-1]


def alone(function, *args):
    return run_ranks(1, function, *args, backend=None)[0]


def _own_rules(_):
    pair = Pair(skip_above=Sigmas(window=32))
    clipper = pair.attachment.clipper
    pair.warm_up()
    keys = pair.metrics().keys()
    assert pair.step(critic=50.0) == [False] == pair.step(actor=5000.0)
    assert pair.step(actor=101.0) == [True] == pair.step(critic=1.0)
    metrics = pair.metrics()
    assert (metrics["clip/skips"], metrics["grad_norm_max"], metrics["grad_norm"]) == (2, 5000, 1)
    assert metrics["clip/last_skip_step"] == 41 and metrics.keys() == keys
    assert clipper is pair.attachment.clipper and clipper.state_dict()["accepted_steps"] == 41


def test_a_spike_in_the_quieter_model_is_caught():
    alone(_own_rules)


def _own_counts(_):
    pair = Pair()
    assert pair.step(actor=1.0) == [True] == pair.step(critic=1.0)
    pair.attachment.clipper.max_consecutive_skips = 3
    for _ in range(3):
        assert pair.step(actor=1.0) + pair.step(critic=math.nan) == [True, False]
    pair.step(actor=1.0)
    assert "4 steps in a row" in error_of(RuntimeError, pair.step, critic=math.nan)


def test_one_models_normal_steps_do_not_hide_the_others_skips():
    alone(_own_counts)


def _assigned(_):
    pair = Pair(max_norm=1.0)
    assert pair.step(actor=9.0) == [True] == pair.step(critic=9.0)
    pair.attachment.clipper.skip_above, pair.attachment.clipper.max_norm = 5.0, 0.25
    assert pair.step(critic=9.0) == [False] and pair.step(actor=4.0, critic=4.0) == [False] * 2
    weight = pair.models[1].weight.item()
    pair.step(critic=4.0)
    assert weight - pair.models[1].weight.item() == near(0.025, 1e-4)
    assert pair.step(actor=math.nan, critic=1.0) == [False, False]


def test_what_is_assigned_reaches_all_and_one_call_is_one_decision():
    alone(_assigned)


def _resume(_, folder, is_first):
    pair = Pair(skip_above=Sigmas(window=32))
    if is_first:
        pair.warm_up()
        pair.step(critic=math.nan)
        return pair.accelerator.save_state(folder)
    pair.accelerator.load_state(folder)
    assert pair.step(critic=50.0) == [False] and pair.step(actor=102.0) == [True]
    assert pair.metrics()["clip/skips"] == 2
    assert pair.attachment.clipper.state_dict()["skipped_steps"] == 0


def test_each_set_gets_its_own_state_back_whichever_comes_first(tmp_path):
    alone(_resume, tmp_path, True)
    alone(_resume, tmp_path, False)


def _released_checkpoint(_, folder):
    pair, released = Pair(skip_above=Sigmas()), ROOT / "tests/data/release_2"
    pair.accelerator.save_state(folder)
    (folder / "more_fsdp_clip.pt").unlink()
    for name in ("fsdp_clip.pt", "log_fsdp_clip.pt"):
        shutil.copy(released / name, folder)
    pair.accelerator.load_state(folder)
    stored = torch.load(released / "fsdp_clip.pt")
    torch.testing.assert_close(pair.attachment.clipper.state_dict(), stored, equal_nan=True)
    assert pair.step(actor=1.0) == [True] == pair.step(critic=1.0)
    assert pair.attachment.clipper.state_dict()["accepted_steps"] == 7
    assert pair.metrics()["grad_norm_max"] == 2


def test_a_checkpoint_of_the_second_release_loads(tmp_path):
    alone(_released_checkpoint, tmp_path)


def _killed_while_saving(_, folder):
    import resource
    import signal

    pair = Pair()
    pair.step(actor=1.0)
    pair.accelerator.save_state(folder)
    pair.step(actor=1.0)
    # The kernel kills this process in the middle of the first file that is so long.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    size = (folder / "fsdp_clip.pt").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, size - 100))
    for hook in pair.accelerator._save_model_state_pre_hook.values():
        hook([], [], folder)


def _loads_the_older_state(_, folder):
    pair = Pair()
    pair.accelerator.load_state(folder)
    assert pair.attachment.clipper.state_dict()["accepted_steps"] == 1


def test_a_kill_while_saving_leaves_a_checkpoint_that_loads(tmp_path):
    run_ranks(1, _killed_while_saving, tmp_path, backend=None, may_die=[0])
    assert list(tmp_path.glob(".fsdp_clip.pt.*")), "it was not killed in the middle of that file"
    alone(_loads_the_older_state, tmp_path)


def _frozen_heap(device, compiled):
    logging.disable()
    accelerator, model = start(device, None), Regression()
    accelerator.gradient_accumulation_steps = 1
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    gc.freeze()
    frozen = gc.get_freeze_count()
    attach(accelerator, track="layers")
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    assert gc.get_freeze_count() > 0.99 * frozen
    for culprit in (1, 0):
        accelerator.backward(forward(**samples(2)[0])["loss"])
        weights = bits(model)
        if dist.get_rank() == culprit:
            poison(model, math.nan)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped and bits(model) == weights
    assert not model.module._forward_pre_hooks


@pytest.mark.parametrize("compiled", [False, True])
def test_replicas_skip_together_after_gc_freeze(compiled):
    run_ranks(2, _frozen_heap, compiled)


def _free_memory(device, version):
    accelerator, attachment = start(device, version), None
    accelerator.gradient_accumulation_steps = 1
    for method in (accelerator.clear, None, None):
        model = Regression()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        attachment = attachment or attach(accelerator, clip_by="layers", blame=True)
        accelerator.backward(model(**samples(2)[0])["loss"])
        assert accelerator.clip_grad_norm_(model.parameters(), 1.0) > 0
        optimizer.step()
        assert attachment.clipper.state_dict()["accepted_steps"] == 1
        refs = [weakref.ref(each) for each in (*model.modules(), optimizer.optimizer)]
        del model, optimizer
        (method or accelerator.free_memory)()
        gc.collect()  # Accelerate collects before it lets go itself
        assert not any(ref() is not None for ref in refs)


@pytest.mark.parametrize("version", [None, 2])
def test_free_memory_frees_the_models_and_the_next_ones_are_guarded(version):
    run_ranks(2, _free_memory, version)


def _late_scheduler(_):
    pair = Pair()
    schedule = torch.optim.lr_scheduler.StepLR(pair.optimizers[0], 1)
    assert pair.step(actor=math.nan) == [False] and pair.optimizers[0].step_was_skipped
    assert pair.step(actor=1.0) == [True]
    schedule.step()


def test_a_scheduler_can_be_made_after_attach():
    alone(_late_scheduler)
