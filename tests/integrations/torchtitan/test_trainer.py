"""GuardedOptim in torchtitan's whole Trainer, beside that Trainer without it."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

pytest.importorskip("torchtitan")
pytest.importorskip("torch", minversion="2.14", reason="torchtitan's Trainer needs torch 2.14")

from .trainer import (  # first: it adapts torchtitan to CPUs
    GRAPH,
    LAYOUTS,
    MAX_NORM,
    Run,
    config_for,
)

# isort: split
from torchtitan.components.checkpointer import CheckpointManager

from fsdp_clip import Sigmas, ZClip

from ...support import graphs
from ...support.accelerator import expect_syncs
from ...support.harness import ROOT, run_ranks
from ...support.oracle import error_of, near
from ...support.simulation import pose_as_accelerator
from ...support.watch import Watch
from ..faults import (
    FAULTS,
    assert_has_losses,
    assert_reported,
    assert_watched,
    listen,
    until_it_diverges,
)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.weights(), theirs.weights(), rtol=0, atol=1e-5)


def _normal(_, layout, folder):
    guard = {"track": "layers", "track_weights": True}
    theirs = Run(config_for(folder, layout, steps=3))
    start = theirs.weights()
    theirs.train()
    ours = Run(config_for(folder, layout, guard, steps=3)).train()
    assert_same_weights(ours, theirs)
    assert (ours.weights() - start).abs().max() > 1e-3
    assert ours.logged("grad_norm") == near(theirs.logged("grad_norm"), 1e-4)
    assert set(theirs.logs[3]) < set(ours.logs[3])
    assert ours.logged("lr/AdamW") == theirs.logged("lr/AdamW")
    last = ours.logs[3]
    layers = ["tok_embeddings", "layers.0", "layers.1", "norm", "lm_head"]
    assert math.hypot(*(last[f"grad_norm/{name}"] for name in layers)) == near(last["grad_norm"])
    assert last["clip/scale"] == near(MAX_NORM / last["grad_norm"]) and last["clip/rate"] == 1
    assert last["clip/skips"] == 0 and last["weight_norm/layers.1"] > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_normal_run_ends_with_torchtitans_own_weights(layout, tmp_path):
    run_ranks(LAYOUTS[layout][0], _normal, layout, tmp_path)


def _faulty(_, layout, fused, folder):
    incidents, said, log = [], listen(), folder / "incidents.jsonl"
    guard = {"skip_above": 100.0, "blame": True, "on_skip": incidents.append, "incident_log": log}
    ours = Run(config_for(folder, layout, guard, fused=fused), FAULTS).train()
    theirs = Run(config_for(folder, layout, fused=fused)).leaving_out(FAULTS).train()
    assert_same_weights(ours, theirs)

    assert_reported(ours.is_culprit, incidents, said, log)
    assert ours.logged("clip/skips") == [0, 1, 1, 2, 3, 3]
    assert ours.logged("clip/last_skip_step") == [0, 2, 2, 4, 5, 5]
    assert math.isnan(ours.logs[2]["grad_norm"]) and ours.logs[4]["grad_norm"] > 100


@pytest.mark.parametrize(
    ("layout", "fused"), [*((layout, True) for layout in LAYOUTS), ("fsdp", False)]
)
def test_a_fault_costs_one_step_and_names_its_rank(layout, fused, tmp_path):
    run_ranks(LAYOUTS[layout][0], _faulty, layout, fused, tmp_path)


def _watched(_, layout, folder):
    said, log = listen(), folder / "incidents.jsonl"
    config = config_for(folder, layout, {"watch_ranks": True, "incident_log": log}, steps=20)
    run = Run(config, dict.fromkeys(range(1, 21), "spike")).train()
    mesh = run.engine.parallelism_context.get_mesh("dp")
    # In the pipeline, the fault lies on the last stage, and flows back into the first.
    (line,) = assert_watched(mesh.get_local_rank() == 2, said, log, step=20)
    assert run.logs[20]["rank/outlier"] in line["suspect_ranks"]
    if context := line["suspect_contexts"].get(str(dist.get_rank())):
        has_loss = layout == "fsdp" or dist.get_rank() == 5
        loss = {"loss": run.engine.loss.item()} if has_loss else {}
        assert context == near({"lr": run.logs[20]["lr/AdamW"], **loss})
    assert set(line["suspect_contexts"]) == set(map(str, line["suspect_ranks"]))


@pytest.mark.parametrize(("layout", "world"), [("fsdp", 3), ("pipeline", 6)])
def test_the_watch_names_a_rank_with_its_loss_and_learning_rate(layout, world, tmp_path):
    run_ranks(world, _watched, layout, tmp_path, deadline=300)


def _costs(device, folder, fused, options, syncs):
    pose_as_accelerator()
    said, guard = listen(), {"skip_above": Sigmas(), "track": "layers", **options}
    config = config_for(folder, "hsdp", guard, fused=fused)
    config.metrics.log_freq = 5
    run, watched = Run(config, {3: "forward"}), []
    optim_step = run.engine.optim_step

    def watched_step():
        if run.engine.num_completed_steps + 1 not in ((2, 4, 6) if syncs else (2, 3, 4, 6)):
            return optim_step()
        with Watch() as watch, expect_syncs(device, syncs):
            norm = optim_step()
        watched.append((len(watch.collectives), watch.computing.count("_foreach_norm")))
        return norm

    run.engine.optim_step = watched_step
    run.train()
    assert len(watched) >= 3 and set(watched) == {(1, 1)}
    assert_same_weights(run, Run(config_for(folder, "hsdp", fused=fused)).leaving_out([3]).train())
    assert list(run.logs) == [1, 5] and run.logged("clip/last_skip_step") == [0, 3]
    assert (
        run.logs[5]["clip/skips"] == 1 and run.logs[5]["grad_norm_max"] >= run.logs[5]["grad_norm"]
    )
    if "blame" not in options and dist.get_rank() == 0:
        assert len(said) == 1 and "so far: 1. The last was step 3." in said[0]


@pytest.mark.parametrize(
    ("fused", "options", "syncs"),
    [(True, {}, 0), (False, {}, 1), (True, {"blame": True}, 1), (True, {"watch_ranks": True}, 0)],
)
def test_one_norm_pass_one_all_reduce_and_no_sync_unasked(fused, options, syncs, tmp_path):
    run_ranks(4, _costs, tmp_path, fused, options, syncs)


def under_a_graph(device, run):
    """Simulated: the update is warmed up, recorded and replayed as torchtitan does on a GPU."""
    optim, loss, replays = run.optim, torch.zeros(()), []
    for group in (group for member in optim.optimizers for group in member.param_groups):
        group["lr"] = torch.tensor(group["lr"])
    (keeps_gradients,) = (name for name in vars(run.engine) if "graph_per_microbatch" in name)
    setattr(run.engine, keeps_gradients, True)

    def update(given):
        loss.copy_(given)
        if run.engine.num_completed_steps < 2:
            return optim._update(loss)
        if not replays:
            replays.append(graphs.record(device, lambda: optim._update(loss)))
        return replays[0]()

    optim._run_update = update
    return run


def _graphed(device, folder):
    pose_as_accelerator()
    faults, guard = {4: "forward", 6: "spike"}, {"skip_above": 100.0, GRAPH: True}
    run = under_a_graph(device, Run(config_for(folder, guard=guard, steps=7), faults)).train()
    theirs = Run(config_for(folder, steps=7)).leaving_out(faults).train()
    assert_same_weights(run, theirs)
    assert run.logged("clip/last_skip_step") == [0, 0, 0, 4, 4, 6, 6]
    assert run.logged("clip/skips") == [0, 0, 0, 1, 1, 2, 2]
    assert run.logs[7]["grad_norm"] == near(theirs.logs[7]["grad_norm"], 1e-4)


def test_skips_and_logs_under_its_cuda_graph(tmp_path):
    run_ranks(2, _graphed, tmp_path)


def _dead(device, folder, is_graphed):
    pose_as_accelerator()
    assert config_for(folder, guard={}).optim.max_consecutive_skips == 100
    config = config_for(folder, guard={"max_consecutive_skips": 2, GRAPH: is_graphed}, steps=12)
    config.metrics.log_freq = 4
    run = Run(config, dict.fromkeys(range(3, 13), "forward"))
    message = error_of(RuntimeError, (under_a_graph(device, run) if is_graphed else run).train)
    assert_same_weights(run, Run(config_for(folder, steps=2)).train())
    assert "(nonfinite)" in message
    return int(message.split()[0])


@pytest.mark.parametrize(("is_graphed", "skips"), [(False, 3), (True, 6)])
def test_a_run_that_only_skips_ends_and_under_a_graph_at_the_next_log(is_graphed, skips, tmp_path):
    assert run_ranks(2, _dead, tmp_path, is_graphed) == [skips] * 2


def _bad_loss(_, folder):
    run = Run(config_for(folder, "pipeline", {}, steps=3))
    optim_step = run.engine.optim_step

    def spoilt():
        if run.engine.num_completed_steps == 1 and dist.get_rank() == 3:
            run.engine.loss = run.engine.loss * math.inf
        return optim_step()

    run.engine.optim_step = spoilt
    run.train()
    assert run.logged("clip/skips") == [0, 1, 1] and math.isfinite(run.logs[2]["grad_norm"])
    assert_same_weights(run, Run(config_for(folder, "pipeline", steps=3)).leaving_out([2]).train())


def test_a_loss_that_is_not_finite_on_one_rank_skips_on_all(tmp_path):
    run_ranks(4, _bad_loss, tmp_path)


MANAGERS = {
    "dcp": CheckpointManager.Config,
    "async": functools.partial(CheckpointManager.Config, async_mode="async"),
}


def saving(config, manager="dcp"):
    config.checkpointer = MANAGERS[manager](interval=2, last_save_model_only=False, keep_latest_k=0)
    return config


ADAPTIVE = {"max_norm": ZClip(warmup_steps=2), "skip_above": Sigmas()}


def _resumed(_, folder, layout, manager):
    faults, said = {2: "backward"}, listen()
    whole = Run(config_for(folder / "whole", layout, ADAPTIVE), faults).train()
    parts = functools.partial(config_for, folder / "parts", layout, ADAPTIVE)
    stopped = saving(parts(steps=5), manager)
    Run(stopped, faults).train()
    said.clear()
    config = saving(parts(), manager)
    config.checkpointer.load_step = 4
    resumed = Run(config).train()
    assert list(resumed.logs) == [5, 6] and said == []
    assert torch.equal(resumed.weights(), whole.weights())
    states = resumed.optim.clipper.state_dict(), whole.optim.clipper.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[0]["norm_count"] == 5 and resumed.logs[6]["clip/last_skip_step"] == 2


@pytest.mark.parametrize(
    ("layout", "manager"), [*(("fsdp", each) for each in MANAGERS), ("pipeline", "dcp")]
)
def test_a_resumed_run_goes_on_with_the_same_state(layout, manager, tmp_path):
    run_ranks(LAYOUTS[layout][0], _resumed, tmp_path, layout, manager)


def _added_and_removed(_, folder):
    said = listen()
    Run(saving(config_for(folder / "parts", steps=2))).train()
    added = Run(saving(config_for(folder / "parts", guard={}, steps=4))).train()
    assert list(added.logs) == [3, 4] and added.optim.clipper.state_dict()["accepted_steps"] == 2
    assert sum("starts afresh" in each for each in said) == (dist.get_rank() == 0)
    removed = Run(saving(config_for(folder / "parts"))).train()
    assert list(removed.logs) == [5, 6]
    assert_same_weights(removed, Run(config_for(folder / "whole")).train())


def test_checkpoints_load_with_and_without_the_adapter(tmp_path):
    run_ranks(2, _added_and_removed, tmp_path)
    files = list(tmp_path.glob("parts/*/step-4/*"))
    assert files and not any(b"fsdp_clip" in file.read_bytes() for file in files)


def _from_the_third_release(_, folder):
    run = Run(config_for(folder, guard={"skip_above": Sigmas()}))
    count = torch.load(ROOT / "tests/data/release_3/count.pt", weights_only=False)
    run.optim.lr_schedulers.load_state_dict({"last_epoch": count})
    state = run.optim.clipper.state_dict()
    assert (state["skipped_steps"], state["skip_above.recorded"]) == (1, 2)


def test_the_state_in_a_checkpoint_of_the_third_release_loads(tmp_path):
    run_ranks(2, _from_the_third_release, tmp_path)


def _dry_run(_, folder):
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    run = Run(config_for(folder, "hsdp", {"track": "layers"}, steps=2)).train()
    assert list(run.logs) == [1, 2] and "grad_norm/layers.1" in run.logs[2]


def test_a_dry_run_of_a_larger_job(tmp_path):
    run_ranks(1, _dry_run, tmp_path, backend=None)


def _diverges(_, layout, folder):
    guard = {"stop_on_divergence": True, "incident_log": folder / "log"}
    config = config_for(folder, layout, guard, steps=70)
    config.optim.lr_scheduler.total_steps = 70
    run = Run(config)
    line = until_it_diverges(run.train, lambda: run.engine.num_completed_steps + 1, folder / "log")
    if dist.get_rank() == dist.get_world_size() - 1:  # in the last stage
        losses = {step: row["loss_metrics/global_avg_loss"] for step, row in run.logs.items()}
        assert_has_losses(line, losses)


@pytest.mark.parametrize("layout", ["fsdp", "pipeline"])
def test_a_divergence_ends_the_run(layout, tmp_path):
    run_ranks(LAYOUTS[layout][0], _diverges, layout, tmp_path, deadline=240)
