import math

import pytest
import torch
from expecttest import assert_expected_inline

transformers = pytest.importorskip("transformers")

import fsdp_clip
from fsdp_clip import ZClip
from fsdp_clip.integrations.transformers import attach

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
    act_like_torchrun,
    assert_matches,
    assert_sharded,
    samples,
    shard_under_accelerate,
)


class Weights(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.seen.append(bits(model))


def make_trainer(device, folder, version, world=2, **arguments):
    if world > 1:
        act_like_torchrun(device)
    defaults = {"max_grad_norm": MAX_NORM, "save_strategy": "no", "optim": "adamw_torch"}
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        max_steps=STEPS,
        learning_rate=ADAMW["lr"],
        adam_epsilon=ADAMW["eps"],
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        **defaults | arguments,
    )
    vars(args)["_setup_devices"] = device  # 5.17 says cpu:0, and then cannot load its optimizer
    trainer = transformers.Trainer(Regression(), args, train_dataset=samples(world))
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(
        trainer.train_dataset
    )
    if version:
        shard_under_accelerate(trainer.accelerator, version, device)
        trainer.is_fsdp_enabled = True
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def _train(device, folder, version, max_grad_norm, scaled):
    trainer = make_trainer(device, folder, version, max_grad_norm=max_grad_norm)
    if scaled:  # as under fp16, which accelerate does not offer on the CPU
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
    weights, passes = Weights(), []
    trainer.add_callback(weights)
    trainer.accelerator.clip_grad_norm_ = None  # Trainer's own pass would call this
    measure = fsdp_clip.GradClipper.before_step
    fsdp_clip.GradClipper.before_step = lambda *args: passes.append(1) or measure(*args)
    attach(trainer, track="layers")
    trainer.train()

    if version:
        assert_sharded(trainer.model_wrapped)
    assert_matches(trainer.model_wrapped, logged(trainer, "grad_norm"), max_grad_norm or math.inf)
    assert weights.seen[BAD_STEP] == weights.seen[BAD_STEP - 1] != weights.seen[BAD_STEP + 1]
    assert len(passes) == STEPS
    assert logged(trainer, "clip/skips") == [step >= BAD_STEP for step in range(STEPS)]
    assert 0 < logged(trainer, "grad_norm/layers.1")[0] < logged(trainer, "grad_norm")[0]
    assert not scaled or trainer.accelerator.scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("version", "max_grad_norm", "scaled"),
    [
        (1, MAX_NORM, False),
        (2, MAX_NORM, False),
        (None, MAX_NORM, False),
        (2, 0, False),
        (1, MAX_NORM, True),
        (2, MAX_NORM, True),
    ],
)
def test_trainer_matches_an_unsharded_run(tmp_path, version, max_grad_norm, scaled):
    run_ranks(2, _train, tmp_path, version, max_grad_norm, scaled)


def _resume(device, folder, version, checkpoint):
    trainer = make_trainer(device, folder, version, save_strategy="steps", save_steps=4)
    attach(trainer, max_norm=ZClip(None, warmup_steps=2, z_threshold=0.1))
    trainer.train(resume_from_checkpoint=checkpoint)
    keys = ("clip/threshold", "clip/rate", "clip/skips")
    return [logged(trainer, key)[-2:] for key in keys], bits(trainer.model_wrapped)


@pytest.mark.parametrize("version", [2, None])
def test_the_state_goes_with_the_checkpoint(tmp_path, version):
    whole = run_ranks(2, _resume, tmp_path / "a", version, None)
    assert run_ranks(2, _resume, tmp_path / "b", version, str(tmp_path / "a/checkpoint-4")) == whole
    assert math.inf not in whole[0][0][0]


def _refusals(device, folder):
    trainer = make_trainer(device, folder, None, world=1, save_strategy="steps", save_steps=2)
    trainer.train_dataset = trainer.train_dataset[:4]
    trainer.train()
    messages = [
        error_of(TypeError, attach, object()),
        error_of(ValueError, attach, trainer, track="all"),
    ]
    trainer.args.deepspeed = "config.json"
    messages.append(error_of(ValueError, attach, trainer))
    trainer.args.deepspeed = None
    attach(trainer)
    messages.append(error_of(ValueError, attach, trainer))
    with pytest.warns(UserWarning, match="the clipper starts afresh"):
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4"))
    trainer._get_grad_norm = lambda *args, **kwargs: None  # a loop that we do not know
    messages.append(error_of(RuntimeError, trainer.train))
    return "\n".join(messages)


def test_what_cannot_be_clipped_is_refused(tmp_path):
    assert_expected_inline(
        run_ranks(1, _refusals, tmp_path, backend="gloo")[0],
        """\
object has no _clip_grad_norm, so fsdp_clip cannot take over its clipping. Pass a transformers.Trainer of a supported release.
track must be "parameters", "layers" or a function from a parameter's name to a label, not 'all'.
DEEPSPEED keeps its gradients to itself, so fsdp_clip cannot clip them. Use its own clipping, or train with FSDP or DDP and an ordinary optimizer.
fsdp_clip is already attached to this trainer. Call attach once.
This Trainer is about to step without having called _get_grad_norm, so fsdp_clip has not clipped. Use Trainer's own loop, or GradClipper in yours.""",
    )
