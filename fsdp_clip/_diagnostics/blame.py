"""`blame`: measure each rank's gradient before it is averaged, and find the ranks that stand out.

A rank's peers here are the ranks with which it averages its gradients.
"""

from __future__ import annotations

import math
import socket
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._core import devices
from .._core.arguments import Selection
from .._core.collectives import Peers
from .._core.gradients import Gradients
from .._core.internals import (
    before_forward,
    foreach_zero_,
    is_hooked_by,
    local_of,
    needed_by,
    never_compiled,
    no_autocast,
    no_overrides,
    stored_values,
)
from .._core.kernels import quick_norm
from .._core.layout import Axis, this_rank, world_size
from .._core.model import Model
from .._core.warn import warn_once
from .._core.wrappers.base import GradientSource, plain_sources
from .._core.wrappers.fully_shard import FullyShard

_MOST_PENDING = 16  # norms for each hook, before they are made one


class LocalNorms(NamedTuple):
    """The norms of what this rank's own backward passes have added to one step."""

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
        """`total` as a number, or None if it was not measured. This syncs with the host."""
        if not self.norms:
            return None if self.norms is None else 0.0
        return self.total(finite_only).item()

    def unscaled(self, device: torch.device, loss_scale: Tensor | None) -> float | Tensor:
        """`total` without the loss scale, or 0 if it was not measured."""
        if not self.norms:
            return 0.0
        norm = devices.move(self.total(), device)
        return norm if loss_scale is None else norm / loss_scale.reshape(())

    def rank_entry(self, norm: float | Tensor, gradients: Gradients) -> list[float | Tensor]:
        """What this rank all-reduces under `watch_ranks`: its norm, and who its peers are.

        Ranks count from 1 here, as those outside the model leave zeros.
        """
        axes = self.axes
        # All ranks report an alarm together, so none may be compared that only some can see.
        if whole := gradients.plan.route.scope.whole:
            axes = tuple(axis for axis in axes if axis is whole or axis.ranks <= whole.ranks)
        first, second = _lowest_ranks(axes)
        return [norm, first + 1, second + 1]


