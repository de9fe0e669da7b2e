import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

lightning = pytest.importorskip("lightning")

from lightning.pytorch.plugins import FSDPPrecision, MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from fsdp_clip import ZClip
from fsdp_clip.integrations.lightning import GradClipCallback

from ..support.harness import run_ranks
from ..support.oracle import error_of
from ..support.training import bits
from .training import (
    ACCUMULATION,
    ADAMW,
    BAD_STEP,
    MAX_NORM,
    STEPS,
    Regression,
    Stage,
    act_like_torchrun,
    assert_matches,
    assert_sharded,
    samples,
)


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        policy = ModuleWrapPolicy({Stage})
        return FSDP(model, device_id=self.root_device, auto_wrap_policy=policy, **self.kwargs)


class Task(lightning.LightningModule):
    def __init__(self, fused=False):
        super().__init__()
        self.model, self.fused = Regression(), fused
        self.logged, self.weights = [], []

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.model.layers, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        with torch.autocast(self.device.type, enabled=False):  # loss scaling, without its rounding
            return self.model(**batch)["loss"]

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % ACCUMULATION == 0:
            self.logged.append({k: v.item() for k, v in self.trainer.callback_metrics.items()})
            self.weights.append(bits(self.trainer.model))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trainer.model.parameters(), **ADAMW, fused=self.fused)

    def train_dataloader(self):
        rank, world = self.global_rank, self.trainer.world_size
        done = self.trainer.global_step * ACCUMULATION
        return torch.utils.data.DataLoader(samples(world)[rank::world][done:])


def make_trainer(device, strategy, callback, scaled=False, **options):
    if strategy != "auto":
        act_like_torchrun(device)
    if scaled:
        plugin = (
            FSDPPrecision("16-mixed") if strategy == "fsdp1" else MixedPrecision("16-mixed", "cpu")
        )
        kind = ShardedGradScaler if strategy == "fsdp1" else torch.amp.GradScaler
        plugin.scaler = kind("cpu", init_scale=64.0)
        options["plugins"] = [plugin]
    strategies = {
        "auto": lambda: "auto",
        "ddp": DDPStrategy,
        # A full checkpoint of FSDP1 on the CPU crashes in torch.
        "fsdp1": lambda: FSDPOnCPU(state_dict_type="sharded"),
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    }
    return lightning.Trainer(
        accelerator="cpu",
        devices=1 if strategy == "auto" else 2,
        strategy=strategies[strategy](),
        callbacks=[callback],
        accumulate_grad_batches=ACCUMULATION,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_steps": STEPS} | options,
    )


def _fit(device, strategy, scaled, fused):
    task = Task(fused)
    trainer = make_trainer(device, strategy, GradClipCallback(MAX_NORM, track="layers"), scaled)
    trainer.fit(task)
    if "fsdp" in strategy:
        assert_sharded(trainer.model)
    assert_matches(trainer.model, [entry["grad_norm"] for entry in task.logged])
    assert task.weights[BAD_STEP] == task.weights[BAD_STEP - 1] != task.weights[BAD_STEP + 1]
    assert task.logged[-1]["clip/skips"] == 1 and task.logged[-1]["grad_norm/model.layers.0"] > 0
    assert not scaled or trainer.precision_plugin.scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("strategy", "scaled", "fused"),
    [
        *((strategy, False, False) for strategy in ("auto", "ddp", "fsdp1", "fsdp2")),
        *((strategy, True, fused) for strategy in ("ddp", "fsdp1") for fused in (False, True)),
    ],
)
def test_fit_matches_an_unsharded_run(strategy, scaled, fused):
    run_ranks(1 if strategy == "auto" else 2, _fit, strategy, scaled, fused)


def _resume(device, strategy, path):
    def fit(steps, checkpoint=None):
        task, callback = Task(), GradClipCallback(ZClip(None, warmup_steps=2, z_threshold=0.1))
        trainer = make_trainer(device, strategy, callback, max_steps=steps)
        if checkpoint:  # Lightning starts the data again, and counts on from where it was
            task.train_dataloader = lambda: torch.utils.data.DataLoader(
                samples(2)[trainer.global_rank :: 2][4 * ACCUMULATION :] * 3
            )
        trainer.fit(task, ckpt_path=checkpoint)
        return trainer, task

    whole = fit(STEPS)[1]
    fit(4)[0].save_checkpoint(path)
    resumed = fit(STEPS, path)[1]
    assert resumed.logged == whole.logged[4:] and resumed.weights == whole.weights[4:]
    assert resumed.logged[0]["clip/threshold"] < math.inf


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_the_state_goes_with_the_checkpoint(tmp_path, strategy):
    run_ranks(2, _resume, strategy, tmp_path / "checkpoint")


class TwoOptimizers(Task):
    automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters()) for part in self.model.children()]


class Idle(Task):
    def training_step(self, batch, index):
        return None


def _refusals(device):
    callback = GradClipCallback(1.0)
    make_trainer(device, "auto", callback).fit(Idle())
    assert callback.state_dict()["accepted_steps"] == 0
    both = make_trainer(device, "auto", callback, gradient_clip_val=1.0)
    manual = make_trainer(device, "auto", callback)
    manual.accumulate_grad_batches = 1
    messages = [
        error_of(ValueError, both.fit, Task()),
        error_of(ValueError, manual.fit, TwoOptimizers()),
        error_of(ValueError, GradClipCallback, -1.0),
    ]
    return "\n".join(messages)


def test_what_cannot_be_clipped_is_refused():
    assert_expected_inline(
        run_ranks(1, _refusals)[0],
        """\
GradClipCallback and gradient_clip_val would both clip. Remove gradient_clip_val from the Trainer.
GradClipCallback guards one optimizer, as it cannot tell which of several step together. Call GradClipper.step in your training_step instead.
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.""",
    )
