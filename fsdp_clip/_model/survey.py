"""What every call looks at: the modules, their parameters, and the state of the wrappers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, TypeVar

from torch import Tensor

from .._base.memo import Compared, identities
from .._torch import dtensor
from .._torch.classes import DTensor
from .._torch.fsdp1 import FLATTENED
from .marks import ATTRIBUTE
from .selection import Selection, names_in
from .snapshot import snapshot_of

_T = TypeVar("_T")


class Survey:
    """The parameters of a selection as they are now. It must not outlive the call.

    Args:
        outsiders: More parameters to read, such as an optimizer's. Those that the selection
            lacks come last in `parameters`, after the first `own_count`.
        checked: Raise if a wrapper has not reduced its gradients yet.
        as_values: The tensors themselves are measured, so one that is given twice counts twice.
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
        self._roots = roots = list(dict.fromkeys(selection.roots))
        self._snapshot = snapshot = snapshot_of(roots) if roots else None
        # What is derived here lasts as long as the snapshot, so it must hold none of the tensors
        # that were given beside the modules.
        self.notes = snapshot.notes if snapshot and not selection.tensors else {}
        self.units = snapshot.units(roots) if snapshot else []
        self.shown = snapshot.parameters + selection.tensors if snapshot else selection.tensors
        self.replaced: dict[int, Tensor] = {}  # by the id of what a module shows in their place
        for reader, units in self.units:
            reader.visit(units, self, checked)
        if self.replaced:
            self.shown = list(map(self.replaced.get, map(id, self.shown), self.shown))

        self.parameters: list[Tensor] = self.shown
        self.own_count = len(self.shown)
        if not as_values:
            self.parameters, known = self._noted("distinct", self.shown, _distinct)
            self.own_count = len(known)
            if not known.issuperset(map(id, outsiders)):
                self.parameters = _distinct([*self.parameters, *outsiders])[0]
        self._types = list(map(type, self.parameters))
        self._kinds = set(self._types)
        self.specs = dtensor.specs_of(self.parameters, self._kinds)

    def _noted(self, name: str, objects: list[Any], derive: Callable[[list[Any]], _T]) -> _T:
        """`derive(objects)`, which an earlier call may have worked out for these very objects."""
        if self._snapshot is None:
            return derive(objects)
        key, note = identities(objects), self.notes.get(name)
        if note is None or note[0] != key:
            note = self.notes[name] = key, derive(objects), objects
        return note[1]

    def key(self, named: bool) -> Hashable:
        """Equal for two surveys only if they have the same description, names too if `named`.

        An id of a parameter can come back for another one, so ids only tell the parameters'
        places. All else that is read off a parameter is here by value.
        """
        params, snapshot = self.parameters, self._snapshot
        flattened = b""
        if self._kinds != {DTensor}:
            flattened = bytes(map(hasattr, params, repeat(FLATTENED)))
        has_places = snapshot or named or any(flattened)
        return (
            snapshot and snapshot.key,
            names_in(snapshot.modules(self._roots)) if snapshot and named else None,
            identities((*self.selection.tensors, *params)) if has_places else None,
            (self.own_count, self.as_values, id(self.selection.source)),
            (flattened, identities(self._types)),
            self._noted("placements", self.specs, _placements),
            Compared(map(getattr, params, repeat(ATTRIBUTE), repeat(None))),
        )

    def owners(self) -> list[object]:
        """The objects that `key` names by their ids."""
        meshes = {id(spec.mesh): spec.mesh for spec in filter(None, self.specs)}
        modules = self._snapshot.modules(self._roots) if self._snapshot else []
        source = self.selection.source
        return [*modules, *meshes.values(), *([] if source is None else [source])]


def _distinct(params: list[Tensor]) -> tuple[list[Tensor], set[int]]:
    """A parameter that is given twice counts once."""
    ids = set(map(id, params))
    return params if len(ids) == len(params) else list({id(p): p for p in params}.values()), ids


def _placements(specs: list[Any]) -> Hashable:
    meshes = identities(map(getattr, specs, repeat("mesh"), repeat(None)))
    return meshes, Compared(map(getattr, specs, repeat("placements"), repeat(None)))
