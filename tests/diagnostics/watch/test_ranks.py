"""A rank that is off, on real processes."""

import copy
import functools
import json
import math
import os
import pickle
import socket
import sys

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper

from ...integrations.faults import listen
from ...support.harness import ROOT, run_ranks
from ...support.layouts import TYPICAL, build, mesh_of, shard, split_layers, start, world_size
from ...support.models import Net, average_gradients, batch
from ...support.oracle import error_of, near, with_grad
from ...support.training import bits
from ..test_blame import own_norms
from .formula import named_in, ratios_of

sys.path.append(str(ROOT / "examples"))
import tiny_transformer


def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def _own_norms(device, name, order):
    job = build(name, device)
    clipper = GradClipper(job.model, 1.0, order, watch_ranks=True, track="layers")
    job.backward()
    result, total = clipper.clip_(), job.true_norm(order)
    job.model.zero_grad()
    job.loss(1).backward()
    clipper.clip_()  # which must leave the first result alone

    expected = own_norms(job)
    assert result.total_norm.item() == near(total) and result.incidents == []
    assert result.rank_norms.tolist() == near(list(expected.values()))
    assert (result.rank_norms.dtype, result.rank_norms.device) == (torch.float32, device)
    ratios, metrics = ratios_of(expected, [list(expected)]), result.metrics()
    assert metrics["rank/outlier"] == max(ratios, key=ratios.get)
    assert metrics["rank/outlier_ratio"] == near(max(ratios.values()))
    assert pickle.loads(pickle.dumps(result)).metrics() == metrics


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((name, 2) for name in ("fsdp2-3-ranks", "hsdp", "ddp", "fsdp1-hybrid_shard-orig")),
        *(("hsdp", order) for order in (1, math.inf)),
        ("ddp", 0),
    ],
)
def test_every_rank_learns_every_ranks_own_norm(ranks, name, order):
    ranks(world_size(name), _own_norms, name, order)


def _beside_blame(device, name):
    job = build(name, device)
    clipper = GradClipper(job.model, 1.0, watch_ranks=True, **job.options)
    result = job.backward() and clipper.clip_()
    assert result.total_norm.item() == near(job.true_norm())
    norms, blamed = result.rank_norms.tolist(), clipper.explain().rank_norms
    assert everyones(norms) == [norms] * dist.get_world_size()
    assert {rank: norms[rank] for rank in blamed} == near(blamed) and min(norms) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TYPICAL if "sdp" in name or name == "ddp"])
def test_on_every_layout_that_blame_knows(ranks, name):
    ranks(world_size(name), _beside_blame, name)


def with_peers(device, name):
    """A job, with the sets of ranks that are peers."""
    job, world = start(device), dist.get_world_size()
    if name in ("hsdp", "fsdp1-hybrid_shard", "ddp", "fsdp2", "fsdp1-full_shard-orig"):
        return build(name, device), [range(world)]
    if name == "replicate":
        replicate(job.model)
    elif name == "by hand":
        job.options = {"process_group": dist.group.WORLD}
        job.after_backward.append(lambda: average_gradients(job.model.parameters()))
    elif name == "tp":
        mesh = mesh_of(device, dp=4, tp=2)
        split_layers(job.model.layers, mesh["tp"])
        shard(job.model, mesh["dp"])
        return job, [range(0, 8, 2), range(1, 8, 2)]
    else:
        mesh = mesh_of(device, pp=2, dp=3)
        job = start(device, Net(depth=1 + 2 * mesh["pp"].get_local_rank()))
        shard(job.model, mesh["dp"])
        job.options = {"pp_mesh": mesh["pp"]}
        if name == "pipeline in one group":
            job.options["process_group"] = dist.group.WORLD
        return job, [range(3), range(3, 6)]
    return job, [range(world)]


def _goes_bad(device, name, log):
    job, peer_sets = with_peers(device, name)
    rank, skips, said = dist.get_rank(), [], listen()
    options = {"on_skip": skips.append, "incident_log": log, **job.options}
    clipper = GradClipper(job.model, 1.0, watch_ranks=True, **options)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=1e-3, foreach=False)
    culprits = [6, 7] if name == "tp" else [dist.get_world_size() - 1]
    incidents, stream = [], []
    for step in range(1, 41):
        factor = 1.0
        if rank in culprits:
            factor = {7: math.nan}.get(step, 0.0 if "fsdp1" in name else 2.0)
        job.model.zero_grad()
        (job.model(batch(step, 0).to(device)) * factor).backward()
        for hook in job.after_backward:
            hook()
        weights = bits(job.model)
        result = clipper.step(optimizer, context={"samples": [step, rank]})
        assert (bits(job.model) == weights) == (step == 7)
        incidents += result.incidents
        stream.append(result.rank_norms.tolist())

    skip, alarm = incidents
    assert skips == [skip] and skip.skipped and not alarm.skipped
    assert (alarm.step, alarm.reason, alarm.explanation.suspect_ranks) == (20, "rank", culprits)
    assert named_in(stream, peer_sets) == {20: culprits} and "in 19 of 19 steps" in str(alarm)
    assert alarm.explanation.suspect_hosts == [socket.gethostname()]
    assert list(alarm.explanation.rank_norms.values()) == near(stream[19])
    assert alarm.context == {"samples": [20, rank]} and len(alarm.recent_norms) == 19
    assert alarm.suspect_contexts == {each: {"samples": [20, each]} for each in culprits}
    assert said == ([] if rank else [str(alarm)])
    alarm.context = None
    return repr(alarm), str(alarm).replace(socket.gethostname(), "node0")


