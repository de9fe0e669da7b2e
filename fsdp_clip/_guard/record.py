"""Enter a decision in the state, and put it in the form that the caller gets."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .._engine.measure import Norms
from .decide import Decision
from .result import ByLabel, ClipResult
from .state import State


def record(
    norms: Norms,
    decision: Decision,
    state: State,
    tracked: Mapping[str, int],
    groups: Mapping[str, int],
) -> ClipResult:
    """`tracked` tells each label's column, and `groups` each group's place among the scales."""
    thresholds, scales, columns = decision.thresholds, decision.scales, norms.columns
    threshold, scale = thresholds, scales
    if len(scales) > 1:
        scale, index = scales.min(0, keepdim=True)
        threshold = thresholds.expand_as(scales).gather(0, index)
    skipped, clipped = ~decision.accepted, scale[0] < 1
    state.advance("max_norm", decision.clip_state, decision.accepted)
    state.advance("skip_above", decision.skip_state, decision.finite)
    counts = state.count(decision.accepted, skipped, clipped)
    values = torch.cat([norms.values, scales, threshold, scale]).to(norms.dtype)
    by_slot = values[: columns.tracked.stop]
    return ClipResult(
        values[0],
        values[-2],
        values[-1],
        clipped,
        skipped,
        ByLabel(tracked, by_slot),
        by_slot,
        counts,
        ByLabel(groups, values[columns.length :]) if groups else {},
        values[columns.weights.start : columns.weights.stop] if columns.weights else None,
    )
