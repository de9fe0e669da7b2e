"""An adapter's one line never leaves a run worse off than the framework's own clip would."""

import logging
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

from lightning.pytorch.strategies import ModelParallelStrategy

from fsdp_clip.integrations import accelerate as for_accelerate
from fsdp_clip.integrations import transformers as for_trainer
from fsdp_clip.integrations.lightning import GradClipCallback

from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.optimizers import Eager, TwoPasses, TwoSteps
from ..support.oracle import assert_same_weights, error_of, near
from ..support.training import bits, poison
from . import test_accelerate, test_lightning, test_transformers
from .training import ACCUMULATION, MAX_NORM, STEPS, Regression, act_like_torchrun, samples

SPIKE, LIMIT = 4, 100.0


def with_a_spike(world=1):
    rows = samples(world)
    rows[SPIKE * ACCUMULATION * world]["labels"] *= 1e4
    return rows


def plain_run(rows, world=1, limits=(MAX_NORM,) * STEPS, rates=None):
    """Plain torch, on the steps that are neither NaN nor a spike."""
    model, size = Regression(), ACCUMULATION * world
    optimizer, rates = Eager(model.parameters()), iter(rates or [0.1] * STEPS)
    for step, limit in enumerate(limits):
        optimizer.zero_grad()
        for row in rows[step * size : (step + 1) * size]:
            (model(**row)["loss"] / size).backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), limit) <= LIMIT:
            optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.step()
    return model


def alone(function, *args):
    return run_ranks(1, function, *args)[0]


# Trainer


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


# Accelerate


def prepared(device, kind=Eager, scaled=False):
    logging.disable()
    accelerator, model = test_accelerate.start(device, None, scaled), Regression()
    return accelerator, *accelerator.prepare(model, kind(model.parameters(), 0.1))


def _accelerate_skips(device, way):
    accelerator, model, optimizer = prepared(device, scaled=way == "scaled")
    for_accelerate.attach(accelerator, skip_above=LIMIT)
    rows = with_a_spike(2)
    for step in range(STEPS):

        def closure(step=step):
            for row in rows[dist.get_rank() :: 2][step * ACCUMULATION :][:ACCUMULATION]:
                accelerator.backward(model(**row)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)

        optimizer.step(closure if way == "closure" else closure())
        assert accelerator.optimizer_step_was_skipped == (step in (2, SPIKE))
        optimizer.zero_grad()
    assert_same_weights(model, plain_run(rows, 2))


@pytest.mark.parametrize("way", ["plain", "scaled", "closure"])
def test_accelerate_runs_no_update_on_a_skip(way):
    run_ranks(2, _accelerate_skips, way)


def _local_sgd(device):
    from accelerate.local_sgd import LocalSGD

    ends = []
    for attaches in (True, False):
        accelerator, model, optimizer = prepared(device, torch.optim.SGD)
        if attaches:
            for_accelerate.attach(accelerator)
        with LocalSGD(accelerator, model, local_sgd_steps=2) as local:
            for index, row in enumerate(samples(2)[dist.get_rank() :: 2]):
                with accelerator.accumulate(model):
                    accelerator.backward(model(**row)["loss"])
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                    if attaches or index != 5:  # the step in which one rank has a NaN
                        optimizer.step()
                    optimizer.zero_grad()
                    local.step()
        ends.append(model)
    assert_same_weights(*ends)

    accelerator, model, optimizer = prepared(device)
    for_accelerate.attach(accelerator)
    with accelerator.no_sync(model):
        accelerator.backward(model(**row)["loss"])
        clip = accelerator.clip_grad_norm_
        assert "has not reduced" in error_of(RuntimeError, clip, model.parameters(), 1.0)


def test_local_sgd_runs_as_without_us_and_skips_on_all_ranks():
    run_ranks(2, _local_sgd)


def _used_up(device):
    accelerator, model, _ = prepared(device)
    for_accelerate.attach(accelerator)
    accelerator.backward(model(**samples(2)[0])["loss"])
    with pytest.warns(UserWarning, match="a filter can be read only once") as given:
        accelerator.clip_grad_norm_(filter(None, []), 1.0)
    assert [each.filename for each in given] == [__file__]

    accelerator, *_ = prepared(device, TwoSteps)
    assert "moves the weights between" in error_of(TypeError, for_accelerate.attach, accelerator)


def test_a_used_up_filter_is_named_and_sam_is_refused_under_accelerate():
    run_ranks(2, _used_up)


# Lightning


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
    bad, sound = samples(1)[4], samples(1)[0]
    assert bits(fit(TwoSteps, GradClipCallback(0), [sound])) == bits(Regression())
    ours = fit(TwoPasses, GradClipCallback(0), [bad, sound, bad])
    assert_same_weights(ours, fit(TwoPasses, None, [sound], max_steps=1))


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


def _unnamed_axis(device, framework):
    logging.disable()
    act_like_torchrun(device)
    if framework == "lightning":
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks, model = [GradClipCallback(1.0)], OnOneAxis([])
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=4,
            strategy=strategy,
            callbacks=callbacks,
            max_steps=1,
            **settings,
        )
        trainer.fit(model)
    else:
        accelerator, model = accelerate.Accelerator(cpu=True), Regression()
        fully_shard(model, mesh=mesh_of(device, sp=2, dp=2)["dp"])
        accelerator._models.append(model)  # as `prepare` leaves it on such a mesh
        optimizer = accelerator.prepare(Eager(model.parameters()))
        for_accelerate.attach(accelerator)
        accelerator.backward(model(**samples(2)[0])["loss"])
        if dist.get_rank() == 3:
            poison(model, math.nan)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_same_weights(model, Regression(), 0)


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_the_adapters_reach_ranks_that_no_parameter_names(framework):
    run_ranks(4, _unnamed_axis, framework)
