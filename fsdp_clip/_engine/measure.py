"""The first half of a call: local powers, the all-reduce, and the root."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .. import _kernels
from .._base import devices
from .._base.devices import move
from .._kernels.fold import fold
from .._kernels.general import plain_norm
from .._ranks import collectives
from .._ranks.cover import Chain
from .._ranks.route import Route
from . import partial
from .columns import Buffer, Columns
from .shards import Shards

_LARGEST_FLOAT64, _LARGEST_FLOAT32 = torch.finfo(torch.float64).max, torch.finfo(torch.float32).max


class Norms(NamedTuple):
    values: Tensor  # by column, on the gradients' device, in its widest dtype, and ours to keep
    columns: Columns
    dtype: torch.dtype  # in which the caller gets them
    largest: float  # above this a norm counts as not finite, on all ranks alike

    def __call__(self, columns: range) -> Tensor:
        return self.values[columns.start : columns.stop]


def check_order(gradients: Shards, order: float) -> None:
    if order <= 0 and gradients.plan.route.sharded:
        raise ValueError(
            f"norm_type={order} is not a norm that shards can add up. Use an order above 0."
        )


def measure(
    gradients: Shards,
    order: float,
    weights: Shards | None = None,
    skip: bool | Tensor = False,
    replicas: Chain = (),
) -> Norms:
    """The norm for each column. The ranks along `replicas` take the largest of theirs."""
    check_order(gradients, order)
    plan, home = gradients.plan, gradients.device
    route, columns, maximum = plan.route, plan.columns, order == math.inf
    sources = [gradients] if weights is None else [gradients, weights]
    buffer = devices.kept(
        Buffer, home, lambda: Buffer(route.rows, columns, plan.slots, home), plan.buffers
    )
    for row in buffer.rows if columns.length > 1 else ():
        row.zero_()
    if order > 0:
        _add_powers(buffer, sources, order)
    else:
        _write_unsharded_norms(buffer.rows[0], sources, order)
    if skip is not False:
        buffer.rows[0][columns.skip.start].fill_(skip)
    if columns.float64 and gradients.is_double:
        buffer.rows[0][columns.float64.start].fill_(1)

    total = _reduce_rows(buffer.rows, route, maximum) if route.row_legs else buffer.rows[0]
    legs = [(axis, maximum) for axis in (route.legs if order > 0 else ())]
    legs += [(axis, True) for axis in replicas]
    legs += [(route.stage_leg, maximum)] if route.stage_leg else []
    for axis, takes_maximum in legs:
        total = move(total, route.device_for(axis, home))
        bits = buffer.bits if total is buffer.rows[0] else None
        collectives.reduce_powers_(total, axis, takes_maximum, bits)
    total = move(total, home)

    # Only a sync could tell an accelerator's float32 stage that another one has float64.
    is_double = all_know = gradients.is_double
    if columns.float64:
        all_know = devices.is_host(home) and bool(total[columns.float64.start])
        is_double = is_double or all_know
    return Norms(
        total.pow(1 / order if 0 < order < math.inf else 1),
        columns,
        torch.float64 if is_double else torch.float32,
        _LARGEST_FLOAT64 if all_know else _LARGEST_FLOAT32,
    )


def _add_powers(buffer: Buffer, sources: list[Shards], order: float) -> None:
    plan, maximum = sources[0].plan, order == math.inf
    started = set()
    for batch in (batch for source in sources for batch in partial.whole_batches(source)):
        row, weight = plan.route.shares[batch.layout]
        out = sums = buffer.sums[row]
        if row in started or batch.device != sums.device:
            out = sums.new_empty(len(sums), dtype=devices.widest(batch.device), device=batch.device)
        _kernels.powers(batch, order, out)
        if row not in started:
            started.add(row)
            if out is not sums or not (weight == 1 or maximum):
                torch.mul(move(out, sums.device), 1 if maximum else weight, out=sums)
        elif maximum:
            torch.maximum(sums, move(out, sums.device), out=sums)
        else:
            sums.add_(move(out, sums.device), alpha=weight)
    for row, sums in enumerate(buffer.sums):
        if row not in started:
            sums.zero_()
        if not plan.slots.only_total:
            shares = sums.take(buffer.sources)
            shares = shares if maximum else shares.mul_(buffer.factors)
            fold(shares, plan.slots.columns, maximum, buffer.rows[row])


def _reduce_rows(rows: list[Tensor], route: Route, maximum: bool) -> Tensor:
    rows, home = list(rows), rows[0].device
    for axis, chosen in route.row_legs.items():
        sent = torch.cat([move(rows[row], route.device_for(axis, home)) for row in chosen])
        collectives.reduce_powers_(sent, axis, maximum)
        for row, part in zip(chosen, sent.chunk(len(chosen)), strict=True):
            rows[row] = part
    stacked = torch.stack([move(row, rows[0].device) for row in rows])
    return stacked.amax(0) if maximum else stacked.sum(0)


def _write_unsharded_norms(row: Tensor, sources: list[Shards], order: float) -> None:
    """Orders of 0 and below, as torch defines them: the norm of the tensors' norms."""
    plan = sources[0].plan
    by_slot: dict[int, list[Tensor]] = {}
    for source in sources:
        for tensor, slot in zip(source.tensors, source.slots, strict=True):
            by_slot.setdefault(slot, []).extend([tensor.to_dense()] if tensor.numel() else [])
    by_column: dict[int, list[Tensor]] = {}
    for slot, column in zip(plan.slots.sources, plan.slots.columns, strict=True):
        by_column.setdefault(column, []).extend(by_slot.get(slot, ()))
    row.zero_()
    for column, tensors in by_column.items():
        own = math.inf if column in plan.columns.outsiders else order
        norms = [move(plain_norm(t, own, devices.widest(t.device)), row.device) for t in tensors]
        if norms:
            row[column] = vector_norm(torch.stack(norms), own)