LAYOUTS = {"hsdp": 4, "fsdp1-hybrid_shard": 4, "tp": 8, "pipeline": 6, "pipeline in one group": 6}
LAYOUTS |= dict.fromkeys(["ddp", "replicate", "by hand", "fsdp1-full_shard-orig"], 3)


@pytest.mark.parametrize(
    "name", [n if n == "ddp" else pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS]
)
def test_a_rank_that_is_doubled_or_dead_is_named_once(ranks, name, tmp_path):
    first, *others = ranks(LAYOUTS[name], _goes_bad, name, tmp_path / "log")
    assert all(each == first for each in others)
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(x["step"], x["reason"], x["skipped"], x["context"]) for x in lines] == [
        (7, "nonfinite", True, {"samples": [7, 0]}),
        (20, "rank", False, {"samples": [20, 0]}),
    ]
    if name == "ddp":
        assert_expected_inline(
            first[1],
            """\
Step 20 showed a fault (rank): a rank's own gradient is off, step after step.
Suspect: rank 2 on node0. Its own gradient's norm was above 1.5 times its peers' median in 19 of 19 steps.
Context of rank 2: {"samples": [20, 2]}""",
        )


def _without_a_listener(device):
    model, said = DDP(nn.Linear(2, 1).to(device)), listen()
    clipper, found = GradClipper(model, 1.0, watch_ranks=True), []
    for step in range(1, 21):
        model.zero_grad()
        factor = math.nan if step == 20 else (1, 3, 1)[dist.get_rank()]
        (model(torch.ones(2, device=device)) * factor).backward()
        with torch.inference_mode(step < 3):
            result = clipper.clip_()
        found += result.incidents
    assert result.skipped and [(each.reason, each.skipped) for each in found] == [("rank", False)]
    assert len(said) == (dist.get_rank() == 0) and found[0].suspect_contexts == {}


def test_an_alarm_needs_no_listener_but_a_skip_does(ranks):
    ranks(3, _without_a_listener)


def _two_jobs(device):
    mesh = mesh_of(device, job=2, dp=3)
    model = fully_shard(nn.Linear(3, 3).to(device), mesh=mesh["dp"])
    clipper = GradClipper(model, 1.0, watch_ranks=True, process_group=mesh["dp"])
    for _ in range(20):
        model.zero_grad()
        (model(torch.ones(3, device=device)).sum() * (2 if dist.get_rank() == 4 else 1)).backward()
        result = clipper.clip_()
    suspects = [each.explanation.suspect_ranks for each in result.incidents]
    return (result.rank_norms / math.sqrt(12)).round().tolist(), suspects


def test_ranks_outside_the_model_are_0_and_hear_nothing(ranks):
    expected = [([1, 1, 1, 0, 0, 0], [])] * 3 + [([0, 0, 0, 1, 2, 1], [[4]])] * 3
    assert ranks(6, _two_jobs) == expected


def _uneven_reach(device):
    """The first stage has no group with its ranks along `other`, and the second one has."""
    mesh = mesh_of(device, pp=2, other=2, dp=3)
    own = mesh["other", "dp"] if mesh["pp"].get_local_rank() else mesh["dp"]
    model = fully_shard(nn.Linear(3, 3).to(device), mesh=own)
    build = functools.partial(GradClipper, model, 1.0, watch_ranks=True, pp_mesh=mesh["pp"])
    model(torch.ones(3)).sum().backward()
    assert "reach only 6 of 12 ranks" in error_of(ValueError, build().clip_)
    clipper, found = build(process_group=dist.group.WORLD), []
    for _ in range(20):
        model.zero_grad()
        (model(torch.ones(3)).sum() * (2 if dist.get_rank() in (1, 7) else 1)).backward()
        found += clipper.clip_().incidents
    return [each.explanation.suspect_ranks for each in found]


@pytest.mark.slow
def test_a_stage_that_not_all_ranks_can_see_is_refused_on_all_and_watched_with_the_cure():
    assert run_ranks(12, _uneven_reach) == [[[1, 7]]] * 12


