"""Read pieces and layouts off whatever wraps a model. Nothing after this knows what it was.

A unit is a module that knows something about its parameters that they do not. Its reader runs
first, and may claim or replace parameters. The rest are read by their own types and marks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from .._layout import Layout
from .._private import FSDPModule, FullyShardedDataParallel
from .._selection import Tree
from . import ddp, fsdp1, fully_shard, tensors
from .reading import Reading

_UNIT_READERS: dict[type, Callable[[Reading, Any], None]] = {
    FSDPModule: fully_shard.read_unit,
    FullyShardedDataParallel: fsdp1.read_unit,
    DistributedDataParallel: ddp.read_unit,
}


def read(tree: Tree, *, by_parameter: bool = False, for_norm: bool = True) -> Reading:
    """The gradients of `tree`. See `Reading` for the options."""
    if tree.units is None:
        fsdp1.check_outside_units(tree.roots, set())
        types = set(map(type, tree.modules))  # far fewer than there are modules
        readers = {t: r for kind, r in _UNIT_READERS.items() for t in types if issubclass(t, kind)}
        tree.units = [(readers[type(m)], m) for m in tree.modules if type(m) in readers]
    reading = Reading(tree, by_parameter=by_parameter, for_norm=for_norm)
    for reader, unit in tree.units:
        reader(reading, unit)
    tensors.read_parameters(reading)
    tensors.read_module_marks(reading)
    return reading


def read_values(tree: Tree) -> Reading:
    """The tensors of `tree` themselves, by their own placements."""
    reading = Reading(tree)
    tensors.read_values(reading, tree.tensors)
    return reading


def read_unmarked(tree: Tree) -> Iterator[tuple[Tensor, Layout, bool]]:
    """Each parameter, its layout apart from marks, and whether an FSDP1 unit told that layout."""
    reading = Reading(tree)
    for module in tree.modules:
        if isinstance(module, FSDPModule):
            for group in _private.param_groups(module):
                fully_shard.show_shards(reading, group)
        elif isinstance(module, FullyShardedDataParallel):
            for param, layout in fsdp1.unmarked_layouts(module):
                reading.unclaimed.pop(id(param), None)
                yield param, layout, True
    for param in reading.unclaimed.values():
        yield param, tensors.own_layout(param), False
