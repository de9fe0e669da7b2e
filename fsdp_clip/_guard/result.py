"""What one guarded step reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core import devices
from .._reports import Incident

_NO_RANKS = torch.empty(0, dtype=torch.float32, device=devices.CPU)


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"scales": {}, "incidents": [], **state})  # earlier releases lack them

    def metrics(self) -> dict[str, float]:
        """Return the step's numbers for a logger, by name, in one transfer from the device."""
        wide = devices.widest(self.scale.device)
        outlier = None
        if self._peers is not None:
            from .._diagnostics.watch import RankNorms

            outlier = RankNorms(self.rank_norms, self._peers).outlier()
        parts = self._counts, self.threshold, self.scale, self._by_slot, self._weights, outlier
        values = torch.cat([p.to(wide).reshape(-1) for p in parts if p is not None]).tolist()
        of_ranks = {}
        if outlier is not None:
            *values, rank, ratio = values
            of_ranks = {"rank/outlier": rank, "rank/outlier_ratio": ratio}
        accepted, skips, clipped, _, threshold, scale, *norms = values
        suffixes = ["", *(f"/{label}" for label in self.norms)]
        weights = [] if self._weights is None else norms[-len(suffixes) :]
        return {
            **{f"grad_norm{end}": norm for end, norm in zip(suffixes, norms, strict=False)},
            "clip/threshold": threshold,
            "clip/scale": scale,
            "clip/rate": clipped / (accepted + skips),
            "clip/skips": skips,
            **{f"weight_norm{end}": norm for end, norm in zip(suffixes, weights, strict=False)},
            **of_ranks,
        }
