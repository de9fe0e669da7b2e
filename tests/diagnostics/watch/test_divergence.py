"""`watch_loss` and `stop_on_divergence`: made-up curves first, and then a real model."""

import json
import math
import random
import socket
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp_clip import Diverged, GradClipper, Sigmas
from fsdp_clip._core import devices

from ...integrations.faults import listen
from ...support.harness import ROOT, run_ranks
from ...support.layouts import build, mesh_of, world_size
from ...support.oracle import error_of, local, near, with_grad
from ...support.training import bits
from ..test_traffic import BYTES_A_RANK, Traffic, Wide, needs_fake_ranks

sys.path.append(str(ROOT / "examples"))
import tiny_transformer


def healthy(steps, seed=0, noise=0.03, spikes=0.0):
    """It falls fast at first. Some steps have a single spike."""
    rng = random.Random(seed)
    return [
        (3 + 8 / (1 + step / 10)) * (rng.gauss(1, noise) + (rng.random() < spikes) * rng.random())
        for step in range(steps)
    ]


def times(losses, factor):
    """`factor` gets the step's number, from 1."""
    return [loss * factor(step) for step, loss in enumerate(losses, 1)]


def watcher(**options):
    return GradClipper(with_grad(torch.ones(1)), None, watch_loss=True, **options)


def reports(losses, clipper=None):
    """The step of each, with its last good step."""
    clipper = clipper or watcher()
    incidents = [each for loss in losses for each in clipper.clip_(loss=loss).incidents]
    return [(each.step, each.last_good_step) for each in incidents if each.reason == "diverged"]


