"""Refuse tensor-parallel shards that transformers keeps as plain parameters.

Releases 5.1 to 5.15 do so for every layer, and earlier ones for some experts. Such shards would
count as replicas. Which of a layer's parameters are split depends on the release, its style and
its adapters, so we do not guess.
"""

from __future__ import annotations

from collections import defaultdict

from .._ranks.axis import axis_of, world
from .._torch import transformers
from .._torch.modules import parameters_of
from .model import Model
from .pieces import Piece
from .search import modules_in


def check_plain_shards(model: Model, pieces: list[Piece]) -> None:
    """Each layer that was split must have a piece whose placements or marks tell of that."""
    modules = [*model.homes, *modules_in(model.owners.models)]
    layers = list(filter(transformers.splits_weights, modules))
    if not layers:
        return
    group = transformers.parallel_group(modules)
    parallel = world() if group is None else axis_of(group)
    if parallel is None or parallel.size == 1:
        return

    by_id = defaultdict(list)  # of their modules, and of their parameters
    for piece in pieces:
        by_id[piece.owner].append(piece)
        by_id[id(model.parameters[piece.position])].append(piece)
    for layer in layers:
        keys = map(id, (layer, *parameters_of(layer).values()))
        layouts = [piece.layout for key in keys for piece in by_id[key]]
        axes = (axis for layout in layouts for axis in layout.axes)
        if layouts and not any(len(axis.ranks & parallel.ranks) > 1 for axis in axes):
            raise ValueError(
                f"transformers has split a {type(layer).__name__} over {parallel}, but keeps its "
                "shards as plain parameters, which would count as replicas. Upgrade "
                "transformers: 5.16 or later makes them DTensors. Or call fsdp_clip.mark_sharded "
                "on each parameter that is split, with the tensor-parallel group."
            )
