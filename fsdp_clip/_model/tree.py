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
from operator import is_
from typing import Any

from torch import Tensor, nn

from .._torch.classes import ScriptModule
from .._torch.fully_shard import newest_unit
from .._torch.modules import scripted_tables_of, tables_of
from .wrappers import wrappers_among

ATTRIBUTE = "_fsdp_clip_tree"
MOST_PLANS = 64

_serials = itertools.count()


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
        self._newest_unit = newest_unit()  # a later one may lie around the root
        self.plans: deque[Any] = deque(maxlen=MOST_PLANS)
        self._root, self._inner = weakref.ref(root), modules[1:]
        self._types = list(map(type, modules))  # `fully_shard` and `replicate` change them
        is_scripted = any(isinstance(module, ScriptModule) for module in modules)
        self._tables_of = scripted_tables_of if is_scripted else tables_of

        tables = self._tables_of(modules)
        self._sizes = list(map(len, tables))
        # The entries of the tables, with the parameters last. The others are children, and the None
        # of a bias that is switched off. Parallel lists are read faster than a list of tuples.
        entries = [(at, name) for at, table in enumerate(tables) for name in table]
        parameters = [(at, name) for at, name in entries if isinstance(tables[at][name], Tensor)]
        others = [(at, name) for at, name in entries if not isinstance(tables[at][name], Tensor)]
        self._places = [at for at, _ in others + parameters]
        self._names = [name for _, name in others + parameters]
        self._others = [tables[at][name] for at, name in others]

    def modules(self, root: nn.Module) -> list[nn.Module]:
        return [root, *self._inner]

    def parameters(self, root: nn.Module) -> list[Tensor] | None:
        """The parameters that the tables now hold, with repeats. None if the tree is outdated."""
        modules = self.modules(root)
        tables = self._tables_of(modules)
        try:
            values = [tables[at][name] for at, name in zip(self._places, self._names, strict=True)]
        except KeyError:
            return None
        parameters = values[len(self._others) :]
        fits = (
            all(map(is_, values, self._others))
            and not [param for param in parameters if param is None]
            and list(map(len, tables)) == self._sizes
            and list(map(type, modules)) == self._types
            and newest_unit() == self._newest_unit
            and self._root() is root  # and not a shallow copy of it
        )
        return parameters if fits else None

    def keep_on(self, root: nn.Module) -> None:
        root.__dict__[ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of the model get an empty set, which loads wherever a module does."""
        return set, ()


def walk(root: nn.Module) -> tuple[Tree, list[Tensor]]:
    """The tree that is kept on `root` if it still fits, or else a new one, with its parameters."""
    tree = root.__dict__.get(ATTRIBUTE)
    if isinstance(tree, Tree) and (parameters := tree.parameters(root)) is not None:
        return tree, parameters
    root.__dict__.pop(ATTRIBUTE, None)
    tree = Tree(root)
    parameters = tree.parameters(root)
    assert parameters is not None
    return tree, parameters


def contents_of(root: nn.Module) -> object:
    """Equal to a later value only if `root` holds the same modules, and parameters by their ids."""
    tree, parameters = walk(root)
    tree.keep_on(root)
    return tree.serial, list(map(id, parameters))
