"""The record of one step, from its gradients to the result that the caller gets."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.devices import CPU
from .._core.gradients import Gradients
from .._core.internals import no_overrides, version_of
from .._core.memory import Form
from .._core.scale import scale_groups_
from .decide import Decision
from .result import ByLabel, ClipResult
from .scaling import LossScaling
from .state import State

if TYPE_CHECKING:
    from .._diagnostics.blame import LocalNorms

_STAMPED_PARAMETERS = 16


@dataclass(slots=True)
class Step:
    """A step that has been decided on. It holds the gradients, so it must not outlive the call."""

    gradients: Gradients
    optimizers: Sequence[Optimizer] | None  # None in `clip_`
    scaling: LossScaling | None
    local_norms: LocalNorms | None  # from `blame`
    needs_scaling: bool
    decision: Decision
    result: ClipResult
    # These two are None unless the step has had a host sync, in which they were read.
    skips_in_a_row: int | None = None
    is_spike: bool | None = None

    @property
    def skipped(self) -> bool | Tensor:
        """A bool after a host sync, and else a tensor on the device."""
        return self.result.skipped if self.skips_in_a_row is None else self.skips_in_a_row > 0

    def number(self) -> int:
        """Its number from 1, skipped steps included. This syncs with the host."""
        accepted, skipped, _, _ = self.result._counts.tolist()
        return accepted + skipped

    def reason(self) -> str:
        """Why it is skipped, as in `Incident.reason`. This syncs with the host."""
        reason = self.decision.reason()
        is_overflow = reason == "nonfinite" and self.scaling and self.scaling.loss_scale.item() > 1
        return "overflow" if is_overflow else reason

    def scale_gradients_(self) -> None:
        if self.needs_scaling:
            scales = self.decision.scales
            if not self.decision.norms.columns.groups:
                scales = scales[0] if isinstance(scales, Tensor) else self.result.scale
            scale_groups_(self.gradients, scales)


def record(
    decision: Decision, state: State, tracked: Mapping[str, int], groups: Mapping[str, int]
) -> ClipResult:
    """Enter a decision in the state, and return it in the form that the caller gets.

    Args:
        tracked: The column of each label of `track`.
        groups: The place of each label of `clip_by` among the scales.
    """
    norms, threshold, scales = decision.norms, decision.thresholds, decision.scales
    if isinstance(scales, Tensor):
        scale = scales
        if len(scales) > 1:  # the result shows the group that is clipped hardest
            scale, index = scales.min(0, keepdim=True)
            threshold = threshold.expand_as(scales).gather(0, index)
        skipped, clipped = ~decision.accepted, scale[0] < 1
        least = decision.least_scales
        any_clipped = clipped if least is scales else (least < 1).any()
        counts = state.count(decision.accepted, skipped, any_clipped)
        numbers = torch.cat([norms.values, threshold, scale, scales]).to(norms.dtype)
        state.advance("max_norm", decision.clip_state, decision.accepted)
        state.advance("skip_above", decision.skip_state, decision.finite)
    else:
        counts = state.count_on_host(decision.accepted, decision.least_scales < 1)
        values = [*norms.values.tolist(), threshold, scales]
        numbers = torch.tensor(values, dtype=norms.dtype, device=CPU)
        flags = torch.tensor([scales < 1, not decision.accepted], device=CPU)
        clipped, skipped = flags[0], flags[1]  # faster than unpacking it

    # `numbers` has the norm of each column, then the threshold, the scale and the groups' scales.
    columns = norms.columns
    of_gradients, weights = numbers[: columns.tracked.stop], columns.weights
    return ClipResult(
        total_norm=numbers[columns.total.start],
        threshold=numbers[columns.length],
        scale=numbers[columns.length + 1],
        clipped=clipped,
        skipped=skipped,
        norms=ByLabel(tracked, of_gradients),
        scales=ByLabel(groups, numbers[columns.length + 2 :]) if groups else {},
        _by_slot=of_gradients,
        _counts=counts,
        _weights=numbers[weights.start : weights.stop] if weights else None,
    )


def stamp_of(gradients: Gradients) -> object:
    """A value that changes whenever a gradient is replaced or written to."""
    batches = gradients.batches.items
    tensors = [tensor for batch in batches for tensor in batch.tensors]
    ordinary = [t for batch in batches if batch.form is not Form.OTHER for t in batch.tensors]
    # An operator on a DTensor counts on the wrapper. A backward reaches a sample of those too.
    own = gradients.model.parameters[: gradients.model.own_count]
    if gradients.gradless:
        gradless = set(gradients.gradless)
        own = [param for position, param in enumerate(own) if position not in gradless]
    try:
        with no_overrides():
            sample = [param.grad for param in own[:: len(own) // _STAMPED_PARAMETERS + 1]]
            versions = [version_of(tensor) for tensor in sample + tensors if tensor is not None]
    except (RuntimeError, AttributeError):  # inference mode counts none, or torch lacks the name
        versions = []
    return list(map(weakref.ref, map(Tensor.untyped_storage, ordinary))), versions
