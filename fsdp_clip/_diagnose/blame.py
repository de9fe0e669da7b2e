"""Measure each rank's own gradient before it is averaged. `suspects.py` compares the ranks."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._base import devices
from .._base.hooks import before_forward
from .._base.warn import warn_once
from .._engine.gradients import Gradients
from .._kernels.foreach import at_least_float32
from .._model.model import Model
from .._model.selection import Selection
from .._model.wrappers import FullyShard
from .._model.wrappers.wrapper import Source, plain_sources
from .._ranks.axis import Axis, world_size
from .._torch import modes, tensors
from .._torch.absent import needed_by
from .._torch.dtensor import local_of

_MOST_PENDING = 16  # norms for each hook, before they are made one


class Measurement(NamedTuple):
    """What this rank's backward passes have added to one step."""

    norms: list[Tensor] | None  # None if there are gradients, but no hook saw them
    axes: tuple[Axis, ...]  # along which its peers lie; empty if that is not known

    def total(self, finite_only: bool = False) -> Tensor:
        """The root of the summed squares of `norms`, of which there must be some."""
        assert self.norms
        stacked = _stacked(self.norms)
        if finite_only:
            stacked = stacked.nan_to_num(0, 0)
        return vector_norm(stacked, dtype=devices.widest(stacked.device))

    def norm(self, finite_only: bool) -> float | None:
        """This syncs with the host."""
        if not self.norms:
            return None if self.norms is None else 0.0
        return self.total(finite_only).item()