class Blame:
    """Hooks on the tensors that backward reaches before a wrapper reduces their gradients.

    The hooks hold neither this object nor the clipper, and are removed when it is collected.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._hooks: dict[int, _GradientHook] = {}  # by the id of their tensors
        self._waiting: dict[object, RemovableHandle] = {}  # hooks for the next forward
        self._last: LocalNorms | None = None
        weakref.finalize(self, _remove, self._hooks, self._waiting)

    def start(self, until_wrapped: bool = True) -> None:
        """Hook the model as it is now, and arrange to hook what its next forward makes.

        Args:
            until_wrapped: If the model has no wrapper yet, look again in its next forward.
        """
        model = Model(self._selection, checked=False)
        with needed_by("blame"):
            for source in self.follow(model):
                source.has_gradient()  # or a lost name would first show inside a backward
        if model.wrappers or until_wrapped:
            self.follow_from_next_forward(model)

    def follow(self, model: Model) -> list[GradientSource]:
        """Hook whatever has been wrapped, added or unfrozen since the last call."""
        sources = [source for wrapper in model.wrappers for source in wrapper.sources()]
        if not model.wrappers:
            sources = [each for root in self._selection.roots for each in plain_sources(root, ())]
        hooked = self._attach(sources)
        for key in self._hooks.keys() - hooked:
            self._hooks.pop(key).handle.remove()
        return sources

    def follow_from_next_forward(self, model: Model | None) -> None:
        """Follow again in the next forward, as `fully_shard` makes its hooks' targets only then.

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
        """Call `method` once, before the next forward of `module`."""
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
        self.start(until_wrapped=False)

    def _follow_unit(self, unit: nn.Module) -> None:
        self._attach(FullyShard([unit]).sources())

    def _attach(self, sources: list[GradientSource]) -> set[int]:
        """Hook the targets that are trained, and return the ids of all that have a hook."""
        hooks, hooked = self._hooks, set()
        for target, _, has_gradient in sources:
            if target is None:
                continue
            hook = hooks.get(key := id(target))
            if hook and is_hooked_by(target, hook.handle):
                hooked.add(key)
            elif target.requires_grad:
                hooks[key] = _GradientHook(target, has_gradient)
                hooked.add(key)
        return hooked

    def close_step(self, gradients: Gradients) -> LocalNorms:
        """Return this step's norms, and start afresh for the next."""
        sources = self.follow(gradients.model)
        self._last, hooks = self._measure(sources, gradients)
        for hook in hooks:
            hook.norms.eager.clear()
        if replayed := _replayed(hooks):
            foreach_zero_(replayed)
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

    def local_norms(self, gradients: Gradients) -> LocalNorms:
        """The norms of the step under way, or else those of the last one."""
        now, hooks = self._measure(self.follow(gradients.model), gradients)
        is_under_way = any(hook.norms.eager for hook in hooks)
        if replayed := _replayed(hooks):
            is_under_way = is_under_way or bool(_stacked(replayed).any())
        return now if is_under_way or self._last is None else self._last

    def _measure(
        self, sources: list[GradientSource], gradients: Gradients
    ) -> tuple[LocalNorms, list[_GradientHook]]:
        """The norms so far, and their hooks. Hooks without a gradient belong to another step."""
        # An expert's gradient comes from other ranks' tokens, and is averaged over fewer ranks.
        distinct = {id(source.axes): source.axes for source in sources}  # far fewer to hash
        widths = {axes: _width(axes) for axes in distinct.values()}
        axes = max(widths, key=_width, default=())
        if len(widths) > 1:
            sources = [source for source in sources if widths[source.axes] == widths[axes]]
        with no_overrides():
            active = [id(target) for target, _, has_gradient in sources if has_gradient()]
        # A unit comes twice if the caller has named a part of it beside the whole.
        hooks = list(filter(None, map(self._hooks.get, dict.fromkeys(active))))
        norms = [norm for hook in hooks for norm in hook.norms.eager]
        if replayed := _replayed(hooks):
            norms += _stacked(replayed).unbind()
        route = gradients.plan.route
        if sources and not axes and route.scope.whole and not route.sharded:
            axes = (route.scope.whole,)
        return LocalNorms(None if active and not norms else norms, axes), hooks


class _SeenNorms:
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


class _GradientHook:
    def __init__(self, target: Tensor, has_gradient: Callable[[], bool]) -> None:
        norms = _SeenNorms()

        @unserializable_hook
        @never_compiled
        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            if norms.eager and not has_gradient():  # the loop has dropped those
                norms.eager.clear()
            with torch.no_grad(), no_autocast():
                norms.add(_norm_of(gradient))

        self.norms, self.handle = norms, target.register_hook(on_gradient)


def _replayed(hooks: list[_GradientHook]) -> list[Tensor]:
    captured = [hook.norms for hook in hooks if hook.norms.is_captured]
    return [norms.replayed for norms in captured if norms.replayed is not None]


def _norm_of(gradient: Tensor) -> Tensor:
    values = local_of(gradient)
    if values.layout is not torch.strided:
        values = stored_values(values)
    return quick_norm(values).float()


def _stacked(norms: list[Tensor]) -> Tensor:
    if len(set(map(Tensor.get_device, norms))) > 1:
        norms = [devices.move(norm, norms[0].device) for norm in norms]
    return torch.stack(norms)


def _width(axes: tuple[Axis, ...]) -> int:
    return math.prod(axis.size for axis in axes)


def _remove(hooks: dict[int, _GradientHook], waiting: dict[object, RemovableHandle]) -> None:
    for handle in (*(hook.handle for hook in hooks.values()), *waiting.values()):
        handle.remove()
    hooks.clear()
    waiting.clear()


_FACTOR = 3  # a suspect's norm is above this many times the median of its peers'
MOST_SUSPECTS_SHOWN = 5  # suspects in a report
_UNMEASURED, _ABSENT = -1.0, -2.0  # in place of a norm


