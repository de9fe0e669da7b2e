"""`loss=`, `skip_loss_above` and `step_number`."""

import copy
import math
import os
import pickle
import random
import socket
import statistics
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.tensor import DTensor, Partial
from torch.optim import SGD, AdamW

from fsdp_clip import Diverged, GradClipper, Rule, Sigmas, ZClip

from ..diagnostics.test_traffic import needs_fake_ranks
from ..support import graphs
from ..support.accelerator import expect_syncs
from ..support.harness import run_ranks
from ..support.layouts import TYPICAL, build, mesh_of, world_size
from ..support.models import batch
from ..support.oracle import assert_same_weights, error_of, near, true_norm, with_grad
from ..support.simulation import pose_as_accelerator, simulate, use_kernels
from ..support.training import bits
from ..support.watch import Watch


def _mean(device, name, order):
    job, rank, world = build(name, device), dist.get_rank(), dist.get_world_size()
    options = {"skip_loss_above": -100, "on_skip": id, **job.options}
    clipper = GradClipper(job.model, None, order, **options)
    job.backward()
    for losses in (
        [3.0 * each - 4 for each in range(world)],
        [None] * (world - 1) + [-2.5],
        [math.inf] + [1.0] * (world - 1),
        [1.0] * (world - 1) + [math.nan],
    ):
        own = losses[rank]
        own = torch.tensor(own, device=device) if own and rank % 2 else own
        (incident,) = (result := clipper.clip_(loss=own)).incidents
        given = [loss for loss in losses if loss is not None]
        assert incident.reason == "loss" and incident.loss == near(sum(given) / len(given))
        assert result.total_norm.item() == near(job.true_norm(order))
    assert not clipper.clip_(loss=None).skipped and not clipper.clip_(loss=-101).skipped

    clipper = GradClipper(job.model, None, order, watch_loss=True, **job.options)
    plain = GradClipper(job.model, None, order, **job.options)
    for _ in range(2):  # in the first step, a pipeline's stages compare how far they reach
        with Watch() as without:
            plain.clip_()
        with Watch() as watch:
            clipper.clip_(loss=1.0)
    assert watch.collectives == without.collectives


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *(("fsdp2-3-ranks", 2), ("hsdp", math.inf), ("ddp", 0), ("pipeline-fsdp2", 1)),
        *(pytest.param(name, 2, marks=pytest.mark.slow) for name in TYPICAL),
        pytest.param("fsdp1-different-groups", 2, marks=pytest.mark.slow),
    ],
)
def test_the_mean_reaches_every_rank_in_the_steps_own_all_reduces(ranks, name, order):
    ranks(world_size(name), _mean, name, order)


def _unused(device):
    job = build("fsdp2", device).backward()
    clipper, seen = GradClipper(job.model, None), []
    partial = DTensor.from_local(torch.ones((), device=device), mesh_of(device, dp=2), [Partial()])
    for loss in (None, None, partial):
        with Watch() as watch:
            clipper.clip_(loss=loss)
        seen.append((watch.collectives, watch.computing, [len(each) for each in watch.buffers]))
    assert seen[2] == seen[1] and seen[2][2] == [1]
    clipper.skip_loss_above = 1.5
    assert clipper.clip_(loss=partial).skipped  # it stands for the sum


def test_without_an_option_nothing_is_sent(ranks):
    ranks(2, _unused)


def _trains(device, name, call, path):
    use_kernels(path, device)
    job, incidents, rank = build(name, device), [], dist.get_rank()
    socket.gethostname = lambda: f"node{rank}"
    options = {"on_skip": incidents.append} if call == "before_step" else {}
    clipper = GradClipper(job.model, 0.5, skip_loss_above=5.0, **options)
    ours, theirs = AdamW(job.model.parameters(), fused=True), AdamW(job.twin.parameters())
    for step, extra in enumerate([0, 40, 0, math.nan, 4]):  # the last leaves the mean below 5
        loss = torch.tensor(2.5 + (extra if rank == 1 else 0), device=device)
        job.backward(step)
        before = bits(job.model, ours)
        result = getattr(clipper, call)(
            ours, loss=loss, step_number=100 + step, context={"n": rank}
        )
        if call == "before_step":
            ours.step()
        assert bool(result.skipped) == (bits(job.model, ours) == before) == (step in (1, 3))
        if step not in (1, 3):
            torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.5)
            theirs.step()
    assert_same_weights(job.model, job.twin)
    if options:
        assert [(each.step, each.reason) for each in incidents] == [(101, "loss"), (103, "loss")]
        assert [len(each.recent_losses) for each in incidents] == [1, 3]
        for each in incidents:
            assert (each.loss_limit, each.limit, each.last_good_step) == (5, math.inf, None)
            assert each.suspect_contexts == {1: {"n": 1}}
            assert each.explanation.suspect_hosts == ["node1"]


