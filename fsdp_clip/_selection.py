"""Turn the `parameters` argument into modules, parameters and their names."""

from __future__ import annotations

import gc
from collections.abc import Hashable, Iterable
from itertools import chain
from operator import is_, itemgetter
from types import GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from . import _marks, _memo, _private
from ._marks import ATTRIBUTE, Marks
from ._private import CHILDREN, PARAMETERS

Parameters = Tensor | nn.Module | Iterable[Tensor | nn.Module]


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
        self.modules: dict[nn.Module, dict[str, Any]] = {}  # with the __dict__ of each
        self.module_marks: dict[nn.Module, Marks] = {}
        self.units: list[Any] | None = None  # filled in by the readers
        given = self._walk() + tensors
        # By id, so that a parameter given twice counts once.
        self.parameters: dict[int, Tensor] = dict(zip(map(id, given), given, strict=True))
        self.parameters.pop(id(None), None)  # a bias that is switched off
        marks = self.module_marks
        for module in self.modules if marks else ():  # for what was added since, such as adapters
            for child in module.children() if module in marks else ():
                marks[child] = _marks.union(marks[module], marks.get(child, ()))

    def _walk(self) -> list[Tensor]:
        """Several times as fast as Module.parameters(), which builds names and nests generators."""
        modules, stack, parameters = self.modules, self.roots[::-1], []
        while stack:
            module = stack.pop()
            if module is None or module in modules:
                continue
            attributes = modules[module] = module.__dict__
            if attributes[CHILDREN]:
                stack += reversed(attributes[CHILDREN].values())
            if attributes[PARAMETERS]:
                parameters += attributes[PARAMETERS].values()
            if ATTRIBUTE in attributes:
                self.module_marks[module] = attributes[ATTRIBUTE]
        return parameters

    def contents(self) -> list[object]:
        """Every child and parameter of these modules as they are now, listed by one call into C."""
        tables = map(itemgetter(CHILDREN, PARAMETERS), self.modules.values())
        return gc.get_referents(*chain.from_iterable(tables))

    def parameter_marks(self) -> dict[int, Marks]:
        """The marks that parameters get from their modules, by the parameters' ids."""
        found: dict[int, Marks] = {}
        for module, marks in self.module_marks.items():
            for param in self.modules[module][PARAMETERS].values():
                found[id(param)] = _marks.union(found.get(id(param), ()), marks)
        return found

    def names(self, keys: Iterable[Any]) -> list[str]:
        """Names without wrapper prefixes. A key is a parameter's id, or an FSDP1 member."""
        prefixes: dict[nn.Module, str] = {}
        for root in self.roots:
            _name_modules(root, "", prefixes)
        by_id: dict[int, str] = {}
        for module, prefix in prefixes.items():
            for name, param in self.modules[module][PARAMETERS].items():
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


def _name_modules(module: nn.Module, prefix: str, prefixes: dict[nn.Module, str]) -> None:
    if module in prefixes:
        return
    prefixes[module] = prefix
    replicates = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in module.named_children():
        hidden = replicates or name in _private.WRAPPER_ATTRIBUTES
        _name_modules(child, prefix if hidden else f"{prefix}{name}.", prefixes)
