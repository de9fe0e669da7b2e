"""Measure each rank's own gradient before it is averaged, and tell which rank stands out."""

from __future__ import annotations

import math
import socket
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._base import devices
from .._engine.gradients import Gradients
from .._kernels.foreach import at_least_float32
from .._model.model import Model
from .._ranks import collectives
from .._ranks.axis import this_rank
from .._torch import modes, tensors
from .._torch.dtensor import local_of

_FACTOR = 3  # a suspect's norm is above this many times the median of its peers'
_SHOWN = 5
_MOST_PENDING = 4096


class Verdict(NamedTuple):
    rank_norms: dict[int, float]
    ranks: list[int]
    hosts: list[str]
    lines: list[str]


NOBODY = Verdict({}, [], [], [])


class Blame:
    """Hooks on the tensors that backward reaches before a wrapper reduces their gradients.

    The hooks hold neither this object nor the clipper, and are removed when it is collected.
    """

    def __init__(self) -> None:
        self._hooks = _Hooks()
        self._last: Tensor | None = None
        weakref.finalize(self, self._hooks.remove)

    def follow(self, model: Model) -> None:
        """Hook whatever has been wrapped, added or unfrozen since the last call."""
        for wrapper in model.wrappers:
            for unit in wrapper.units:
                if not self._hooks.attach(wrapper.before_reduction(unit)):
                    self._hooks.attach_in_forward(unit, wrapper.before_reduction)

    def close_step(self) -> None:
        self._last = self._hooks.take()

    def verdict(self, gradients: Gradients, hops: list[collectives.Hop]) -> Verdict:
        """Every rank must call this. It gathers one number and a host name from each."""
        norm = self._hooks.peek() if self._hooks.norms else self._last
        rank, wrappers = this_rank(), gradients.model.wrappers
        # Peers are the ranks that average with this one. The lowest of them names the set.
        axes = {axis for each in wrappers for unit in each.units for axis in each.data_axes(unit)}
        mine = [min(axis.ranks) for axis in axes if not axis.foreign]
        entry = _Entry(0.0 if norm is None else norm.item(), socket.gethostname(), mine)
        entries = collectives.spread({rank: entry} if axes else {}, hops, _merge)
        return judge(entries)


class _Entry(NamedTuple):
    norm: float
    host: str
    peers: list[int]  # the lowest rank of each group over which this rank's gradients are averaged


def _merge(many: list[dict[int, _Entry]]) -> dict[int, _Entry]:
    return {rank: entry for entries in many for rank, entry in entries.items()}


def judge(entries: dict[int, _Entry]) -> Verdict:
    norms = {rank: entries[rank].norm for rank in sorted(entries)}
    suspects: dict[int, float | None] = {}
    for peers in _peer_sets(entries):
        suspects |= _suspects({rank: norms[rank] for rank in peers})
    ranks = sorted(suspects)
    lines = []
    for rank in ranks[:_SHOWN]:
        others = (
            "" if suspects[rank] is None else f", and its peers' median is {suspects[rank]:.4g}"
        )
        lines.append(
            f"Suspect: rank {rank} on {entries[rank].host}. Its own gradient has the norm "
            f"{norms[rank]:.4g}{others}."
        )
    if len(ranks) > _SHOWN:
        lines.append(f"({len(ranks) - _SHOWN} more suspects)")
    if entries and not ranks:
        lines.append("No rank stands out from its peers.")
    return Verdict(norms, ranks, list(dict.fromkeys(entries[r].host for r in ranks)), lines)


def _peer_sets(entries: dict[int, _Entry]) -> Iterable[list[int]]:
    """The ranks of one stage and tensor-parallel position: those that averaging connects."""
    leader: dict[int, int] = {}

    def find(rank: int) -> int:
        while leader.get(rank, rank) != rank:
            rank = leader[rank]
        return rank

    for rank, entry in entries.items():
        for peer in entry.peers:
            low, high = sorted((find(rank), find(peer)))
            leader[high] = low
    sets: dict[int, list[int]] = {}
    for rank in entries:
        sets.setdefault(find(rank), []).append(rank)
    return sets.values()


def _suspects(norms: dict[int, float]) -> dict[int, float | None]:
    """Those among some peers that stand out, each with the median of the others if it has one."""
    found: dict[int, float | None] = {r: None for r, n in norms.items() if not math.isfinite(n)}
    if not found and len(norms) > 1:
        ordered, others = sorted(norms.values()), len(norms) - 1
        for rank, norm in norms.items():
            own = bisect_left(ordered, norm)
            middle = [ordered[i + (i >= own)] for i in ((others - 1) // 2, others // 2)]
            if norm > _FACTOR * (median := sum(middle) / 2):
                found[rank] = median
    return found if len(found) < len(norms) else {}


class _Hooks:
    def __init__(self) -> None:
        self.norms: list[Tensor] = []  # of the gradients since the last step
        self._handles: dict[int, RemovableHandle] = {}  # by the id of a tensor or of a unit

        @unserializable_hook
        @modes.never_compiled
        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._record(gradient)

        self._on_gradient = on_gradient

    def _record(self, gradient: Tensor) -> None:
        with torch.no_grad(), modes.no_autocast():
            values = local_of(gradient)
            if values.layout is not torch.strided:
                values = tensors.stored_values(values)
            self.norms.append(vector_norm(values, dtype=at_least_float32(values.dtype)).float())
            if len(self.norms) > _MOST_PENDING:
                self.norms[:] = [self.peek()]

    def peek(self) -> Tensor:
        home = self.norms[0].device
        stacked = torch.stack([devices.move(norm, home) for norm in self.norms])
        return vector_norm(stacked, dtype=devices.widest(home))

    def take(self) -> Tensor | None:
        norm = self.peek() if self.norms else None
        self.norms.clear()
        return norm

    def attach(self, targets: list[Tensor | None]) -> bool:
        """Returns whether all targets exist yet."""
        for target in targets:
            if target is not None and target.requires_grad:
                handle = self._handles.get(id(target))
                if handle is None or not tensors.is_hooked_by(target, handle):
                    self._handles[id(target)] = target.register_hook(self._on_gradient)
        return all(target is not None for target in targets)

    def attach_in_forward(self, unit: Any, find: Callable[[Any], list[Tensor | None]]) -> None:
        """fully_shard makes its unsharded parameters in the first forward, and then keeps them."""

        @modes.never_compiled
        def on_forward(module: Any, args: Any) -> None:
            if self.attach(find(module)) and id(module) in self._handles:
                self._handles.pop(id(module)).remove()

        handle = self._handles.get(id(unit))
        if handle is None or handle.hooks_dict_ref() is None:
            self._handles[id(unit)] = unit.register_forward_pre_hook(on_forward)

    def remove(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        self.norms.clear()
