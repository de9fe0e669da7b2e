"""The regression task with a spike too, and its run with plain torch and a restless optimizer."""

import torch

from ..support.harness import run_ranks
from ..support.optimizers import Eager
from .training import ACCUMULATION, MAX_NORM, STEPS, Regression, samples

SPIKE, LIMIT = 4, 100.0


def with_a_spike(world=1):
    rows = samples(world)
    rows[SPIKE * ACCUMULATION * world]["labels"] *= 1e4
    return rows


def plain_run(rows, world=1, limits=(MAX_NORM,) * STEPS, rates=None):
    """Plain torch, on the steps that are neither NaN nor a spike."""
    model, size = Regression(), ACCUMULATION * world
    optimizer, rates = Eager(model.parameters()), iter(rates or [0.1] * STEPS)
    for step, limit in enumerate(limits):
        optimizer.zero_grad()
        for row in rows[step * size : (step + 1) * size]:
            (model(**row)["loss"] / size).backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), limit) <= LIMIT:
            optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.step()
    return model


def alone(function, *args):
    return run_ranks(1, function, *args)[0]
