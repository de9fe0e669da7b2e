"""Trainer's one line never leaves a run worse off than its own clip would."""

import logging
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

transformers = pytest.importorskip("transformers")


from fsdp_clip.integrations import transformers as for_trainer

from ..support.harness import run_ranks
from ..support.optimizers import Eager
from ..support.oracle import assert_same_weights, error_of
from ..support.training import bits
from . import test_transformers
from .spiky import LIMIT, SPIKE, alone, plain_run, with_a_spike
from .training import STEPS, Regression, samples


def eager_trainer(device, folder, rows, world=1, **arguments):
    logging.disable()
    trainer = test_transformers.make_trainer(device, folder, None, world, **arguments)
    trainer.train_dataset, trainer.optimizer = rows, Eager(trainer.model.parameters())
    return trainer


class Flags(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.seen = trainer, []

    def on_step_end(self, *args, **kwargs):
        self.seen.append(self.trainer.accelerator.optimizer_step_was_skipped)


def _trainer_skips(device, folder, scaled):
    world = dist.get_world_size()
    trainer = eager_trainer(device, folder, rows := with_a_spike(world), world)
    trainer.args.lr_scheduler_type = "linear"
    if scaled:
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
    trainer.add_callback(flags := Flags(trainer))
    for_trainer.attach(trainer, skip_above=LIMIT)
    trainer.train()
    rates = [0.1 * (1 - step / STEPS) for step in range(STEPS)]
    assert_same_weights(trainer.model, plain_run(rows, world, rates=rates))
    assert flags.seen == [step in (2, SPIKE) for step in range(STEPS)]


@pytest.mark.parametrize("scaled", [False, True])
def test_trainer_runs_no_update_and_holds_its_schedule_on_a_skip(tmp_path, scaled):
    run_ranks(2, _trainer_skips, tmp_path, scaled)


class WarmUp(transformers.TrainerCallback):
    limits = (0.05, 0.1, 0.2, 0, 0.3, 0.3)

    def on_step_begin(self, args, state, *_, **__):
        args.max_grad_norm = self.limits[state.global_step]


def _limits(device, folder):
    for options, assigned, limits in (
        ({}, None, [limit or math.inf for limit in WarmUp.limits]),
        ({"max_norm": 0}, None, [math.inf] * STEPS),
        ({}, 0.2, [0.2] * STEPS),
    ):
        trainer = eager_trainer(device, folder, rows := samples(1))
        takeover = for_trainer.attach(trainer, **options)
        if assigned:
            takeover.clipper.max_norm = assigned
        else:
            trainer.add_callback(WarmUp())
        trainer.train()
        assert_same_weights(trainer.model, plain_run(rows, limits=limits))


def test_trainers_limit_is_read_in_each_step_and_0_is_off(tmp_path):
    alone(_limits, tmp_path)


def _own_loop(trainer, *args, **kwargs):
    optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
    trainer.model(**samples(1)[0])["loss"].backward()
    optimizer.step()


def _own_update(trainer, *args, **kwargs):
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(trainer.model, samples(1)[0])


def _never_clipped(device, folder):
    for way in (_own_loop, _own_update, "in the backward"):
        trainer = eager_trainer(device, folder, samples(1))
        if callable(way):
            trainer._inner_training_loop = way.__get__(trainer)
        else:
            for param in trainer.model.parameters():
                own = torch.optim.SGD([param], 0.1)
                param.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        for_trainer.attach(trainer)
        assert "fsdp_clip has not clipped" in error_of(RuntimeError, trainer.train)
        assert bits(trainer.model) == bits(Regression())
    _own_loop(eager_trainer(device, folder, samples(1)))  # after the training, all is as before


def test_a_trainer_that_steps_without_our_clip_raises(tmp_path):
    alone(_never_clipped, tmp_path)


def _weights_of_a_loss(device, folder):
    """Their gradients carry the loss scale too, and Trainer does not clip them."""
    ends = []
    for attaches in (True, False):
        trainer = eager_trainer(device, folder, samples(2)[:8] * 2)
        weight = nn.Parameter(torch.ones(()))
        trainer.optimizer.add_param_group({"params": [weight]})
        trainer.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        trainer.compute_loss = lambda model, rows, w=weight, **_: model(**rows)["loss"] * w.square()
        if attaches:
            trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
            for_trainer.attach(trainer)
            warnings.filterwarnings("ignore", "The optimizers hold 1 trainable")
        trainer.train()
        ends.append(nn.ParameterList([weight, *trainer.model.parameters()]))
    assert_same_weights(*ends)
    assert ends[0][0] != 1


def test_a_loss_with_weights_of_its_own_under_a_loss_scaler(tmp_path):
    alone(_weights_of_a_loss, tmp_path)


def _dead_trainer(device, folder):
    trainer = eager_trainer(device, folder, [samples(1)[4]] * 300, max_steps=150)
    trainer.args.logging_steps = 1000
    for_trainer.attach(trainer)
    assert "101 steps in a row" in error_of(RuntimeError, trainer.train)


def test_a_trainer_that_only_skips_ends(tmp_path):
    alone(_dead_trainer, tmp_path)
