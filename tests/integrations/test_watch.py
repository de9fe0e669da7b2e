"""`watch_ranks` and the context, in the frameworks that share the main environment."""

import pytest
import torch
import torch.distributed as dist

from ..support.harness import run_ranks
from ..support.oracle import near
from .faults import assert_watched, listen, plant
from .training import ACCUMULATION, ADAMW, BAD_STEP, MAX_NORM, Regression, samples

WORLD = 3


def spoil(model):
    """The last rank's gradient is far too large. Returns a list of this rank's losses."""
    losses = []
    model.register_forward_hook(lambda _, args, output: losses.append(output["loss"].item()))
    if dist.get_rank() == WORLD - 1:
        plant(model.head, lambda: "spike")
    return losses


def check(log, said, losses):
    lines = assert_watched(dist.get_rank() == WORLD - 1, said, log, step=20)
    assert (lines[0]["step"], lines[0]["suspect_contexts"]["2"]["loss"]) == (BAD_STEP + 1, "nan")
    context = {0: lines[-1]["context"], 2: lines[-1]["suspect_contexts"]["2"]}.get(dist.get_rank())
    loss = sum(losses[-ACCUMULATION:]) / ACCUMULATION
    assert context is None or context == near({"loss": loss, "lr": ADAMW["lr"]})


def _transformers(device, folder):
    from fsdp_clip.integrations.transformers import attach

    from .test_transformers import make_trainer

    trainer, said = make_trainer(device, folder, 2, WORLD), listen()
    trainer.args.max_steps, losses = 20, spoil(trainer.model)
    attach(trainer, watch_ranks=True, incident_log=folder / "log")
    trainer.train()
    check(folder / "log", said, losses)
    assert trainer.state.log_history[-2]["rank/outlier"] == WORLD - 1


def test_transformers(tmp_path):
    pytest.importorskip("transformers")
    run_ranks(WORLD, _transformers, tmp_path)


def _lightning(device, folder, scaled):
    from fsdp_clip.integrations.lightning import GradClipCallback

    from .test_lightning import Task, make_trainer

    class Longer(Task):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(samples(WORLD)[self.global_rank :: WORLD] * 4)

    task, said = Longer(), listen()
    losses = spoil(task.model)
    callback = GradClipCallback(MAX_NORM, watch_ranks=True, incident_log=folder / "log")
    make_trainer(device, "ddp", callback, scaled, max_steps=20, devices=WORLD).fit(task)
    check(folder / "log", said, losses)
    assert task.logged[-1]["rank/outlier"] == WORLD - 1


@pytest.mark.parametrize("scaled", [False, True])
def test_lightning(tmp_path, scaled):
    pytest.importorskip("lightning")
    run_ranks(WORLD, _lightning, tmp_path, scaled)


def _accelerate(device, folder):
    from fsdp_clip.integrations.accelerate import attach

    from .test_accelerate import start

    accelerator, model, said, logs = start(device, None), Regression(), listen(), []
    losses, accelerator.log = spoil(model), logs.append
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
    attach(accelerator, watch_ranks=True, incident_log=folder / "log")
    rows = (samples(WORLD)[dist.get_rank() :: WORLD] * 4)[: 20 * ACCUMULATION]
    rows[-ACCUMULATION:-ACCUMULATION] = rows[:ACCUMULATION]  # a step without a clip
    for index, row in enumerate(rows):
        with accelerator.accumulate(model):
            accelerator.backward(model(**row)["loss"])
            if accelerator.sync_gradients and index // ACCUMULATION != 19:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.log({})
    check(folder / "log", said, losses)
    assert logs[0]["rank/outlier"] == WORLD - 1


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    run_ranks(WORLD, _accelerate, tmp_path)
