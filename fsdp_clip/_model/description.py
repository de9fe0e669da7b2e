"""A piece is what this rank holds of one parameter. A description lists the pieces of a survey."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from .._ranks.layout import Layout
from .._torch.modules import CHILDREN, PARAMETERS
from . import marks
from .marks import Marks
from .selection import in_order, table_of

if TYPE_CHECKING:
    from .survey import Survey


class Piece(NamedTuple):
    """It holds no tensor and no module, so that a plan can keep it."""

    position: int  # of its parameter in the survey
    name: str
    owner: int  # the id of its module, or 0
    base: Layout  # without its marks
    marks: Marks
    in_fsdp1: bool = False
    span: tuple[int, int] | None = None  # its start and length within a flat parameter

    def layout(self, base: Layout | None = None) -> Layout:
        """Its layout or, given the `base` of a gradient that is placed otherwise, that one's."""
        base = self.base if base is None else base
        return marks.apply(base, self.marks, self.in_fsdp1) if self.marks else base


class Description:
    """What the readers fill in. Only `pieces`, `layouts` and `outer_units` outlive the call.

    Args:
        by_parameter: Cut FSDP1's flat parameters into their members.
        any_subset: Accept some of FSDP1's parameters without their unit and without a mark.
    """

    def __init__(self, survey: Survey, by_parameter: bool, any_subset: bool) -> None:
        self.survey, self.by_parameter, self.any_subset = survey, by_parameter, any_subset
        self.pieces: list[Piece] = []
        self.layouts: list[Layout] = []  # those that wrappers and marked modules name
        self.outer_units: list[weakref.ref[Any]] = []  # FSDP1 units that were not given
        self.positions = {id(param): index for index, param in enumerate(survey.parameters)}
        self.unclaimed = dict(enumerate(survey.parameters))  # a reader takes out what it reads
        self.prefixes: dict[nn.Module, str] = {}
        self.roots: dict[int, int] = {}  # for the id of each module, the index of its root
        for index, root in enumerate(survey.selection.roots):
            self.roots.update((id(module), index) for module in in_order(root, self.prefixes))
        self.module_marks = self._inherited_marks()
        # By id: the name of each parameter, the id of its first module, and its modules' marks.
        self.places: dict[int, tuple[str, int, Marks]] = {}
        for module, prefix in self.prefixes.items():
            for name, shown in table_of(module, PARAMETERS).items():
                self._place(shown, prefix + name, id(module), self.module_marks.get(module, ()))
        for index, tensor in enumerate(survey.selection.tensors):
            self._place(tensor, f"parameters[{index}]", 0, ())
        for index, tensor in enumerate(survey.parameters[survey.own_count :]):
            self._place(tensor, f"parameters[{index}] outside the clipper", 0, ())

    def _inherited_marks(self) -> dict[nn.Module, Marks]:
        """A module's marks extend to what was added inside it since, such as adapters."""
        found = {module: own for module in self.prefixes if (own := marks.marks_of(module))}
        for module in self.prefixes if found else ():
            for child in table_of(module, CHILDREN).values() if module in found else ():
                if child is not None:
                    found[child] = marks.union(found[module], found.get(child, ()))
        return found

    def _place(self, shown: Tensor, name: str, owner: int, inherited: Marks) -> None:
        key = id(self.survey.replaced.get(id(shown), shown))
        name, owner, earlier = self.places.get(key, (name, owner, ()))
        self.places[key] = name, owner, marks.union(earlier, inherited) if inherited else earlier

    def claim(self, param: Tensor) -> int:
        """Take `param` away from the readers that follow. Returns its position."""
        position = self.positions.get(id(param), -1)
        self.unclaimed.pop(position, None)
        return position

    def sort(self) -> None:
        """Put the pieces in the model's order, and those of outsiders last."""
        order, own = {key: index for index, key in enumerate(self.roots)}, self.survey.own_count
        self.pieces.sort(key=lambda p: (p.position >= own, order.get(p.owner, len(order))))

    def distinct_names(self) -> list[str]:
        """The pieces' names, with their root's index in front where two roots share a name."""
        counts = Counter(piece.name for piece in self.pieces)
        if max(counts.values(), default=0) <= 1:
            return list(counts)
        return [
            f"parameters[{self.roots[p.owner]}].{p.name}" if p.owner in self.roots else p.name
            for p in self.pieces
        ]