HEALTHY = {
    "steady": healthy(2500),
    "noisy, with spikes": healthy(2500, noise=0.15, spikes=0.05),
    "a drop at each epoch": times(healthy(900), lambda step: 0.4 ** (step // 300)),
    "a short bump": times(healthy(400), lambda step: 5 if 200 <= step < 209 else 1),
    "three sources in turn": times(healthy(600), lambda step: (1, 2, 0.5)[step % 3]),
    "negative": [loss - 20 for loss in healthy(400)],
    "zero": [0.0] * 200,
    "some are NaN": times(healthy(400), lambda step: 1 if step % 4 else math.nan),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_alarm(name):
    assert reports(HEALTHY[name]) == []


@pytest.mark.parametrize("first", [41, 95, 100, 101, 102, 151, 248])
@pytest.mark.parametrize("factor", [2, 1e30, math.inf, math.nan])
def test_a_jump_is_reported_once_within_20_steps_with_the_step_two_before_it(first, factor):
    losses = times(healthy(700), lambda step: factor if step >= first else 1)
    assert reports(losses) == [(math.ceil((first + 9) / 10) * 10, first - 2)]


def test_a_jump_of_a_negative_loss_and_a_nan_from_the_start():
    assert reports([-5.0] * 64 + [-4.0] * 40) == [(80, 63)]
    assert reports([math.nan] * 400) == [(10, 0)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rate", "within"), [(1e-2, 30), (1e-3, 180), (3e-4, 500)])
def test_a_slow_rise_is_reported_once_and_traced_back(rate, within, seed):
    losses = times(healthy(1800, seed), lambda step: (1 + rate) ** max(step - 800, 0))
    ((step, last_good),) = reports(losses)
    assert 800 < step <= 800 + within
    assert last_good > 650 and (1 + rate) ** (last_good - 800) < 1.06  # twice the noise


def test_each_episode_is_reported():
    losses = times(healthy(400), lambda step: 9 if 103 <= step < 140 or 173 <= step < 300 else 1)
    assert reports(losses) == [(120, 101), (190, 171)]


def test_a_run_that_has_settled_after_a_change_of_data_is_watched_again():
    losses = times(
        healthy(900), lambda step: (1.5 if step >= 203 else 1) * (9 if step >= 603 else 1)
    )
    assert reports(losses) == [(220, 201), (620, 601)]


def test_loading_a_state_clears_the_history_and_begins_an_attempt(tmp_path):
    clipper = watcher(incident_log=tmp_path / "log")
    assert reports([1.0] * 55, clipper) == []
    state = clipper.state_dict()
    assert reports([9.0] * 15, clipper) == [(70, 54)]
    clipper.load_state_dict(state)
    assert reports([9.0] * 30 + [90.0] * 10, clipper) == [(95, 84)]
    first, second = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert first["attempt"] != second["attempt"]
    assert second["recent_losses"] == [9] * 23 + [90] * 9 and second["recent_norms"] == [1] * 32


def test_the_loops_own_numbers_and_steps_without_a_loss():
    clipper, incidents = watcher(), []
    for index, loss in enumerate([1.0, 1.0, None] * 20 + [1.0, 1.0] + [9.0] * 18):
        incidents += clipper.clip_(loss=loss, step_number=1000 + 4 * index).incidents
    assert [(each.step, each.last_good_step) for each in incidents] == [(1316, 1240)]


def test_skipped_steps_count_and_the_end_of_the_skips_names_the_same_step(tmp_path):
    seen = []
    clipper = watcher(skip_loss_above=5.0, max_consecutive_skips=30, on_skip=seen.append)
    with pytest.raises(Diverged, match="31 steps in a row") as caught:
        reports([1.0] * 42 + [3.0] * 5 + [9.0] * 40, clipper)
    assert caught.value.last_good_step == 41
    assert [each.last_good_step for each in seen] == [None] * 12 + [41] * 19


def test_the_error_and_the_step_that_it_prevents():
    param, said = with_grad(torch.full((1,), 4.0)), listen()
    clipper, optimizer = (
        GradClipper(param, 1.0, stop_on_divergence=True),
        torch.optim.SGD([param], 1),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    with pytest.raises(Diverged) as caught:
        for loss in [2.0] * 44 + [54.0] * 40:
            before, param.grad = param.item(), scaler.scale(torch.full((1,), 4.0))
            clipper.step(optimizer, scaler, loss=loss)
    assert (param.item(), param.grad.item(), caught.value.last_good_step) == (before, 4, 43)
    assert_expected_inline(
        str(caught.value),
        """\
Step 60 showed a fault (diverged): the loss has been high for many steps, and is now 54. The last good step is 43.
Before that, the loss was about 2.
Resume from a checkpoint of step 43 or earlier, and leave out the batches that followed, or lower the learning rate. If the data has changed on purpose, pass watch_loss in place of stop_on_divergence.""",
    )
    assert said == [str(caught.value).rpartition("\n")[0]]
    param.grad = scaler.scale(torch.full((1,), 4.0))
    assert clipper.step(optimizer, scaler, loss=54.0).total_norm == 4  # the caller may go on


def test_a_cuda_graph_cannot_hold_it():
    """Simulated. A replay would run none of the Python that keeps the losses."""
    with mock.patch.object(devices, "is_capturing", return_value=True):
        assert "watch_loss" in error_of(RuntimeError, watcher().clip_, loss=1.0)


def _one_of_many(_, world):
    """Simulated. The bytes of the step that reports a divergence."""
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    model = fully_shard(Wide(60), mesh=mesh_of(torch.device("cpu"), replicate=world // 2, shard=2))
    clipper = GradClipper(model, 1.0, watch_loss=True, blame=True)
    model(torch.ones(1)).backward()
    assert reports([1.0] * 40 + [9.0] * 9, clipper) == []
    with Traffic() as traffic:
        assert reports([9.0], clipper) == [(50, 39)]
    return traffic.total


@needs_fake_ranks
def test_the_traffic_of_a_report_grows_with_the_ranks_alone():
    (few,), (many,) = (run_ranks(1, _one_of_many, world, backend=None) for world in (8, 4096))
    assert many - few <= BYTES_A_RANK * (4096 - 8)


def _stops(device, name, log):
    job, rank, world = build(name, device), dist.get_rank(), dist.get_world_size()
    clipper = GradClipper(job.model, 1.0, stop_on_divergence=True, incident_log=log, **job.options)
    # Some ranks sync in every step, and others do not.
    optimizer = torch.optim.AdamW(job.backward().model.parameters(), fused=rank % 2 == 0)
    has_loss = "pipeline" not in name or rank >= world // 2
    with pytest.raises(Diverged) as caught:
        for step, loss in enumerate(healthy(100, rank), 1):
            loss = loss * (9 if step >= 57 else 1) if has_loss else None
            weights = bits(job.model) if step == 70 else None
            clipper.step(optimizer, loss=loss)
    assert bits(job.model) == weights
    return step, caught.value.last_good_step, str(caught.value)


@pytest.mark.parametrize("name", ["fsdp1-full_shard", "hsdp", "ddp", "pipeline-fsdp2"])
def test_every_rank_stops_in_the_same_step(ranks, name, tmp_path):
    ((step, last_good, _),) = set(ranks(world_size(name), _stops, name, tmp_path / "log"))
    line = json.loads((tmp_path / "log").read_text())
    assert (step, last_good) == (line["step"], line["last_good_step"]) == (70, 55)
    assert (line["reason"], line["skipped"], line["suspect_ranks"]) == ("diverged", False, [])


# For the last rank and then the others, the factor of the loss and that of the gradient.
CAUSES = {
    "all at once": (lambda step: (9 if step >= 53 else 1, 1),) * 2,
    "its loss for good": (lambda step: (9 if step >= 53 else 1, 1), lambda step: (1, 1)),
    "its loss is NaN": (lambda step: (math.nan if step >= 53 else 1, 1), lambda step: (1, 1)),
    "its loss first": (
        lambda step: (9 if step >= 53 else 1, 1),
        lambda step: (9 if step >= 54 else 1, 1),
    ),
    "its norm first": (
        lambda step: (9 if step >= 53 else 1, 30 if step == 52 else 1),
        lambda step: (9 if step >= 53 else 1, 1),
    ),
    "its norm afterwards": (
        lambda step: (9 if step >= 53 else 1, 1000 if step >= 53 else 1),
        lambda step: (9 if step >= 53 else 1, 1),
    ),
    "a stray spike of its loss": (
        lambda step: (9 if step >= 57 or step == 53 else 1, 1),
        lambda step: (9 if step >= 57 else 1, 1),
    ),
    "it is always higher": (
        lambda step: (27 if step >= 53 else 3, 10),
        lambda step: (9 if step >= 53 else 1, 1),
    ),
}


def _suspects(device, options):
    model, rank = torch.nn.Linear(4, 1, device=device), dist.get_rank()
    model, found = torch.nn.parallel.DistributedDataParallel(model), {}
    socket.gethostname = lambda: f"node{rank}"
    for cause, (of_last, of_others) in CAUSES.items():
        clipper, incidents = GradClipper(model, 1.0, watch_loss=True, **options), []
        for step, loss in enumerate(healthy(70, rank), 1):
            factor, of_gradient = (of_last if rank == dist.get_world_size() - 1 else of_others)(
                step
            )
            model.zero_grad()
            (model(torch.ones(4, device=device)).sum() * of_gradient).backward()
            incidents += clipper.clip_(loss=loss * factor, context={"rank": rank}).incidents
        (incident,) = [each for each in incidents if each.reason == "diverged"]
        assert incident.last_good_step == 51
        named = incident.explanation.suspect_ranks
        assert incident.explanation.suspect_hosts == [f"node{each}" for each in named]
        assert incident.suspect_contexts == {each: {"rank": each} for each in named}
        found[cause] = named
    return found


@pytest.mark.parametrize(
    ("world", "options"), [(2, {"blame": True}), (2, {}), (4, {"watch_ranks": True})]
)
def test_only_a_rank_whose_own_loss_or_norm_rose_first_is_named(ranks, world, options):
    guilty = {"its loss for good", "its loss is NaN", "its loss first"}
    guilty |= {"its norm first"} if options else set()
    expected = {cause: [world - 1] * (cause in guilty) for cause in CAUSES}
    assert ranks(world, _suspects, options) == [expected] * world


def _idle_before_the_rise(device):
    model, rank = torch.nn.Linear(4, 1, device=device), dist.get_rank()
    options = {"watch_loss": True, "blame": True, "process_group": dist.group.WORLD}
    clipper, incidents = GradClipper(model, 1.0, **options), []
    warnings.filterwarnings("ignore", "No gradient to clip")
    for step, loss in enumerate(healthy(70, rank), 1):
        model.zero_grad()
        if (step, rank) != (52, 1):
            model(torch.ones(4, device=device)).sum().backward()
        incidents += clipper.clip_(loss=loss * (9 if step >= 53 else 1)).incidents
    return [(each.last_good_step, each.explanation.suspect_ranks) for each in incidents]


def test_a_rank_without_a_gradient_in_the_damaging_step_is_no_suspect(ranks):
    assert ranks(2, _idle_before_the_rise) == [[(51, [])]] * 2


def _too_high_a_rate(device, watches):
    model = fully_shard(tiny_transformer.Transformer().to(device), mesh=mesh_of(device, dp=2))
    optimizer, incidents, losses = torch.optim.AdamW(model.parameters()), [], []
    options = {"skip_above": Sigmas(), "blame": True, "on_skip": id, "watch_loss": watches}
    clipper = GradClipper(model, 1.0, **options)
    for step in range(1, 111):
        optimizer.param_groups[0]["lr"] = 3.0 if 63 <= step < 93 else 3e-3
        tokens = tiny_transformer.batch(step, dist.get_rank(), size=2).to(device)
        loss = tiny_transformer.loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        (loss * (1e4 if step in (50, 70) and dist.get_rank() else 1)).backward()
        incidents += clipper.step(optimizer, loss=loss).incidents
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / 2)
        losses.append(mean.item())
    weights = torch.cat([local(param).detach().flatten() for param in model.parameters()])
    return incidents, losses, weights.cpu()


def _with_and_without(device):
    (incidents, losses, weights), (others, _, unwatched) = (
        _too_high_a_rate(device, watches) for watches in (True, False)
    )
    assert torch.equal(weights, unwatched) and losses[-1] > 3 * losses[60]
    (found,) = [each for each in incidents if each.reason == "diverged"]
    assert (found.step, found.last_good_step) == (80, 62)
    assert [*found.recent_losses, found.loss] == near(losses[47:80])
    assert len(found.recent_norms) == 32
    assert all(len(each.explanation.rank_norms) == 2 for each in incidents if each.skipped)

    def accusing(reports):
        return {each.step for each in reports if each.explanation.suspect_ranks}

    assert accusing(others) >= {50, 70}
    assert accusing(incidents) == {step for step in accusing(others) if step <= 63}


@pytest.mark.slow
def test_a_real_divergence_accuses_nobody_and_watching_changes_no_step(ranks):
    ranks(2, _with_and_without)


def _pair(device):
    job, incidents = build("fsdp2", device), []
    socket.gethostname = lambda: f"node{dist.get_rank()}"
    clipper = GradClipper(job.model, 1.0, watch_ranks=True)
    for step in range(1, 81):
        job.model.zero_grad()
        (job.loss(step) * (10 if step > 20 and dist.get_rank() else 1)).backward()
        incidents += clipper.clip_().incidents
    (incident,) = incidents
    assert incident.explanation.suspect_ranks == [0, 1]
    return str(incident)


def test_watch_ranks_reports_a_pair():
    (text,) = set(run_ranks(2, _pair))
    assert_expected_inline(
        text,
        """\
Step 40 showed a fault (rank): a rank's own gradient is off, step after step.
Suspect: rank 0 on node0. Its own gradient's norm was under half that of rank 1, its only peer, in 20 of 20 steps.
Suspect: rank 1 on node1. Its own gradient's norm was over twice that of rank 0, its only peer, in 20 of 20 steps.""",
    )
