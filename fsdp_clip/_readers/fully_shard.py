"""fully_shard: its sharded parameters are DTensors, but its modules do not always show them."""

from __future__ import annotations

from torch import nn

from .. import _private
from .reading import Reading


def read_unit(reading: Reading, module: nn.Module) -> None:
    if _private.awaits_reduce_scatter(module):
        raise RuntimeError(
            "fully_shard has not reduced these gradients: the last backward ran with gradient "
            "sync off. Call set_requires_gradient_sync(True) before the last backward of a step, "
            "and clip after it."
        )
    show_shards(reading, module)


def show_shards(reading: Reading, module: nn.Module) -> None:
    """After a forward, or without reshard_after_backward, a module shows gradless copies."""
    for shown, sharded in _private.hidden_shards(module):
        reading.unclaimed.pop(id(sharded), None)
        reading.unclaimed[id(shown)] = sharded  # under the key by which its module names it
