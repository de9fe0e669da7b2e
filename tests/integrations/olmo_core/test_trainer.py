"""GradClipCallback in OLMo-core's whole Trainer, beside that Trainer without it."""

import math

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("olmo_core")

from olmo_core.optim import AdamWConfig, SkipStepAdamWConfig, SkipStepLionConfig
from olmo_core.train.callbacks import StabilityMonitorCallback
from olmo_core.train.common import StepSkipRange

from fsdp_clip import Sigmas, ZClip
from fsdp_clip.integrations.olmo_core import GradClipCallback

from ...support.accelerator import expect_syncs
from ...support.harness import run_ranks
from ...support.oracle import error_of, near
from ...support.simulation import pose_as_accelerator
from ...support.training import bits
from ...support.watch import Watch
from ..faults import (
    FAULTS,
    assert_has_losses,
    assert_reported,
    assert_watched,
    listen,
    until_it_diverges,
)
from .trainer import ADAMW, MAX_NORM, WORLDS, Run, module_config, tiny_module, trainer_config

NORM, LOSS, SKIPPED = "optim/total grad norm", "train/CE loss", "optim/step skipped"
FAULTS_OF_NAN = {3: "forward", 5: "backward"}
OPTIMIZERS = {
    "adamw": AdamWConfig(**ADAMW),
    "fused": AdamWConfig(**ADAMW, fused=True),
    "skipping": SkipStepAdamWConfig(**ADAMW, rolling_interval_length=8, sigma_factor=100),
    "skipping by tensor": SkipStepAdamWConfig(**ADAMW, foreach=False),
    "skipping lion": SkipStepLionConfig(lr=1e-3),
}


@pytest.fixture(autouse=True)
def _one_file_system(monkeypatch):
    monkeypatch.setenv("OLMO_SHARED_FS", "1")


def make(device, folder, layout="fsdp", kind="adamw", clip=None, faults=None, **settings):
    module = tiny_module(module_config(layout, OPTIMIZERS[kind]), device)
    return Run(module, trainer_config(folder, **settings), clip, faults)


def left_out(steps):
    return {"steps_to_skip": [StepSkipRange(step, step + 1) for step in steps]}


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.weights(), theirs.weights(), rtol=0, atol=1e-5)


def _normal(device, folder, layout, kind):
    clip = GradClipCallback(track="layers", track_weights=True)
    theirs = make(device, folder, layout, kind)
    start = theirs.weights()
    theirs.train()
    ours = make(device, folder, layout, kind, clip).train()
    assert_same_weights(ours, theirs)
    assert (ours.weights() - start).abs().max() > 1e-3
    assert ours.module.max_grad_norm == clip.clipper.max_norm == MAX_NORM
    for key in (NORM, LOSS, "train/PPL", "optim/LR (group 0)"):
        assert len(ours.logged(key)) == 6 and ours.logged(key) == near(theirs.logged(key), 1e-4)
    assert ours.logged(SKIPPED) == dict.fromkeys(range(1, 7), 0)

    last, layers = ours.logs[6], ["embeddings", "blocks.0", "blocks.1"]
    layers += ["lm_head.norm", "lm_head.w_out", *["blocks.2", "blocks.3"] * (layout == "pipeline")]
    assert math.hypot(*(last[f"grad_norm/{name}"] for name in layers)) == near(last[NORM])
    assert last["clip/scale"] == near(MAX_NORM / last[NORM]) and last["weight_norm/blocks.1"] > 0
    assert set(ours.logs[3]) - set(theirs.logs[3]) <= {SKIPPED}


@pytest.mark.parametrize("kind", ["adamw", "skipping"])
@pytest.mark.parametrize("layout", WORLDS)
def test_a_normal_run_ends_with_olmos_own_weights(layout, kind, tmp_path):
    run_ranks(WORLDS[layout], _normal, tmp_path, layout, kind)


def _faulty(device, folder, layout, kind):
    incidents, said, log = [], listen(), folder / "incidents.jsonl"
    clip = GradClipCallback(skip_above=100, blame=True, on_skip=incidents.append, incident_log=log)
    ours = make(device, folder, layout, kind, clip, FAULTS, steps=8).train()
    theirs = make(device, folder, layout, kind, steps=8, **left_out(FAULTS)).train()
    assert_same_weights(ours, theirs)

    assert_reported(ours.is_culprit, incidents, said, log)
    assert ours.logged(SKIPPED) == {step: step in FAULTS for step in range(1, 9)}
    assert ours.logged("clip/skips") == {5: 3, 8: 3}
    assert ours.logs[5]["grad_norm_max"] == ours.logs[4][NORM] > 100
    assert math.isnan(ours.logs[2][NORM]) and math.isnan(ours.logs[2][LOSS])
    assert "train/PPL" not in ours.logs[2]
    assert ours.logs[4]["train/PPL"] == near(math.exp(ours.logs[4][LOSS]))
    assert 4 < ours.logs[4][LOSS] < 6 and ours.logs[4][LOSS] != near(ours.logs[3][LOSS])


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        *((layout, kind) for layout in WORLDS for kind in ("adamw", "skipping")),
        *(("fsdp", kind) for kind in ("fused", "skipping by tensor", "skipping lion")),
    ],
)
def test_a_fault_costs_one_step_and_names_its_rank(layout, kind, tmp_path):
    run_ranks(WORLDS[layout], _faulty, tmp_path, layout, kind)


