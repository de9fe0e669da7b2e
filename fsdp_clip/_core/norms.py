"""The first half of a call: local powers, the all-reduce, and the root.

A power is the sum of |x| ** order over some elements, or their largest |x| for order inf. Unlike
norms, powers can be added up over the shards.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm

from . import devices
from .collectives import device_for, reduce_terms
from .devices import CPU, move
from .gradients import Batches, Gradients
from .kernels import Batch, plain_norm, sum_by_target
from .layout import Axis, Layout, this_rank
from .plan import Section
from .route import Chain, Route
from .slots import Columns, Slots

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float32, torch.float64)}


class Norms(NamedTuple):
    """What the all-reduce returns."""

    values: Tensor  # by column, on the gradients' device, in its widest dtype, and ours to keep
    own: Tensor  # those of this replica. They are `values` itself unless replicas have compared.
    columns: Columns
    dtype: torch.dtype  # in which the caller gets them
    largest: float  # above this a norm counts as not finite, on all ranks alike
    entries: Tensor | None  # a row for each rank, if the columns have room for them

    @property
    def total(self) -> Tensor:
        return self.values[self.columns.total.start]


def total_norm(
    gradients: Gradients, order: float, error_if_nonfinite: bool
) -> tuple[float | Tensor, Tensor]:
    """The norm in full precision, and as the tensor that the caller gets."""
    norm: float | Tensor
    if order == 2 and gradients.plan.columns.length == 1 and devices.is_host(gradients.device):
        # The usual call on the CPU, where a number is cheaper than an operator.
        norm = math.sqrt(_reduced_powers(gradients, order).item())
        dtype = gradients.result_dtype
        largest = _LARGEST[dtype]
        result = torch.scalar_tensor(math.inf if norm > largest else norm, dtype=dtype, device=CPU)
    else:
        norms = measure(gradients, order)
        norm, largest = norms.total, norms.largest
        result = norm.to(norms.dtype, copy=True)
    if error_if_nonfinite and not float(norm) <= largest:
        raise RuntimeError(  # torch's message, which callers match on
            f"The total norm of order {order} for gradients from `parameters` is non-finite, "
            "so it cannot be clipped. To disable this error and scale the gradients by the "
            "non-finite norm anyway, set `error_if_nonfinite=False`"
        )
    return norm, result


def check_order(route: Route, order: float) -> None:
    if order <= 0 and route.sharded:
        raise ValueError(
            f"norm_type={order} is not a norm that shards can add up. Use an order above 0."
        )


def measure(
    gradients: Gradients,
    order: float,
    skip: bool | Tensor = False,
    replicas: Chain | None = None,
    entry: Sequence[float | Tensor] = (),
) -> Norms:
    """The norm for each column of the plan.

    Args:
        skip: Whether this rank asks to skip the step.
        replicas: Groups whose ranks take the largest of their norms. In a pipeline, either all
            stages pass this or none, but it may be empty on some.
        entry: This rank's own numbers for all the others, which must not be negative.
    """
    powers = _reduced_powers(gradients, order, skip, replicas, entry)
    columns, entries = gradients.plan.columns, None
    if entry:
        rows = powers.view(-1, columns.ranks.stop)
        powers = rows[:, : columns.length].flatten()
        entries = rows[0, columns.length :].view(-1, len(entry)).clone()
    values = own = powers.pow(1 / order if 0 < order < math.inf else 1)
    if len(values) > columns.length:
        values, own = values.chunk(2)
    # Only a sync could tell an accelerator's float32 stage that another one has float64.
    is_double = all_know = gradients.is_double
    if columns.float64:
        all_know = devices.is_host(gradients.device) and bool(powers[columns.float64.start])
        is_double = is_double or all_know
    return Norms(
        values,
        own,
        columns,
        torch.float64 if is_double else torch.float32,
        _LARGEST[torch.float64 if all_know else torch.float32],
        entries,
    )


def _reduced_powers(
    gradients: Gradients,
    order: float,
    skip: bool | Tensor = False,
    replicas: Chain | None = None,
    entry: Sequence[float | Tensor] = (),
) -> Tensor:
    """The whole model's power for each column. The next call may overwrite it.

    If replicas may have compared theirs, it is twice as long, and this replica's own come last.
    """
    plan, home = gradients.plan, gradients.device
    route, columns = plan.route, plan.columns
    buffer = devices.kept(
        threading.get_ident(), home, lambda: Buffer(route, columns, plan.slots, home), plan.buffers
    )
    if columns.ranks.stop > 1:  # the kernels overwrite only the columns of norms
        for row in buffer.rows:
            row.zero_()
    first_row = buffer.rows[0]
    if order > 0:
        _add_powers(buffer, gradients, order)
    else:
        check_order(route, order)
        _write_unsharded_norms(first_row, gradients, order)
    if skip is not False:
        first_row[columns.skip.start].fill_(skip)
    if columns.float64 and gradients.is_double:
        first_row[columns.float64.start].fill_(1)
    for place, number in enumerate(entry):
        first_row[columns.ranks[this_rank() * len(entry) + place]].fill_(number)

    maximum = order == math.inf
    powers = _reduce_by_row(buffer.rows, route, maximum) if route.by_row else first_row
    if order > 0:
        for axis in route.common:
            powers = _reduce(powers, buffer, route, axis, maximum)
    if replicas or (replicas is not None and route.between_stages):
        own = powers.clone()
        for axis in replicas:
            powers = _reduce(powers, buffer, route, axis, maximum=True)
        powers = torch.cat([powers, move(own, powers.device)])
    if route.between_stages:
        powers = _reduce(powers, buffer, route, route.between_stages, maximum)
    return powers if powers is first_row else move(powers, home)


def _batches_to_measure(gradients: Gradients, order: float) -> list[Batch]:
    plan, batches = gradients.plan, gradients.batches.items + gradients.unclipped
    if plan.has_partial:
        sections = plan.sections + plan.unclipped_sections
        batches = _reduced_batches(sections, gradients.tensors, gradients.foreach)
    if gradients.factors and gradients.factors.unscaling is not None:
        batches = [batch._replace(has_loss_scale=True) for batch in batches]
    if plan.columns.weights:
        batches += _reduced_batches(plan.weight_sections, gradients.weights(order), None)
    return batches


def _add_powers(buffer: Buffer, gradients: Gradients, order: float) -> None:
    """Add up the batches' weighted powers by slot, and put the sums into their columns."""
    plan, maximum, home = gradients.plan, order == math.inf, buffer.device
    started = set()
    for batch in _batches_to_measure(gradients, order):
        row, fraction = plan.route.shares[batch.layout]
        out = sums = buffer.sums[row]
        if row in started or batch.device != home:
            out = torch.empty(sums.shape, dtype=devices.widest(batch.device), device=batch.device)
        batch.kernel.powers(batch, order, out)
        if row not in started:
            started.add(row)
            if out is not sums or not (fraction == 1 or maximum):
                torch.mul(move(out, home), 1 if maximum else fraction, out=sums)
        elif maximum:
            torch.maximum(sums, move(out, home), out=sums)
        else:
            sums.add_(move(out, home), alpha=fraction)
    for row, sums in enumerate(buffer.sums):
        if row not in started:
            sums.zero_()
        if gradients.factors:  # before the all-reduce, as stages and experts have their own
            of_gradients = sums[: plan.slots.count] if sums.ndim else sums
            of_gradients.mul_(gradients.products.abs().pow_(1 if maximum else order))
        if not plan.slots.only_total:
            terms = sums.take(buffer.sources)
            if not maximum:
                terms.mul_(buffer.factors)
            sum_by_target(terms, plan.slots.targets, maximum, buffer.targets[row])


