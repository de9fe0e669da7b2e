"""Runs in which most norms are tiny, and the steps that matter look like spikes."""

import math

import pytest
import torch

from fsdp_clip import GradClipper, Sigmas, ZClip

from ..support.accelerator import expect_syncs
from ..support.oracle import with_grad
from ..support.simulation import pose_as_accelerator

REWARDED = [step for step in range(20, 100) if step % 9 == 0]
NORMS = [0.8 if step in REWARDED else 0.001 + step % 3 * 1e-4 for step in range(100)]


def skipped_steps(norms, skip_above, max_norm=1.0):
    param = with_grad(torch.zeros(1))
    clipper, skipped = GradClipper(param, max_norm, skip_above=skip_above), []
    for step, norm in enumerate(norms):
        param.grad.fill_(norm)
        before = param.item()
        clipper.step(torch.optim.SGD([param], 1.0))
        if param.item() == before:
            skipped.append(step)
    return skipped


def test_a_floor_keeps_the_rewarded_steps_and_still_skips_a_spike(recwarn):
    assert skipped_steps([*NORMS, 50.0], Sigmas(floor=1.0), 0.1) == [100] and not recwarn
    assert skipped_steps(NORMS, Sigmas(floor=0.0)) == REWARDED


@pytest.mark.parametrize("max_norm", [1, 1.0, torch.tensor(1.0)])
def test_the_floor_defaults_to_max_norm(max_norm):
    assert skipped_steps([*NORMS, 50.0], Sigmas(), max_norm) == [100]


@pytest.mark.parametrize("max_norm", [None, math.inf, torch.tensor(math.inf), ZClip()])
def test_without_one_finite_max_norm_there_is_no_floor(max_norm):
    assert skipped_steps(NORMS, Sigmas(), max_norm) == REWARDED


def _floor_on_the_device(device):
    if device.type == "cpu":
        pose_as_accelerator()
    param, limit = with_grad(torch.zeros(1, device=device)), torch.ones((), device=device)
    clipper, skips = GradClipper(param, limit, skip_above=Sigmas()), []
    for norm, max_norm in [*[(0.001, 1.0)] * 20, (0.8, 1.0), (5.0, 6.0), (50.0, 1.0)]:
        param.grad.fill_(norm)
        limit.fill_(max_norm)
        with expect_syncs(device, 0):
            skips.append(clipper.clip_().skipped)
    assert [step for step, skipped in enumerate(skips) if skipped] == [22]


def test_the_floor_follows_a_tensor_without_a_sync(ranks):
    ranks(1, _floor_on_the_device)


def test_it_warns_once_when_over_a_tenth_of_the_steps_are_skipped_as_spikes():
    with pytest.warns(UserWarning, match=r"Over a tenth .* a higher floor") as given:
        skipped_steps([1.0, 1.0, 1.0, 1.0, 9.0] * 20, 5.0)
    assert len(given) == 1


@pytest.mark.parametrize(
    "norms",
    [
        [1.0] * 30 + [9.0] * 40 + [1.0] * 30 + [9.0],  # one run in a row
        [1.0, math.nan, math.inf] * 30,
        ([1.0] * 19 + [9.0]) * 10,
        [9.0, 1.0, 9.0, 1.0],  # too few to tell
    ],
)
def test_other_skips_bring_no_warning(norms, recwarn):
    assert skipped_steps(norms, 5.0) and not recwarn
