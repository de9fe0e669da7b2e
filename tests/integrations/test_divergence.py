"""The loss and `stop_on_divergence`, in the frameworks that share the main environment."""

import pytest
import torch
import torch.distributed as dist

from ..support.harness import run_ranks
from .faults import assert_has_losses, until_it_diverges
from .training import ACCUMULATION, ADAMW, MAX_NORM, Regression, logged

STEPS, WORLD = 70, 2


def samples():
    """Their labels are noise around zero, so the loss soon stays at about 1."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(STEPS * ACCUMULATION * WORLD, 32, 6, generator=generator)
    return [{"x": row[:, :4], "labels": row[:, 4:]} for row in rows]


def options(folder):
    return {"stop_on_divergence": True, "incident_log": folder / "log"}


def record_losses(model):
    """Returns a function that gives each step's mean over its micro-batches and the ranks."""
    losses = []
    model.register_forward_hook(lambda _, args, output: losses.append(output["loss"].item()))

    def by_step():
        dist.all_reduce(sums := torch.tensor(losses).view(-1, ACCUMULATION).mean(1))
        return dict(enumerate((sums / WORLD).tolist(), 1))

    return by_step


def _transformers(device, folder):
    from fsdp_clip.integrations.transformers import attach

    from .test_transformers import make_trainer

    trainer = make_trainer(device, folder, 2, max_steps=STEPS)
    trainer.train_dataset = samples()
    attach(trainer, **options(folder))
    line = until_it_diverges(trainer.train, lambda: trainer.state.global_step + 1, folder / "log")
    assert_has_losses(line, dict(enumerate(logged(trainer, "loss"), 1)))


def test_transformers(tmp_path):
    pytest.importorskip("transformers")
    run_ranks(WORLD, _transformers, tmp_path)


def _lightning(device, folder, strategy, scaled):
    from fsdp_clip.integrations.lightning import GradClipCallback

    from .test_lightning import Task, make_trainer

    class Longer(Task):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(samples()[self.global_rank :: WORLD])

    task, callback = Longer(), GradClipCallback(MAX_NORM, **options(folder))
    losses = record_losses(task.model)
    trainer = make_trainer(device, strategy, callback, scaled, max_steps=STEPS)
    if scaled:  # the loss scale changes all the time
        trainer.precision_plugin.scaler.set_growth_interval(7)
    fit, step_now = lambda: trainer.fit(task), lambda: trainer.global_step + 1
    assert_has_losses(until_it_diverges(fit, step_now, folder / "log"), losses())


@pytest.mark.parametrize(("strategy", "scaled"), [("fsdp2", False), ("fsdp1", True), ("ddp", True)])
def test_lightning(tmp_path, strategy, scaled):
    pytest.importorskip("lightning")
    run_ranks(WORLD, _lightning, tmp_path, strategy, scaled)


def _accelerate(device, folder, version, scaled):
    from fsdp_clip.integrations.accelerate import attach

    from .test_accelerate import start

    accelerator, model, done = start(device, version, scaled), Regression(), []
    losses = record_losses(model)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
    attach(accelerator, **options(folder))

    def train():
        for row in samples()[dist.get_rank() :: WORLD]:
            with accelerator.accumulate(model):
                accelerator.backward(model(**row)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()
            done.append(row)

    line = until_it_diverges(train, lambda: len(done) // ACCUMULATION + 1, folder / "log")
    assert_has_losses(line, losses())


@pytest.mark.parametrize(("version", "scaled"), [(2, False), (None, True)])
def test_accelerate(tmp_path, version, scaled):
    pytest.importorskip("accelerate")
    run_ranks(WORLD, _accelerate, tmp_path, version, scaled)
