import math
import random
import statistics

import pytest
import torch
from expecttest import assert_expected_inline

from fsdp_clip import GradClipper, ZClip

from ..support.oracle import error_of, near, with_grad


def transcription(norms, max_norm=1.0, alpha=0.97, z_threshold=2.5, warmup_steps=25):
    """The paper's formulas in plain floats. Yields the threshold for each norm."""
    cap, warmup = math.inf if max_norm is None else max_norm, []
    mean = variance = 0.0
    for n in norms:
        if len(warmup) < warmup_steps:
            warmup.append(n)
            mean, variance = statistics.fmean(warmup), statistics.pvariance(warmup)
            yield cap
            continue
        sigma = math.sqrt(variance)
        z = (n - mean) / (sigma + 1e-6)
        target = mean + z_threshold**2 * sigma / z if z > z_threshold else n
        yield min(target, cap)
        mean = alpha * mean + (1 - alpha) * target
        variance = alpha * variance + (1 - alpha) * (target - mean) ** 2


def noisy_norms(count, seed=0):
    draw = random.Random(seed)
    # A spike in the warm-up would widen the variance until only the cap was left to test.
    spikes = [draw.choice([1] * 9 + [1.6, 30]) if step >= 25 else 1 for step in range(count)]
    return [draw.uniform(0.4, 0.6) * spike for spike in spikes]


def feed(clipper, param, norm):
    param.grad = torch.full_like(param, norm)
    return clipper.clip_()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_norm": None, "warmup_steps": 5},
        {"alpha": 0.8, "z_threshold": 1.5, "warmup_steps": 1},
    ],
)
def test_thresholds_follow_the_formulas_whatever_is_skipped_between(device, settings):
    param = with_grad(torch.zeros(1, dtype=torch.float64, device=device))
    clipper, norms = GradClipper(param, ZClip(**settings), skip_above=100), noisy_norms(200)
    adapted = 0
    for step, (norm, threshold) in enumerate(
        zip(norms, transcription(norms, **settings), strict=True)
    ):
        if step % 7 == 0:
            assert feed(clipper, param, (math.nan, math.inf, 1e3)[step % 3]).skipped
        result = feed(clipper, param, norm)
        assert result.threshold.item() == near(threshold, 1e-9)
        assert result.clipped == (threshold < norm)
        if threshold < norm:
            assert param.grad.item() == near(norm * threshold / (norm + 1e-6), 1e-9)
        else:
            assert param.grad.item() == norm
        adapted += threshold < min(norm, 1.0)
    assert adapted > 3


def test_a_new_zclip_inherits_the_statistics_and_a_number_ends_them():
    param = with_grad(torch.zeros(1))
    clipper = GradClipper(param, ZClip(None, warmup_steps=2))
    for norm in (1.0, 3.0):
        feed(clipper, param, norm)
    clipper.max_norm = ZClip(50.0, warmup_steps=2)
    assert feed(clipper, param, 12.0).threshold.item() == near(2 + 2.5**2 / 10)
    clipper.max_norm = 1.0
    clipper.max_norm = ZClip(50.0, warmup_steps=2)
    assert feed(clipper, param, 12.0).threshold == 50


def test_bad_settings():
    bad = {"max_norm": -1, "alpha": 1.5, "z_threshold": 0, "warmup_steps": 0}
    messages = [error_of(ValueError, ZClip, **{name: value}) for name, value in bad.items()]
    assert_expected_inline(
        "\n".join(messages),
        """\
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.
alpha must be between 0 and 1, not 1.5.
z_threshold must be finite and above 0, not 0.
warmup_steps must be an int of 1 or more, not 0.""",
    )
