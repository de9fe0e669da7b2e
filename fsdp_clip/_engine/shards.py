"""Local tensors for some pieces of a plan, sorted into batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._base.devices import CPU
from .._kernels import read_settings
from .._ranks.layout import Layout
from .._torch.tensors import supports_foreach
from .batches import Batches, make_batches
from .plan import Plan

_DOUBLE = (torch.float64, torch.complex128)
_NONE = Batches([], True, [])


class Shards:
    """All that measuring and scaling need. It must not outlive the call.

    Args:
        indices: For each tensor, the index of its piece, in ascending order.
        weights: They are weights, and not gradients.
        idle: The devices and dtypes of parameters without a gradient. They have a say, so that
            all ranks come to the same choice.
    """

    def __init__(
        self,
        plan: Plan,
        indices: Sequence[int],
        tensors: list[Tensor],
        foreach: bool | None = None,
        weights: bool = False,
        idle: Iterable[tuple[torch.device, torch.dtype]] = (),
    ) -> None:
        self.plan, self.indices, self.tensors, self.foreach = plan, indices, tensors, foreach
        self.layouts = self._pick(plan.param_layouts if weights else plan.gradient_layouts)
        self.slots = self._pick(plan.slots.of_piece)
        if weights:
            self.slots = [slot + plan.slots.count for slot in self.slots]
        if plan.own_count == len(plan.pieces):
            self.batches = make_batches(tensors, self.layouts, self.slots, foreach)
            self.outsiders = _NONE
        else:
            self.batches = self.batches_of([index < plan.own_count for index in indices])
            self.outsiders = self.batches_of([index >= plan.own_count for index in indices])

        kinds = [*self.batches.kinds, *idle]
        self.is_double = any(dtype in _DOUBLE for _, dtype in kinds)
        self.devices = list({device: None for device, _ in kinds + self.outsiders.kinds})
        accelerators = [device for device in self.devices if device != CPU] or self.devices
        self.device = accelerators[0] if accelerators else plan.route.idle_device()
        read_settings()
        for device in self.devices if foreach else ():
            if not supports_foreach(device):
                raise RuntimeError(
                    f"foreach=True was passed, but can't use the foreach API on {device.type} "
                    "tensors. Leave foreach as None."
                )

    def _pick(self, by_piece: list[Any]) -> list[Any]:
        complete = len(self.indices) == len(by_piece)
        return by_piece if complete else list(map(by_piece.__getitem__, self.indices))

    def batches_of(self, chosen: list[bool]) -> Batches:
        """Batches of only some of `tensors`."""
        layouts, slots = list(compress(self.layouts, chosen)), list(compress(self.slots, chosen))
        return make_batches(list(compress(self.tensors, chosen)), layouts, slots, self.foreach)

    def layout(self, index: int) -> Layout:
        """The layout of a piece's gradient."""
        return self.plan.layouts[self.plan.gradient_layouts[index]]

    def are_partial(self) -> list[bool]:
        """For each of `tensors`, whether it is only a term of a sum over ranks."""
        return [bool(self.plan.layouts[layout].partial) for layout in self.layouts]

    def by_piece(self) -> list[Tensor | None]:
        found = dict(zip(self.indices, self.tensors, strict=True))
        return list(map(found.get, range(len(self.plan.pieces))))

    def rounding(self) -> float:
        """The relative error that writing to the coarsest of them may cause."""
        return max((torch.finfo(dtype).eps for _, dtype in self.batches.kinds), default=0.0)
