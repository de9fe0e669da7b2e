"""Begin a run of the closure with nothing left of the last one."""

from __future__ import annotations

from ..._model.model import Model
from ..._model.wrappers import DDP, FSDP1, FullyShard
from ..._torch import ddp, fsdp1, fully_shard, modes


def clear_gradients(model: Model) -> None:
    """Also those that await their sync, which `zero_grad` misses and the next sync would add."""
    with modes.no_overrides():
        for param in model.parameters:
            param.grad = None
        for wrapper in model.wrappers:
            if isinstance(wrapper, FullyShard) and wrapper.awaits_reduction():
                fully_shard.drop_unreduced(wrapper.units)
            elif isinstance(wrapper, FSDP1):
                fsdp1.drop_unreduced(wrapper.units)


def abandon_pass(model: Model) -> None:
    """After an error, the wrappers may still be in the middle of a forward or a backward.

    The others are left alone, as an error before the model may have met this rank alone.
    """
    for wrapper in model.wrappers:
        if isinstance(wrapper, FullyShard):
            fully_shard.abandon_pass(wrapper.units)
        elif isinstance(wrapper, FSDP1):
            fsdp1.abandon_pass(wrapper.units)
        elif isinstance(wrapper, DDP):
            ddp.abandon_pass(wrapper.units)
