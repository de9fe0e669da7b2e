"""The first half of the engine: local powers, the all-reduce, and the root."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import _collectives, _devices, _partial, _private
from ._devices import move
from ._plan import Plan
from ._powers import combined, plain_norm, powers
from ._runs import Batch

# Puts a list of slots on a device.
SlotIndex = Callable[[list[int], torch.device], Tensor]


class Norms(NamedTuple):
    by_slot: Tensor  # on the plan's device, in its widest dtype, and ours to keep
    dtype: torch.dtype  # in which the caller gets them


def measure(plan: Plan, labels: int = 0, index: SlotIndex | None = None) -> Norms:
    """The total norm in slot 0, and the norms of the `labels` slots after it."""
    route, order, home = plan.route, plan.order, plan.device
    is_double = plan.is_double
    if order <= 0:
        return Norms(_unsharded_norms(plan, labels), _result_dtype(is_double))

    # Between stages, one more slot tells the others that this one has float64 parameters.
    length = 1 + labels + route.spans_stages
    rows = [
        torch.zeros(length, dtype=_devices.widest(home), device=home) for _ in range(route.rows)
    ]
    _add_local_powers(rows, plan, index)
    total = _reduce_rows(rows, plan) if route.row_legs else rows[0]
    if route.spans_stages and is_double:
        total[-1].fill_(1)
    for axis in route.legs:
        device = plan.scope.device_for(axis, home)
        total = _collectives.reduce_powers(total, axis, device, order == math.inf)
    total = move(total, home)
    if route.spans_stages and _devices.is_host(home):
        is_double = bool(total[-1])
    return Norms(total.pow(1 if order == math.inf else 1 / order), _result_dtype(is_double))


def _result_dtype(is_double: bool) -> torch.dtype:
    return torch.float64 if is_double else torch.float32


def _add_local_powers(rows: list[Tensor], plan: Plan, index: SlotIndex | None) -> None:
    order = plan.order
    for batch in _with_partials_completed(plan.runs.batches):
        row, weight = plan.route.shares[batch.layout]
        foreach = plan.foreach is not False and _private.supports_foreach(batch.device)
        sums, labelled = rows[row], batch.labelled
        for entries, slots in powers(batch, order, foreach):
            entries = move(entries, sums.device)
            # The total does not go through index_add_, whose order of adding varies on a GPU:
            # replicas that reduce apart must still scale by the same bits.
            if order == math.inf:
                sums[:1].clamp_min_(combined(entries, order))
            else:
                sums[:1].add_(combined(entries, order), alpha=weight)
            if index and labelled and order == math.inf:
                sums.scatter_reduce_(0, index(slots, sums.device), entries, "amax")
            elif index and labelled:
                sums.index_add_(0, index(slots, sums.device), entries, alpha=weight)


def _with_partials_completed(batches: list[Batch]) -> list[Batch]:
    partial = [batch for batch in batches if batch.layout.partial]
    if not partial:
        return batches
    whole = iter(_partial.completed(_partial.terms_of(partial)))
    completed = []
    for batch in (batch for batch in partial if batch.tensors):
        tensors = [next(whole) for _ in batch.tensors]
        completed.append(batch._replace(dtype=tensors[0].dtype, tensors=tensors))
    return [batch for batch in batches if not batch.layout.partial] + completed


def _reduce_rows(rows: list[Tensor], plan: Plan) -> Tensor:
    maximum = plan.order == math.inf
    for axis, chosen in plan.route.row_legs.items():
        device = plan.scope.device_for(axis, plan.device)
        sent = torch.cat([move(rows[row], device) for row in chosen])
        reduced = _collectives.reduce_powers(sent, axis, device, maximum).clone()
        for row, part in zip(chosen, reduced.chunk(len(chosen)), strict=True):
            rows[row] = part
    stacked = torch.stack([move(row, rows[0].device) for row in rows])
    return stacked.amax(0) if maximum else stacked.sum(0)


def _unsharded_norms(plan: Plan, labels: int) -> Tensor:
    """Orders of 0 and below, as torch defines them: the norm of the tensors' norms."""
    home, wide = plan.device, _devices.widest(plan.device)
    by_slot: list[list[Tensor]] = [[] for _ in range(1 + labels)]
    for (_, _, tensor), slot in zip(plan.pieces, plan.slots or repeat(0), strict=False):
        if tensor is not None and tensor.numel():
            norm = plain_norm(tensor.to_dense(), plan.order, _devices.widest(tensor.device))
            for each in {0, slot}:
                by_slot[each].append(move(norm, home))
    zero = torch.zeros((), dtype=wide, device=home)
    return torch.stack([vector_norm(torch.stack(n), plan.order) if n else zero for n in by_slot])
