"""The record of one step, from its gradients to the result that the caller gets."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core import devices
from .._core.devices import CPU
from .._core.gradients import Gradients
from .._core.internals import no_overrides, version_of
from .._core.memory import Form
from .._core.scale import scale_groups_
from .._reports import Incident
from .decide import Decision
from .scaling import LossScaling
from .state import State

if TYPE_CHECKING:
    from .._diagnostics.blame import LocalNorms

_STAMPED_PARAMETERS = 16
_NO_RANKS = torch.empty(0, dtype=torch.float32, device=CPU)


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
    given_number: int | None  # the caller's `step_number`
    own_norm: float | Tensor  # from `local_norms`, if a watch needs it
    # These two are None unless the step has had a host sync, in which they were read.
    skips_in_a_row: int | None = None
    is_spike: bool | None = None

    @property
    def skipped(self) -> bool | Tensor:
        """A bool after a host sync, and else a tensor on the device."""
        return self.result.skipped if self.skips_in_a_row is None else self.skips_in_a_row > 0

    @property
    def counts(self) -> Tensor:
        return self.result._counts

    def number(self) -> int:
        """The caller's number, or else ours from 1 with the skips. That syncs with the host."""
        if self.given_number is not None:
            return self.given_number
        accepted, skipped, _, _ = self.counts.tolist()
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


class ByLabel(Mapping[str, Tensor]):
    """0-dim tensors by label. One vector holds them, so a step pays only for what is read."""

    def __init__(self, slots: Mapping[str, int], by_slot: Tensor) -> None:
        self._slots, self._by_slot = slots, by_slot

    def __getitem__(self, label: str) -> Tensor:
        return self._by_slot[self._slots[label]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False)
class ClipResult:
    """The outcome of one step. Its tensors stay valid after later steps, and need no host sync.

    With `clip_by`, `threshold` and `scale` are those of the group with the smallest scale.
    """

    total_norm: Tensor  # before clipping
    threshold: Tensor
    scale: Tensor  # what the gradients were multiplied by
    clipped: Tensor  # bool
    skipped: Tensor  # bool
    norms: Mapping[str, Tensor]  # by label, before clipping; empty without `track`
    _by_slot: Tensor = field(repr=False)  # the total norm, and then `norms`
    _counts: Tensor = field(repr=False)
    scales: Mapping[str, Tensor] = field(default_factory=dict)  # by group; empty without `clip_by`
    _weights: Tensor | None = field(default=None, repr=False)  # like `_by_slot`
    rank_norms: Tensor = _NO_RANKS  # each rank's own, by global rank; empty without `watch_ranks`
    incidents: list[Incident] = field(default_factory=list)  # those that this step has reported
    _peers: Tensor | None = field(default=None, repr=False)  # as in `RankNorms`
    loss: Any = None  # what the closure last returned
    _skip_limit: float | Tensor | None = field(default=None, repr=False)  # old pickles have None
    _replays: int = field(default=0, repr=False)
    # Unless `scale` times `total_norm` is the norm after the clip: this replica's own norm, or
    # those of its groups and of all the rest, with the groups' scales.
    _parts: Tensor | None = field(default=None, repr=False)
    _part_scales: Tensor | None = field(default=None, repr=False)
    _order: float = field(default=2.0, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"scales": {}, "incidents": [], **state})  # earlier releases lack them

    def metrics(self) -> dict[str, float]:
        """Return the step's numbers for a logger, by name, in one transfer from the device."""
        outlier = None
        if self._peers is not None:
            from .._diagnostics.watch import RankNorms

            outlier = RankNorms(self.rank_norms, self._peers).outlier()
        read = _read_each(
            counts=self._counts,
            threshold=self.threshold,
            scale=self.scale,
            norms=self._by_slot,
            weights=self._weights,
            outlier=outlier,
            skip_limit=self._skip_limit,
            parts=self._parts,
            part_scales=self._part_scales,
        )
        accepted, skips, clipped, _ = read["counts"]
        scale, norms = read["scale"][0], read["norms"]
        suffixes = ["", *(f"/{label}" for label in self.norms)]
        metrics = {f"grad_norm{end}": norm for end, norm in zip(suffixes, norms, strict=False)}
        metrics["clip/threshold"] = read["threshold"][0]
        metrics["clip/scale"] = scale
        metrics["clip/rate"] = clipped / (accepted + skips)
        metrics["clip/skips"] = skips
        if self._skip_limit is not None:
            parts, scales = read["parts"] or norms[:1], read["part_scales"] or [scale]
            metrics["clip/skip_limit"] = read["skip_limit"][0]
            metrics["clip/replays"] = float(self._replays)
            metrics["clip/norm_after"] = _norm_after(norms[0], parts, scales, self._order)
        for end, norm in zip(suffixes, read["weights"], strict=False):
            metrics[f"weight_norm{end}"] = norm
        if outlier is not None:
            metrics["rank/outlier"], metrics["rank/outlier_ratio"] = read["outlier"]
        return metrics


