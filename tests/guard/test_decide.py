"""With fixed limits the CPU decides in numbers. An accelerator's operators must come to the same."""

import math
import random
import warnings

import pytest
import torch
from torch import nn

from fsdp_clip import GradClipper

from ..support.harness import run_ranks
from ..support.oracle import near, with_grad
from ..support.simulation import use_kernels


def _random_steps(_, path, dtype):
    use_kernels(path)
    warnings.filterwarnings("ignore", "The optimizers hold")
    draw = random.Random(0)
    model = nn.ParameterDict({name: with_grad(torch.ones(2, dtype=dtype)) for name in "ab"})
    outsider = with_grad(torch.ones(1, dtype=dtype))
    optimizer = torch.optim.SGD([*model.parameters(), outsider], 0.0)
    clipper = GradClipper(model, 1.0, track="parameters", track_weights=True)
    counts = {"accepted_steps": 0, "skipped_steps": 0, "clipped_steps": 0, "consecutive_skips": 0}
    for _ in range(200):
        clipper.max_norm = limit = draw.choice([0.0, 1.0, 4.0, math.inf])
        clipper.skip_above = skip_above = draw.choice([3.0, 10.0, math.inf])
        value = draw.choice([0.0, 0.25, 2.0, 8.0, math.inf, math.nan])
        outside, skip = draw.choice([1.0, 1.0, 1.0, math.nan]), draw.random() < 0.2
        for param in model.values():
            param.grad = torch.full_like(param, value)
        outsider.grad = torch.full_like(outsider, outside)
        result = clipper.step(optimizer, skip=skip)

        norm, finite = 2 * value, math.isfinite(value + outside)
        scale = min(1, limit / (norm + 1e-6)) if finite else 1
        skipped = skip or not finite or norm > skip_above
        found = [result.total_norm, result.threshold, result.scale, result.norms["b"]]
        assert [each.item() for each in found] == near([norm, limit, scale, value * 2**0.5])
        assert {(each.dtype, each.shape) for each in found} == {(dtype, ())}
        assert (result.clipped.item(), result.skipped.item()) == (scale < 1, skipped)
        assert model["a"].grad.tolist() == near([value * scale] * 2)
        counts["skipped_steps" if skipped else "accepted_steps"] += 1
        counts["clipped_steps"] += scale < 1
        counts["consecutive_skips"] = counts["consecutive_skips"] + 1 if skipped else 0
        assert {key: clipper.state_dict()[key].item() for key in counts} == counts
        assert result.metrics()["clip/skips"] == counts["skipped_steps"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("path", ["cpu", "foreach"])
def test_both_ways_follow_the_formula(path, dtype):
    run_ranks(1, _random_steps, path, dtype, backend=None)
