"""`decide` and `record` in Python's numbers, for fixed limits and gradients on the CPU.

There it is free to read a norm, and their dozen operators would take a fifth of a small call.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from .._base.devices import CPU
from .._engine.measure import Norms
from .._engine.scale import EPSILON
from .record import Outcome, result_of
from .state import State


def settle(
    norms: Norms, limit: float, skip_above: float, state: State, tracked: Mapping[str, int]
) -> Outcome:
    columns, values = norms.columns, norms.values.tolist()
    total = values[columns.total.start]
    finite = total <= norms.largest and all(values[i] < math.inf for i in columns.outsiders)
    accepted = finite and total <= skip_above and not any(values[i] for i in columns.skip)
    own = total if norms.own is norms.values else norms.own[columns.total.start].item()
    scale = min(limit / (own + EPSILON), 1) if finite else 1

    counts = state.count_on_host(accepted, clipped=finite and limit / (total + EPSILON) < 1)
    numbers = torch.tensor([*values, limit, scale], dtype=norms.dtype, device=CPU)
    flags = torch.tensor([scale < 1, not accepted, finite], device=CPU)
    clipped, skipped, is_finite = flags[0], flags[1], flags[2]  # faster than unpacking it
    result = result_of(numbers, columns, clipped, skipped, counts, tracked, groups={})
    return Outcome(result, is_finite, skip_above, result.scale)