def _reduce(powers: Tensor, buffer: Buffer, route: Route, axis: Axis, maximum: bool) -> Tensor:
    """All-reduce over one axis. The result may lie on another device, if the group needs that."""
    if powers is buffer.rows[0] and axis in buffer.at_home:
        _all_reduce_(powers, axis, maximum, buffer.bits)
    else:
        powers = move(powers, route.device_for(axis, buffer.device))
        _all_reduce_(powers, axis, maximum)
    return powers


def _reduce_by_row(rows: list[Tensor], route: Route, maximum: bool) -> Tensor:
    """For layouts without a common group: reduce each row over its own, then add up the rows."""
    rows, home = list(rows), rows[0].device
    for axis, chosen in route.by_row.items():
        sent = torch.cat([move(rows[row], route.device_for(axis, home)) for row in chosen])
        _all_reduce_(sent, axis, maximum)
        for row, part in zip(chosen, sent.chunk(len(chosen)), strict=True):
            rows[row] = part
    stacked = torch.stack([move(row, rows[0].device) for row in rows])
    return stacked.amax(0) if maximum else stacked.sum(0)


def _write_unsharded_norms(row: Tensor, gradients: Gradients, order: float) -> None:
    """Orders of 0 and below, as torch defines them: the norm of the tensors' norms."""
    plan = gradients.plan
    sources = [(plan.sections + plan.unclipped_sections, gradients.tensors)]
    if plan.columns.weights:
        sources.append((plan.weight_sections, gradients.weights(order)))
    by_slot: dict[int, list[Tensor]] = {}
    for sections, tensors in sources:
        for section in sections:
            for index, slot in zip(section.indices, section.slots, strict=True):
                if (tensor := tensors[index]) is not None and tensor.numel():
                    by_slot.setdefault(slot, []).append(tensor.to_dense())
    by_column: dict[int, list[Tensor]] = {}
    for term in plan.slots.terms:
        own_order = math.inf if term.column in plan.columns.unclipped else order
        for tensor in by_slot.get(term.slot, ()):
            norm = move(plain_norm(tensor, own_order, devices.widest(tensor.device)), row.device)
            if gradients.factors and term.slot < plan.slots.count:
                norm = norm * gradients.products.expand(plan.slots.count)[term.slot]
            by_column.setdefault(term.column, []).append(norm)
    row.zero_()
    for column, norms in by_column.items():
        own_order = math.inf if column in plan.columns.unclipped else order
        row[column] = vector_norm(torch.stack(norms), own_order)


