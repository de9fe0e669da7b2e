import json
import math

import pytest
import torch
from expecttest import assert_expected_inline

transformers = pytest.importorskip("transformers")

import fsdp_clip
from fsdp_clip import AdaGC, ZClip
from fsdp_clip.integrations.transformers import attach

from ..support.harness import run_ranks
from ..support.oracle import error_of
from ..support.training import bits
from .training import (
    ACCUMULATION,
    ADAMW,
    BAD_STEP,
    GROUP_LIMITS,
    MAX_NORM,
    STEPS,
    Regression,
    act_like_torchrun,
    assert_matches,
    assert_sharded,
    logged,
    samples,
    shard_under_accelerate,
    skip_unless_it_can_resume,
    warnings_logged,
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
    defaults |= {"logging_steps": 1, "report_to": [], "max_steps": STEPS}
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=ADAMW["lr"],
        adam_epsilon=ADAMW["eps"],
        lr_scheduler_type="constant",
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


def _train(device, folder, version, max_grad_norm, scaled):
    trainer = make_trainer(device, folder, version, max_grad_norm=max_grad_norm)
    if scaled:  # as under fp16, which accelerate does not offer on the CPU
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
    weights, passes = Weights(), []
    trainer.add_callback(weights)
    trainer.accelerator.clip_grad_norm_ = None  # Trainer's own pass would call this
    measure = fsdp_clip.GradClipper.before_step
    fsdp_clip.GradClipper.before_step = lambda *a, **k: passes.append(1) or measure(*a, **k)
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


def _incidents(device, folder, version):
    trainer = make_trainer(device, folder, version, logging_steps=STEPS)
    trainer.train_dataset[4 * ACCUMULATION * 2]["labels"] *= 1e4  # step 5, on rank 0
    seen, options = [], {"skip_above": 100.0, "blame": True, "track_weights": True}
    takeover = attach(trainer, on_skip=seen.append, incident_log=folder / "log", **options)
    with warnings_logged() as reports:
        trainer.train()
    assert reports == [str(incident) for incident in seen if trainer.is_world_process_zero()]
    assert logged(trainer, "grad_norm_max") == [seen[1].total_norm]
    assert logged(trainer, "clip/last_skip_step") == [5] and logged(trainer, "weight_norm")[0] > 0
    assert takeover.clipper.state_dict()["skipped_steps"] == 2


@pytest.mark.parametrize("version", [1, 2, None])
def test_incidents_name_the_step_and_the_rank(tmp_path, version):
    run_ranks(2, _incidents, tmp_path, version)
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(x["step"], x["reason"], x["suspect_ranks"], x["origin"]) for x in lines] == [
        (BAD_STEP + 1, "nonfinite", [1], "head.bias"),
        (5, "spike", [0], None),
    ]


def _groups(device, folder, version):
    trainer = make_trainer(device, folder, version)
    attach(trainer, max_norm=GROUP_LIMITS, clip_by=lambda name: name.partition(".")[0])
    trainer.train()
    assert_matches(trainer.model_wrapped, logged(trainer, "grad_norm"), GROUP_LIMITS)


@pytest.mark.parametrize("version", [1, 2])
def test_a_threshold_for_each_group(tmp_path, version):
    run_ranks(2, _groups, tmp_path, version)


def _resume(device, folder, version, rule, checkpoint):
    trainer = make_trainer(device, folder, version, save_strategy="steps", save_steps=4)
    attach(trainer, max_norm=rule)
    trainer.train(resume_from_checkpoint=checkpoint)
    keys = ("clip/threshold", "clip/rate", "clip/skips", "clip/last_skip_step")
    return [logged(trainer, key)[-2:] for key in keys], bits(trainer.model_wrapped)


@pytest.mark.parametrize(
    ("version", "rule"),
    [
        (2, ZClip(None, warmup_steps=2, z_threshold=0.1)),
        (None, ZClip(None, warmup_steps=2, z_threshold=0.1)),
        (2, AdaGC(warmup_steps=2)),
    ],
)
def test_the_state_goes_with_the_checkpoint(tmp_path, version, rule):
    skip_unless_it_can_resume(version)
    whole = run_ranks(2, _resume, tmp_path / "a", version, rule, None)
    checkpoint = str(tmp_path / "a/checkpoint-4")
    assert run_ranks(2, _resume, tmp_path / "b", version, rule, checkpoint) == whole
    assert math.inf not in whole[0][0][0]


def _refusals(device, folder):
    trainer = make_trainer(device, folder, None, world=1, save_strategy="steps", save_steps=2)
    trainer.train_dataset = trainer.train_dataset[:4]
    trainer.train()
    assert "Pass a transformers.Trainer" in error_of(TypeError, attach, object())
    messages = [error_of(ValueError, attach, trainer, track="all")]
    trainer.args.deepspeed = "config.json"
    messages.append(error_of(ValueError, attach, trainer))
    trainer.args.deepspeed = None
    attach(trainer)
    messages.append(error_of(ValueError, attach, trainer))
    with pytest.warns(UserWarning, match="the clipper starts afresh"):
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4"))
    if hasattr(transformers.Trainer, "_get_grad_norm"):  # without it, we clip in a callback
        trainer._get_grad_norm = lambda *args, **kwargs: None  # a loop that we do not know
        assert "fsdp_clip has not clipped" in error_of(RuntimeError, trainer.train)
    return "\n".join(messages)


def test_what_cannot_be_clipped_is_refused(tmp_path):
    assert_expected_inline(
        run_ranks(1, _refusals, tmp_path, backend="gloo")[0],
        """\
track must be "parameters", "layers" or a function from a parameter's name to a label, not 'all'.
DEEPSPEED keeps its gradients to itself, so fsdp_clip cannot clip them. Use its own clipping, or train with FSDP or DDP and an ordinary optimizer.
fsdp_clip is already attached to this trainer. Call attach once.""",
    )
