"""What a kind of wrapper can tell. A subclass overrides only what its kind has to say."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..._ranks.axis import Axis
from ..._ranks.layout import Layout
from ..._torch.classes import DTensor
from ..._torch.fsdp1 import FLATTENED
from ..._torch.modules import parameters_of
from ..pieces import Home, Piece
from ..placements import Layouts

SYNC_CHECK = "its check for gradients that are not yet synced"


class Source(NamedTuple):
    target: Tensor | None  # its hooks see the gradient. It is None until the unit has made it.
    axes: tuple[Axis, ...]  # over which that gradient is then averaged
    # Whether a gradient has been accumulated for it. This keeps nothing of the model alive.
    has_gradient: Callable[[], bool]


class Wrapper(ABC):
    """The units of one kind in one tree, or those that manage the parameters of a list.

    A unit is a module that knows something about its parameters that they do not know themselves.
    It may be the tree's root, so it is held weakly: see Note [A tree keeps nothing alive].
    """

    UNIT: ClassVar[Any]  # the class of its units, or a tuple of classes

    def __init__(self, units: list[Any]) -> None:
        self._units = list(map(weakref.ref, units))

    @classmethod
    def of(cls, units: list[Any], for_a_list: bool = False) -> Wrapper:
        """One of this kind, unless this torch does not let us read its units."""
        return cls(units)

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        return isinstance(module, cls.UNIT)

    @staticmethod
    def managed_by(unit: Any) -> list[Tensor]:
        """Its parameters, in every form that a list may have them."""
        return list(unit.parameters())

    @property
    def units(self) -> list[Any]:
        return [ref() for ref in self._units]

    # In every call

    @abstractmethod
    def check_reduced(self) -> None:
        """Raise if the gradients are not yet reduced."""

    def confirm_reduced(self, pipelined: bool) -> None:
        """The same, where only the other ranks can tell. A call must do this exactly once."""
        return

    def unlisted_parameters(self) -> list[Tensor]:
        """Parameters that the modules' tables may lack."""
        return []

    def replaced_parameters(self) -> dict[int, Tensor]:
        """Parameters, by the id of what the modules' tables hold in their place."""
        return {}

    def replaced_among(self, params: list[Tensor], types: set[type]) -> dict[int, Tensor]:
        """The same for a list, which may have been taken while the modules showed other ones.

        `types` has those of `params`.
        """
        return self.replaced_parameters()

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

    # For a decision among replicas

    def require_replicas(self) -> None:
        """Read the names that tell where the replicas are, which a plain clip can do without."""
        return

    # For a closure

    @abstractmethod
    def require_for_closure(self) -> None:
        """Read the names of the next two methods, which may not run until late in a job."""

    def drop_unreduced(self) -> None:
        """Gradients that await their sync, which `zero_grad` misses and the next sync would add."""
        return

    @abstractmethod
    def abandon_pass(self) -> None:
        """End a forward or a backward that an error has cut short.

        Without one it must do nothing, as an error before the model may have met this rank alone.
        """

    # For `blame`

    @abstractmethod
    def sources(self) -> list[Source]:
        """Where this rank's own gradients show, before the units average them."""

    def units_to_come(self) -> list[Any]:
        """Those that make some targets of their sources only in their next forward."""
        return []


def plain_sources(root: nn.Module, axes: tuple[Axis, ...]) -> list[Source]:
    """The plain parameters in `root`. Whatever averages their gradients comes after their hooks."""
    sources = {}
    for module in root.modules():
        for name, param in parameters_of(module).items():
            if not (param is None or isinstance(param, DTensor) or hasattr(param, FLATTENED)):
                test = functools.partial(_has_gradient, weakref.ref(module), name)
                sources[id(param)] = Source(param, axes, test)
    return list(sources.values())


def _has_gradient(ref: weakref.ref[nn.Module], name: str) -> bool:
    module = ref()
    param = None if module is None else parameters_of(module).get(name)
    return param is not None and param.is_leaf and param.grad is not None
