"""A piece is what this rank holds of one parameter. Its module gives it a name, and marks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .internals import WRAPPER_ATTRIBUTES, children_of
from .layout import REPLICA, Layout
from .marks import Marks, marks_of, union


@dataclass(slots=True)
class Piece:
    """It keeps no tensor and no module alive, so that a plan can hold it."""

    position: int  # of its parameter in the model
    name: str
    owner: int  # the id of its module, or 0
    layout: Layout
    marks: Marks
    gradient_layout: Layout = REPLICA  # autograd may place a gradient unlike its parameter
    is_flattened: bool = False  # a unit of FSDP1 has described it
    span: tuple[int, int] | None = None  # its start and length within a flat parameter
    is_packed: bool = False  # its values are quantised codes, whatever its dtype says


@dataclass(slots=True)
class ModuleInfo:
    """What a module gives to its parameters."""

    root: int  # which of the given modules it was first found in
    prefix: str  # without the names of wrappers
    marks: Marks


def module_infos(roots: list[nn.Module]) -> dict[nn.Module, ModuleInfo]:
    """All modules, in torch's order."""
    homes: dict[nn.Module, ModuleInfo] = {}
    for index, root in enumerate(roots):
        _enter(root, ModuleInfo(index, "", marks_of(root)), homes)
    # A module's marks extend to what was added inside it since, such as adapters.
    waiting = [module for module, home in homes.items() if home.marks]
    while waiting:
        module = waiting.pop()
        for _, child in _children(module):
            merged = union(homes[module].marks, homes[child].marks)
            if len(merged) > len(homes[child].marks):
                homes[child].marks = merged
                waiting.append(child)
    return homes


def _enter(module: nn.Module, home: ModuleInfo, homes: dict[nn.Module, ModuleInfo]) -> None:
    if module in homes:
        return
    homes[module] = home
    replicates = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in _children(module):
        is_wrapped = replicates or name in WRAPPER_ATTRIBUTES
        prefix = home.prefix if is_wrapped else f"{home.prefix}{name}."
        _enter(child, ModuleInfo(home.root, prefix, marks_of(child)), homes)


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in children_of(module).items() if child is not None)
