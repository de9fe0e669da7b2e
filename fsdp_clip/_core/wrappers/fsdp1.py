"""FullyShardedDataParallel: each unit holds a slice of one flat parameter.

With `use_orig_params=True`, the modules show their original parameters, as views of that slice.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import marks
from ..internals import (
    FLATTENED,
    FlatParameter,
    FullyShardedDataParallel,
    base_of,
    needed_by,
    require_attributes,
)
from ..layout import Axis, Layout, LayoutReader, axis_of
from ..pieces import ModuleInfo, Piece
from ..warn import warn_left_out
from .base import SYNC_CHECK, GradientSource, Wrapper

# Nothing public tells where a flat parameter has its padding, or what tensor parallelism has split.
_FEATURE, _CURE = "the norm of an FSDP1 model", "call FSDP1's own model.clip_grad_norm_(max_norm)"


class FSDP1(Wrapper):
    """Its `units` are those that have a flat parameter. `held` has the ids of all they manage."""

    UNIT = FullyShardedDataParallel

    @needed_by(_FEATURE, _CURE)
    def __init__(self, units: list[Any]) -> None:
        super().__init__([unit for unit in units if unit.params])
        self._flats: list[Any] = [flat for unit in units for flat in unit.params]
        self._have_originals = any(flat._params for flat in self._flats)
        # Only `summon_full_params` takes one off its module, and the tree is then made anew.
        unlisted = (unit for unit in self.units if not _lists_its_flat(unit))
        self._unlisted_flats = [flat for unit in unlisted for flat in unit.params]
        self.held = {id(param) for unit in units for param in self.managed_by(unit)}

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        is_built = {"params", "_modules"} <= vars(module).keys()  # its constructor may have raised
        return isinstance(module, cls.UNIT) and is_built

    @staticmethod
    @needed_by(_FEATURE, _CURE)
    def managed_by(unit: Any) -> list[Tensor]:
        found = [*unit.params, *(param for flat in unit.params for param in _shown_for(flat))]
        return [param for param in found if isinstance(param, nn.Parameter)]

    def check_reduced(self) -> None:
        try:
            # Only a synced backward clears this flag.
            if any(flat.grad is not None for flat in self._flats if flat._post_backward_called):
                raise RuntimeError(
                    "FSDP has not reduced these gradients: the last backward ran under no_sync(). "
                    "Clip after the backward that runs outside it."
                )
        except AttributeError as error:
            warn_left_out(SYNC_CHECK, error.name)
        try:
            if states := self._busy_states():
                raise RuntimeError(
                    f"FSDP is in the state {min(states)}, where its gradients are not the "
                    "reduced shards. Clip after backward has returned, outside summon_full_params."
                )
        except AttributeError as error:
            check = "its check for a call inside a backward or summon_full_params"
            warn_left_out(check, error.name)

    def _busy_states(self) -> set[str]:
        return {unit.training_state._name_ for unit in self.units} - {"IDLE"}

    def replaced_parameters(self) -> dict[int, Tensor]:
        """Some strategies leave views of the gathered weights in the modules after a forward."""
        replaced = {}
        for flat in self._flats if self._have_originals else ():
            # This only saves time: a unit keeps its views from a forward until its backward.
            views = getattr(flat, "_tensors", None)
            if not flat._params or (views and views[0] is None):
                continue
            for info, original in zip(flat._param_infos, flat._params, strict=True):
                shown = info.module._parameters.get(info.param_name, original)
                if shown is not original:
                    replaced[id(shown)] = original
        return replaced

    def unlisted_parameters(self) -> list[Tensor]:
        """The optimizer uses the originals' gradients, which may no longer lie in the flat one."""
        if not self._have_originals:
            return self._unlisted_flats
        return [param for flat in self._flats for param in flat._params or [flat]]

    @needed_by(_FEATURE, _CURE)
    def claim(
        self, unclaimed: dict[int, int], infos: dict[nn.Module, ModuleInfo], layouts: LayoutReader
    ) -> list[Piece]:
        pieces = []
        for unit, flat in zip(self.units, self._flats, strict=True):
            unit_layout = _unit_layout(unit)
            for index, member in enumerate(flat._param_infos):
                module, name, spec = member.module, member.param_name, flat._param_extensions[index]
                param, span = _parameter_and_span(flat, index)
                if id(param) not in unclaimed:  # it was not given, or is already claimed
                    continue
                info = infos.get(module, ModuleInfo(0, "", ()))
                by_name = marks.marks_by_name(module).get(name, ())
                piece = Piece(
                    position=unclaimed[id(param)],
                    name=info.prefix + name,
                    owner=id(module),
                    layout=unit_layout if spec is None else _nested(unit_layout, layouts.of(spec)),
                    marks=marks.union(info.marks, by_name, marks.marks_of(param)),
                    is_flattened=True,
                    span=span,
                )
                pieces.append(piece)
            for shown in _shown_for(flat):
                unclaimed.pop(id(shown), None)
        return pieces

    def require_replicas(self) -> None:
        for unit in self.units:
            _replicating_group(unit)

    def require_for_closure(self) -> None:
        require_attributes(torch, "distributed.fsdp._runtime_utils._post_backward_final_callback")
        for unit in self.units:
            require_attributes(unit, "_is_root", "_handle._use_sharded_views", "training_state")

    def drop_unreduced(self) -> None:
        for flat in self._flats:
            flat.grad = None
            vars(flat).pop("_saved_grad_shard", None)

    def abandon_pass(self) -> None:
        """End it as a backward would that had reached no parameter."""
        if not self._busy_states():
            return
        self.drop_unreduced()
        for flat in self._flats:
            vars(flat)["_post_backward_called"] = False
        for unit in self.units:
            if unit._is_root:
                torch.distributed.fsdp._runtime_utils._post_backward_final_callback(unit, unit)
        for unit, flat in zip(self.units, self._flats, strict=True):
            if flat._params:  # NO_SHARD still shows its views
                unit._handle._use_sharded_views()

    def sources(self) -> list[GradientSource]:
        sources = []
        for unit, flat in zip(self.units, self._flats, strict=True):
            groups = _sharding_group(unit), _replicating_group(unit)
            axes = tuple(axis_of(group) for group in groups if group is not None)
            test = functools.partial(_has_gradient, weakref.ref(unit))
            sources.append(GradientSource(flat, axes, test))  # the originals' hooks never fire
        return sources


