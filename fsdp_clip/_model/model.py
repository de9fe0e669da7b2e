"""The model as it is now. Every call reads it anew."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.passes import each_or_none
from .._torch import dtensor, fsdp1
from . import marks
from .selection import Selection
from .tree import Tree, walk
from .wrappers import Wrapper


class Placed(NamedTuple):
    """How each of some tensors is placed. It keeps no mesh, and so no process group, alive."""

    placements: list[Any]
    mesh_ids: list[int]
    meshes: list[weakref.ref[Any]]  # each once; while they live, their ids are theirs

    @classmethod
    def of(cls, specs: list[Any]) -> Placed | None:
        """A spec's identity would not do, as some frameworks assign its placements in place."""
        if not any(specs):
            return None
        meshes = each_or_none("mesh", specs)
        ids = list(map(id, meshes))
        distinct = dict(zip(ids, meshes, strict=True)).values()
        refs = [weakref.ref(mesh) for mesh in distinct if mesh is not None]
        return cls(each_or_none("placements", specs), ids, refs)


class Signature(NamedTuple):
    """Two models with equal signatures have the same pieces. It keeps neither of them alive.

    An id can come back for another parameter, so ids only tell which parameter stands where. All
    else that is read off a parameter is here by value.
    """

    own_count: int
    as_values: bool
    trees: list[int]
    source: weakref.ref[Any] | None
    ids: list[int] | None
    placed: Placed | None
    marks: list[marks.Marks | None]
    flattened: list[bool | None]


class Model:
    """The parameters of a selection, with its wrappers. It must not outlive the call.

    Args:
        outsiders: More parameters to read, such as an optimizer's.
        checked: Raise if a wrapper has not reduced its gradients yet.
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
        as_values: bool = False,
    ) -> None:
        self.selection, self.as_values = selection, as_values
        self.trees: list[Tree] = []
        self.wrappers: list[Wrapper] = []
        self.replaced: dict[int, Tensor] = {}
        listed: list[Any] = []
        for root in selection.roots:
            tree, in_tables = walk(root)
            self.trees.append(tree)
            self.wrappers += tree.wrappers
            listed += in_tables
        listed += selection.tensors
        for wrapper in self.wrappers:
            if checked:
                wrapper.check_reduced()
            listed += wrapper.unlisted_parameters()
            self.replaced |= wrapper.replaced_parameters()
        if self.replaced:
            listed = [self.replaced.get(id(param), param) for param in listed]

        self._ids = list(map(id, listed))
        distinct = dict(zip(self._ids, listed, strict=True))
        distinct.pop(id(None), None)  # a bias that is switched off
        self.own_count = len(listed) if as_values else len(distinct)
        if outsiders:
            self._ids += map(id, outsiders)
            distinct.update(zip(map(id, outsiders), outsiders, strict=True))
        self.parameters: list[Tensor] = listed if as_values else list(distinct.values())
        self.specs = dtensor.specs_of(self.parameters)

    def signature(self, labelled: bool) -> Signature:
        """`labelled` says that parameters may have been given labels one by one."""
        flattened = each_or_none(fsdp1.FLATTENED, self.parameters)
        # In a bare list it does not matter which parameter stands where, unless its FSDP1 unit has
        # to be found. So a list of whichever parameters have a gradient needs no plan of its own.
        has_places = self.trees or labelled or any(flattened)
        source = self.selection.source
        return Signature(
            own_count=self.own_count,
            as_values=self.as_values,
            trees=[tree.serial for tree in self.trees],
            source=None if source is None else weakref.ref(source),
            ids=self._ids if has_places else None,
            placed=Placed.of(self.specs),
            marks=each_or_none(marks.ATTRIBUTE, self.parameters),
            flattened=flattened,
        )

    def keep_trees(self) -> None:
        for root, tree in zip(self.selection.roots, self.trees, strict=True):
            tree.keep_on(root)
