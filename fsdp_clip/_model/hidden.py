"""Refuse a module that computes with weights which are not among its parameters.

Wrappers leave such weights in a module's attributes, where they would count as nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from .._torch import ddp, fsdp1
from .._torch.classes import DTensor, FullyShardedDataParallel
from .model import Model
from .wrappers import DDP


def check_hidden_weights(model: Model) -> None:
    modules = [module for root in model.selection.roots for module in root.modules()]
    units = (module for module in modules if isinstance(module, FullyShardedDataParallel))
    inside_fsdp1 = {module for unit in units for module in unit.modules()}
    for module, weight in _loose_tensors(m for m in modules if m not in inside_fsdp1):
        if fsdp1.is_view_of_flat(weight):
            raise ValueError(
                f"The weights of this {type(module).__name__} lie in the flat parameter of an "
                "FSDP1 unit that was not given. Pass the FullyShardedDataParallel module itself. "
                "To clip a subset, wrap it as a unit of its own, or set use_orig_params=True."
            )
    seen = set(map(id, model.parameters))
    lacks_shards = not seen.issuperset(_shards_dropped_by_ddp(modules))
    for unit in (u for each in model.owners.wrappers if isinstance(each, DDP) for u in each.units):
        # Any other list stands for itself. This one is what the module would give.
        shards, shown = _shards_dropped_by_ddp(unit.modules()), unit.parameters()
        is_whole = all(id(param) in seen or not param.requires_grad for param in shown)
        lacks_shards |= bool(shards) and is_whole and seen.isdisjoint(shards)
    if lacks_shards:
        raise ValueError(
            "Over tensor parallelism, DDP drops the sharded parameters from its modules in the "
            "first forward. Pass a list(model.parameters()) that was taken before then. In "
            "place of replicate(), which has no such list, use DDP or fully_shard."
        )


def _shards_dropped_by_ddp(modules: Iterable[nn.Module]) -> set[int]:
    weights = (weight for _, weight in _loose_tensors(modules) if isinstance(weight, DTensor))
    return {id(shard) for shard in map(ddp.shard_behind, weights) if shard is not None}


def _loose_tensors(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Tensor]]:
    for module in modules:
        for value in vars(module).values():
            if type(value) in (Tensor, DTensor):
                yield module, value
