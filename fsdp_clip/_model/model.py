"""The model as it is now. Every call reads it anew."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch import dtensor, fsdp1
from . import marks
from .pieces import Home, homes_in
from .selection import Selection
from .tree import Tree, walk
from .wrappers import Wrapper


class Signature(NamedTuple):
    """Two models with equal signatures have the same pieces, while the first one's meshes live.

    It keeps nothing of the model alive. An id can come back for another parameter, so those only
    tell which parameter stands where. All else that is read off a parameter is here by value.
    """

    own_count: int
    as_values: bool
    may_omit_frozen: bool
    trees: list[int]
    source: weakref.ref[Any] | None
    ids: list[int] | None
    placements: object
    marks: list[marks.Marks] | None
    flattened: list[bool] | None


def placements_of(specs: list[Any]) -> object:
    """Equal for specs that are placed alike on the same meshes.

    The specs' own identity would not do, as some frameworks assign their placements in place.
    """
    present = list(filter(None, specs))
    if not present:
        return None
    usual = present[0].mesh
    meshes = None
    if [spec for spec in present if spec.mesh is not usual]:
        meshes = [id(spec.mesh) for spec in present]
    return id(usual), meshes, [spec and spec.placements for spec in specs]


class Model:
    """The parameters of a selection, with its wrappers. It must not outlive the call.

    Args:
        outsiders: More parameters to read, such as an optimizer's.
        checked: Raise if a wrapper has not reduced its gradients yet.
        pipelined: The model is, or may be, a stage of a pipeline.
        as_values: The tensors themselves are measured, so one that is given twice counts twice.

    Attributes:
        parameters: Each once. The selection's `own_count` come first, and then the outsiders.
        specs: For each parameter, its mesh and placements, or None for a plain tensor.
        replaced: Sharded parameters, by the id of the copy that a module shows in their place.
    """

    def __init__(
        self,
        selection: Selection,
        outsiders: Sequence[Tensor] = (),
        *,
        checked: bool = True,
        pipelined: bool = False,
        as_values: bool = False,
    ) -> None:
        self.selection, self.as_values = selection, as_values
        self.trees: list[Tree] = []
        self.wrappers: list[Wrapper] = []
        self.replaced: dict[int, Tensor] = {}
        params = self._read_modules(checked, pipelined) if selection.roots else selection.tensors

        self._with_repeats = params
        if not as_values and len(set(map(id, params))) < len(params):
            params = list({id(param): param for param in params}.values())
        self.own_count = len(params)
        if outsiders:
            known = set(map(id, params))
            others = {id(param): param for param in outsiders if id(param) not in known}
            params = [*params, *others.values()]
            self._with_repeats = [*self._with_repeats, *others.values()]
        self.parameters: list[Tensor] = params

        self.specs = dtensor.specs_of(params)
        # Our marks are attributes. So is what FSDP1 and DDP leave on the plain tensors they make.
        if all(self.specs):
            is_marked = any(map(hasattr, params, repeat(marks.ATTRIBUTE)))
            self._attributes = {marks.ATTRIBUTE} if is_marked else set()
        else:
            self._attributes = set().union(*[own for param in params if (own := param.__dict__)])
        if dtensor.LEFT_SPEC in self._attributes:
            self.specs = list(map(dtensor.spec_of, params))

    def _read_modules(self, checked: bool, pipelined: bool) -> list[Tensor]:
        """All the parameters of the selection, with repeats."""
        listed: list[Any] = []
        for root in self.selection.roots:
            tree, in_tables = walk(root)
            self.trees.append(tree)
            self.wrappers += tree.wrappers
            listed += in_tables
        listed += self.selection.tensors
        for wrapper in self.wrappers:
            if checked:
                wrapper.check_reduced(pipelined)
            listed += wrapper.unlisted_parameters()
            self.replaced |= wrapper.replaced_parameters()
        if self.replaced:
            return [self.replaced.get(id(param), param) for param in listed]
        return listed

    @functools.cached_property
    def homes(self) -> dict[nn.Module, Home]:
        """Only a new plan or a report needs these."""
        return homes_in(self.selection.roots)

    def signature(self, labelled: bool) -> Signature:
        """`labelled` says that the parameters may have been given labels one by one."""
        params, source = self.parameters, self.selection.source
        own_marks = flattened = None
        if marks.ATTRIBUTE in self._attributes:
            own_marks = list(map(marks.marks_of, params))
        if fsdp1.FLATTENED in self._attributes:
            flattened = [fsdp1.FLATTENED in param.__dict__ for param in params]
        # Mostly it does not matter which parameter stands where. So a list of whichever parameters
        # have a gradient needs no plan of its own.
        has_repeats = self.trees and len(self._with_repeats) > len(params)
        has_places = has_repeats or labelled or flattened
        return Signature(
            self.own_count,
            self.as_values,
            self.selection.may_omit_frozen,
            [tree.serial for tree in self.trees],
            None if source is None else weakref.ref(source),
            list(map(id, self._with_repeats)) if has_places else None,
            placements_of(self.specs),
            own_marks,
            flattened,
        )

    def keep_trees(self) -> None:
        for root, tree in zip(self.selection.roots, self.trees, strict=True):
            tree.keep_on(root)
