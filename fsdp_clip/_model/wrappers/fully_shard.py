"""fully_shard: its sharded parameters are DTensors, but its modules do not always show them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._ranks.axis import Axis, axis_of
from ..._torch import fully_shard
from ..._torch.classes import FSDPModule
from .wrapper import Wrapper


class FullyShard(Wrapper):
    """It holds fully_shard's own records, which last as long as their modules do."""

    UNIT = FSDPModule

    def __init__(self, units: list[Any]) -> None:
        super().__init__(units)
        self._groups = [group for unit in units for group in fully_shard.param_groups(unit)]
        self._accumulating = fully_shard.accumulating_parameters(self._groups)
        self._unsharded: list[Tensor] = []
        self._has_all_unsharded = False

    def check_reduced(self) -> None:
        if not self._has_all_unsharded:  # each is made in its first forward, and then stays
            found = fully_shard.unsharded_parameters(self._groups)
            self._unsharded = [param for param in found if param is not None]
            self._has_all_unsharded = len(self._unsharded) == len(found)
        if fully_shard.await_reduction(self._groups, self._unsharded, self._accumulating):
            raise RuntimeError(
                "fully_shard has not reduced these gradients: the last backward ran with gradient "
                "sync off. Call set_requires_gradient_sync(True) before the last backward of a "
                "step, and clip after it."
            )
        fully_shard.wait_for_reductions(self._groups)

    def replaced_parameters(self) -> dict[int, Tensor]:
        """After a forward, or without reshard_after_backward, a module shows gradless copies."""
        return {id(shown): sharded for shown, sharded in fully_shard.hidden_shards(self._groups)}

    @staticmethod
    def before_reduction(unit: Any) -> list[Tensor | None]:
        return fully_shard.unsharded_parameters(fully_shard.param_groups(unit))

    @staticmethod
    def data_axes(unit: Any) -> list[Axis]:
        meshes = fully_shard.meshes_of(fully_shard.param_groups(unit))
        return [axis_of(mesh.get_group(index)) for mesh in meshes for index in range(mesh.ndim)]