def _read_each(**parts: float | Tensor | None) -> dict[str, list[float]]:
    """The values of each part, in one transfer."""
    values = iter(devices.read([part for part in parts.values() if isinstance(part, Tensor)]))
    read: dict[str, list[float]] = {}
    for name, part in parts.items():
        if isinstance(part, Tensor):
            read[name] = list(islice(values, part.numel()))
        else:
            read[name] = [] if part is None else [part]
    return read


def _norm_after(total: float, parts: list[float], scales: list[float], order: float) -> float:
    """The norm of the gradients as the clip has left them. A part without a scale is unclipped."""
    if order == 0 or not 0 < total < math.inf:  # order 0 counts the gradients that are not zero
        return total
    scaled = (part * scale for part, scale in zip_longest(parts, scales, fillvalue=1.0))
    if not (parts := list(filter(None, scaled))):  # a part may be empty
        return 0.0
    unit = max(parts) if order > 0 else min(parts)  # so that no power overflows
    return unit * sum((part / unit) ** order for part in parts) ** (1 / order)


def record(
    decision: Decision,
    state: State,
    tracked: Mapping[str, int],
    groups: Mapping[str, int],
    order: float,
    replays: int,
) -> ClipResult:
    """Enter a decision in the state, and return it in the form that the caller gets.

    Args:
        tracked: The column of each label of `track`.
        groups: The place of each label of `clip_by` among the scales.
        replays: How many steps a closure has run again so far.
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
    else:
        counts = state.count_on_host(decision.accepted, decision.least_scales < 1)
        values = [*norms.values.tolist(), threshold, scales]
        numbers = torch.tensor(values, dtype=norms.dtype, device=CPU)
        flags = torch.tensor([scales < 1, not decision.accepted], device=CPU)
        clipped, skipped = flags[0], flags[1]  # faster than unpacking it
    if decision.clip_state:
        state.advance("max_norm", decision.clip_state, decision.accepted)
    if decision.skip_state:
        state.advance("skip_above", decision.skip_state, decision.finite)
    if (losses := decision.losses) and losses.rule_state:
        state.advance("skip_loss_above", losses.rule_state, losses.mean.isfinite())

    # `numbers` has the norm of each column, then the threshold, the scale and the groups' scales.
    columns = norms.columns
    of_gradients, weights = numbers[: columns.tracked.stop], columns.weights
    parts = None
    if groups:
        parts = norms.own[columns.groups.start : columns.ungrouped.stop]
    elif norms.own is not norms.values:
        parts = norms.own[: columns.total.stop]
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
        _skip_limit=decision.skip_limit,
        _replays=replays,
        _parts=parts,
        _part_scales=scales if groups else None,
        _order=order,
    )


def memory_of(gradients: Gradients) -> object:
    """A value that changes whenever a gradient is replaced. It keeps none alive."""
    ordinary = [batch.tensors for batch in gradients.batches.items if batch.form is not Form.OTHER]
    return list(map(weakref.ref, map(Tensor.untyped_storage, chain(*ordinary))))


def versions_of(gradients: Gradients) -> object:
    """A value that changes whenever a gradient is written to."""
    # An operator on a DTensor counts on the wrapper. A backward reaches a sample of those too.
    own = gradients.model.parameters[: gradients.model.own_count]
    if gradients.gradless:
        gradless = set(gradients.gradless)
        own = [param for position, param in enumerate(own) if position not in gradless]
    try:
        with no_overrides():
            grads = [param.grad for param in own[:: len(own) // _STAMPED_PARAMETERS + 1]]
            sample = [grad for grad in grads if grad is not None]
            tensors = chain(sample, *[batch.tensors for batch in gradients.batches.items])
            return list(map(version_of, tensors))
    except (RuntimeError, AttributeError):  # inference mode counts none, or torch lacks the name
        return []
