"""Runs in which most norms are tiny, and the steps that matter look like spikes."""

import math

import pytest
import torch

from fsdp_clip import GradClipper, Sigmas

from ..support.oracle import with_grad

REWARDED = [step for step in range(20, 100) if step % 9 == 0]
NORMS = [0.8 if step in REWARDED else 0.001 + step % 3 * 1e-4 for step in range(100)]


def skipped_steps(norms, skip_above):
    param = with_grad(torch.zeros(1))
    clipper, skipped = GradClipper(param, 1.0, skip_above=skip_above), []
    for step, norm in enumerate(norms):
        param.grad.fill_(norm)
        if clipper.clip_().skipped:
            skipped.append(step)
    return skipped


def test_a_floor_keeps_the_rewarded_steps_and_still_skips_a_spike(recwarn):
    assert skipped_steps([*NORMS, 50.0], Sigmas(floor=1.0)) == [100] and not recwarn
    assert skipped_steps(NORMS, Sigmas()) == REWARDED


def test_it_warns_once_when_over_a_tenth_of_the_steps_are_skipped_as_spikes():
    with pytest.warns(UserWarning, match=r"Over a tenth .* Sigmas\(floor=max_norm\)") as given:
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
