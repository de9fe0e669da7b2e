"""Enter a decision in the state, and put it in the form that the caller gets."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from .._engine.gradients import Gradients
from .._engine.measure import Norms
from .._kernels.batch import Form
from .._torch import modes
from .._torch.tensors import version_of
from .decide import Decision
from .result import ByLabel, ClipResult
from .state import State

_SAMPLE = 16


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
    values, scales, deciding = values.split([columns.length, len(scales), 2])
    threshold, scale = deciding.unbind()
    by_slot = values[: columns.tracked.stop]
    return ClipResult(
        total_norm=values[columns.total.start],
        threshold=threshold,
        scale=scale,
        clipped=clipped,
        skipped=skipped,
        norms=ByLabel(tracked, by_slot),
        scales=ByLabel(groups, scales) if groups else {},
        _by_slot=by_slot,
        _counts=counts,
        _weights=values[columns.weights.start : columns.weights.stop] if columns.weights else None,
    )


def stamp_of(gradients: Gradients) -> object:
    """Equal to a later stamp only if no gradient has been replaced or written to since."""
    batches = gradients.batches.items
    tensors = [tensor for batch in batches for tensor in batch.tensors]
    ordinary = [t for batch in batches if batch.form is not Form.OTHER for t in batch.tensors]
    # An operator on a DTensor counts on the wrapper. A backward reaches a sample of those too.
    own = [grad for grad in gradients.grads[: gradients.plan.own_count] if grad is not None]
    sample = own[:: len(own) // _SAMPLE + 1]
    try:
        with modes.no_overrides():
            versions = list(map(version_of, sample + tensors))
    except RuntimeError:  # tensors that were made in inference mode count no versions
        versions = []
    return list(map(weakref.ref, map(Tensor.untyped_storage, ordinary))), versions