def _scaled(device):
    job, scaler = build("fsdp2", device), torch.amp.GradScaler(device.type, init_scale=1024.0)
    clipper = GradClipper(job.model, 1.0, watch_ranks=True)
    scaler.scale(job.loss()).backward()
    result = clipper.step(torch.optim.SGD(job.model.parameters()), scaler)
    assert result.rank_norms.tolist() == near(list(own_norms(job).values()))


def test_the_loss_scale_is_taken_off(ranks):
    ranks(2, _scaled)


def _train(device, watch_ranks):
    job = build("hsdp", device)
    clipper = GradClipper(job.model, 0.5, watch_ranks=watch_ranks)
    optimizer = torch.optim.AdamW(job.model.parameters(), foreach=False)
    for step in range(4):
        job.loss(step).backward()
        clipper.step(optimizer)
        optimizer.zero_grad()
    return bits(job.model, optimizer), {k: v.tolist() for k, v in clipper.state_dict().items()}


def test_it_changes_neither_the_weights_nor_the_stored_state(ranks):
    assert ranks(4, _train, True) == ranks(4, _train, False)


def _real_run(device, dtype):
    """One short sequence a rank, so that the ranks' norms are as noisy as they get."""
    model, mesh = tiny_transformer.Transformer().to(device), mesh_of(device, replicate=2, shard=2)
    policy = MixedPrecisionPolicy(dtype)
    fully_shard(model.to(dtype), mesh=mesh, mp_policy=policy)
    clipper = GradClipper(model, 1.0, watch_ranks=True)
    optimizer, ratios, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), [], []
    for step in range(140):
        tokens = tiny_transformer.batch(step, dist.get_rank(), size=1).to(device)
        loss = tiny_transformer.loss_of(model(tokens[:, :-1]).float(), tokens[:, 1:])
        loss.backward()
        result = clipper.step(optimizer)
        optimizer.zero_grad()
        assert result.incidents == []
        ratios.append(result.metrics()["rank/outlier_ratio"])
        losses.append(loss.item())
    assert max(ratios) > 1.5 and sum(losses[-20:]) / 20 < losses[0] - 2


@pytest.mark.slow
def test_a_real_run_raises_no_alarm(ranks):
    ranks(4, _real_run, torch.bfloat16, deadline=300)


def _joined(device):
    model, said = DDP(nn.Linear(2, 1).to(device)), listen()
    clipper, found = GradClipper(model, 1.0, watch_ranks=True), []

    def train(steps):
        for _ in range(steps):
            model.zero_grad()
            (model(torch.ones(2)) * (2 if dist.get_rank() == 1 else 1)).backward()
            found.extend(clipper.clip_().incidents)

    with Join([model]):
        train(2 + 10 * dist.get_rank())
    model.join(enable=False)
    train(100)
    assert [each.explanation.suspect_ranks for each in found] == [[1]]
    assert "watch_ranks cannot compare ranks under DDP's Join" in said[0]


def test_under_join_it_warns_and_afterwards_the_ranks_are_in_step():
    run_ranks(3, _joined, deadline=60)


def _foreign(_):
    rank = dist.get_rank()
    store = dist.FileStore(os.path.join(os.environ["RENDEZVOUS_FOLDER"], "foreign"), 2)
    model = nn.ParameterList([with_grad(torch.full((2,), 9.0))])
    group = dist.ProcessGroup(store, rank, 2)
    clipper = GradClipper(model, 1.0, watch_ranks=True, process_group=group)
    assert "Pass blame=True in its place" in error_of(ValueError, clipper.clip_)
    assert model[0].grad.tolist() == [9, 9]


def test_a_group_without_global_ranks_is_refused():
    run_ranks(2, _foreign)


def test_in_one_process(device):
    model = nn.Linear(3, 1).to(device)
    assert "watch_ranks needs the wrappers" in error_of(
        ValueError, GradClipper, list(model.parameters()), 1.0, watch_ranks=True
    )
    model(torch.ones(3, device=device)).backward()
    plain = GradClipper(model, 9.0, blame=True).clip_()
    assert plain.rank_norms.shape == (0,) and "rank/outlier" not in plain.metrics()

    original = model, GradClipper(model, 9.0, watch_ranks=True)
    assert "cannot be changed" in error_of(AttributeError, setattr, original[1], "watch_ranks", 0)
    for model, clipper in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        for _ in range(100):
            model.zero_grad()
            model(torch.ones(3, device=device)).backward()
            result = clipper.clip_()
        assert result.rank_norms.tolist() == near([2]) and result.incidents == []
        assert [result.metrics()[f"rank/outlier{end}"] for end in ("", "_ratio")] == [0, 1]
