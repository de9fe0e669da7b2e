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


def selection_of(given: Parameters | Selection) -> Selection:
    return given if isinstance(given, Selection) else Selection(given)


def _module_behind(generator: Any) -> nn.Module | None:
    """The module of a fresh `module.parameters()`, which may have weights that it does not list."""
    if generator.gi_frame is None or generator.gi_code is not nn.Module.parameters.__code__:
        return None
    arguments = generator.gi_frame.f_locals
    return arguments["self"] if arguments["recurse"] and "param" not in arguments else None


class Walk(NamedTuple):
    modules: list[nn.Module]  # each once, level by level
    parameters: list[Any]  # as the modules list them, with repeats
    # For each module its class, its number of attributes, its children and its parameters. The
    # number grows when a weight is moved out of its table.
    trail: list[object]


def walk(roots: list[nn.Module]) -> Walk:
    """Several times as fast as `Module.parameters`, which builds names and nests generators."""
    queue = roots.copy()
    seen: dict[Any, None] = {None: None}
    parameters: list[Any] = []
    trail: list[object] = [*roots]
    for module in queue:
        if module in seen:
            continue
        seen[module] = None
        attributes = module.__dict__
        trail.append(type(module))
        trail.append(len(attributes) & 0xFF)  # an int that Python never makes anew
        try:
            children, own = attributes[CHILDREN], attributes[PARAMETERS]
        except KeyError:  # a traced module
            children, own = table_of(module, CHILDREN), table_of(module, PARAMETERS)
        if children:
            for child in children.values():
                queue.append(child)
                trail.append(child)
        if own:
            for param in own.values():
                if param is not None:  # a bias that is switched off
                    parameters.append(param)
                trail.append(param)
    return Walk(list(seen)[1:], parameters, trail)


def names_in(modules: list[nn.Module]) -> tuple[str, ...]:
    """The names of the children and parameters of `modules`."""
    try:
        tables = chain.from_iterable(map(itemgetter(CHILDREN, PARAMETERS), map(vars, modules)))
        return tuple(chain.from_iterable(filter(None, tables)))
    except (KeyError, TypeError):  # TorchScript has tables of its own
        return tuple(n for m in modules for t in (CHILDREN, PARAMETERS) for n in table_of(m, t))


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
