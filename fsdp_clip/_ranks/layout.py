"""A layout tells along which axes one gradient is split, and along which it is copied."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from .._torch.classes import DeviceMesh
from .axis import Axis, Group, axis_from_argument


class Layout(NamedTuple):
    split: tuple[Axis, ...] = ()  # the ranks hold different elements
    marked: tuple[Axis, ...] = ()  # those of `split` that only a mark tells of
    partial: tuple[tuple[Axis, str], ...] = ()  # the ranks hold terms of this reduction
    copied: tuple[Axis, ...] = ()  # the ranks hold replicas
    tied: tuple[Axis, ...] = ()  # pipeline stages hold the same values
    mesh: frozenset[int] = frozenset()  # the ranks of its whole mesh
    related: tuple[Axis, ...] = ()  # the other groups of that mesh's family
    elsewhere: bool = False  # it is on a mesh without this rank
    device_type: str | None = None  # on which its mesh or wrapper communicates
    device_index: int | None = None  # if its wrapper was told of one

    @property
    def shards(self) -> int:
        return math.prod(axis.size for axis in self.split)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """All the axes along which it lies within one stage."""
        return (*self.split, *(axis for axis, _ in self.partial), *self.copied)

    def on(self, device: torch.device) -> Layout:
        return self._replace(device_type=device.type, device_index=device.index)

    def gathered(self) -> Layout:
        """The layout of the whole tensor, of which each of the same ranks holds a copy."""
        return self._replace(split=(), partial=(), copied=self.axes)


REPLICA = Layout()


class Scope(NamedTuple):
    """What the caller has said about the whole model, through `pp_mesh` and `process_group`."""

    stages: Axis | None = None
    whole: Axis | None = None
    device_type: str | None = None  # if either argument is a mesh

    @classmethod
    def of(cls, pp_mesh: Group | None, process_group: Group | None) -> Scope:
        if pp_mesh is None and process_group is None:
            return UNSCOPED
        meshes = [given for given in (pp_mesh, process_group) if isinstance(given, DeviceMesh)]
        return cls(
            None if pp_mesh is None else axis_from_argument(pp_mesh, "pp_mesh"),
            None if process_group is None else axis_from_argument(process_group, "process_group"),
            meshes[0].device_type if meshes else None,
        )

    @property
    def pipelined(self) -> bool:
        return self.stages is not None and self.stages.size > 1

    @property
    def stage(self) -> int:
        return self.stages.position if self.stages else 0


UNSCOPED = Scope()
