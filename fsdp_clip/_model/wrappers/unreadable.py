"""Modules that `fully_shard` may manage, on a torch that has changed its private records.

Their shards are DTensors, whose norm follows from public placements. All that is lost is the way
from an unsharded copy, which a module shows after a forward, to its shard.
"""

from __future__ import annotations

from typing import NoReturn

from torch import Tensor, nn

from ..._base.warn import warn_left_out
from ..._torch import absent, modes
from ..._torch.classes import DTensor
from .wrapper import SYNC_CHECK, Source, Wrapper


class Unreadable(Wrapper):
    """Its `units` are all the modules whose own parameters are in question.

    For a list it has none, as only the listed parameters are.
    """

    def __init__(self, modules: list[nn.Module], lost: str | None) -> None:
        super().__init__(modules)
        self._lost = lost

    def check_reduced(self) -> None:
        self._refuse_copies([p for module in self.units for p in module.parameters(recurse=False)])
        warn_left_out(SYNC_CHECK, self._lost)

    def replaced_among(self, params: list[Tensor], types: set[type]) -> dict[int, Tensor]:
        self._refuse_copies(params)
        return {}

    def _refuse_copies(self, params: list[Tensor]) -> None:
        if self._may_be_copies(params):
            raise absent.refusal(
                self._lost,
                "finding the shards behind parameters without a gradient",
                "call reshard() on each fully_shard module before the clip, or pass a "
                "list(model.parameters()) that was taken before the first forward",
            )

    def _may_be_copies(self, params: list[Tensor]) -> bool:
        """A copy has no gradient. It is plain, or on a smaller mesh than the shards are.

        So a DTensor is merely unused if another on its mesh has a gradient.
        """
        with modes.no_overrides():
            idle = [param for param in params if param.requires_grad and param.grad is None]
            active = [param for param in params if param.grad is not None]
        meshes = {param.device_mesh for param in active if isinstance(param, DTensor)}
        return not all(isinstance(each, DTensor) and each.device_mesh in meshes for each in idle)

    def require_for_closure(self) -> None:
        self._refuse("a closure")

    def abandon_pass(self) -> None:
        self._refuse("a closure")

    def sources(self) -> list[Source]:
        self._refuse("blame")

    def _refuse(self, feature: str) -> NoReturn:
        raise absent.refusal(self._lost, feature)
