"""A piece is what this rank holds of one parameter, with its name, its marks and its layout."""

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
    """What a module passes on to its parameters."""

    root: int  # which of the given modules it was first found in
    prefix: str  # without the names of wrappers
    marks: Marks


def module_infos(roots: list[nn.Module]) -> dict[nn.Module, ModuleInfo]:
    """The info of each module inside `roots`, in the order of `modules()`."""
    infos: dict[nn.Module, ModuleInfo] = {}
    for index, root in enumerate(roots):
        _enter(root, ModuleInfo(index, "", marks_of(root)), infos)
    # A module's marks extend to what was added inside it since, such as adapters.
    waiting = [module for module, info in infos.items() if info.marks]
    while waiting:
        module = waiting.pop()
        for _, child in _children(module):
            merged = union(infos[module].marks, infos[child].marks)
            if len(merged) > len(infos[child].marks):
                infos[child].marks = merged
                waiting.append(child)
    return infos


def _enter(module: nn.Module, info: ModuleInfo, infos: dict[nn.Module, ModuleInfo]) -> None:
    if module in infos:
        return
    infos[module] = info
    replicates = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in _children(module):
        is_wrapped = replicates or name in WRAPPER_ATTRIBUTES
        prefix = info.prefix if is_wrapped else f"{info.prefix}{name}."
        _enter(child, ModuleInfo(info.root, prefix, marks_of(child)), infos)


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in children_of(module).items() if child is not None)