def _watched(device, folder, kind):
    """The trainer leaves out two steps, so the clipper's 20th is its 22nd."""
    said, log = listen(), folder / "incidents.jsonl"
    clip = GradClipCallback(watch_ranks=True, incident_log=log)
    faults = dict.fromkeys(range(23), "spike") | {5: "forward"}
    run = make(device, folder, "fsdp", kind, clip, faults, steps=22, **left_out([2, 3])).train()
    skip, alarm = assert_watched(run.is_culprit, said, log, step=22)
    assert (skip["step"], skip["suspect_contexts"]["2"]["loss"]) == (5, "nan")
    assert alarm["context"]["lr"] == near(run.logs[22]["optim/LR (group 0)"])
    assert alarm["context"]["loss"] == near(run.logs[22][LOSS], 0.1)  # that is all ranks' mean
    assert run.logs[22]["rank/outlier"] == 2


@pytest.mark.parametrize("kind", ["adamw", "skipping"])
def test_the_watch_names_a_rank_in_the_trainers_own_step(kind, tmp_path):
    run_ranks(3, _watched, tmp_path, kind)


def _beside_their_filter(device, folder):
    """Their window is short here. A NaN in it would skip the next eight steps."""
    faults = {1: "forward", 7: "forward", 9: "backward", 13: "spike"}
    run = make(device, folder, "fsdp", "skipping", GradClipCallback(), faults, steps=14)
    optim, states = run.module.optim, []

    def look(*_):
        seen = [optim.latest_loss, optim.latest_grad_norm]
        seen += [param.grad.to_local() for param in run.module.model.parameters()]
        assert all(each.isfinite().all() for each in seen)

    optim.register_step_pre_hook(look)
    optim.register_step_post_hook(lambda *_: states.append(bits(run.module.model, optim)))
    run.train()
    assert run.logged(SKIPPED) == {step: step in faults for step in range(1, 15)}
    unchanged = [step for step in range(2, 15) if states[step - 1] == states[step - 2]]
    assert unchanged == [7, 9, 13]
    assert run.logs[14]["clip/skips"] == 3  # the spike was left to them


def test_a_skipping_optimizer_still_skips_spikes_and_sees_no_nan(tmp_path):
    run_ranks(2, _beside_their_filter, tmp_path)


def _windows(device, folder):
    faults, monitor = {1: "forward", 2: "backward", 5: "forward"}, StabilityMonitorCallback()
    module = tiny_module(module_config("fsdp", OPTIMIZERS["skipping"]), device)
    config = trainer_config(folder).with_callback("monitor", monitor)
    run = Run(module, config, GradClipCallback(), faults).train()
    assert_same_weights(run, make(device, folder, kind="skipping", **left_out(faults)).train())
    assert run.logged(SKIPPED) == {step: step in faults for step in range(1, 7)}
    assert math.isnan(run.logs[5][LOSS]) and math.isnan(run.logs[5][NORM])

    seen = run.trainer.callbacks["monitor"].state_dict()
    assert seen["loss_history"] == [run.logs[step][LOSS] for step in (2, 3, 4, 6)]
    assert seen["grad_norm_history"] == [run.logs[step][NORM] for step in (3, 4, 6)]
    assert len(module.optim._losses) == 4 and min(module.optim._losses) > 4
    assert min(module.optim._grad_norms) > 0


def test_a_skip_puts_no_nan_and_no_zero_into_olmos_own_windows(tmp_path):
    run_ranks(2, _windows, tmp_path)


def _dead(device, folder, kind):
    assert GradClipCallback().clipper.max_consecutive_skips == 100
    clip, faults = GradClipCallback(max_consecutive_skips=2), dict.fromkeys(range(3, 7), "forward")
    pose_as_accelerator()
    run = make(device, folder, "fsdp", kind, clip, faults)
    assert "3 steps in a row" in error_of(RuntimeError, run.train)
    assert run.trainer.global_step == 5


@pytest.mark.parametrize("kind", ["fused", "skipping"])
def test_a_run_that_only_skips_ends(kind, tmp_path):
    run_ranks(2, _dead, tmp_path, kind)


