"""What the probes have seen of one run, in the order of time. It holds no activation."""

from __future__ import annotations

import contextlib
import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..._base import devices
from ..._kernels.foreach import at_least_float32
from ..._kernels.memory import has_floats, is_freed, is_ordinary
from ..._torch import modes, tensors
from ..._torch.dtensor import local_of

_ROWS = 4096  # of each page of readings


class Site(NamedTuple):
    """A module with a probe."""

    name: str
    root: int  # which of the given modules it lies in
    is_root: bool
    has_weight: bool  # so it cannot take a mask as its first argument
    is_torchs: bool  # so it makes none either, if it has a weight


class Reading(NamedTuple):
    """Where two numbers about a tensor lie, until they are fetched."""

    device: torch.device
    row: int


@dataclass(eq=False, slots=True)
class Call:
    """One forward of one module."""

    site: Site
    micro_batch: int
    is_outermost: bool
    is_recomputed: bool  # by activation checkpointing, in the backward
    entry: int  # the place of its first sighting
    source: Call | None = None  # which has made its first argument


class Kind(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    ARRIVING = enum.auto()  # a gradient from the loss, or from a later stage
    LEAVING = enum.auto()  # one that a module hands to another, or to a weight


class Sighting(NamedTuple):
    kind: Kind
    call: Call
    readings: list[Reading]  # the least and the largest value of each tensor


class Trail:
    """Nothing but `fetch` syncs with the host."""

    def __init__(self, with_norms: bool) -> None:
        self.sightings: list[Sighting] = []
        self.norms: dict[int, list[Reading]] = defaultdict(list)  # of the weights' gradients
        self._with_norms = with_norms
        self._pages: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._counts: dict[torch.device, int] = defaultdict(int)

    def add(self, kind: Kind, call: Call, seen: Iterable[Tensor | None]) -> None:
        with _unobserved():
            readings = [self._write(*torch.aminmax(values)) for values in _values_of(seen)]
        self.sightings.append(Sighting(kind, call, readings))

    def add_norms(self, micro_batch: int, gradients: Iterable[Tensor | None]) -> None:
        if self._with_norms:
            with _unobserved():
                for values in _values_of(gradients):
                    norm = vector_norm(values, dtype=at_least_float32(values.dtype))
                    self.norms[micro_batch].append(self._write(norm, norm))

    def _write(self, first: Tensor, second: Tensor) -> Reading:
        device = first.device
        reading, pages = Reading(device, self._counts[device]), self._pages[device]
        self._counts[device] += 1
        if reading.row % _ROWS == 0:
            pages.append(torch.zeros(_ROWS, 2, dtype=devices.widest(device), device=device))
        pages[-1][reading.row % _ROWS].copy_(torch.stack([first, second]))
        return reading

    def fetch(self) -> dict[Reading, list[float]]:
        return {
            Reading(device, row): numbers
            for device, pages in self._pages.items()
            for row, numbers in enumerate(torch.cat(pages)[: self._counts[device]].tolist())
        }


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Activation checkpointing counts the operators of a forward, and must not meet ours."""
    with modes.real_tensors(), torch.inference_mode(False), torch.no_grad(), modes.no_autocast():
        yield


def _values_of(seen: Iterable[Tensor | None]) -> Iterator[Tensor]:
    """This rank's real numbers. Other subclasses than DTensor, and 8-bit floats, are left out."""
    for tensor in seen:
        if tensor is None or (values := local_of(tensor)).is_nested:
            continue
        if values.is_sparse:
            values = tensors.stored_values(values)
        if values.is_complex() and is_ordinary(values) and not is_freed(values):
            values = torch.view_as_real(values.resolve_conj())
        if has_floats(values):
            yield values
