"""One reader for each kind of wrapper. Nothing after the readers knows which kind it was.

A unit is a module that knows something about its parameters that they do not know themselves.
To support a new kind, write a module with the names of `Reader`, and list it in `READERS`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ..._ranks.axis import Axis
from . import ddp, fsdp1, fully_shard

if TYPE_CHECKING:
    from ..description import Description
    from ..survey import Survey


class Reader(Protocol):
    UNIT: Any  # the class of its units, or a tuple of classes

    def visit(self, units: list[Any], survey: Survey, checked: bool) -> None:
        """On every call: show the survey any hidden parameters, and check the gradients."""

    def describe(self, unit: Any, description: Description) -> None:
        """When a plan is made: add the pieces and layouts that only `unit` knows."""

    def before_reduction(self, unit: Any) -> list[Tensor | None]:
        """The tensors whose hooks see this rank's own gradient, or None for one not yet made."""

    def data_axes(self, unit: Any) -> list[Axis]:
        """The axes over which `unit` averages its gradients."""


READERS: tuple[Reader, ...] = (fully_shard, fsdp1, ddp)