class Suspects(NamedTuple):
    rank_norms: dict[int, float]
    ranks: list[int]
    hosts: list[str]
    lines: list[str]


NO_SUSPECTS = Suspects({}, [], [], [])


def find_suspects(mine: LocalNorms, is_finite: bool, peers: Peers) -> Suspects:
    """Compare each rank's norm with its peers'. Every rank must call this.

    If the step's gradients are finite, a norm that is not comes from a batch that the loop dropped.
    """
    rank = this_rank()
    length = int(peers.largest([world_size()]))  # a foreign group may join different worlds
    table = torch.full((3, length), _ABSENT, dtype=torch.float64, device="cpu")
    if mine.axes:
        norm = mine.norm(finite_only=is_finite)
        own = _UNMEASURED if norm is None else norm, *_lowest_ranks(mine.axes)
        table[:, rank] = table.new_tensor(own)
    all_norms, firsts, seconds = peers.largest(table)

    norms = {r: norm for r, norm in enumerate(all_norms.tolist()) if not norm < 0}
    corners = seconds.long()[firsts.long().clamp(min=0)].tolist()
    by_group: dict[int, dict[int, float]] = defaultdict(dict)
    for peer, norm in norms.items():
        by_group[corners[peer]][peer] = norm
    suspects = {r: median for each in by_group.values() for r, median in outliers(each).items()}

    sentences = {r: _sentence(norms[r], median) for r, median in suspects.items()}
    hosts, lines = describe_suspects(sentences, peers) if suspects else ([], [])
    if norms and not suspects:
        lines.append("No rank stands out from its peers.")
    if unmeasured := int((all_norms == _UNMEASURED).sum()):
        lines.append(
            f"The gradients of {unmeasured} ranks came before blame had its hooks on them."
        )
    return Suspects(norms, sorted(suspects), hosts, lines)


def _lowest_ranks(axes: tuple[Axis, ...]) -> tuple[int, int]:
    """The lowest rank along the first and the last of the axes over which this rank averages.

    Together these lead to the corner of its mesh of peers: the second number of the first rank.
    """
    lowest = [min(axis.ranks) for axis in axes if not axis.foreign] or [this_rank()]
    return lowest[0], lowest[-1]


def describe_suspects(suspects: dict[int, str], peers: Peers) -> tuple[list[str], list[str]]:
    """The suspects' hosts, and a line for each with its sentence. Every rank must call this."""
    own_host = [(this_rank(), socket.gethostname())] if this_rank() in suspects else []
    hosts = dict(sorted(peers.union(own_host)))
    lines = [
        f"Suspect: rank {rank} on {hosts.get(rank, 'an unknown host')}. {suspects[rank]}"
        for rank in sorted(suspects)[:MOST_SUSPECTS_SHOWN]
    ]
    if len(suspects) > MOST_SUSPECTS_SHOWN:
        lines.append(f"({len(suspects) - MOST_SUSPECTS_SHOWN} more suspects)")
    return list(dict.fromkeys(hosts.values())), lines


def outliers(norms: dict[int, float]) -> dict[int, float | None]:
    """The ranks that stand out among some peers, each with the others' median if it has one."""
    found: dict[int, float | None] = {r: None for r, n in norms.items() if not math.isfinite(n)}
    # A norm of 0, as from tied rewards or a masked batch, tells nothing of what is usual.
    ordered = [] if found else sorted(filter(None, norms.values()))
    if (others := len(ordered) - 1) > 0:
        least = _FACTOR * ordered[(others - 1) // 2]
        for rank, norm in norms.items():
            if norm > least:
                own = bisect_left(ordered, norm)
                middle = [ordered[i + (i >= own)] for i in ((others - 1) // 2, others // 2)]
                if norm > _FACTOR * (median := sum(middle) / 2):
                    found[rank] = median
    return found if len(found) < len(norms) else {}


def _sentence(norm: float, median: float | None) -> str:
    others = "" if median is None else f", and its peers' median is {median:.4g}"
    return f"Its own gradient has the norm {norm:.4g}{others}."
