"""What one guarded step reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import _devices


class LabelNorms(Mapping[str, Tensor]):
    """Norms by label. One vector holds them, so a step pays only for those that are read."""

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


@dataclass(frozen=True, eq=False)
class ClipResult:
    """One step's outcome, as 0-dim tensors that later steps leave alone."""

    total_norm: Tensor  # before clipping
    threshold: Tensor
    scale: Tensor  # what the gradients were multiplied by
    clipped: Tensor  # bool
    skipped: Tensor  # bool
    norms: Mapping[str, Tensor]  # by label, before clipping; empty without `track`
    _by_slot: Tensor = field(repr=False)
    _counts: Tensor = field(repr=False)

    def metrics(self) -> dict[str, float]:
        """Numbers for a logger, fetched in one device transfer."""
        wide = _devices.widest(self.scale.device)
        parts = (self._counts, self.threshold, self.scale, self._by_slot)
        values = torch.cat([part.to(wide).reshape(-1) for part in parts]).tolist()
        accepted, skips, clipped, _, threshold, scale, total, *norms = values
        return {
            "grad_norm": total,
            **{f"grad_norm/{label}": norm for label, norm in zip(self.norms, norms, strict=False)},
            "clip/threshold": threshold,
            "clip/scale": scale,
            "clip/rate": clipped / (accepted + skips),
            "clip/skips": skips,
        }
