"""For `validate`: look for trainable weights without the help of the readers.

The readers go by the modules' tables of parameters and by the wrappers that they know. This goes
by autograd: it follows every tensor that a module holds back to the leaves that get its gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._model.selection import Selection
from .._torch import fsdp1, modes
from .._torch.tensors import base_of

# The operations by which a wrapper makes a weight of a parameter. Past any other one lies an
# activation that a module has kept, which may well come from parameters that were not given.
_RESHAPING = ("View", "Split", "Alias", "FromTorchTensor", "ToTorchTensor", "Redistribute", "Slice")


def unseen_weights(selection: Selection, seen: Iterable[Tensor]) -> Iterator[str]:
    """A sentence for each leaf with a gradient that the modules hold and `seen` lacks."""
    known = set(map(id, seen))
    roots = [*selection.roots, *([] if selection.source is None else [selection.source])]
    for prefix, module in (pair for root in roots for pair in root.named_modules()):
        for name, tensor in _held_by(module):
            for leaf in _leaves(tensor):
                if id(leaf) not in known and _gets_a_gradient(leaf, known):
                    known.add(id(leaf))
                    yield (
                        f"{prefix}{'.' if prefix else ''}{name}: it has a gradient, but is not "
                        "among the parameters, so it is neither measured nor clipped. Register "
                        "it as a parameter, or pass it beside the module."
                    )


def _held_by(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors in its attributes, also inside lists and dicts, which its own tables are."""
    for name, value in vars(module).items():
        items: Iterable[Any] = [(name, value)]
        if isinstance(value, dict):
            items = ((key if name[0] == "_" else f"{name}[{key!r}]", v) for key, v in value.items())
        elif isinstance(value, (list, tuple)):
            items = ((f"{name}[{index}]", each) for index, each in enumerate(value))
        yield from ((key, each) for key, each in items if isinstance(each, Tensor))


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    with modes.no_overrides():
        try:
            nodes = [tensor.grad_fn]
        except RuntimeError:  # a view from FSDP1's last forward, whose base has since been stepped
            tensor = base_of(tensor)
            nodes = [tensor.grad_fn]
    if nodes[0] is None:
        yield tensor
    while nodes:
        node: Any = nodes.pop()
        if hasattr(node, "variable"):
            yield node.variable
        elif node is not None and any(word in type(node).__name__ for word in _RESHAPING):
            nodes += (following for following, _ in node.next_functions)


def _gets_a_gradient(leaf: Tensor, known: set[int]) -> bool:
    # With use_orig_params=True, the originals stand for their flat parameter.
    stands_for = fsdp1.originals_of(leaf) if fsdp1.is_flat(leaf) else None
    if stands_for and not known.isdisjoint(map(id, stands_for)):
        return False
    return leaf.grad is not None or getattr(leaf, "main_grad", None) is not None
