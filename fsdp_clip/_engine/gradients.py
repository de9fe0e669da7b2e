"""The gradients of one call. This is the one place where the engine reads `.grad`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.devices import CPU
from .._kernels.batch import Batch
from .._model.describe import describe
from .._model.model import Model
from .._ranks.layout import Scope
from .._torch import dtensor, fsdp1, modes
from .._torch.classes import DTensor
from .._torch.tensors import supports_foreach
from .batches import Batches
from .buffer import Columns
from .factors import Factors
from .labels import Labels
from .plan import Plan, plan_for
from .weights import measurable


class Fetched(NamedTuple):
    """What the parameters of a model hold in this step."""

    shards: list[Any]  # for each parameter, its local gradient, or None
    idle: list[int]  # the positions of the parameters without a gradient
    moved: dict[int, Any]  # by position, the specs of gradients placed unlike their parameters


class Gradients:
    """The local gradient of each piece of a plan, sorted into batches. It dies with the call.

    Attributes:
        tensors: For each piece, its part of the local gradient, or None.
        idle: The positions of the parameters without a gradient.
        device: Where the norm is computed.
        products: With `factors`, what each slot is to be multiplied by, or all if it is 0-dim.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        tensors: list[Tensor | None],
        idle: list[int],
        foreach: bool | None = None,
        factors: Factors | None = None,
    ) -> None:
        self.model, self.plan, self.tensors, self.idle = model, plan, tensors, idle
        self.foreach, self.factors = foreach, factors
        if idle and plan.has_partial:
            self._fill_in_missing_terms()
        self.batches = Batches(plan.sections, tensors, foreach)

        dtypes, devices = self.batches.dtypes, self.batches.devices
        if idle:  # they have a say, so that all ranks come to the same choice
            shards = dtensor.locals_of([model.parameters[position] for position in idle])
            shards = [shard for shard in shards if not shard.is_meta]  # mere placeholders
            dtypes = dtypes | {shard.dtype for shard in shards}
            devices = devices | dict.fromkeys([shard.device for shard in shards])
        self.outsiders: list[Batch] = []
        if plan.outsider_sections:
            outsiders = Batches(plan.outsider_sections, tensors, foreach)
            self.outsiders, devices = outsiders.items, devices | outsiders.devices
        self.is_double = torch.float64 in dtypes or torch.complex128 in dtypes
        self.devices = list(devices)
        self.device = self.devices[0] if len(devices) == 1 else self._choose_device()
        if foreach:
            _check_foreach(self.devices)

    @functools.cached_property
    def products(self) -> Tensor:
        assert self.factors
        return self.factors.by_slot(self.plan.slots.holders, self.device)

    def _choose_device(self) -> torch.device:
        accelerators = [device for device in self.devices if device != CPU]
        return accelerators[0] if accelerators else self.plan.route.idle_device()

    def _fill_in_missing_terms(self) -> None:
        """A peer may hold a term of a Partial parameter's gradient, and then waits for ours."""
        for index, piece in enumerate(self.plan.pieces):
            param = self.model.parameters[piece.position]
            is_missing = self.tensors[index] is None and piece.layout.partial
            if is_missing and param.requires_grad and not param.is_meta:
                self.tensors[index] = torch.zeros_like(dtensor.local_of(param))
                self.idle.remove(piece.position)

    @property
    def parameters(self) -> list[Tensor]:
        """For each piece, its parameter."""
        return [self.model.parameters[piece.position] for piece in self.plan.pieces]

    def batches_of(self, chosen: Sequence[bool]) -> Batches:
        """For only some pieces. `chosen` has an entry for each, also for the outsiders."""
        pairs = zip(self.tensors, chosen, strict=True)
        tensors = [tensor if is_chosen else None for tensor, is_chosen in pairs]
        return Batches(self.plan.sections + self.plan.outsider_sections, tensors, self.foreach)

    def weights(self, order: float) -> list[Tensor | None]:
        """Like `tensors`, for the parameters' own values."""
        with modes.no_overrides():
            shards = [dtensor.local_of(fsdp1.shard_of(param)) for param in self.model.parameters]
        return self.plan.cut([measurable(shard, order) for shard in shards])


def gradients_of(
    model: Model,
    scope: Scope | None,
    foreach: bool | None = None,
    *,
    columns: Columns | None = None,
    labels: Labels | None = None,
    by_parameter: bool = False,
    grads: list[Any] | None = None,
    factors: Factors | None = None,
) -> Gradients:
    """This step's gradients, under a kept plan that fits them. See `Plan` and `fetch`."""
    shards, idle, moved = fetch(model, grads)
    multiplied = factors.modules if factors else ()
    plan = plan_for(model, moved, scope, columns, labels, by_parameter, multiplied)
    return Gradients(model, plan, plan.cut(shards), idle, foreach, factors)


def named_gradients(
    model: Model, scope: Scope, checked: bool = True, grads: list[Any] | None = None
) -> Gradients:
    """The same under a plan that is not kept, with a named piece for each parameter."""
    shards, idle, moved = fetch(model, grads)
    plan = Plan(model, describe(model, moved, checked), scope)
    return Gradients(model, plan, plan.cut(shards), idle)


def fetch(model: Model, grads: list[Any] | None = None) -> Fetched:
    """`grads` has, for each parameter, what to take in place of its `.grad`."""
    if model.as_values:
        grads = model.parameters
    elif grads is None:
        with modes.no_overrides():
            grads = [param.grad for param in model.parameters]
    if not any(model.specs) and set(map(type, grads)) == {Tensor}:
        return Fetched(list(grads), [], {})
    shards = dtensor.shards_placed_as(grads, model.specs)
    fetched = Fetched(shards, [], {})
    if set(map(type, shards)) != {Tensor}:
        _look_at_the_unusual(model, grads, fetched)
    return fetched


def _look_at_the_unusual(model: Model, grads: list[Any], fetched: Fetched) -> None:
    """Gradients that are missing, or of a subclass, or whose spec is not their parameter's own."""
    unusual = [at for at, shard in enumerate(fetched.shards) if type(shard) is not Tensor]
    for position in unusual:
        grad, own = grads[position], model.specs[position]
        if grad is None:
            fetched.idle.append(position)
            continue
        fetched.shards[position], spec = dtensor.local_of(grad), dtensor.spec_of(grad)
        if spec is None:
            if isinstance(model.parameters[position], DTensor):  # as after `full_tensor()`
                fetched.moved[position] = None
        elif own is None or spec.mesh is not own.mesh or spec.placements != own.placements:
            fetched.moved[position] = spec


def _check_foreach(devices: list[torch.device]) -> None:
    for device in devices:
        if not supports_foreach(device):
            raise RuntimeError(
                f"foreach=True was passed, but can't use the foreach API on {device.type} "
                "tensors. Leave foreach as None."
            )
