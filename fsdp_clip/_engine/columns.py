"""The format of the buffer that is all-reduced, and which pieces add to which of its columns."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import devices
from .._ranks.collectives import bits_of
from .._ranks.layout import Scope
from .labels import NOWHERE, Labels, Place


class Extras(NamedTuple):
    """What rides along with the norms. Every rank must ask for the same."""

    guard: bool = False  # some stage may have gradients that are checked but not clipped
    weights: bool = False
    skip: bool = False


class Columns(NamedTuple):
    """Each field is the range of its columns, which is empty if they are not needed."""

    total: range
    tracked: range  # one for each label of `track`
    groups: range  # one for each label of `clip_by`
    weights: range  # like `total` and `tracked`, for the weights
    outsiders: range  # gradients that an optimizer holds and the clipper does not
    skip: range  # above 0 if a rank asks to skip the step
    float64: range  # above 0 if a stage has float64 parameters

    @classmethod
    def of(
        cls, labels: Labels | None, extras: Extras, scope: Scope | None, has_outsiders: bool
    ) -> Columns:
        pipelined = scope is not None and scope.pipelined
        tracked, groups = (len(labels.tracked), len(labels.groups)) if labels else (0, 0)
        outsiders = has_outsiders or (extras.guard and pipelined)
        widths = 1, tracked, groups, extras.weights * (1 + tracked), outsiders, extras.skip
        return cls(*(range(*pair) for pair in pairwise(accumulate((0, *widths, pipelined)))))

    @property
    def length(self) -> int:
        return self.float64.stop


class Slots:
    """Pieces that add to the same columns share a slot. Kernels sum by slot.

    The slots of the weights, if those are measured, follow the `count` slots of the gradients.
    """

    def __init__(self, columns: Columns, places: list[Place] | None, own: int, pieces: int) -> None:
        wanted = [*(places or [NOWHERE] * own)[:own], *[None] * (pieces - own)]
        slots = {place: slot for slot, place in enumerate(dict.fromkeys(wanted or [NOWHERE]))}
        self.of_piece = [slots[place] for place in wanted]
        self.count = len(slots)
        self.length = self.count * (2 if columns.weights else 1)
        # The group whose scale each slot takes. One past the last stands for a scale of 1.
        self.groups = tuple(
            len(columns.groups) if place is None or place.group is None else place.group
            for place in slots
        )
        shares: list[tuple[int, int, float]] = []  # a slot, a column, and a factor
        for place, slot in slots.items():
            if place is None:
                shares.append((slot, columns.outsiders.start, 1))
                continue
            starts = [(slot, 0), *((self.count + slot, start) for start in columns.weights[:1])]
            for source, start in starts:
                shares.append((source, start, 1))
                if place.tracked is not None:
                    shares.append((source, start + 1 + place.tracked, place.factor))
            if place.group is not None:
                shares.append((slot, columns.groups[place.group], 1))
        self.sources, self.columns, self.factors = zip(*shares, strict=True)
        self.only_total = shares == [(0, 0, 1)]


class Buffer:
    """A row of columns for each row of the route, and beside each the sums by slot."""

    def __init__(self, rows: int, columns: Columns, slots: Slots, device: torch.device) -> None:
        def vectors(length: int) -> list[Tensor]:
            dtype = devices.widest(device)
            return [torch.empty(length, dtype=dtype, device=device) for _ in range(rows)]

        self.rows = vectors(columns.length)
        self.bits = bits_of(self.rows[0])
        if slots.only_total:  # the kernels write straight into the first column
            self.sums = [row[:1] for row in self.rows]
        else:
            self.sums = vectors(slots.length)
            self.sources = devices.upload(slots.sources, device)
            self.factors = devices.upload(slots.factors, device, devices.widest(device))
