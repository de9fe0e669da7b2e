"""Enter a decision in the state, and put it in the form that the caller gets."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._diagnose.blame import Measurement
from .._engine.buffer import Columns
from .._engine.gradients import Gradients
from .._engine.measure import Norms
from .._kernels.batch import Form
from .._torch import modes
from .._torch.tensors import version_of
from .decide import Decision
from .limits import Limit
from .result import ByLabel, ClipResult
from .scaling import ScaledStep
from .state import State

_SAMPLE = 16


class Outcome(NamedTuple):
    """A step's result, with what the clipper itself still needs of the decision."""

    result: ClipResult
    finite: Tensor
    skip_limit: float | Tensor
    scales: Tensor  # one for each group, or a 0-dim one without groups

    def step(self) -> int:
        """Its number from 1, skipped steps included. This costs a host sync."""
        accepted, skipped, _, _ = self.result._counts.tolist()
        return accepted + skipped

    def reason(self) -> str:
        """Why it was skipped. This costs a host sync."""
        if not self.finite:
            return "nonfinite"
        return "requested" if self.result.total_norm.item() <= float(self.skip_limit) else "spike"


class Attempt(NamedTuple):
    """A step that has been decided, but not yet reported or applied. It dies with the call."""

    gradients: Gradients
    optimizers: Sequence[Optimizer] | None  # None for `clip_`
    scaled: ScaledStep | None
    limit: Limit
    own: Measurement | None  # from `blame`
    norms: Norms
    outcome: Outcome
    streak: int | None  # the steps that were skipped in a row, if the host has looked
    is_spike: bool | None  # likewise, if there is a `skip_above`

    def reason(self) -> str:
        reason, scaled = self.outcome.reason(), self.scaled
        is_overflow = reason == "nonfinite" and scaled and scaled.loss_scale.item() > 1
        return "overflow" if is_overflow else reason

    def skipped(self) -> bool | Tensor:
        """A bool if the host has looked."""
        return self.outcome.result.skipped if self.streak is None else self.streak > 0


def record(
    norms: Norms,
    decision: Decision,
    state: State,
    tracked: Mapping[str, int],
    groups: Mapping[str, int],
) -> Outcome:
    """`tracked` tells each label's column, and `groups` each group's place among the scales."""
    thresholds, scales = decision.thresholds, decision.scales
    threshold, scale = thresholds, scales
    if len(scales) > 1:
        scale, index = scales.min(0, keepdim=True)
        threshold = thresholds.expand_as(scales).gather(0, index)
    skipped, clipped = ~decision.accepted, scale[0] < 1
    state.advance("max_norm", decision.clip_state, decision.accepted)
    state.advance("skip_above", decision.skip_state, decision.finite)
    any_clipped = clipped if decision.least_scales is scales else (decision.least_scales < 1).any()
    counts = state.count(decision.accepted, skipped, any_clipped)
    numbers = torch.cat([norms.values, threshold, scale, scales]).to(norms.dtype)
    result = result_of(numbers, norms.columns, clipped, skipped, counts, tracked, groups)
    return Outcome(result, decision.finite, decision.skip_limit, scales if groups else scales[0])


def result_of(
    numbers: Tensor,
    columns: Columns,
    clipped: Tensor,
    skipped: Tensor,
    counts: Tensor,
    tracked: Mapping[str, int],
    groups: Mapping[str, int],
) -> ClipResult:
    """`numbers` has the norm of each column, the threshold, the scale, and the groups' scales."""
    threshold, scale, first_group = range(columns.length, columns.length + 3)
    by_slot, weights = numbers[: columns.tracked.stop], columns.weights
    return ClipResult(
        total_norm=numbers[columns.total.start],
        threshold=numbers[threshold],
        scale=numbers[scale],
        clipped=clipped,
        skipped=skipped,
        norms=ByLabel(tracked, by_slot),
        scales=ByLabel(groups, numbers[first_group:]) if groups else {},
        _by_slot=by_slot,
        _counts=counts,
        _weights=numbers[weights.start : weights.stop] if weights else None,
    )


def stamp_of(gradients: Gradients) -> object:
    """Equal to a later stamp only if no gradient has been replaced or written to since."""
    batches = gradients.batches.items
    tensors = [tensor for batch in batches for tensor in batch.tensors]
    ordinary = [t for batch in batches if batch.form is not Form.OTHER for t in batch.tensors]
    # An operator on a DTensor counts on the wrapper. A backward reaches a sample of those too.
    own = gradients.model.parameters[: gradients.model.own_count]
    if gradients.idle:
        idle = set(gradients.idle)
        own = [param for position, param in enumerate(own) if position not in idle]
    try:
        with modes.no_overrides():
            sample = [param.grad for param in own[:: len(own) // _SAMPLE + 1]]
            versions = [version_of(tensor) for tensor in sample + tensors if tensor is not None]
    except (RuntimeError, AttributeError):  # inference mode counts none, or torch lacks the name
        versions = []
    return list(map(weakref.ref, map(Tensor.untyped_storage, ordinary))), versions
