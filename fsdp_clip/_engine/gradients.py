"""The gradients of one call. This is the one place where the engine reads `.grad`."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._base.devices import CPU
from .._kernels.batch import Form
from .._model.readers.dtensor import layout_of
from .._model.survey import Survey
from .._ranks.layout import Layout
from .._torch import dtensor, fsdp1, modes
from .._torch.classes import DTensor
from .._torch.tensors import supports_foreach, version_of
from .batches import Batches, make_batches
from .plan import Plan

_DOUBLE = (torch.float64, torch.complex128)


class Gradients:
    """The local gradient of each piece that has one. It must not outlive the call.

    With `weights`, it is the local weight of each piece.
    """

    def __init__(
        self, survey: Survey, plan: Plan, foreach: bool | None = None, weights: bool = False
    ) -> None:
        self.survey, self.plan, self.foreach = survey, plan, foreach
        self.parameters = list(map(survey.parameters.__getitem__, plan.positions))
        self.indices: Sequence[int] = range(len(self.parameters))  # the piece of each value
        self.missing: list[int] = []  # the pieces without one
        self.values: list[Any] = self._fetch(weights)
        types = set(map(type, self.values))
        if NoneType in types:
            self._leave_out_missing()
            types = set(map(type, self.values))
        if not (weights or survey.as_values):
            self._follow_placements(dtensor.specs_of(self.values, types))
        self.tensors = dtensor.locals_of(self.values, types)
        if plan.spans:
            spans = map(plan.spans.get, self.indices)
            pairs = zip(self.tensors, spans, strict=True)
            self.tensors = [t if span is None else t.narrow(0, *span) for t, span in pairs]

        self.layouts = self._pick(plan.param_layouts if weights else self.plan.gradient_layouts)
        self.slots = self._pick(plan.slots.of_piece)
        if weights:
            self.slots = [slot + plan.slots.count for slot in self.slots]
        self.outsiders = Batches([], True, [])
        if plan.own_count == len(plan.pieces):
            self.batches = make_batches(self.tensors, self.layouts, self.slots, foreach)
        else:
            self.batches = self.batches_of([index < plan.own_count for index in self.indices])
            self.outsiders = self.batches_of([index >= plan.own_count for index in self.indices])
        self._find_devices()

    def _fetch(self, weights: bool) -> list[Any]:
        if self.survey.as_values:
            return self.parameters
        if weights:
            own = self.parameters[: self.plan.own_count]
            shards = [None if param.is_meta else fsdp1.shard_of(param) for param in own]
            return shards + [None] * (len(self.parameters) - len(own))
        with modes.no_overrides():
            return list(map(attrgetter("grad"), self.parameters))

    def _leave_out_missing(self) -> None:
        plan, values = self.plan, self.values
        for index, param in enumerate(self.parameters) if plan.has_partial else ():
            # A peer may hold a term of a Partial parameter's gradient, and then waits for ours.
            is_partial = plan.layouts[plan.param_layouts[index]].partial
            if values[index] is None and is_partial and param.requires_grad and not param.is_meta:
                values[index] = dtensor.zeros_placed_like(param)
        present = list(map(is_not, values, repeat(None)))
        self.missing = list(compress(self.indices, map(is_, values, repeat(None))))
        self.indices = list(compress(self.indices, present))
        self.values = list(compress(values, present))

    def _pick(self, by_piece: list[Any]) -> list[Any]:
        return list(map(by_piece.__getitem__, self.indices)) if self.missing else by_piece

    def _follow_placements(self, specs: list[Any]) -> None:
        """Autograd, or the user, may place a gradient unlike its parameter."""
        expected = list(map(self.survey.specs.__getitem__, self._pick(self.plan.positions)))
        if all(map(is_, specs, expected)):
            return
        moved: dict[int, Layout] = {}
        for index, spec, own in zip(self.indices, specs, expected, strict=True):
            piece = self.plan.pieces[index]
            if spec is None and isinstance(self.parameters[index], DTensor):  # as by full_tensor()
                whole = piece.base._replace(split=(), partial=(), copied=piece.base.axes)
                moved[index] = piece.layout(whole)
            elif spec and not (own and spec.mesh is own.mesh and spec.placements == own.placements):
                moved[index] = piece.layout(layout_of(spec))
        if moved:
            self.plan = self.plan.with_moved(moved)

    def batches_of(self, chosen: list[bool]) -> Batches:
        """Batches of only some of `tensors`."""
        tensors, layouts, slots = (
            list(compress(column, chosen)) for column in (self.tensors, self.layouts, self.slots)
        )
        return make_batches(tensors, layouts, slots, self.foreach)  # type: ignore[arg-type]

    def _find_devices(self) -> None:
        """Parameters without gradients have a say, so that all ranks come to the same choice."""
        kinds = self.batches.kinds
        if self.missing:
            idle = list(map(self.parameters.__getitem__, self.missing))
            shards = dtensor.locals_of(idle, set(map(type, idle)))
            others = dict.fromkeys(map(attrgetter("device", "dtype"), shards))
            kinds = [*kinds, *(kind for kind in others if kind[0].type != "meta")]
        self.is_double = any(dtype in _DOUBLE for _, dtype in kinds)
        self.devices = list(dict.fromkeys(device for device, _ in (*kinds, *self.outsiders.kinds)))
        accelerators = (device for device in self.devices if device != CPU)
        self.device = next(accelerators, CPU) if self.devices else self.plan.route.idle_device()
        for device in self.devices if self.foreach else ():
            if not supports_foreach(device):
                raise RuntimeError(
                    f"foreach=True was passed, but can't use the foreach API on {device.type} "
                    "tensors. Leave foreach as None."
                )

    def layout(self, index: int) -> Layout:
        """The layout of a piece's gradient."""
        return self.plan.layouts[self.plan.gradient_layouts[index]]

    def are_partial(self) -> list[bool]:
        """For each of `tensors`, whether it is only a term of a sum over ranks."""
        return [bool(self.plan.layouts[layout].partial) for layout in self.layouts]

    def by_piece(self) -> list[Tensor | None]:
        found = dict(zip(self.indices, self.tensors, strict=True))
        return list(map(found.get, range(len(self.parameters))))

    def rounding(self) -> float:
        """The relative error that writing to the coarsest of them may cause."""
        return max((torch.finfo(dtype).eps for _, dtype in self.batches.kinds), default=0.0)

    def stamp(self) -> object:
        """Equal to a later stamp only if no gradient has been replaced or written to since."""
        tensors = [t for batch in self.batches.items for t in batch.tensors]
        dense = [t for b in self.batches.items if b.form is not Form.OTHER for t in b.tensors]
        # An operator on a DTensor counts on the wrapper. A backward reaches a sample of those too.
        count = bisect_left(self.indices, self.plan.own_count)
        own = self.values[: count : count // 16 + 1]
        try:
            with modes.no_overrides():
                versions = list(map(version_of, chain(own, tensors)))
        except RuntimeError:  # tensors that were made in inference mode count no versions
            versions = []
        return list(map(weakref.ref, map(Tensor.untyped_storage, dense))), versions
