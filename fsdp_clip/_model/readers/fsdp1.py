"""FullyShardedDataParallel: each unit holds a slice of one flat parameter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._ranks.axis import Axis, axis_of
from ..._ranks.layout import Layout
from ..._torch import fsdp1
from ..._torch.classes import FullyShardedDataParallel
from ..description import Description, Piece
from ..marks import marks_of, union
from .dtensor import layout_of

if TYPE_CHECKING:
    from ..survey import Survey

UNIT: Any = FullyShardedDataParallel


def visit(units: list[Any], survey: Survey, checked: bool) -> None:
    units, flats = fsdp1.with_flats(units)
    if checked:
        _check_reduced(units, flats)
    # The optimizer sees the originals' gradients, which may since have left the flat one.
    for flat, originals in zip(flats, map(fsdp1.originals_of, flats), strict=True):
        survey.shown.extend(originals or (flat,))


def check_reduced(units: list[Any]) -> None:
    _check_reduced(*fsdp1.with_flats(units))


def _check_reduced(units: list[Any], flats: list[Tensor]) -> None:
    if fsdp1.any_unreduced(flats):
        raise RuntimeError(
            "FSDP has not reduced these gradients: the last backward ran under no_sync(). "
            "Clip after the backward that runs outside it."
        )
    if states := fsdp1.busy_states(units):
        raise RuntimeError(
            f"FSDP is in the state {min(states)}, where its gradients are not the "
            "reduced shards. Clip after backward has returned, outside summon_full_params."
        )


def describe(unit: Any, description: Description) -> None:
    flat = fsdp1.flat_of(unit)
    if flat is None:
        return
    for shown in fsdp1.stand_ins(flat):
        description.claim(shown)
    base, originals = _unit_layout(unit), fsdp1.originals_of(flat)
    columns = fsdp1.members_of(flat), fsdp1.member_specs(flat), fsdp1.member_spans(flat)
    pieces = []
    for index, (member, spec, where) in enumerate(zip(*columns, strict=True)):
        param = flat if originals is None else originals[index]
        # Spans leave out the padding, which need not be zero.
        span = None if originals else (where.offset_in_shard or 0, where.numel_in_shard or 0)
        piece = Piece(
            description.claim(param),
            description.prefixes.get(member.module, "") + member.param_name,
            id(member.module),
            base if spec is None else _around(base, layout_of(spec)),
            union(description.module_marks.get(member.module, ()), marks_of(param)),
            in_fsdp1=True,
            span=span,
        )
        pieces.append(piece)
    alike = len({(piece.base, piece.marks) for piece in pieces}) == 1
    if alike and originals is None and not description.by_parameter:
        padding = fsdp1.padding_of(flat)
        span = (0, len(fsdp1.shard_of(flat)) - padding) if padding else None
        pieces = [pieces[0]._replace(span=span)]
    description.pieces += pieces


def before_reduction(unit: Any) -> list[Tensor | None]:
    flat = fsdp1.flat_of(unit)  # the hooks of the originals never fire
    return [] if flat is None else [flat]


def data_axes(unit: Any) -> list[Axis]:
    groups = () if fsdp1.flat_of(unit) is None else fsdp1.groups_of(unit)
    return [axis_of(group) for group in groups if group is not None]


def _unit_layout(unit: Any) -> Layout:
    groups = fsdp1.groups_of(unit)
    split, copied = ((axis_of(g),) if g is not None and g.size() > 1 else () for g in groups)
    return Layout(split=split, copied=copied, device_type=unit.compute_device.type)


def _around(unit: Layout, inner: Layout) -> Layout:
    """Over tensor parallelism, FSDP1 flattens the local shard and keeps its spec."""
    return inner._replace(split=(*unit.split, *inner.split), copied=(*unit.copied, *inner.copied))
