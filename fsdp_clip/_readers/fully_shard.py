"""fully_shard: its sharded parameters are DTensors, but its modules do not always show them."""

from __future__ import annotations

from torch import nn

from .. import _private
from .reading import Reading


def read_unit(reading: Reading, module: nn.Module) -> None:
    for group in _private.param_groups(module):
        if _private.awaits_reduction(group):
            raise RuntimeError(
                "fully_shard has not reduced these gradients: the last backward ran with gradient "
                "sync off. Call set_requires_gradient_sync(True) before the last backward of a "
                "step, and clip after it."
            )
        if not group.is_sharded:
            show_shards(reading, group)


def show_shards(reading: Reading, group: object) -> None:
    """After a forward, or without reshard_after_backward, a module shows gradless copies."""
    for shown, sharded in _private.hidden_shards(group):
        if id(shown) in reading.unclaimed:  # a group may span modules that were not all given
            reading.unclaimed.pop(id(sharded), None)
            reading.unclaimed[id(shown)] = sharded  # under the key by which its module names it
