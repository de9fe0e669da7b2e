"""What a `GradClipper` remembers between steps, and the format in which it is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._devices import CPU, move

FORMAT = 1
COUNTS = ("accepted_steps", "skipped_steps", "clipped_steps", "consecutive_skips")
STATISTICS = ("norm_count", "norm_mean", "norm_variance")


class State:
    """Tensors that are updated in place, on the device of the norm."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.counts = torch.zeros(len(COUNTS), dtype=torch.int64, device=CPU)
            self.statistics = torch.zeros(len(STATISTICS), dtype=torch.float64, device=CPU)
            self.streak = self.counts[-1]

    def move_to(self, device: torch.device) -> None:
        if self.counts.device != device:
            with torch.inference_mode(False):
                self.counts = move(self.counts, device)
                self.statistics = move(self.statistics, device)
                self.streak = self.counts[-1]

    def count(self, accepted: Tensor, skipped: Tensor, clipped: Tensor) -> Tensor:
        """Count one step. Returns the counts as they now are."""
        self.counts.add_(torch.stack([accepted, skipped, clipped, skipped]))
        self.streak.mul_(skipped)
        return self.counts.clone()

    def save(self, adaptive: bool) -> dict[str, Tensor]:
        # Both kinds of threshold have the same keys, so that a mismatch gets past
        # torch.distributed.checkpoint and reaches the clear error below.
        head = torch.tensor([FORMAT, adaptive], dtype=torch.int64, device=CPU)
        values = (*head, *self.counts.cpu(), *self.statistics.cpu().double())
        keys = ("format", "adaptive", *COUNTS, *STATISTICS)
        return {key: value.clone() for key, value in zip(keys, values, strict=True)}

    def load(self, stored: Mapping[str, Any], adaptive: bool) -> None:
        version = _entry(stored, "format")
        if version != FORMAT:
            raise ValueError(
                f"This GradClipper state has format {version:g}, but this release reads format "
                f"{FORMAT}. Upgrade fsdp_clip."
            )
        if bool(_entry(stored, "adaptive")) != adaptive:
            kinds = ("a fixed threshold", "ZClip")
            raise ValueError(
                f"This state was saved with {kinds[not adaptive]}, but the clipper has "
                f"{kinds[adaptive]}. Load it into a clipper of the same kind, and then assign "
                "the new `max_norm`."
            )
        counts = [int(_entry(stored, key)) for key in COUNTS]
        statistics = [_entry(stored, key) for key in STATISTICS]
        for target, values in ((self.counts, counts), (self.statistics, statistics)):
            target.copy_(torch.tensor(values, dtype=target.dtype, device=CPU))


def _entry(stored: Mapping[str, Any], key: str) -> float:
    try:
        value = float(stored[key])
    except (KeyError, TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(
            f"Not a GradClipper state: {key!r} is missing, or is not one finite number of 0 or "
            "more. Pass what state_dict() returned, or skip loading to start afresh."
        )
    return value
