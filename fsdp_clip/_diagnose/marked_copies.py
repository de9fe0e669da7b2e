"""For `validate`: find replicas that a mark passes off as shards. See Note [Witnesses]."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine.gradients import Gradients
from .._ranks import exchange
from .._ranks.collectives import Hop
from .._ranks.layout import Layout
from . import witness
from .compare import RELATIVE, added_up, have_like_shards
from .explain import distinct_names
from .witness import Witnesses

# A stage, a name, the size of a marked axis, and the positions along the other marked ones.
_Key = tuple[int, str, int, tuple[int, ...]]


def marked_copies(gradients: Gradients, table: Tensor, hops: list[Hop]) -> list[str]:
    """The names of those with the same weights and gradient all along an axis of their marks.

    Every rank must call this. `table` has the witnesses of the gradients. One that is zero says
    nothing, as experts may start out alike and get no tokens.
    """
    pieces, scope = gradients.plan.pieces, gradients.plan.route.scope
    mine: dict[_Key, tuple[int, int]] = {}  # a piece, and this rank's position along the axis
    for index, name in enumerate(distinct_names(gradients.model, pieces, scope)):
        marked = pieces[index].layout.marked
        for axis in marked:
            others = tuple(-1 if other is axis else other.position for other in marked)
            mine[scope.stage, name, axis.size, others] = index, axis.position
    keys = sorted(exchange.union(mine, hops))
    layouts = [piece.layout._replace(partial=()) for piece in pieces]
    if not (keys and have_like_shards(gradients, layouts, hops)):
        return []

    # Each number goes in with both signs, so that one maximum gives its whole range.
    weights, width = _witnesses_of_weights(gradients, layouts), witness.PROJECTIONS.stop
    own = table.new_full((len(keys), 2, 2 * width + 3), -math.inf)
    for row, key in enumerate(keys):
        if key in mine:
            index, position = mine[key]
            both = torch.stack([table[index], weights[index]])
            norms, place = both[:, witness.SQUARES].sqrt(), table.new_tensor([position])
            own[row, 0] = torch.cat([both[:, witness.PROJECTIONS].flatten(), norms, place])
            own[row, 1] = -own[row, 0]
    highs, negated_lows = exchange.largest(own, hops).unbind(1)
    ranges, norms = highs + negated_lows, highs[:, -3:-1]
    distances = ranges[:, :-3].view(-1, 2, width).amax(2)
    are_alike = ((distances <= RELATIVE * norms).all(1) & (norms[:, 0] > 0)).tolist()
    found = zip(keys, are_alike, ranges[:, -1].tolist(), strict=True)
    names = [name for (_, name, size, _), alike, span in found if alike and span == size - 1]
    return list(dict.fromkeys(names))


def _witnesses_of_weights(gradients: Gradients, layouts: list[Layout]) -> Tensor:
    maker = Witnesses(gradients.plan.route, gradients.device, order=None)
    pairs = zip(gradients.weights(2.0), layouts, strict=True)
    rows = [maker.of(shard if layout.marked else None, layout) for shard, layout in pairs]
    return added_up(gradients, torch.stack(rows), layouts) if rows else torch.zeros(0)
