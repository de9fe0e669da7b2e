"""The `parameters` argument, and the walk over its modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from types import GeneratorType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._torch.modules import CHILDREN, PARAMETERS, WRAPPER_ATTRIBUTES

Parameters = Tensor | nn.Module | Iterable[Tensor | nn.Module]
Table = dict[str, Any]


class Selection:
    """What the caller passed, sorted into modules and tensors, with a generator read to its end."""

    def __init__(self, parameters: Parameters) -> None:
        self.is_generator = isinstance(parameters, GeneratorType)
        self.was_used_up = isinstance(parameters, GeneratorType) and parameters.gi_frame is None
        self.source = _module_behind(parameters) if self.is_generator else None
        items: list[Any] = [parameters]
        if not isinstance(parameters, (nn.Module, Tensor)) and isinstance(parameters, Iterable):
            items = list(parameters)
        self.tensors: list[Tensor] = items
        self.roots: list[nn.Module] = []
        for kind in set(map(type, items)):
            if issubclass(kind, nn.Module):
                self.tensors = [item for item in items if isinstance(item, Tensor)]
                self.roots = [item for item in items if isinstance(item, nn.Module)]
            elif not issubclass(kind, Tensor):
                raise TypeError(
                    "Expected a tensor, a module or an iterable of them, but found "
                    f"{kind.__name__}. Pass the model, or model.parameters()."
                )


def _module_behind(generator: Any) -> nn.Module | None:
    """The module of a fresh `module.parameters()`, which may have weights that it does not list."""
    if generator.gi_frame is None or generator.gi_code is not nn.Module.parameters.__code__:
        return None
    arguments = generator.gi_frame.f_locals
    return arguments["self"] if arguments["recurse"] and "param" not in arguments else None


class Walk(NamedTuple):
    modules: list[nn.Module]  # each once, level by level
    parameters: list[Any]  # as the modules list them, with repeats and None
    tables: list[Table]  # of children and of parameters
    shape: tuple[int, ...]  # equal for two walks only if they met the same modules in one order


def walk(roots: list[nn.Module]) -> Walk:
    """Visit the modules a level at a time, so that the loops run in C and not in Python."""
    seen = dict.fromkeys(roots)
    level = list(seen)
    shape = [len(roots), *map(id, roots)]
    tables: list[Table] = []
    parameters: list[Any] = []
    while level:
        attributes = list(map(vars, level))
        children = _tables(level, attributes, CHILDREN)
        own = _tables(level, attributes, PARAMETERS)
        found = list(chain.from_iterable(map(dict.values, filter(None, children))))
        parameters += chain.from_iterable(map(dict.values, filter(None, own)))
        tables += children
        tables += own
        shape += map(len, attributes)  # which grows when a weight is moved out of its table
        shape += map(id, found)
        known = len(seen)
        seen.update(dict.fromkeys(found))
        seen.pop(None, None)  # type: ignore[call-overload]
        level = found if len(seen) - known == len(found) else list(seen)[known:]
    return Walk(list(seen), parameters, tables, (*shape, *map(len, tables)))


def _tables(modules: list[nn.Module], attributes: list[Table], name: str) -> list[Table]:
    try:
        tables = list(map(itemgetter(name), attributes))
        if all(issubclass(kind, dict) for kind in set(map(type, tables))):
            return tables
    except KeyError:
        pass
    return [table_of(module, name) for module in modules]  # TorchScript has tables of its own


def table_of(module: nn.Module, name: str) -> Table:
    return dict(getattr(module, name).items())


def in_order(root: nn.Module, prefixes: dict[nn.Module, str], prefix: str = "") -> Iterator[Any]:
    """The modules that `prefixes` lacks, in torch's order. It gets their names, less wrappers."""
    if root in prefixes:
        return
    prefixes[root] = prefix
    yield root
    replicates = isinstance(root, DistributedDataParallel | DataParallel)
    for name, child in table_of(root, CHILDREN).items():
        if child is not None:
            hidden = replicates or name in WRAPPER_ATTRIBUTES
            yield from in_order(child, prefixes, prefix if hidden else f"{prefix}{name}.")
