"""Lightning's one line never leaves a run worse off than its own clip would."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

lightning = pytest.importorskip("lightning")

from lightning.pytorch.strategies import ModelParallelStrategy

from fsdp_clip.integrations.lightning import GradClipCallback

from ..support.harness import run_ranks
from ..support.optimizers import Eager, TwoPasses, TwoSteps
from ..support.oracle import assert_same_weights, error_of, near
from ..support.training import bits, poison
from . import test_lightning
from .spiky import LIMIT, alone, plain_run, with_a_spike
from .training import ACCUMULATION, MAX_NORM, STEPS, Regression, act_like_torchrun, samples


class Task(test_lightning.Task):
    def __init__(self, rows, kind=Eager):
        super().__init__()
        self.rows, self.kind = rows, kind

    def configure_optimizers(self):
        return self.kind(self.trainer.model.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows[self.global_rank :: self.trainer.world_size])


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index) / ACCUMULATION)
        if (index + 1) % ACCUMULATION == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


def _lightning_skips(device, strategy, scaled, kind):
    logging.disable()
    world = dist.get_world_size()
    task, callback = kind(rows := with_a_spike(world)), GradClipCallback(MAX_NORM, skip_above=LIMIT)
    options = {"accumulate_grad_batches": 1} if kind is Manual else {}
    trainer = test_lightning.make_trainer(device, strategy, callback, scaled, **options)
    trainer.fit(task)
    assert_same_weights(trainer.model, plain_run(rows, world))
    assert trainer.global_step == STEPS and task.logged[-1]["clip/skips"] == 2


@pytest.mark.parametrize(
    ("strategy", "scaled", "kind"),
    [("ddp", False, Task), ("ddp", True, Task), ("fsdp2", False, Task), ("auto", False, Manual)],
)
def test_lightning_runs_no_update_on_a_skip(strategy, scaled, kind):
    run_ranks(1 if strategy == "auto" else 2, _lightning_skips, strategy, scaled, kind)


class Unwrapped(Manual):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


def _past_the_hooks(device):
    trainer = test_lightning.make_trainer(device, "auto", GradClipCallback(1.0))
    trainer.accumulate_grad_batches = 1
    assert "fsdp_clip has not clipped" in error_of(RuntimeError, trainer.fit, Unwrapped(samples(1)))


def test_a_module_that_steps_past_lightnings_hooks_raises():
    alone(_past_the_hooks)


class Dividing(Task):
    def on_before_optimizer_step(self, optimizer):
        grads = [param.grad for param in self.parameters()]
        self.log("grad_norm", torch.nn.utils.get_total_norm(grads), prog_bar=True)
        for grad in grads:
            grad /= 3


def _module_has_hooks(device, limit):
    ours, theirs = (Dividing(samples(2)[:8] * 2) for _ in range(2))
    test_lightning.make_trainer(device, "auto", GradClipCallback(limit)).fit(ours)
    test_lightning.make_trainer(device, "auto", None, gradient_clip_val=limit).fit(theirs)
    assert_same_weights(ours, theirs)
    norms = [[entry["grad_norm"] for entry in task.logged] for task in (ours, theirs)]
    assert norms[0] == near(norms[1]) and "clip/skips" in ours.logged[-1]


@pytest.mark.parametrize("limit", [0.1, 0])
def test_lightning_clips_after_the_modules_hook_and_0_is_off(limit):
    alone(_module_has_hooks, limit)


def _sam(device):
    def fit(kind, callback, rows, **options):
        task = Task(rows, kind)
        options["accumulate_grad_batches"] = 1
        trainer = test_lightning.make_trainer(device, "auto", callback, **options)
        if callback:
            assert "moves the weights between" in error_of(TypeError, trainer.fit, task)
        else:
            trainer.fit(task)
        return task

    logging.disable()
    bad, normal = samples(1)[4], samples(1)[0]
    assert bits(fit(TwoSteps, GradClipCallback(0), [normal])) == bits(Regression())
    ours = fit(TwoPasses, GradClipCallback(0), [bad, normal, bad])
    assert_same_weights(ours, fit(TwoPasses, None, [normal], max_steps=1))


def test_sam_is_refused_under_lightning_with_its_weights_in_place():
    alone(_sam)


class OnOneAxis(Task):
    """The other axis holds copies, and no parameter names it."""

    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return torch.utils.data.DataLoader(samples(2)[:4])

    def on_after_backward(self):
        if self.global_rank == 3:
            poison(self.model, math.nan)


def _unnamed_axis(device):
    logging.disable()
    act_like_torchrun(device)
    strategy, task = (
        ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2),
        OnOneAxis([]),
    )
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    settings = {"accelerator": "cpu", "devices": 4, "strategy": strategy, "max_steps": 1, **off}
    lightning.Trainer(callbacks=[GradClipCallback(1.0)], **settings).fit(task)
    assert_same_weights(task, Regression(), 0)


def test_it_reaches_ranks_that_no_parameter_names():
    run_ranks(4, _unnamed_axis)
