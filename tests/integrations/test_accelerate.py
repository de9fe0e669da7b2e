import logging
import math

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

accelerate = pytest.importorskip("accelerate")

from fsdp_clip import AdaGC, ZClip
from fsdp_clip.integrations.accelerate import attach

from ..core.torch_names.hiding import hidden
from ..support.harness import run_ranks
from ..support.oracle import assert_same_weights, error_of, near, true_norm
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
    skip_unless_it_can_resume,
    warnings_logged,
)


def start(device, version, scaled=False):
    act_like_torchrun(device)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    if version:
        shard_under_accelerate(accelerator, version, device)
    if scaled:  # as under fp16, which accelerate does not offer on the CPU
        accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
    return accelerator


class Loop:
    def __init__(self, device, version, scaled=False, fused=False):
        self.accelerator, model = start(device, version, scaled), Regression()
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=fused)
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        self.model, self.optimizer, self.schedule = self.accelerator.prepare(
            model, optimizer, schedule
        )
        self.norms, self.skips = [], []

    def train(self, steps, max_norm=MAX_NORM):
        accelerator, rows = self.accelerator, samples(2)[dist.get_rank() :: 2]
        for row in (rows[step * ACCUMULATION + i] for step in steps for i in range(ACCUMULATION)):
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(**row)["loss"])
                if accelerator.sync_gradients:
                    measured = accelerator.clip_grad_norm_(self.model.parameters(), math.inf)
                    norm = accelerator.clip_grad_norm_(self.model.parameters(), max_norm)
                    assert measured.item() == near(norm.item())
                    self.norms.append(norm.item())
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
            if accelerator.sync_gradients:
                self.skips.append(accelerator.optimizer_step_was_skipped)


def _train(device, version, scaled, fused):
    loop, logs = Loop(device, version, scaled, fused), []
    loop.accelerator.log = logs.append
    clipper = attach(loop.accelerator, track="layers", blame=True).clipper
    with warnings_logged() as reports:
        loop.train(range(STEPS))
    loop.accelerator.log({"loss": 1.0})

    if version:
        assert_sharded(loop.model)
    assert_matches(loop.model, loop.norms)
    assert loop.skips == [step == BAD_STEP for step in range(STEPS)]
    assert loop.schedule.scheduler.last_epoch == 2 * (STEPS - 1)  # it counts for each rank
    assert clipper.state_dict()["accepted_steps"] == STEPS - 1
    assert not scaled or loop.accelerator.scaler.get_scale() == 32
    assert len(reports) == (dist.get_rank() == 0 and not scaled)
    assert all(f"Step {BAD_STEP + 1} " in each and "Suspect: rank 1" in each for each in reports)
    (entry,) = logs
    assert entry["grad_norm_max"] == max(norm for norm in loop.norms if not math.isnan(norm))
    assert entry["clip/last_skip_step"] == BAD_STEP + 1 and entry["grad_norm/layers.1"] > 0


@pytest.mark.parametrize(
    ("version", "scaled", "fused"),
    [
        *((version, False, False) for version in (None, 1, 2)),
        *((version, True, fused) for version in (None, 1, 2) for fused in (False, True)),
    ],
)
def test_a_loop_matches_an_unsharded_run(version, scaled, fused):
    run_ranks(2, _train, version, scaled, fused)


def _own_max_norm(device):
    loop = Loop(device, 2)
    attach(loop.accelerator, max_norm=MAX_NORM)
    loop.train(range(STEPS), max_norm=1e-3)
    assert_matches(loop.model, loop.norms)


def test_a_max_norm_among_the_options_wins():
    run_ranks(2, _own_max_norm)


def _resume(device, folder, version, rule, first):
    loop = Loop(device, version)
    clipper = attach(loop.accelerator, max_norm=rule).clipper
    if first:
        loop.accelerator.load_state(folder)
    else:
        loop.train(range(4))
        loop.accelerator.save_state(folder)
    loop.train(range(4, STEPS))
    return bits(loop.model), {key: value.tolist() for key, value in clipper.state_dict().items()}


def _without_the_state(device, folder, version):
    loop = Loop(device, version)
    attach(loop.accelerator)
    with pytest.warns(UserWarning, match="the clipper starts afresh"):
        loop.accelerator.load_state(folder)


