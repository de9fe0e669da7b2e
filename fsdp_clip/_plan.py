"""From a reading to a plan: batches of local tensors, and the route that their powers take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _collectives, _devices, _private
from ._devices import CPU
from ._layout import Axis, Group, Layout, axis_from_argument
from ._private import DeviceMesh
from ._readers.reading import Reading
from ._readers.tensors import local_part
from ._route import Route, choose_route, named_axes
from ._runs import Batch, make_runs


class Scope(NamedTuple):
    """The caller's `pp_mesh` and `process_group`."""

    stages: Axis | None
    whole: Axis | None
    device_type: str | None  # if either is a mesh

    @classmethod
    def of(cls, pp_mesh: Group | None, process_group: Group | None) -> Scope:
        meshes = [given for given in (pp_mesh, process_group) if isinstance(given, DeviceMesh)]
        return cls(
            None if pp_mesh is None else axis_from_argument(pp_mesh, "pp_mesh"),
            None if process_group is None else axis_from_argument(process_group, "process_group"),
            meshes[0].device_type if meshes else None,
        )

    @property
    def pipelined(self) -> bool:
        return self.stages is not None and self.stages.size > 1

    def device_for(self, axis: Axis, home: torch.device) -> torch.device:
        if self.pipelined and axis in (self.stages, self.whole):
            return _collectives.meeting_device(axis, home, self.device_type)
        return _collectives.device_for(axis, home)


class Plan:
    """All that the engine needs for one call. Making one checks the call, and sends nothing."""

    def __init__(
        self,
        reading: Reading,
        scope: Scope,
        order: float,
        foreach: bool | None = None,
        slots: list[int] | None = None,
    ) -> None:
        self.scope, self.order, self.foreach = scope, order, foreach
        self.layouts: tuple[Layout, ...] = tuple(reading.layouts)
        self.route: Route = choose_route(self.layouts, scope.stages, scope.whole)
        if order <= 0 and self.route.sharded:
            raise ValueError(
                f"norm_type={order} is not a norm that shards can add up. Use an order above 0."
            )
        self.pieces, self.slots = reading.pieces, slots
        self.runs = make_runs(reading.pieces, slots)

        # Parameters without gradients have a say, so that all ranks come to the same choice.
        held: tuple[Batch | Tensor, ...] = (
            *self.runs.batches,
            *(local_part(param) for param, _ in reading.gradless),
        )
        kinds = dict.fromkeys([(each.device, each.dtype) for each in held])
        self.is_double = any(dtype in (torch.float64, torch.complex128) for _, dtype in kinds)
        self.devices = list(dict.fromkeys(device for device, _ in kinds))
        accelerators = (device for device in self.devices if device != CPU)
        self.device = next(accelerators, CPU) if kinds else _empty_stage_device(scope)
        check_foreach(foreach, self.devices)

    def named_legs(self) -> list[tuple[Axis, torch.device]]:
        """Groups, with a device for each, over which a value reaches all who hold the model."""
        stages, whole, _ = self.scope
        # Twice around the stage if its groups do not form one mesh, so that its ranks end up alike.
        within = named_axes(self.layouts) * min(self.route.rows, 2)
        axes = [whole] if whole else [*within, stages] if stages else within
        home = CPU if self.device.type == "meta" else self.device
        return [(axis, self.scope.device_for(axis, home)) for axis in axes]


def check_foreach(foreach: bool | None, devices: Iterable[torch.device]) -> None:
    for device in devices if foreach else ():
        if not _private.supports_foreach(device):
            raise RuntimeError(
                f"foreach=True was passed, but can't use the foreach API on {device.type} "
                "tensors. Leave foreach as None."
            )


def _empty_stage_device(scope: Scope) -> torch.device:
    axis = scope.whole or scope.stages
    if scope.device_type:
        return _devices.current(scope.device_type)
    return scope.device_for(axis, CPU) if axis else CPU
