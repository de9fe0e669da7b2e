"""What every call looks at: the modules, their parameters, and the state of the wrappers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from .._base.memo import Compared
from .._torch import dtensor
from .._torch.classes import DTensor
from .._torch.fsdp1 import FLATTENED
from .marks import ATTRIBUTE
from .readers import READERS, Reader
from .selection import Selection, walk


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
        self.walk = walk(selection.roots)
        self.units = self._find_units()
        self.shown: list[Any] = self.walk.parameters + selection.tensors
        self.replaced: dict[int, Tensor] = {}  # by the id of what a module shows in their place
        for reader, units in self.units:
            reader.visit(units, self, checked)
        if self.replaced:
            self.shown = list(map(self.replaced.get, map(id, self.shown), self.shown))
        self._ids = tuple(map(id, self.shown))
        self.by_id: dict[int, Tensor] = dict(zip(self._ids, self.shown, strict=True))
        self.by_id.pop(id(None), None)  # a bias that is switched off
        self.own_count = len(self.shown if as_values else self.by_id)
        self.by_id.update(zip(map(id, outsiders), outsiders, strict=True))
        self.parameters: list[Tensor] = self.shown if as_values else list(self.by_id.values())
        self._types = tuple(map(type, self.parameters))
        self.specs = dtensor.specs_of(self.parameters, set(self._types))

    def _find_units(self) -> list[tuple[Reader, list[Any]]]:
        modules = self.walk.modules
        types = list(map(type, modules))
        distinct, found = set(types), []
        for reader in READERS if modules else ():
            if mine := {kind for kind in distinct if issubclass(kind, reader.UNIT)}:
                found.append((reader, list(compress(modules, map(mine.__contains__, types)))))
        return found

    def key(self, named: bool) -> Hashable:
        """Equal for two surveys only if they have the same description, names too if `named`.

        An id of a parameter can come back for another one, so ids only tell the parameters'
        places. All else that is read off a parameter is here by value.
        """
        params, specs = self.parameters, list(filter(None, self.specs))
        flattened: tuple[bool, ...] = ()
        if len(specs) < len(params) or DTensor not in self._types[:1]:
            flattened = tuple(map(hasattr, params, repeat(FLATTENED)))
        has_places = self.walk.modules or named or any(flattened)
        return (
            (self.walk.shape, id(self.selection.source)),
            tuple(tuple(map(id, units)) for _, units in self.units),
            tuple(chain.from_iterable(self.walk.tables)) if named else None,
            (self._ids, tuple(self.by_id)[self.own_count :]) if has_places else None,
            (self.own_count, self.as_values, flattened, self._types),
            len(specs) < len(params) and tuple(map(bool, self.specs)),
            tuple(map(id, map(attrgetter("mesh"), specs))),
            Compared(map(attrgetter("placements"), specs)),
            Compared(map(getattr, params, repeat(ATTRIBUTE), repeat(None))),
        )

    def owners(self) -> list[object]:
        """The objects that `key` names by their ids."""
        meshes = {id(spec.mesh): spec.mesh for spec in filter(None, self.specs)}
        source = self.selection.source
        return [*self.walk.modules, *meshes.values(), *([] if source is None else [source])]
