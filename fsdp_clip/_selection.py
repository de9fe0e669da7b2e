"""Turn the `parameters` argument into modules, parameters and their names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import chain
from operator import is_, methodcaller
from types import GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from . import _marks, _memo, _private
from ._marks import ATTRIBUTE, Marks
from ._private import children_of, parameters_of

Parameters = Tensor | nn.Module | Iterable[Tensor | nn.Module]

_values = methodcaller("values")


class Selection:
    """What the caller passed, with a generator read to its end."""

    def __init__(self, parameters: Parameters) -> None:
        self.is_generator = isinstance(parameters, GeneratorType)
        self.was_used_up = isinstance(parameters, GeneratorType) and parameters.gi_frame is None
        items: list[Any] = [parameters]
        if not isinstance(parameters, (Tensor, nn.Module)) and isinstance(parameters, Iterable):
            items = list(parameters)
        self.tensors: list[Tensor] = items
        self.roots: list[nn.Module] = []
        kinds = [kind for kind in set(map(type, items)) if not issubclass(kind, Tensor)]
        if kinds:
            _check_kinds(kinds)
            self.tensors = [item for item in items if isinstance(item, Tensor)]
            self.roots = [item for item in items if isinstance(item, nn.Module)]
        self._followed: tuple[Tree, Hashable, list[object]] | None = None

    def tree(self) -> Tree:
        _memo.refresh()
        return Tree(self.roots, self.tensors)

    def follow(self) -> Tree:
        """`tree`, for a selection that is kept: the same object for as long as nothing changes."""
        epoch = _memo.refresh()
        if self._followed:
            tree, known_epoch, known = self._followed
            now = tree.contents()
            if epoch == known_epoch and len(now) == len(known) and all(map(is_, now, known)):
                return tree
        tree = Tree(self.roots, self.tensors)
        self._followed = tree, epoch, tree.contents()
        return tree


class Tree:
    """The modules and parameters of a selection, in the order of `Module.parameters`."""

    def __init__(self, roots: list[nn.Module], tensors: list[Tensor]) -> None:
        self.roots, self.tensors = roots, tensors
        found: dict[nn.Module, None] = {}
        _collect(roots, found)
        self.modules = list(found)
        shown = chain.from_iterable(map(_values, map(parameters_of, self.modules)))
        # By id, so that a parameter given twice counts once.
        self.parameters = {id(p): p for p in chain(shown, tensors) if p is not None}
        self.module_marks = _inherited_marks(self.modules)
        self.units: list[Any] | None = None  # filled in by the readers

    def contents(self) -> list[object]:
        """Every child and parameter of these modules, as they are now."""
        tables = chain(map(children_of, self.modules), map(parameters_of, self.modules))
        return list(chain.from_iterable(map(_values, tables)))

    def parameter_marks(self) -> dict[int, Marks]:
        """The marks that parameters get from their modules, by the parameters' ids."""
        found: dict[int, Marks] = {}
        for module, marks in self.module_marks.items():
            for param in parameters_of(module).values():
                found[id(param)] = _marks.union(found.get(id(param), ()), marks)
        return found

    def names(self, keys: Iterable[Any]) -> list[str]:
        """Names without wrapper prefixes. A key is a parameter's id, or an FSDP1 member."""
        prefixes: dict[nn.Module, str] = {}
        for root in self.roots:
            _name_modules(root, "", prefixes)
        by_id: dict[int, str] = {}
        for module, prefix in prefixes.items():
            for name, param in parameters_of(module).items():
                by_id.setdefault(id(param), prefix + name)
        for index, tensor in enumerate(self.tensors):
            by_id.setdefault(id(tensor), f"parameters[{index}]")
        return [
            by_id[key] if isinstance(key, int) else prefixes.get(key.module, "") + key.param_name
            for key in keys
        ]


def _check_kinds(kinds: Iterable[type]) -> None:
    for kind in kinds:
        if not issubclass(kind, nn.Module):
            raise TypeError(
                f"Expected a tensor, a module or an iterable of them, but found {kind.__name__}. "
                "Pass the model, or model.parameters()."
            )


def _collect(modules: Iterable[nn.Module | None], found: dict[nn.Module, None]) -> None:
    # Several times as fast as Module.modules(), which builds names and nests generators.
    for module in modules:
        if module is not None and module not in found:
            found[module] = None
            if children := children_of(module):
                _collect(children.values(), found)


def _inherited_marks(modules: list[nn.Module]) -> dict[nn.Module, Marks]:
    """The marked modules, and those put inside them since, such as adapters."""
    found = {module: _marks.marks_of(module) for module in modules if ATTRIBUTE in module.__dict__}
    for module in modules if found else ():
        for child in module.children() if module in found else ():
            found[child] = _marks.union(found[module], found.get(child, ()))
    return found


def _name_modules(module: nn.Module, prefix: str, prefixes: dict[nn.Module, str]) -> None:
    if module in prefixes:
        return
    prefixes[module] = prefix
    replicates = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in module.named_children():
        hidden = replicates or name in _private.WRAPPER_ATTRIBUTES
        _name_modules(child, prefix if hidden else f"{prefix}{name}.", prefixes)
