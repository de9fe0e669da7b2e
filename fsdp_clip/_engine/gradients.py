"""The gradients of one call. This is the one place where the engine reads `.grad`."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._kernels.batch import Form
from .._model.readers.dtensor import layout_of
from .._model.survey import Survey
from .._ranks.layout import Layout
from .._torch import dtensor, fsdp1, modes
from .._torch.classes import DTensor
from .._torch.tensors import version_of
from .plan import Plan
from .shards import Shards


class Gradients(Shards):
    """The local gradient of each piece that has one, with the parameters that they belong to.

    Args:
        weights: Fetch the weights in their place.
        values: For each piece, what to take in place of its `.grad`.
    """

    def __init__(
        self,
        survey: Survey,
        plan: Plan,
        foreach: bool | None = None,
        weights: bool = False,
        values: list[Any] | None = None,
    ) -> None:
        self.survey, self.plan = survey, plan
        self.parameters = plan.by_piece(survey.parameters)
        self.indices = range(len(self.parameters))
        self.missing: list[int] = []  # the pieces without a value
        self.values: list[Any] = self._fetch(weights) if values is None else values
        types = set(map(type, self.values))
        if NoneType in types:
            self._leave_out_missing()
            types = set(map(type, self.values))
        if not (weights or survey.as_values):
            self._follow_placements(dtensor.specs_of(self.values, types))
        tensors = dtensor.locals_of(self.values, types)
        if plan.spans:
            pairs = zip(tensors, map(plan.spans.get, self.indices), strict=True)
            tensors = [t if span is None else t.narrow(0, *span) for t, span in pairs]
        idle = self._idle_kinds() if self.missing else ()
        super().__init__(self.plan, self.indices, tensors, foreach, weights, idle)

    def _fetch(self, weights: bool) -> list[Any]:
        if self.survey.as_values:
            return self.parameters.copy()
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

    def _follow_placements(self, specs: list[Any]) -> None:
        """Autograd, or the user, may place a gradient unlike its parameter."""
        expected = self._pick(self.plan.by_piece(self.survey.specs))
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

    def _idle_kinds(self) -> list[tuple[torch.device, torch.dtype]]:
        idle = [self.parameters[index] for index in self.missing]
        shards = dtensor.locals_of(idle, set(map(type, idle)))
        kinds = dict.fromkeys(map(attrgetter("device", "dtype"), shards))
        return [kind for kind in kinds if kind[0].type != "meta"]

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
