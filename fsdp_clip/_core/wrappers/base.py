"""The interface of a wrapper. A subclass overrides only the methods that apply to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..internals import FLATTENED, DTensor, parameters_of
from ..layout import Axis, Layout, LayoutReader
from ..pieces import ModuleInfo, Piece

SYNC_CHECK = "its check for gradients that are not yet synced"


class GradientSource(NamedTuple):
    """Where `blame` can see one of this rank's gradients before it is averaged."""

    target: Tensor | None  # the tensor to hook, or None until its unit has made it
    axes: tuple[Axis, ...]  # over which the gradient is then averaged
    has_gradient: Callable[[], bool]  # it keeps nothing of the model alive


class Wrapper:
    """All the units of one kind in one model.

    A unit is a module that knows something about its parameters that they do not show themselves.
    It may be the model's root, so it is held weakly: see Note [A tree keeps nothing alive].
    """

    UNIT: ClassVar[Any]  # the class of its units, or a tuple of classes

    def __init__(self, units: list[Any]) -> None:
        self._units = list(map(weakref.ref, units))

    @classmethod
    def of(cls, units: list[Any], for_a_list: bool = False) -> Wrapper:
        """Like the constructor, but it may return a fallback if torch has changed the units."""
        return cls(units)

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        return isinstance(module, cls.UNIT)

    @staticmethod
    def managed_by(unit: Any) -> list[Tensor]:
        """The unit's parameters, in every form in which a caller's list may have them."""
        return list(unit.parameters())

    @property
    def units(self) -> list[Any]:
        return [ref() for ref in self._units]

    # In every call

    def check_reduced(self) -> None:
        """Raise if the gradients have not been reduced yet. This does not communicate."""

    def confirm_reduced(self, pipelined: bool) -> None:
        """Ask the other ranks, if only they can tell. A call must do this exactly once."""

    def unlisted_parameters(self) -> list[Tensor]:
        """Parameters that `module.parameters()` may lack."""
        return []

    def replaced_parameters(self) -> dict[int, Tensor]:
        """The real parameters, by the id of the temporary copy that a module shows for each."""
        return {}

    def replaced_among(self, params: list[Tensor], types: set[type]) -> dict[int, Tensor]:
        """The same for a list, which may hold copies from earlier. `types` are those in it."""
        return self.replaced_parameters()

    # When a plan is made

    def claim(
        self, unclaimed: dict[int, int], infos: dict[nn.Module, ModuleInfo], layouts: LayoutReader
    ) -> list[Piece]:
        """Describe the parameters whose layout only the units know, and take them off `unclaimed`.

        `unclaimed` maps a parameter's id to its position in the model.
        """
        return []

    def layouts(self) -> list[Layout]:
        """Layouts with the units' groups, if no parameter reveals those."""
        return []

    # For `GradClipper`

    def require_replicas(self) -> None:
        """Read the private names that locate the replicas, so that a lost one raises early."""

    def require_for_closure(self) -> None:
        """The same for the names that the next two methods need."""

    def drop_unreduced(self) -> None:
        """Drop gradients that await their sync. `zero_grad` misses them."""

    def abandon_pass(self) -> None:
        """End a forward or a backward that an error has cut short.

        If there is none, this must not communicate: the error may have hit this rank alone.
        """

    def sources(self) -> list[GradientSource]:
        """Where this rank's own gradients can be seen before the units average them."""
        raise NotImplementedError

    def units_to_come(self) -> list[Any]:
        """The units whose sources get their targets only in the next forward."""
        return []


def plain_sources(root: nn.Module, axes: tuple[Axis, ...]) -> list[GradientSource]:
    """The plain parameters in `root`. Their hooks run before anything averages their gradients."""
    sources = {}
    for module in root.modules():
        for name, param in parameters_of(module).items():
            if not (param is None or isinstance(param, DTensor) or hasattr(param, FLATTENED)):
                test = functools.partial(_has_gradient, weakref.ref(module), name)
                sources[id(param)] = GradientSource(param, axes, test)
    return list(sources.values())


def _has_gradient(ref: weakref.ref[nn.Module], name: str) -> bool:
    module = ref()
    param = None if module is None else parameters_of(module).get(name)
    return param is not None and param.is_leaf and param.grad is not None
