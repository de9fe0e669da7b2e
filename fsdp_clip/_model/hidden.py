"""Refuse a module that computes with weights which are not among its parameters.

Wrappers leave such weights in a module's attributes, where they would count as nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from .._torch import ddp, fsdp1
from .._torch.absent import needed_by
from .._torch.classes import DTensor, FullyShardedDataParallel
from .model import Model


def check_hidden_weights(model: Model) -> None:
    modules = [module for root in model.selection.roots for module in root.modules()]
    units = (module for module in modules if isinstance(module, FullyShardedDataParallel))
    inside_fsdp1 = {module for unit in units for module in unit.modules()}
    for module, weight in _loose_tensors(m for m in modules if m not in inside_fsdp1):
        if fsdp1.is_view_of_flat(weight):
            raise ValueError(
                f"The weights of this {type(module).__name__} lie in the flat parameter of an "
                "FSDP1 unit that was not given. Pass the FullyShardedDataParallel module itself. "
                "To clip a subset, wrap it as a unit of its own, or set use_orig_params=True "
                "and call mark_sharded(subset, model.process_group)."
            )
    source, seen = model.selection.source, set(map(id, model.parameters))
    if not model.as_values:
        with needed_by("a list of FSDP1's parameters", "pass the module"):
            fsdp1.require_tags([] if source is None else source.modules(), model.selection.tensors)
    for _, weight in _loose_tensors(modules if source is None else source.modules()):
        shard = ddp.shard_behind(weight) if isinstance(weight, DTensor) else None
        if shard is not None and id(shard) not in seen:
            raise ValueError(
                "Over tensor parallelism, DDP drops the sharded parameters from its modules in the "
                "first forward. Pass a list(model.parameters()) that was taken before then. In "
                "place of replicate(), which has no such list, use DDP or fully_shard."
            )


def _loose_tensors(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Tensor]]:
    for module in modules:
        for value in vars(module).values():
            if type(value) in (Tensor, DTensor):
                yield module, value
