"""The walk over a module, which is kept on that module until anything in it changes.

Note [A tree keeps nothing alive]
  A tree is an attribute of its root, so it lives and dies with the model. It holds the inner
  modules, but nothing that leads back to the root, or a plain model would no longer be freed as
  soon as it is deleted. It holds none of the modules' parameters: each call reads those from the
  modules' own tables.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.passes import identical
from .._torch.modules import scripted_tables_of, tables_of
from .wrappers import wrappers_among

ATTRIBUTE = "_fsdp_clip_tree"
MOST_PLANS = 64

_serials = itertools.count()


class _Outline(NamedTuple):
    """All that a walk finds, except for the parameters themselves."""

    children: list[nn.Module | None]
    types: list[type]  # `fully_shard` and `replicate` change a module's class
    sizes: list[int]  # of the modules' tables
    names: list[str]  # in those tables

    def matches(self, other: _Outline) -> bool:
        return identical(self.children, other.children) and self == other


class Tree:
    """The modules inside a root, and the wrappers among them.

    Attributes:
        serial: Names this tree in a plan, which must not hold it.
        plans: Those that the functions have made for this root, the newest first.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.serial = next(_serials)
        self.wrappers = wrappers_among(modules)
        self.plans: deque[Any] = deque(maxlen=MOST_PLANS)
        self._root, self._inner = weakref.ref(root), modules[1:]
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        self._tables_of = scripted_tables_of if is_scripted else tables_of
        self._outline, _ = self._read(root)

    def parameters(self, root: nn.Module) -> list[Tensor | None] | None:
        """What the modules' tables now hold, in order and with repeats. None if the tree is old."""
        outline, parameters = self._read(root)
        fits = self._root() is root and outline.matches(self._outline)
        return parameters if fits else None

    def _read(self, root: nn.Module) -> tuple[_Outline, list[Tensor | None]]:
        modules = [root, *self._inner]
        children, parameters = self._tables_of(modules)
        tables = children + parameters
        outline = _Outline(
            children=_values_in(children),
            types=list(map(type, modules)),
            sizes=list(map(len, tables)),
            names=list(chain.from_iterable(filter(None, tables))),
        )
        return outline, _values_in(parameters)

    def keep_on(self, root: nn.Module) -> None:
        vars(root)[ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of the model get None, and so do not depend on this library."""
        return type(None), ()


def walk(root: nn.Module) -> tuple[Tree, list[Tensor | None]]:
    """The tree that is kept on `root` if it still fits, or else a new one, with its parameters."""
    tree = vars(root).get(ATTRIBUTE)
    parameters = None if tree is None else tree.parameters(root)
    if tree is None or parameters is None:
        vars(root).pop(ATTRIBUTE, None)
        tree = Tree(root)
        parameters = tree.parameters(root)
    assert parameters is not None
    return tree, parameters


def _values_in(tables: list[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, filter(None, tables))))