@pytest.mark.parametrize("path", ["cpu", "foreach"])
@pytest.mark.parametrize("call", ["step", "before_step"])
@pytest.mark.parametrize("name", ["fsdp2", "ddp"])
def test_a_high_loss_on_one_rank_skips_on_all(ranks, name, call, path):
    ranks(2, _trains, name, call, path)


def _beside_blame(device):
    job, rank = build("fsdp2", device), dist.get_rank()
    clipper = GradClipper(job.model, 1.0, skip_loss_above=5.0, blame=True, on_skip=id)
    for factor, reason, suspect in (1, "loss", 1), (math.nan, "nonfinite", 0):
        job.model.zero_grad()
        (job.loss() * (1 if rank else factor)).backward()
        (incident,) = clipper.clip_(loss=50.0 if rank else 2.0).incidents
        assert (incident.reason, incident.explanation.suspect_ranks) == (reason, [suspect])
        assert incident.explanation.rank_norms.keys() == {0, 1}


def test_the_suspect_is_the_rank_behind_the_reason(ranks):
    ranks(2, _beside_blame)


def alone(**options):
    param = with_grad(torch.ones(1))
    return param, GradClipper(param, 10.0, **options)


def test_what_a_skip_says():
    _, clipper = alone(skip_loss_above=3, skip_above=2, on_skip=id)
    (incident,) = clipper.clip_(loss=torch.tensor(4.5, dtype=torch.bfloat16), skip=True).incidents
    assert_expected_inline(
        str(incident).splitlines()[0],
        """Step 1 was skipped (loss): its loss of 4.5 is not within the limit of 3.""",
    )
    assert clipper.clip_(loss=3, skip=True).incidents[0].reason == "requested"
    assert clipper.clip_(loss=-math.inf).incidents[0].reason == "loss"
    clipper.skip_above = 0.5
    assert clipper.clip_(loss=9).incidents[0].reason == "spike"


@pytest.mark.parametrize("level", [3.0, 0.0, -3.0])
def test_sigmas_on_losses_of_any_sign(level):
    _, clipper = alone(skip_loss_above=Sigmas(4, window=16), on_skip=id)
    rng, recorded = random.Random(0), []
    for step in range(120):
        loss, limit = level + rng.gauss(0, 0.1) + 2 * (step in (50, 51, 90)), math.inf
        loss = {70: math.nan, 71: None}.get(step, loss)
        if len(recorded) >= 16:
            mean, sigma = statistics.mean(recorded[-16:]), statistics.pstdev(recorded[-16:])
            limit = mean + 4 * max(sigma, 0.05 * abs(mean))
        result = clipper.clip_(loss=loss)
        assert bool(result.skipped) == (loss is not None and not loss <= limit), step
        assert result.skipped or step not in (50, 51, 70, 90)
        assert [each.loss_limit for each in result.incidents] == near([limit] * int(result.skipped))
        if step not in (70, 71):
            recorded.append(min(loss, limit))


class TwiceTheLast(Rule):
    def init(self, count):
        return {"last": torch.full((count,), math.inf, dtype=torch.float64)}

    def update(self, losses, state):
        return 2 * state["last"], {"last": losses}


def test_a_rule_of_ones_own_gets_the_loss():
    _, clipper = alone(skip_loss_above=TwiceTheLast())
    skipped = [bool(clipper.clip_(loss=loss).skipped) for loss in (1, 1.9, 4, 7, math.nan, 13)]
    assert skipped == [False, False, True, False, True, False]


def test_too_low_a_limit_warns():
    _, clipper = alone(skip_loss_above=1.0)
    with pytest.warns(UserWarning, match="skip_loss_above is probably skipping normal steps"):
        for step in range(30):
            clipper.clip_(loss=step % 3)


def _closure(device):
    job, rank = build("fsdp2", device), dist.get_rank()
    clipper = GradClipper(job.model, 0.5, skip_loss_above=Sigmas(floor=5.0))
    optimizer, extras = SGD(job.model.parameters(), 0.0), [0] * 16 + [50, 0, 50, 50]

    def closure():
        (loss := job.model(batch(0, rank).to(device))).backward()
        return loss + extras.pop(0) * rank

    results = [clipper.step(optimizer, closure=closure, step_number=7 * n) for n in range(18)]
    reports = [(i.step, i.reason, i.replay, i.skipped) for r in results for i in r.incidents]
    assert reports == [(112, "loss", "vanished", False), (119, "loss", "repeated", True)]
    assert [result.metrics()["clip/replays"] for result in results[15:]] == [0, 1, 2]
    state = clipper.state_dict()  # in which a step that ran twice counts once
    assert (state["skip_loss_above.recorded"], state["skipped_steps"]) == (18, 1) and not extras
    message = error_of(ValueError, clipper.step, optimizer, closure=closure, loss=1.0)
    assert "its result is the loss" in message


