"""A run that only skips ends, on every rank in the same step."""

import math
import pickle

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, AdamW

from fsdp_clip import GradClipper

from ..support import graphs
from ..support.accelerator import expect_syncs
from ..support.harness import run_ranks
from ..support.layouts import build
from ..support.oracle import assert_scaled, error_of, snapshot, with_grad
from ..support.simulation import pose_as_accelerator
from ..support.training import bits, poison


def until_it_ends(param, call, norms):
    """The number of the step that raises, from 1, and its message."""
    for step, norm in enumerate(norms, 1):
        param.grad = torch.full_like(param, norm)
        try:
            call()
        except RuntimeError as error:
            return step, str(error)
    return None, None


@pytest.mark.parametrize("call", ["step", "before_step", "clip_"])
def test_by_default_it_ends_after_100_skips(call):
    param = with_grad(torch.zeros(1))
    clipper, arguments = GradClipper(param, 1.0), [SGD([param])] * (call != "clip_")
    norms = [*[math.nan] * 100, 0.0, *[math.nan] * 200]
    step, message = until_it_ends(param, lambda: getattr(clipper, call)(*arguments), norms)
    assert step == 202 and message.startswith("101 steps in a row") and param == 0


def test_none_turns_it_off_also_in_a_pickle():
    param = with_grad(torch.zeros(1))
    pair = param, GradClipper(param, 1.0, max_consecutive_skips=None)
    param, clipper = pickle.loads(pickle.dumps(pair))
    assert until_it_ends(param, clipper.clip_, [math.nan] * 250) == (None, None)
    clipper.max_consecutive_skips = 100
    assert until_it_ends(param, clipper.clip_, [math.nan] * 2)[0] == 1


def test_a_resumed_run_counts_on():
    param = with_grad(torch.zeros(1))
    first, second = GradClipper(param, 1.0), GradClipper(param, 1.0)
    until_it_ends(param, first.clip_, [math.nan] * 90)
    second.load_state_dict(first.state_dict())
    assert until_it_ends(param, second.clip_, [math.nan] * 90)[0] == 11


def test_the_error_says_why():
    model, lines = nn.ParameterDict({"w": with_grad(torch.zeros(1))}), []
    clipper = GradClipper(model, 1.0, skip_above=5.0, max_consecutive_skips=0)
    optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler("cpu")
    for norm, call in (
        (9.0, clipper.clip_),
        (1.0, lambda: clipper.clip_(skip=True)),
        (math.inf, lambda: clipper.step(optimizer, scaler)),
        (math.nan, clipper.clip_),
    ):
        _, message = until_it_ends(model.w, call, [norm])
        lines.append(message.partition("The last ")[2].partition(". Resume")[0])
    assert_expected_inline(
        "\n".join([*lines, message]),
        """\
was skipped (spike): its norm of 9 is above the limit of 5
was skipped (requested): a rank or a rule asked for that
was skipped (overflow): a gradient overflowed under the loss scale
was skipped (nonfinite): a gradient is not finite
4 steps in a row were skipped, more than max_consecutive_skips=0. The last was skipped (nonfinite): a gradient is not finite. Resume from a checkpoint of step 0 or earlier once that is fixed. If such a run is meant to go on, raise the limit or pass None.
Gradient norm nan: 1 of 1 parameters not finite
parameter        norm   share
w                 nan  <- probably began here""",
    )


def _too_many_spikes(device):
    job = build("pipeline-fsdp2", device)
    optimizer = SGD(job.model.parameters(), 0.1)
    clipper = GradClipper(job.model, 0.1, skip_above=50, max_consecutive_skips=2, **job.options)
    for step, bad in enumerate([True, True, False, True, True, True]):
        job.backward(step)
        if bad and dist.get_rank() == 0:
            poison(job.model, 1e4)
        if step < 5:
            clipper.step(optimizer)
    before = snapshot(job.model.parameters())
    message = error_of(RuntimeError, clipper.step, optimizer)
    assert_scaled(before, 1)
    return message


def test_every_rank_gets_the_same_error(ranks):
    (message,) = set(ranks(4, _too_many_spikes))
    assert message.startswith("3 steps in a row were skipped, more than max_consecutive_skips=2.")


def _healthy(device):
    if device.type == "cpu":
        pose_as_accelerator()
    param = with_grad(torch.ones(1, device=device))
    clipper, optimizer = GradClipper(param, 1.0), AdamW([param], fused=True)
    for step in range(1, 251):
        with expect_syncs(device, step in (101, 202)):
            clipper.step(optimizer)


def test_a_step_without_a_sync_gains_one_in_100(ranks):
    ranks(1, _healthy)


def _one_stage_syncs(device):
    if device.type == "cpu":
        pose_as_accelerator()
    param = with_grad(torch.ones(1, device=device))
    clipper = GradClipper(param, 1.0, pp_mesh=dist.group.WORLD)
    optimizer = AdamW([param], fused=dist.get_rank() == 0)
    norms = [1.0] * 30 + [math.nan if dist.get_rank() else 1.0] * 300
    return until_it_ends(param, lambda: clipper.step(optimizer), norms)[0]


def test_ranks_that_sync_and_ranks_that_do_not_end_in_the_same_step(ranks):
    assert ranks(2, _one_stage_syncs, deadline=60) == [131, 131]


def _captured(device):
    if device.type == "cpu":
        pose_as_accelerator()
    param = with_grad(torch.full((1,), math.nan, device=device))
    clipper = GradClipper(param, 1.0, max_consecutive_skips=1)
    optimizer = AdamW([param], fused=True, capturable=True)
    graphs.warm_up(device, lambda: clipper.step(optimizer))
    replay = graphs.record(device, lambda: clipper.step(optimizer))
    assert all(replay().skipped for _ in range(5)) and param == 0
    assert "7 steps in a row" in error_of(RuntimeError, clipper.step, optimizer)


def test_the_step_that_would_look_can_be_captured_and_the_next_eager_one_ends_the_run(ranks):
    ranks(1, _captured)


def _power_sgd(device):
    model = DDP(nn.Linear(16, 16, bias=False, device=device))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    clipper, optimizer = GradClipper(model, 1.0), SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match=r"(?s)101 steps.*powerSGD_hook.*as PowerSGD does"):
        for step in range(200):
            optimizer.zero_grad()
            model(torch.randn(16, device=device) * (math.nan if step == 4 else 1)).sum().backward()
            clipper.step(optimizer)
            if step == 3:
                weights = bits(model)
    assert step == 104 and bits(model) == weights


def test_power_sgd_keeps_a_nan_and_the_error_names_it():
    run_ranks(2, _power_sgd)