class Blame:
    """Hooks on the tensors that backward reaches before a wrapper reduces their gradients.

    The hooks hold neither this object nor the clipper, and are removed when it is collected.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._hooks: dict[int, _Hook] = {}  # by the id of their tensors
        self._waiting: dict[object, RemovableHandle] = {}  # hooks for the next forward
        self._last: Measurement | None = None
        weakref.finalize(self, _remove, self._hooks, self._waiting)

    @needed_by("blame")
    def start(self, model: Model) -> None:
        """Follow it, and read now what the hooks would first read in a backward."""
        for source in self.follow(model):
            source.has_gradient()

    def follow(self, model: Model) -> list[Source]:
        """Hook whatever has been wrapped, added or unfrozen since the last call."""
        sources = [source for wrapper in model.wrappers for source in wrapper.sources()]
        if not model.wrappers:
            sources = [each for root in self._selection.roots for each in plain_sources(root, ())]
        for source in sources:
            self._attach(source)
        for key in self._hooks.keys() - {id(source.target) for source in sources}:
            self._hooks.pop(key).handle.remove()
        return sources

    def follow_from_next_forward(self, model: Model | None) -> None:
        """`fully_shard` makes its targets in each unit's first forward, and may yet be applied.

        Without `model`, this looks at nothing inside the roots, which may be half unpickled.
        """
        if model is None or not model.wrappers:
            for root in self._selection.roots:
                self._wait_for(root, Blame._follow_root)
            return
        for wrapper in model.wrappers:
            for unit in wrapper.units_to_come():
                self._wait_for(unit, Blame._follow_unit)

    def _wait_for(self, module: nn.Module, method: Callable[[Blame, nn.Module], None]) -> None:
        blame, waiting, key = weakref.ref(self), self._waiting, (id(module), method)
        target = weakref.ref(module)

        def call() -> None:
            owner, module = blame(), target()
            if owner and module is not None and (handle := waiting.pop(key, None)):
                handle.remove()
                method(owner, module)

        if key not in waiting and (handle := before_forward(module, call)):
            waiting[key] = handle

    def _follow_root(self, root: nn.Module) -> None:
        model = Model(self._selection, checked=False)
        self.start(model)
        if model.wrappers:
            self.follow_from_next_forward(model)

    def _follow_unit(self, unit: nn.Module) -> None:
        for source in FullyShard([unit]).sources():
            self._attach(source)

    def _attach(self, source: Source) -> None:
        target = source.target
        if target is not None and target.requires_grad:
            hook = self._hooks.get(id(target))
            if hook is None or not tensors.is_hooked_by(target, hook.handle):
                self._hooks[id(target)] = _Hook(target, source.has_gradient)

    def close_step(self, gradients: Gradients) -> Measurement:
        sources = self.follow(gradients.model)
        self._last, hooks = self._measure(sources, gradients)
        for hook in hooks:
            hook.norms.eager.clear()
        if replayed := _replayed(hooks):
            tensors.foreach_zero_(replayed)
        _remove({}, self._waiting)
        if any(source.target is None for source in sources):
            self.follow_from_next_forward(gradients.model)
        if gradients.model.own_count and not self._last.axes and world_size() > 1:
            warn_once(
                "blame=True can name no rank, as it finds no fully_shard, FSDP1 or DDP that "
                "averages these gradients. Build the GradClipper from the wrapper. If something "
                "else averages a plain model's gradients, pass its group as process_group.",
                never_raise=True,
            )
        return self._last

    def measurement(self, gradients: Gradients) -> Measurement:
        """That of the step under way, or else of the last one."""
        now, hooks = self._measure(self.follow(gradients.model), gradients)
        is_under_way = any(hook.norms.eager for hook in hooks)
        if replayed := _replayed(hooks):
            is_under_way = is_under_way or bool(_stacked(replayed).any())
        return now if is_under_way or self._last is None else self._last

    def _measure(
        self, sources: list[Source], gradients: Gradients
    ) -> tuple[Measurement, list[_Hook]]:
        """With the hooks that it comes from. Those without a gradient belong to another step."""
        # An expert's gradient comes from other ranks' tokens, and is averaged over fewer ranks.
        widths = {axes: _width(axes) for axes in dict.fromkeys(s.axes for s in sources)}
        axes = max(widths, key=_width, default=())
        with modes.no_overrides():
            active = [s for s in sources if widths[s.axes] == widths[axes] and s.has_gradient()]
        hooks = [self._hooks[id(s.target)] for s in active if id(s.target) in self._hooks]
        norms = [norm for hook in hooks for norm in hook.norms.eager]
        if replayed := _replayed(hooks):
            norms += _stacked(replayed).unbind()
        route = gradients.plan.route
        if sources and not axes and route.scope.whole and not route.sharded:
            axes = (route.scope.whole,)
        return Measurement(None if active and not norms else norms, axes), hooks


class _Norms:
    """What one hook has seen since the last step.

    A CUDA graph runs no Python when it is replayed. So a backward pass that is captured adds its
    norm to one tensor, which the graph's warm-up has made.
    """

    def __init__(self) -> None:
        self.eager: list[Tensor] = []
        self.replayed: Tensor | None = None
        self.is_captured = False

    def add(self, norm: Tensor) -> None:
        if self.replayed is None:
            self.replayed = torch.zeros_like(norm)
        if devices.outlive_capture(self.replayed, norm.device):
            self.is_captured = True
            self.replayed.hypot_(norm)
            return
        self.eager.append(norm)
        if len(self.eager) > _MOST_PENDING:
            self.eager = [vector_norm(_stacked(self.eager))]


class _Hook:
    def __init__(self, target: Tensor, has_gradient: Callable[[], bool]) -> None:
        norms = _Norms()

        @unserializable_hook
        @modes.never_compiled
        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            if norms.eager and not has_gradient():  # the loop has dropped those
                norms.eager.clear()
            with torch.no_grad(), modes.no_autocast():
                norms.add(_norm_of(gradient))

        self.norms, self.handle = norms, target.register_hook(on_gradient)


def _replayed(hooks: list[_Hook]) -> list[Tensor]:
    captured = (hook.norms for hook in hooks if hook.norms.is_captured)
    return [norms.replayed for norms in captured if norms.replayed is not None]


def _norm_of(gradient: Tensor) -> Tensor:
    values = local_of(gradient)
    if values.layout is not torch.strided:
        values = tensors.stored_values(values)
    return vector_norm(values, dtype=at_least_float32(values.dtype)).float()


def _stacked(norms: list[Tensor]) -> Tensor:
    if len(set(map(Tensor.get_device, norms))) > 1:
        norms = [devices.move(norm, norms[0].device) for norm in norms]
    return torch.stack(norms)


def _width(axes: tuple[Axis, ...]) -> int:
    return math.prod(axis.size for axis in axes)


def _remove(hooks: dict[int, _Hook], waiting: dict[object, RemovableHandle]) -> None:
    for handle in (*(hook.handle for hook in hooks.values()), *waiting.values()):
        handle.remove()
    hooks.clear()
    waiting.clear()