def test_a_closures_result_is_the_loss_and_a_high_one_is_run_again(ranks):
    ranks(2, _closure)


def test_a_closure_may_return_anything_unless_the_loss_is_needed():
    param, clipper = alone()

    def closure():
        param.sum().backward()
        return {"loss": 1.0}

    assert clipper.step(SGD([param], 0.5), closure=closure).loss == {"loss": 1.0}
    clipper.skip_loss_above = 2.0
    assert "but is a dict" in error_of(TypeError, clipper.step, SGD([param]), closure=closure)
    assert param == -0.5


def test_only_a_rule_for_the_loss_adds_keys():
    keys = set(alone()[1].state_dict())
    assert set(alone(stop_on_divergence=True, skip_loss_above=2.0)[1].state_dict()) == keys
    added = set(alone(skip_loss_above=Sigmas())[1].state_dict()) - keys
    assert added == {"skip_loss_above.values", "skip_loss_above.recorded"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["dcp", "pickle", "deepcopy"])
def test_the_rule_resumes(how, tmp_path):
    param, first = alone(skip_loss_above=Sigmas(), watch_loss=True)
    for _ in range(16):
        first.clip_(loss=2.0)
    if how == "dcp":
        dcp.save({"clipper": first}, checkpoint_id=tmp_path)
        param, second = alone(skip_loss_above=Sigmas())
        dcp.load({"clipper": second}, checkpoint_id=tmp_path)
    else:
        duplicate = copy.deepcopy if how == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        param, second = duplicate((param, first))
        param.grad = torch.ones(1)
    assert [bool(second.clip_(loss=loss).skipped) for loss in (2.7, 2.5)] == [True, False]
    second.load_state_dict(alone()[1].state_dict())  # which has no such rule
    assert not second.clip_(loss=100.0).skipped


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        (ValueError, "no rank has one", {}),
        (ValueError, "has shape (2,)", {"loss": torch.ones(2)}),
        (TypeError, "but is a str", {"loss": "1.0"}),
        (TypeError, "but is a bool", {"loss": True}),
        (TypeError, "but is a torch.bool", {"loss": torch.tensor(True)}),
        *((ValueError, "step_number must", {"step_number": n}) for n in (-1, 1.5, True, "3")),
    ],
)
def test_bad_arguments_change_nothing(kind, text, arguments):
    param = with_grad(torch.full((1,), 50.0))
    clipper = GradClipper(param, 1.0, watch_loss=True)
    assert text in error_of(kind, clipper.step, SGD([param]), **arguments)
    assert param.grad == 50 and clipper.state_dict()["accepted_steps"] == 0


@pytest.mark.parametrize("limit", [math.nan, -math.inf, True, "high", Sigmas, ZClip()])
def test_bad_limits(limit):
    with pytest.raises((TypeError, ValueError), match="skip_loss_above"):
        alone(skip_loss_above=limit)


def _out_of_reach(device):
    param, clipper = alone(watch_loss=True)
    assert "`watch_loss` has to reach every rank" in error_of(ValueError, clipper.clip_, loss=1.0)
    clipper = GradClipper(param, 1.0, skip_loss_above=1.0, pp_mesh=dist.group.WORLD)
    assert "no rank has one" in error_of(ValueError, clipper.clip_)
    assert clipper.clip_(loss=2.0 if dist.get_rank() else None).skipped

    job = build("ddp", device)
    clipper = GradClipper(job.model, 1.0, skip_loss_above=1.0)
    with Join([job.model]):
        job.backward()
        assert "under DDP's Join" in error_of(ValueError, clipper.clip_, loss=1.0)


def test_a_loss_that_cannot_reach_all_ranks_is_refused_on_all():
    run_ranks(2, _out_of_reach)


def _foreign(_):
    store = dist.FileStore(os.path.join(os.environ["RENDEZVOUS_FOLDER"], "foreign"), 2)
    group = dist.ProcessGroup(store, dist.get_rank(), 2)
    _, clipper = alone(watch_loss=True, process_group=group)
    assert "made outside torch.distributed" in error_of(ValueError, clipper.clip_, loss=1.0)


def test_a_group_that_torch_distributed_does_not_know_is_refused():
    run_ranks(2, _foreign)


def test_the_loss_is_not_kept_nor_read_later():
    param, clipper = alone(watch_loss=True, on_skip=id)
    loss = param.sum() + 2
    clipper.clip_(loss=loss)
    seen = weakref.ref(loss)
    loss.detach().zero_()  # as a loop does that adds up its micro-batches in one tensor
    del loss
    assert seen() is None
    assert clipper.clip_(loss=1.0, skip=True).incidents[0].recent_losses == [2]


