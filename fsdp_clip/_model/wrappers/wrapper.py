"""What a kind of wrapper can tell. A subclass overrides only what its kind has to say."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from ..._ranks.axis import Axis
from ..._ranks.layout import Layout
from ..pieces import Home, Piece
from ..placements import Layouts


class Wrapper(ABC):
    """All units of one kind in one tree.

    A unit is a module that knows something about its parameters that they do not know themselves.
    It may be the tree's root, so it is held weakly: see Note [A tree keeps nothing alive].
    """

    UNIT: ClassVar[Any]  # the class of its units, or a tuple of classes

    def __init__(self, units: list[Any]) -> None:
        self._units = list(map(weakref.ref, units))

    @property
    def units(self) -> list[Any]:
        return [ref() for ref in self._units]

    # In every call

    @abstractmethod
    def check_reduced(self) -> None:
        """Raise if the gradients are not yet reduced."""

    def unlisted_parameters(self) -> list[Tensor]:
        """Parameters that the modules' tables may lack."""
        return []

    def replaced_parameters(self) -> dict[int, Tensor]:
        """Parameters, by the id of what the modules' tables hold in their place."""
        return {}

    # When a plan is made

    def claim(
        self, unclaimed: dict[int, int], homes: dict[nn.Module, Home], layouts: Layouts
    ) -> list[Piece]:
        """The pieces that only the units can describe. Their parameters leave `unclaimed`.

        `unclaimed` maps a parameter's id to its position.
        """
        return []

    def layouts(self) -> list[Layout]:
        """Layouts that name the units' groups, if no piece does."""
        return []

    # For `blame`

    @staticmethod
    @abstractmethod
    def before_reduction(unit: Any) -> list[Tensor | None]:
        """The tensors whose hooks see this rank's own gradient, or None for one not yet made."""

    @staticmethod
    @abstractmethod
    def data_axes(unit: Any) -> list[Axis]:
        """The axes over which `unit` averages its gradients."""
