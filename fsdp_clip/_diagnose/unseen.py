"""For `validate`: look for trainable weights without the help of the readers.

The readers go by the modules' tables of parameters and by the wrappers that they know. This goes
by autograd: it follows every tensor that a module holds back to the leaves that get its gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._torch import fsdp1, modes
from .._torch.tensors import base_of

# The operations by which a wrapper makes a weight of a parameter. Past any other one lies an
# activation that a module has kept, which may well come from parameters that were not given.
_RESHAPING = ("View", "Split", "Alias", "FromTorchTensor", "ToTorchTensor", "Redistribute", "Slice")


def unseen_weights(roots: list[nn.Module], seen: Iterable[Tensor]) -> Iterator[str]:
    """A sentence for each leaf with a gradient that the modules hold and `seen` lacks."""
    known = set(map(id, seen))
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
    """Tensors in its attributes, also inside lists and dicts, which its own tables are.

    This runs no code of the attributes' own. To print a key whose memory is freed would crash the
    process, and `isinstance` would wake up a proxy.
    """
    for name, value in list(vars(module).items()):
        kind = type(value)
        if issubclass(kind, Tensor):
            yield name, value
        elif issubclass(kind, dict):
            for key, each in list(dict.items(value)):
                if issubclass(type(each), Tensor):
                    yield _name_in(name, key), each
        elif issubclass(kind, (list, tuple)):
            items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
            for index, each in enumerate(items):
                if issubclass(type(each), Tensor):
                    yield _name_in(name, index), each


def _name_in(container: str, key: object) -> str:
    if type(key) is str and container in ("_parameters", "_buffers"):
        return key
    return f"{container}[{key!r}]" if type(key) in (str, int) else f"{container}[...]"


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
    with modes.no_overrides():
        return leaf.grad is not None or leaf.__dict__.get("main_grad") is not None
