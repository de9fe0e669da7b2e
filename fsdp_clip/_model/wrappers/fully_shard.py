"""fully_shard: its sharded parameters are DTensors, but its modules do not always show them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..._base.warn import warn_left_out
from ..._ranks.axis import Axis, axis_of
from ..._torch import fully_shard
from ..._torch.classes import FSDPModule
from .unreadable import Unreadable
from .wrapper import SYNC_CHECK, Source, Wrapper


class FullyShard(Wrapper):
    """It holds fully_shard's own records, which last as long as their modules do."""

    UNIT = FSDPModule

    def __init__(self, units: list[Any]) -> None:
        super().__init__(units)
        self._groups = [group for unit in units for group in fully_shard.param_groups(unit)]
        fully_shard.require_records(self._groups)
        self._accumulating: list[Any] = []
        self._unsharded: list[Tensor] = []
        self._unsharded_ids: set[int] = set()
        self._unsharded_types: set[type] = set()
        self._has_all_unsharded = False

    @classmethod
    def of(cls, units: list[Any], for_a_list: bool = False) -> Wrapper:
        try:
            return cls(units)
        except AttributeError as error:
            inner = dict.fromkeys(module for unit in units for module in unit.modules())
            return Unreadable([] if for_a_list else list(inner), error.name)

    @staticmethod
    def managed_by(unit: Any) -> list[Tensor]:
        try:
            return [each for each in fully_shard.managed_by(unit) if isinstance(each, Tensor)]
        except AttributeError:
            return list(unit.parameters())

    def _follow_unsharded(self) -> None:
        if not self._has_all_unsharded:  # each is made in its first forward, and then stays
            found = fully_shard.unsharded_parameters(self._groups)
            made = [param for param in found if param is not None]
            if len(made) != len(self._unsharded):
                self._accumulating = fully_shard.accumulating_parameters(self._groups)
                self._unsharded, self._unsharded_ids = made, set(map(id, made))
                self._unsharded_types = set(map(type, made))
            self._has_all_unsharded = len(made) == len(found)

    def _awaits_reduction(self) -> bool:
        self._follow_unsharded()
        return fully_shard.await_reduction(self._groups, self._unsharded, self._accumulating)

    def check_reduced(self) -> None:
        try:
            if self._awaits_reduction():
                raise RuntimeError(self._why_unreduced())
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)
        try:
            fully_shard.wait_for_reductions(self._groups)
        except AttributeError as error:
            warn_left_out("its wait for reductions that a backward has left running", error.name)

    def _why_unreduced(self) -> str:
        if any(map(fully_shard.is_finalized_by_hand, self.units)):
            return (
                "fully_shard has not reduced these gradients: its backward is finalized manually. "
                "Call finalize_backward() with gradient sync on, and clip after it."
            )
        return (
            "fully_shard has not reduced these gradients: the last backward ran with gradient "
            "sync off. Call set_requires_gradient_sync(True) before the last backward of a "
            "step, and clip after it."
        )

    def replaced_parameters(self) -> dict[int, Tensor]:
        """After a forward, or without reshard_after_backward, a module shows gradless copies."""
        return {id(shown): sharded for shown, sharded in fully_shard.hidden_shards(self._groups)}

    def replaced_among(self, params: list[Tensor], types: set[type]) -> dict[int, Tensor]:
        replaced = self.replaced_parameters()
        try:
            self._follow_unsharded()
        except AttributeError:  # `check_reduced` warns of that name
            return replaced
        # Without tensor parallelism, the types tell that a list has only shards.
        if types & self._unsharded_types and (copies := self._unsharded_ids & {*map(id, params)}):
            shards = fully_shard.shards_by_copy(self._groups)
            replaced |= {key: shards[key] for key in copies}
        return replaced

    def require_for_closure(self) -> None:
        self._awaits_reduction()
        fully_shard.require_for_closure(self.units)

    def drop_unreduced(self) -> None:
        if self._awaits_reduction():
            fully_shard.drop_unreduced(self._groups)

    def abandon_pass(self) -> None:
        fully_shard.abandon_pass(self.units)

    def sources(self) -> list[Source]:
        return [source for _, source in self.sources_by_module()]

    def units_to_come(self) -> list[Any]:
        def is_made(unit: Any) -> bool:
            found = fully_shard.unsharded_parameters(fully_shard.param_groups(unit))
            return all(param is not None for param in found)

        return [unit for unit in self.units if not is_made(unit)]

    def sources_by_module(self) -> Iterator[tuple[nn.Module, Source]]:
        axes: dict[int, tuple[Axis, ...]] = {}
        for group in self._groups:
            targets = fully_shard.unsharded_parameters([group])
            for param, target in zip(fully_shard.records_in(group), targets, strict=True):
                module, mesh = fully_shard.module_of(param), fully_shard.data_mesh_of(param)
                if id(mesh) not in axes:
                    axes[id(mesh)] = tuple(axis_of(mesh.get_group(i)) for i in range(mesh.ndim))
                test = functools.partial(_has_gradient, weakref.ref(group), weakref.ref(param))
                yield module, Source(target, axes[id(mesh)], test)


class InsideFullyShard(Wrapper):
    """The units around a submodule. It keeps none of their records, which hold the whole model."""

    def __init__(self, units: list[Any], inside: set[int]) -> None:
        """`inside` has the ids of the submodule's own modules."""
        super().__init__(units)
        self._inside = inside

    @property
    def units(self) -> list[Any]:
        return [unit for unit in super().units if unit is not None]

    def check_reduced(self) -> None:
        FullyShard.of(self.units).check_reduced()

    def replaced_parameters(self) -> dict[int, Tensor]:
        return FullyShard.of(self.units).replaced_parameters()

    def require_for_closure(self) -> None:
        FullyShard.of(self.units).require_for_closure()

    def drop_unreduced(self) -> None:
        FullyShard.of(self.units).drop_unreduced()

    def abandon_pass(self) -> None:
        FullyShard.of(self.units).abandon_pass()

    def sources(self) -> list[Source]:
        found = FullyShard(self.units).sources_by_module()
        return [source for module, source in found if id(module) in self._inside]

    def units_to_come(self) -> list[Any]:
        return FullyShard.of(self.units).units_to_come()


def units_around(ids: set[int]) -> list[Any]:
    """The other units that manage a parameter of these modules, or one of these parameters."""
    others = (unit for unit in fully_shard.all_units() if id(unit) not in ids)
    return [unit for unit in others if not ids.isdisjoint(map(id, fully_shard.managed_by(unit)))]


def _has_gradient(group: weakref.ref[Any], param: weakref.ref[Any]) -> bool:
    return group() is not None and fully_shard.has_gradient(group(), param())
