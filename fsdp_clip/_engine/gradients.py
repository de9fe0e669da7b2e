"""The gradients of one call. This is the one place where the engine reads `.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._base.devices import CPU
from .._kernels import read_settings
from .._kernels.batch import Batch
from .._model.describe import describe
from .._model.model import Model
from .._ranks.layout import Scope
from .._torch import dtensor, fsdp1, modes
from .._torch.classes import DTensor
from .._torch.tensors import supports_foreach
from .batches import Batches
from .buffer import Columns
from .labels import Labels
from .plan import Plan, plan_for


class Gradients:
    """The local gradient of each piece of a plan, sorted into batches. It dies with the call.

    Args:
        grads: For each piece, its parameter's gradient, or None.
        idle: The parameters without a gradient. They have a say in the device and the dtype, so
            that all ranks come to the same choice.

    Attributes:
        tensors: For each piece, its part of the local gradient, or None.
        device: Where the norm is computed.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        grads: list[Tensor | None],
        idle: list[Tensor],
        foreach: bool | None = None,
    ) -> None:
        self.model, self.plan, self.grads, self.idle = model, plan, grads, idle
        self.foreach = foreach
        self.tensors = _local_parts(plan, grads)
        self.batches = Batches(plan.sections, self.tensors, foreach)

        dtypes, devices = self.batches.dtypes, self.batches.devices
        if idle:
            shards = dtensor.locals_of(idle)
            shards = [shard for shard in shards if not shard.is_meta]  # mere placeholders
            dtypes = dtypes | {shard.dtype for shard in shards}
            devices = devices | dict.fromkeys([shard.device for shard in shards])
        self.outsiders: list[Batch] = []
        if plan.outsider_sections:
            outsiders = Batches(plan.outsider_sections, self.tensors, foreach)
            self.outsiders, devices = outsiders.items, devices | outsiders.devices
        self.is_double = torch.float64 in dtypes or torch.complex128 in dtypes
        self.devices = list(devices)
        preferred = [device for device in self.devices if device != CPU] or self.devices
        self.device = preferred[0] if preferred else plan.route.idle_device()

        read_settings()
        if foreach:
            _check_foreach(self.devices)

    @classmethod
    def of(
        cls, model: Model, plan: Plan, by_parameter: list[Any], foreach: bool | None = None
    ) -> Gradients:
        """From the gradient of each of the model's parameters."""
        grads, idle = plan.by_piece(by_parameter), []
        if NoneType in set(map(type, grads)):
            parameters = plan.by_piece(model.parameters)
            if plan.has_partial:
                grads = _with_missing_terms(plan, parameters, grads)
            idle = [param for param, grad in zip(parameters, grads, strict=True) if grad is None]
        return cls(model, plan, grads, idle, foreach)

    @property
    def parameters(self) -> list[Tensor]:
        """For each piece, its parameter."""
        return self.plan.by_piece(self.model.parameters)

    def batches_of(self, chosen: Sequence[bool]) -> Batches:
        """Like `batches`, for only some pieces. `chosen` has an entry for each."""
        pairs = zip(self.tensors, chosen, strict=True)
        tensors = [tensor if is_chosen else None for tensor, is_chosen in pairs]
        return Batches(self.plan.sections, tensors, self.foreach)

    def weights(self) -> list[Tensor | None]:
        """Like `tensors`, for the parameters' own values."""
        shards = [None if param.is_meta else fsdp1.shard_of(param) for param in self.parameters]
        return _local_parts(self.plan, shards)


def gradients_of(
    model: Model,
    scope: Scope | None,
    foreach: bool | None = None,
    *,
    columns: Columns | None = None,
    labels: Labels | None = None,
    by_parameter: bool = False,
    grads: list[Any] | None = None,
) -> Gradients:
    """This step's gradients, under a plan that fits them. The arguments are those of `Plan`.

    Args:
        grads: For each of the model's parameters, what to take in place of its `.grad`.
    """
    if grads is None:
        grads = read_gradients(model)
        specs = model.specs if model.as_values else dtensor.specs_of(grads)
    else:  # the compiler's stand-ins are no DTensors, but have specs
        specs = list(map(dtensor.spec_of, grads))
    plan = plan_for(model, _moved_among(model, grads, specs), scope, columns, labels, by_parameter)
    return Gradients.of(model, plan, grads, foreach)


def named_gradients(
    model: Model, scope: Scope, any_subset: bool = False, grads: list[Any] | None = None
) -> Gradients:
    """Like `gradients_of`, under a plan that is not kept, with a named piece for each parameter."""
    if grads is None:
        grads = read_gradients(model)
    pieces = describe(model, _moved_among(model, grads, dtensor.specs_of(grads)), any_subset)
    return Gradients.of(model, Plan(model, pieces, scope), grads)


def read_gradients(model: Model) -> list[Any]:
    if model.as_values:
        return model.parameters
    with modes.no_overrides():
        return [param.grad for param in model.parameters]


def _moved_among(model: Model, grads: list[Any], specs: list[Any]) -> dict[int, Any]:
    """By position, the spec of each gradient that is placed unlike its parameter."""
    if all(map(is_, specs, model.specs)):
        return {}
    moved = {}
    for position, (spec, own) in enumerate(zip(specs, model.specs, strict=True)):
        if spec is own:
            continue
        if spec is not None:
            if own is None or spec.mesh is not own.mesh or spec.placements != own.placements:
                moved[position] = spec
        elif grads[position] is not None and isinstance(model.parameters[position], DTensor):
            moved[position] = None
    return moved


def _local_parts(plan: Plan, by_piece: list[Tensor | None]) -> list[Tensor | None]:
    tensors = dtensor.locals_of(by_piece)
    for index, (start, length) in plan.spans.items():
        if tensors[index] is not None:
            tensors[index] = tensors[index].narrow(0, start, length)
    return tensors


def _with_missing_terms(plan: Plan, parameters: list[Tensor], grads: list[Any]) -> list[Any]:
    """A peer may hold a term of a Partial parameter's gradient, and then waits for ours."""
    grads = grads.copy()
    for index, (piece, param) in enumerate(zip(plan.pieces, parameters, strict=True)):
        is_missing = grads[index] is None and piece.layout.partial
        if is_missing and param.requires_grad and not param.is_meta:
            grads[index] = dtensor.zeros_placed_like(param)
    return grads


def _check_foreach(devices: list[torch.device]) -> None:
    for device in devices:
        if not supports_foreach(device):
            raise RuntimeError(
                f"foreach=True was passed, but can't use the foreach API on {device.type} "
                "tensors. Leave foreach as None."
            )
