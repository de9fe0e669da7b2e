"""FullyShardedDataParallel: each unit holds a slice of one flat parameter."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import Tensor, nn

from ..._base.warn import warn_left_out
from ..._ranks.axis import Axis, axis_of
from ..._ranks.layout import Layout
from ..._torch import fsdp1
from ..._torch.absent import needed_by
from ..._torch.classes import FullyShardedDataParallel
from ..marks import marks_by_name, marks_of, union
from ..pieces import Home, Piece
from ..placements import Layouts
from .wrapper import SYNC_CHECK, Source, Wrapper

# Nothing public tells where a flat parameter has its padding, or what tensor parallelism has split.
_NORM, _CURE = "the norm of an FSDP1 model", "call FSDP1's own model.clip_grad_norm_(max_norm)"


class FSDP1(Wrapper):
    UNIT = FullyShardedDataParallel

    @needed_by(_NORM, _CURE)
    def __init__(self, units: list[Any]) -> None:
        super().__init__([unit for unit in units if fsdp1.flats_of([unit])])
        self._flats = fsdp1.flats_of(units)  # each lasts as long as its unit
        self._have_originals = any(map(fsdp1.originals_of, self._flats))
        # Only `summon_full_params` takes one out of its table, and the tree is then made anew.
        self._unlisted_flats = fsdp1.flats_of([u for u in self.units if not _lists_its_flat(u)])
        self.held = {id(param) for unit in units for param in self.managed_by(unit)}

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        return isinstance(module, cls.UNIT) and fsdp1.is_built(module)

    @staticmethod
    @needed_by(_NORM, _CURE)
    def managed_by(unit: Any) -> list[Tensor]:
        flats = fsdp1.flats_of([unit])
        found = [*flats, *(param for flat in flats for param in fsdp1.stand_ins(flat))]
        return [param for param in found if isinstance(param, nn.Parameter)]

    @staticmethod
    @needed_by(_NORM, _CURE)
    def trains_sharded_originals(unit: Any) -> bool:
        originals = (fsdp1.originals_of(flat) or () for flat in fsdp1.flats_of([unit]))
        trains = any(param.requires_grad for params in originals for param in params)
        return trains and fsdp1.sharding_group(unit) is not None

    def check_reduced(self) -> None:
        try:
            if fsdp1.any_unreduced(self._flats):
                raise RuntimeError(
                    "FSDP has not reduced these gradients: the last backward ran under no_sync(). "
                    "Clip after the backward that runs outside it."
                )
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)
        try:
            if states := fsdp1.busy_states(self.units):
                raise RuntimeError(
                    f"FSDP is in the state {min(states)}, where its gradients are not the "
                    "reduced shards. Clip after backward has returned, outside summon_full_params."
                )
        except AttributeError as error:
            check = "its check for a call inside a backward or summon_full_params"
            warn_left_out(check, error.name)

    def replaced_parameters(self) -> dict[int, Tensor]:
        """Some strategies leave views of the gathered weights in the modules after a forward."""
        if not self._have_originals:
            return {}
        return {id(view): param for view, param in fsdp1.hidden_originals(self._flats)}

    def unlisted_parameters(self) -> list[Tensor]:
        """The optimizer sees the originals' gradients, which may since have left the flat one."""
        if not self._have_originals:
            return self._unlisted_flats
        return [param for flat in self._flats for param in fsdp1.originals_of(flat) or [flat]]

    @needed_by(_NORM, _CURE)
    def claim(
        self, unclaimed: dict[int, int], homes: dict[nn.Module, Home], layouts: Layouts
    ) -> list[Piece]:
        pieces = []
        for unit, flat in zip(self.units, self._flats, strict=True):
            unit_layout = _unit_layout(unit)
            for member in fsdp1.members_of(flat):
                if id(member.parameter) not in unclaimed:  # not given, or already claimed
                    continue
                home = homes.get(member.module, Home(0, "", ()))
                by_name = marks_by_name(member.module).get(member.name, ())
                layout = unit_layout
                if member.spec is not None:
                    layout = _around(unit_layout, layouts.of(member.spec))
                piece = Piece(
                    position=unclaimed[id(member.parameter)],
                    name=home.prefix + member.name,
                    owner=id(member.module),
                    layout=layout,
                    marks=union(home.marks, by_name, marks_of(member.parameter)),
                    is_flattened=True,
                    span=member.span,
                )
                pieces.append(piece)
            for shown in fsdp1.stand_ins(flat):
                unclaimed.pop(id(shown), None)
        return pieces

    def require_replicas(self) -> None:
        for unit in self.units:
            fsdp1.replicating_group(unit)

    def require_for_closure(self) -> None:
        fsdp1.require_for_closure(self.units)

    def drop_unreduced(self) -> None:
        fsdp1.drop_unreduced(self.units)

    def abandon_pass(self) -> None:
        fsdp1.abandon_pass(self.units)

    def sources(self) -> list[Source]:
        sources = []
        for unit, flat in zip(self.units, self._flats, strict=True):
            groups = fsdp1.sharding_group(unit), fsdp1.replicating_group(unit)
            axes = tuple(axis_of(group) for group in groups if group is not None)
            test = functools.partial(_has_gradient, weakref.ref(unit))
            sources.append(Source(flat, axes, test))  # the hooks of the originals never fire
        return sources


def _has_gradient(ref: weakref.ref[Any]) -> bool:
    unit = ref()
    return unit is not None and any(map(fsdp1.has_gradient, fsdp1.flats_of([unit])))


def _lists_its_flat(unit: Any) -> bool:
    return any(map(fsdp1.is_flat, unit.module.parameters(recurse=False)))


def _unit_layout(unit: Any) -> Layout:
    def axes(group: Any) -> tuple[Axis, ...]:
        return (axis_of(group),) if group is not None and group.size() > 1 else ()

    try:
        copied = axes(fsdp1.replicating_group(unit))
    except AttributeError:  # the norm is the same without the replicas
        copied = ()
    return Layout(split=axes(fsdp1.sharding_group(unit)), copied=copied).on(fsdp1.device_of(unit))


def _around(unit: Layout, inner: Layout) -> Layout:
    """Over tensor parallelism, FSDP1 flattens the local shard and keeps its spec."""
    split, copied = (*unit.split, *inner.split), (*unit.copied, *inner.copied)
    return inner._replace(split=split, copied=copied, device_index=unit.device_index)
