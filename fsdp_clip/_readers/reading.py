"""What the readers fill in."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from .._layout import Layout
from .._selection import Tree

# A key for `Tree.names`, the layout, and the local gradient. A plain tuple, since a call makes
# one for each parameter.
Piece = tuple[Hashable, Layout, Tensor | None]


class Reading:
    """The gradients of one call. It must not outlive the call."""

    def __init__(self, tree: Tree, *, by_parameter: bool = False, for_norm: bool = True) -> None:
        self.tree = tree
        self.by_parameter = by_parameter  # cut flat parameters into their members
        self.for_norm = for_norm  # false if the layouts do not matter, as for scaling
        self.unclaimed = dict(tree.parameters)  # units take out what they read themselves
        self.pieces: list[Piece] = []
        self.layouts: dict[Layout, None] = {}  # of parameters and of gradients, in order
        self.parameters: list[Tensor] = []  # the objects that an optimizer would hold
        self.gradless: list[tuple[Tensor, Layout]] = []

    def add(self, key: Hashable, layout: Layout, param: Tensor, grad: Tensor | None) -> None:
        self.layouts[layout] = None
        self.pieces.append((key, layout, grad))
        if grad is None:
            self.gradless.append((param, layout))