def is_flat(tensor: Tensor) -> bool:
    return isinstance(tensor, FlatParameter)


def is_view_of_flat(tensor: Tensor) -> bool:
    return hasattr(tensor, FLATTENED) or hasattr(base_of(tensor), FLATTENED)


def flat_behind(tensor: Tensor) -> Tensor:
    """The flat parameter that `tensor` is a view of, or else `tensor` itself."""
    base = base_of(tensor) if type(tensor) is Tensor else None
    return base if base is not None and hasattr(base, FLATTENED) else tensor


def originals_in(tensor: Any) -> Sequence[Tensor]:
    """The original parameters in a flat one, or none if it is not flat or does not keep them."""
    return (tensor._params or ()) if is_flat(tensor) else ()


def local_weights(param: Any) -> Tensor:
    """This rank's shard of a parameter, also while a flat one shows the gathered weights."""
    if not is_flat(param):
        return param
    if param.grad is None:  # the first forward sets this name, and nothing is gathered before
        return getattr(param, "_local_shard", param)
    return param._local_shard


@needed_by(_FEATURE, _CURE)
def trains_sharded_originals(unit: Any) -> bool:
    """Whether some of its trainable parameters may have a gradient on only some ranks."""
    trains = any(param.requires_grad for flat in unit.params for param in flat._params or ())
    return trains and _sharding_group(unit) is not None


def _parameter_and_span(flat: Any, index: int) -> tuple[Tensor, tuple[int, int] | None]:
    """One weight of `flat`: its original, or else `flat` and its start and length in the shard."""
    if flat._params is not None:
        return flat._params[index], None
    where = flat._shard_param_infos[index]
    return flat, (where.offset_in_shard or 0, where.numel_in_shard or 0)


def _shown_for(flat: Any) -> list[Tensor]:
    """All the tensors that the modules of `flat` may show as their parameters."""
    if flat._params is None:
        return [flat]
    # Without the last two, a view counts as a parameter that has no gradient, and an original
    # that is tied to another is refused.
    return [*flat._params, *getattr(flat, "_shared_params", ()), *getattr(flat, "_tensors", ())]


def _lists_its_flat(unit: Any) -> bool:
    return any(map(is_flat, unit.module.parameters(recurse=False)))


def _has_gradient(ref: weakref.ref[Any]) -> bool:
    """During a backward, FSDP1 sets the gradient so far aside."""
    flats = () if (unit := ref()) is None else unit.params
    return any(flat.grad is not None or hasattr(flat, "_saved_grad_shard") for flat in flats)


def _sharding_group(unit: Any) -> Any:
    return None if unit.sharding_strategy.name == "NO_SHARD" else unit.process_group


def _replicating_group(unit: Any) -> Any:
    if unit.sharding_strategy.name == "NO_SHARD":
        return unit.process_group
    return unit._inter_node_pg if "HYBRID" in unit.sharding_strategy.name else None


def _unit_layout(unit: Any) -> Layout:
    def axes(group: Any) -> tuple[Axis, ...]:
        return (axis_of(group),) if group is not None and group.size() > 1 else ()

    try:
        copied = axes(_replicating_group(unit))
    except AttributeError:  # the norm is the same without the replicas
        copied = ()
    device = getattr(unit, "compute_device", unit.params[0].device)
    return Layout(split=axes(_sharding_group(unit)), copied=copied).on(device)


def _nested(unit: Layout, inner: Layout) -> Layout:
    """The layout of a tensor-parallel shard that FSDP1 has flattened and sharded again."""
    split, copied = (*unit.split, *inner.split), (*unit.copied, *inner.copied)
    return inner._replace(split=split, copied=copied, device_index=unit.device_index)