@pytest.mark.parametrize(
    "rule", [ZClip(None, warmup_steps=2, z_threshold=0.1), AdaGC(warmup_steps=2)]
)
@pytest.mark.parametrize("version", [2, None])
def test_the_state_is_a_file_of_its_own(tmp_path, version, rule):
    skip_unless_it_can_resume(version)
    whole = run_ranks(2, _resume, str(tmp_path), version, rule, 0)
    assert run_ranks(2, _resume, str(tmp_path), version, rule, 4) == whole
    (tmp_path / "fsdp_clip.pt").unlink()
    run_ranks(2, _without_the_state, str(tmp_path), version)


def _parts(device, version, count):
    """Each call clips its own parameters, whether they have one optimizer or one each."""
    accelerator, twin = start(device, version), Regression().double()
    accelerator.gradient_accumulation_steps = 1

    def parts(model):
        return [list(model.layers.parameters()), list(model.head.parameters())]

    def optimizers(model):
        held = parts(model) if count == 2 else [model.parameters()]
        return [torch.optim.SGD(part, lr=0.5) for part in held]

    model = Regression()
    model, *prepared = accelerator.prepare(model, *optimizers(model))
    attach(accelerator)
    for step, rows in enumerate(zip(samples(2)[:8:2], samples(2)[1:8:2], strict=True)):
        loss = model(**rows[dist.get_rank()])["loss"]
        accelerator.backward(loss)
        for row in rows:
            (twin(**{key: value.double() for key, value in row.items()})["loss"] / 2).backward()
        pairs = zip(parts(getattr(model, "module", model)), parts(twin), (0.1, 0.3), strict=True)
        for ours, theirs, limit in list(pairs)[: 1 + step % 2]:
            expected = true_norm(param.grad for param in theirs)
            torch.nn.utils.clip_grad_norm_(theirs, limit)
            assert accelerator.clip_grad_norm_(ours, limit).item() == near(expected)
        for optimizer in (*prepared, *optimizers(twin)):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, twin)


@pytest.mark.parametrize(("version", "count"), [(None, 1), (None, 2), (1, 1), (2, 1)])
def test_each_call_clips_the_parameters_that_it_was_given(version, count):
    run_ranks(2, _parts, version, count)


def _nan_beside_the_clipped_part(device):
    loop = Loop(device, None)
    accelerator, model = loop.accelerator, loop.model.module
    accelerator.gradient_accumulation_steps = 1
    attach(accelerator)
    weights = bits(model)
    accelerator.backward(loop.model(**samples(2)[0])["loss"])
    model.head.bias.grad[0] = math.nan
    logging.disable()
    accelerator.clip_grad_norm_(model.layers.parameters(), 1.0)
    loop.optimizer.step()
    assert accelerator.optimizer_step_was_skipped and bits(model) == weights


def test_a_nan_beside_the_clipped_parameters_is_not_stepped_on():
    run_ranks(2, _nan_beside_the_clipped_part)


def _refusals(device):
    messages = [error_of(TypeError, attach, object())]
    messages.append(error_of(ValueError, attach, start(device, None)))
    accelerator = Loop(device, None).accelerator
    attach(accelerator)
    messages.append(error_of(ValueError, attach, accelerator))
    messages.append(error_of(ValueError, accelerator.clip_grad_norm_, Regression().parameters(), 1))
    return "\n".join(messages)


def test_what_cannot_be_clipped_is_refused():
    assert_expected_inline(
        run_ranks(2, _refusals)[0],
        """\
Expected an accelerate.Accelerator, not object.
This accelerator has no model or no optimizer yet. Call attach after accelerator.prepare(model, optimizer).
fsdp_clip is already attached to this accelerator. Call attach once.
Some of these parameters belong to no prepared model or optimizer. Pass them through accelerator.prepare, or clip them with fsdp_clip.clip_grad_norm_.""",
    )


def _without_the_running_wrapper(device):
    loop = Loop(device, None)
    before = bits(loop.model)
    with hidden(torch.nn.parallel.DistributedDataParallel, "_get_active_ddp_module"):
        message = error_of(RuntimeError, lambda: (attach(loop.accelerator), loop.train([0])))
    assert "_get_active_ddp_module" in message and "fsdp_clip.clip_grad_norm_" in message
    assert bits(loop.model) == before


def test_a_torch_that_hides_ddps_wrapper_is_refused_before_a_step():
    run_ranks(2, _without_the_running_wrapper)
