"""Look at each gradient that leaves a module, on its way to another module or to a weight.

A hook on a module's input would see only the sum of what all its readers send back, and torch's
backward hooks for modules change the graph. So each node of the graph is given to the call that
has made it, and the hooks are on the nodes whose results leave that call.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch import autograd
from .trail import Call, Kind, Trail

Gradients = tuple[Tensor | None, ...]


class BackwardProbes:
    """It holds no node, as each keeps its activations alive. The nodes hold their owners instead.

    Attributes:
        micro_batch: The one whose forward or backward is running.
    """

    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self.micro_batch = 0
        self._handles: list[RemovableHandle] = []
        self._marked: list[dict[object, Any]] = []  # the nodes' metadata, with `self` as our key

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for metadata in self._marked:
            del metadata[self]

    def maker_of(self, tensor: Tensor) -> Call | None:
        node = _node_of(tensor)
        return node.metadata.get(self) if node else None

    def follow(self, tensors: list[Tensor], owner: Call | None) -> None:
        """Give `owner` the nodes behind `tensors` that nobody has. None is the code outside."""
        waiting = [node for node in map(_node_of, tensors) if node and self._claim(node, owner)]
        while waiting and owner:
            node = waiting.pop()
            leaving, to_weights = [], []
            for index, (following, _) in enumerate(node.next_functions):
                if following is None:
                    continue
                if leaf := autograd.leaf_behind(following):
                    leaving.append(index)
                    if isinstance(leaf.variable, nn.Parameter):
                        to_weights.append(index)
                        self._follow_weight(leaf, owner)
                elif self._claim(following, owner):
                    waiting.append(following)
                elif following.metadata[self] is not owner:
                    leaving.append(index)
            if leaving:
                hook = functools.partial(self._on_node, owner, leaving, to_weights)
                self._handles.append(node.register_hook(hook))

    def await_gradients(self, outputs: list[Tensor], call: Call) -> None:
        """Of the model's own outputs, before any hook that a module has put on them."""
        for output in outputs:
            if _node_of(output):
                hook = functools.partial(self._on_arrival, call)
                self._handles.append(autograd.hook_first(output, hook))

    def _claim(self, node: Any, owner: Call | None) -> bool:
        if self in node.metadata:
            return False
        node.metadata[self] = owner
        self._marked.append(node.metadata)
        return True

    def _follow_weight(self, leaf: Any, owner: Call) -> None:
        """The weight's own hooks run between our last node and this."""
        if self._claim(leaf, owner):
            hook = functools.partial(self._on_weight, owner)
            self._handles.append(leaf.register_prehook(hook))

    def _on_arrival(self, call: Call, gradient: Tensor | None) -> None:
        self.micro_batch = call.micro_batch
        self._trail.add(Kind.ARRIVING, call, [gradient])

    def _on_node(
        self, owner: Call, leaving: list[int], to_weights: list[int], results: Gradients, _: object
    ) -> None:
        self.micro_batch = owner.micro_batch
        self._trail.add(Kind.LEAVING, owner, [results[index] for index in leaving])
        self._trail.add_norms(owner.micro_batch, [results[index] for index in to_weights])

    def _on_weight(self, first_user: Call, gradients: Gradients) -> None:
        """All micro-batches may share this node."""
        call = dataclasses.replace(first_user, micro_batch=self.micro_batch)
        self._trail.add(Kind.LEAVING, call, gradients)


def _node_of(tensor: Tensor) -> Any:
    """A view that was made and written to without autograd raises if it is asked."""
    return tensor.grad_fn if torch.is_grad_enabled() else None
