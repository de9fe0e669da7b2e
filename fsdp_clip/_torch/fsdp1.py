"""FullyShardedDataParallel. The lists of a flat parameter have one entry for each member."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from .classes import ProcessGroup

FLATTENED = "_fsdp_flattened"  # set on flat parameters, and on the originals inside them
members_of: Callable[[Tensor], Sequence[Any]] = attrgetter("_param_infos")  # .module, .param_name
member_specs: Callable[[Tensor], Sequence[Any]] = attrgetter("_param_extensions")
member_spans: Callable[[Tensor], Sequence[Any]] = attrgetter("_shard_param_infos")
originals_of: Callable[[Tensor], Sequence[Tensor] | None] = attrgetter("_params")
padding_of: Callable[[Tensor], int] = attrgetter("_shard_numel_padded")


def is_view_of_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, FLATTENED) or hasattr(tensor._base, FLATTENED)


def flat_of(unit: Any) -> Tensor | None:
    handle = unit._handle
    return None if handle is None else handle.flat_param


def with_flats(units: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """The units that have a flat parameter, and those parameters."""
    units = list(filter(attrgetter("_handle"), units))
    return units, list(map(attrgetter("_handle.flat_param"), units))


def stand_ins(flat: Any) -> list[Tensor]:
    """All that the modules of `flat` may show as their parameters."""
    if flat._params is None:
        return [flat]
    return [*flat._params, *flat._shared_params, *flat._tensors]


def groups_of(unit: Any) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The groups over which a unit is sharded and replicated."""
    if unit._handle.uses_sharded_strategy:
        return unit.process_group, getattr(unit, "_inter_node_pg", None)
    return None, unit.process_group


def any_unreduced(flats: list[Any]) -> bool:
    # Only a synced backward clears this flag.
    return any(flat.grad is not None for flat in filter(attrgetter("_post_backward_called"), flats))


def is_built(unit: Any) -> bool:
    """False for what is left of a unit whose constructor raised, or is still running."""
    return {"_handle", "_modules"} <= vars(unit).keys()


def shard_of(flat: Tensor) -> Tensor:
    """This rank's weights, also while the flat parameter shows the gathered ones."""
    return getattr(flat, "_local_shard", flat)


def busy_states(units: list[Any]) -> set[str]:
    return set(map(attrgetter("training_state._name_"), units)) - {"IDLE"}


def is_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, "_shard_param_infos")