def _compiled(device, folder, kind="skipping"):
    """As `compile=True` does it, but counting the graphs."""
    pose_as_accelerator()
    run, counter = make(device, folder, "fsdp", kind, GradClipCallback(), FAULTS_OF_NAN), []

    def backend(graph, _):
        counter.append(run.trainer.global_step)
        return graph

    for group in run.module.optim.param_groups:
        group["lr"] = torch.tensor(group["lr"])
    run.module.optim.step = compiled = torch.compile(run.module.optim.step, backend=backend)
    run.train()
    assert counter and max(counter) <= 2 and run.module.optim.step is compiled
    assert_same_weights(run, make(device, folder, "fsdp", kind, **left_out(FAULTS_OF_NAN)).train())


def test_a_compiled_optimizer_skips_and_is_not_compiled_again(tmp_path):
    run_ranks(2, _compiled, tmp_path)


def _costs(device, folder, kind, options, syncs):
    if device.type == "cpu":
        pose_as_accelerator()
    said, clip = listen(), GradClipCallback(skip_above=Sigmas(), track="layers", **options)
    run = make(device, folder, "hsdp", kind, clip, {3: "forward"})
    optim_step, post_train_batch, watched = run.module.optim_step, clip.post_train_batch, []

    def watched_step():
        if run.trainer.global_step in (2, 4) or (run.trainer.global_step == 3 and not syncs):
            with Watch() as watch, expect_syncs(device, syncs):
                optim_step()
                post_train_batch()
            watched.append((len(watch.collectives), watch.computing.count("_foreach_norm")))
        else:
            optim_step()

    run.module.optim_step = watched_step
    run.train()
    assert len(watched) >= 2 and set(watched) == {(1, 1)}
    assert_same_weights(run, make(device, folder, "hsdp", kind, **left_out([3])).train())
    assert run.logged("clip/last_skip_step") == {5: 3, 6: 3}
    if "blame" not in options and dist.get_rank() == 0:
        assert len(said) == 1 and "so far: 1. The last was step 3." in said[0]


@pytest.mark.parametrize(
    ("kind", "options", "syncs"),
    [
        ("fused", {}, 0),
        ("skipping", {}, 0),
        ("adamw", {}, 1),
        ("skipping", {"blame": True}, 1),
        ("fused", {"watch_ranks": True}, 0),
    ],
)
def test_one_norm_pass_one_all_reduce_and_no_sync_unasked(kind, options, syncs, tmp_path):
    run_ranks(4, _costs, tmp_path, kind, options, syncs)


def _adaptive():
    return GradClipCallback(ZClip(MAX_NORM * 50, warmup_steps=2), skip_above=Sigmas())


def _resumed(device, folder):
    faults, said = {2: "backward"}, listen()
    whole = make(device, folder / "whole", clip=_adaptive(), faults=faults).train()
    make(device, folder / "parts", clip=_adaptive(), faults=faults, steps=3, saves=True).train()
    said.clear()
    resumed = make(device, folder / "parts", clip=_adaptive(), saves=True).train()
    assert min(resumed.logged(NORM)) == 4 and said == []
    assert torch.equal(resumed.weights(), whole.weights())
    states = resumed.clip.clipper.state_dict(), whole.clip.clipper.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[0]["norm_count"] == 5 and resumed.logs[6]["clip/last_skip_step"] == 2


def test_a_resumed_run_goes_on_with_the_same_state(tmp_path):
    run_ranks(2, _resumed, tmp_path)


def _added_and_removed(device, folder):
    said = listen()
    make(device, folder / "parts", steps=2, saves=True).train()
    added = make(device, folder / "parts", clip=GradClipCallback(), steps=4, saves=True).train()
    assert added.clip.clipper.state_dict()["accepted_steps"] == 2
    assert sum("starts afresh" in each for each in said) == (dist.get_rank() == 0)
    removed = make(device, folder / "parts", saves=True).train()
    assert min(removed.logged(NORM)) == 5
    assert_same_weights(removed, make(device, folder / "whole").train())


def test_checkpoints_load_with_and_without_the_callback(tmp_path):
    run_ranks(2, _added_and_removed, tmp_path)


def _diverges(device, layout, kind, folder):
    clip = GradClipCallback(stop_on_divergence=True, incident_log=folder / "log")
    run = make(device, folder, layout, kind, clip, steps=70)
    line = until_it_diverges(run.train, lambda: run.trainer.global_step, folder / "log")
    assert_has_losses(line, run.logged(LOSS))


@pytest.mark.parametrize(("layout", "kind"), [("fsdp", "skipping"), ("pipeline", "adamw")])
def test_a_divergence_ends_the_run(layout, kind, tmp_path):
    run_ranks(WORLDS[layout], _diverges, layout, kind, tmp_path, deadline=240)