class Buffer:
    """The tensors that a plan reuses in every call: the rows to all-reduce, and their sums by slot.

    Attributes:
        at_home: The groups that can reduce it on the device where it lies.
    """

    def __init__(self, route: Route, columns: Columns, slots: Slots, device: torch.device) -> None:
        self.device, dtype = device, devices.widest(device)
        axes = *route.common, *route.everyone
        self.at_home = {axis for axis in axes if route.device_for(axis, device) == device}

        def vectors(length: int) -> list[Tensor]:
            return [torch.empty(length, dtype=dtype, device=device) for _ in range(route.rows)]

        self.rows = vectors(columns.ranks.stop)
        self.bits = _bits_of(self.rows[0])
        if slots.only_total:  # the kernels write straight into the total's column
            self.sums = [row[columns.total.start] for row in self.rows]
        else:
            self.sums = vectors(slots.length)
            self.targets = [row[: columns.length] for row in self.rows]
            self.sources = devices.upload([term.slot for term in slots.terms], device)
            self.factors = devices.upload([term.factor for term in slots.terms], device, dtype)


_SAME_BITS = {torch.float64: torch.int64, torch.float32: torch.int32}


def _bits_of(powers: Tensor) -> Tensor:
    return powers.view(_SAME_BITS[powers.dtype])


def _all_reduce_(powers: Tensor, axis: Axis, maximum: bool, bits: Tensor | None = None) -> None:
    """Sum the non-negative `powers` over `axis` in place, or take their maxima."""
    if maximum:
        # MAX may drop a NaN. As integers, floats without a sign keep their order, NaN on top.
        powers.abs_()
        dist.all_reduce(_bits_of(powers) if bits is None else bits, dist.ReduceOp.MAX, axis.group)
    else:
        dist.all_reduce(powers, group=axis.group)


def partial_terms(
    sections: Sequence[Section], tensors: Sequence[Tensor | None]
) -> dict[int, tuple[Tensor, Layout]]:
    """The Partial gradients, by the index of their pieces, in an order that all ranks share.

    Each rank holds a term of such a gradient, and only the whole sum has a norm.
    """
    terms = {}
    for section in sections:
        if section.layout.partial:
            for index in section.indices:
                if (tensor := tensors[index]) is not None:
                    terms[index] = tensor, section.layout
    return {index: terms[index] for index in sorted(terms)}


def _reduced_batches(
    sections: Sequence[Section], tensors: Sequence[Tensor | None], foreach: bool | None
) -> list[Batch]:
    """The batches of `tensors`, with reduced copies in place of Partial ones."""
    terms, wholes = partial_terms(sections, tensors), list(tensors)
    for index, whole in zip(terms, reduced_terms(list(terms.values())), strict=True):
        wholes[index] = whole
    return Batches(sections, wholes, foreach).items


def reduced_terms(terms: Sequence[tuple[Tensor, Layout]]) -> list[Tensor]:
    """Reduced copies of `terms`, by one all-reduce for each axis, dtype and operation.

    The copies are float64: terms that cancel leave little of a narrower sum.
    """
    values = [_widened(term) for term, _ in terms]
    rounds: dict[tuple[Axis, str, torch.dtype], list[int]] = {}
    for index, (term, layout) in enumerate(terms):
        for axis, operation in layout.partial:
            rounds.setdefault((axis, operation, term.dtype), []).append(index)
    for (axis, operation, _), indices in rounds.items():
        home = values[indices[0]].device
        flat = torch.cat([devices.move(values[index], home).flatten() for index in indices])
        _, layout = terms[indices[0]]
        device = device_for(axis, home, layout.device_type, layout.device_index)
        whole = reduce_terms(flat, (axis, device), operation)
        parts = whole.split([values[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            values[index] = devices.move(part, values[index].device).view(values[index].shape)
    return [
        torch.view_as_complex(value) if term.is_complex() else value
        for value, (term, _) in zip(values, terms, strict=True)
    ]


def store_as_terms(term: Tensor, layout: Layout, value: Tensor) -> None:
    """Overwrite `term` so that the ranks' terms reduce to `value` exactly."""
    if any(operation == "sum" and axis.position > 0 for axis, operation in layout.partial):
        term.zero_()
    else:
        term.copy_(value)


def _widened(term: Tensor) -> Tensor:
    dense = term.to_dense().resolve_conj()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.to(devices.widest(term.device))