def _syncs(device):
    if device.type == "cpu":
        pose_as_accelerator()
    job = build("hsdp", device).backward()
    optimizer, loss = AdamW(job.model.parameters(), fused=True), torch.ones((), device=device)
    for options, every in (({}, 1000), ({"stop_on_divergence": True, "blame": True}, 10)):
        clipper = GradClipper(job.model, 1.0, skip_loss_above=Sigmas(), **options)
        for step in range(1, 41):
            if step == 1:
                job.backward()
            with expect_syncs(device, step % every == 0):
                result = clipper.step(optimizer, loss=loss, step_number=step)
        with expect_syncs(device, 1):
            result.metrics()


def test_skipping_costs_no_sync_and_watching_one_in_ten(ranks):
    ranks(4, _syncs)


def _without_values(_):
    with simulate(dp=4096) as (device, mesh, _):
        model = nn.Linear(2, 1, device=device)
        options = {"watch_loss": True, "skip_loss_above": Sigmas(), "process_group": mesh}
        clipper, loss = GradClipper(model, 1.0, **options), torch.empty((), device=device)
        for param in model.parameters():
            param.grad = torch.empty_like(param)
        clipper.clip_(loss=loss)
        with Watch() as watch:
            for each in (loss, 1.0, None) * 2:
                clipper.clip_(loss=each)
    return watch.syncs, watch.copies, len(watch.collectives)


@needs_fake_ranks
def test_between_two_checks_nothing_leaves_a_simulated_accelerator():
    assert run_ranks(1, _without_values, backend=None) == [(0, [], 6)]


def _captured(device):
    if device.type == "cpu":
        pose_as_accelerator()
    param, loss = with_grad(torch.ones(1, device=device)), torch.ones((), device=device)
    clipper = GradClipper(param, 1.0, skip_loss_above=2.0)
    optimizer = AdamW([param], fused=True, capturable=True)
    graphs.warm_up(device, lambda: clipper.step(optimizer, loss=loss))
    replay = graphs.record(device, lambda: clipper.step(optimizer, loss=loss))
    for value in (1.0, 3.0, math.nan, 1.5):
        loss.fill_(value)
        before = bits(optimizer)
        assert bool(replay().skipped) == (bits(optimizer) == before) == (not value < 2)


def test_a_cuda_graph_follows_the_loss(ranks):
    ranks(1, _captured)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [([None] * 9, 4), (range(1000, 1036, 4), 1012), ([1, 2, 3, 4, 5, 6, 6, 6, 6], 4)],
)
@pytest.mark.parametrize("on_skip", [None, id])
def test_a_run_that_only_skips_names_the_step_two_before_the_first_skip(numbers, expected, on_skip):
    _, clipper = alone(skip_loss_above=5.0, max_consecutive_skips=3, on_skip=on_skip)
    with pytest.raises(Diverged, match=rf"\(loss\): its loss of 9.*step {expected} or") as caught:
        for number, loss in zip(numbers, [1, 9, 1, 1, 1, 9, 9, 9, 9], strict=True):
            clipper.clip_(loss=loss, step_number=number)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error)) == (Diverged, str(caught.value))
    assert error.last_good_step == expected and isinstance(error, RuntimeError)


def _norm_after(device, name, order):
    job = build(name, device)
    for max_norm, clip_by in [
        (0.1, None),
        (None, None),
        (0.01, "layers"),
        ({"head": 0.01}, lambda name: "head" if "head" in name else None),
    ]:
        clipper = GradClipper(job.backward().model, max_norm, order, clip_by=clip_by)
        if clip_by:  # beside which the rest must not get lost in rounding
            for param in getattr(job.model, "module", job.model).head.parameters():
                param.grad.mul_(1e12 if order > 0 else 1)
        after = clipper.clip_().metrics()["clip/norm_after"]
        grads = [param.grad for param in job.model.parameters()]
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in grads]
        expected = torch.nn.utils.get_total_norm([each.double() for each in whole], order)
        assert after == near(true_norm(whole, order) if order > 0 else expected.item())


@pytest.mark.parametrize(
    ("name", "order"), [("fsdp2", 2), ("fsdp2", math.inf), ("ddp", 1), ("ddp", -1), ("ddp", 0)]
)
def test_the_norm_after_the_clip_is_that_of_the_gradients(ranks, name, order):
    ranks(2, _norm_after, name, order)


def test_the_skip_limit_is_the_rules():
    _, clipper = alone(skip_above=Sigmas(floor=0.0))
    limits = [clipper.clip_().metrics()["clip/skip_limit"] for _ in range(17)]
    assert limits == near([math.inf] * 16 + [1.3])
