"""FullyShardedDataParallel: each unit holds a slice of one flat parameter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .. import _marks, _memo, _private
from .._layout import REPLICA, Layout, axis_of, layout
from .._marks import COMPLETE, Marks, marks_of
from .._private import FSDPModule, FullyShardedDataParallel
from .dtensor import layout_of
from .reading import Reading

_UNREDUCED = (
    "FSDP has not reduced these gradients: the last backward ran under no_sync(). Clip after "
    "the backward that runs outside it."
)


def read_unit(reading: Reading, unit: Any) -> None:
    flat = _private.flat_of(unit)
    if flat is None:
        return
    if _private.is_unreduced(flat):
        raise RuntimeError(_UNREDUCED)
    if not _private.is_idle(unit):
        raise RuntimeError(
            f"FSDP is in the state {unit.training_state.name}, where its gradients are not the "
            "reduced shards. Clip after backward has returned, outside summon_full_params."
        )
    for shown in _private.stand_ins(flat):
        reading.unclaimed.pop(id(shown), None)
    base, module_marks = _unit_layout(unit), reading.tree.module_marks
    originals = _private.originals_of(flat)
    if originals is None:
        reading.parameters.append(flat)
        _read_flat(reading, flat, base, getattr(flat, _marks.ATTRIBUTE, ()), module_marks)
        return
    # The optimizer sees the originals' gradients, which may since have left the flat one.
    reading.parameters += originals
    members, specs = _private.members_of(flat), _private.member_specs(flat)
    for member, spec, param in zip(members, specs, originals, strict=True):
        marks = getattr(param, _marks.ATTRIBUTE, ())
        own = base
        if spec is not None or marks or module_marks:
            own = _member_layout(base, spec, module_marks.get(member.module, ()), marks)
        reading.add(member, own, param, param.grad)


def read_without_unit(reading: Reading, key: int, param: Tensor, marks: Marks) -> None:
    """A parameter of FSDP1 names no group, so only marks can tell how it is sharded."""
    if reading.for_norm and COMPLETE not in marks:
        raise ValueError(
            "These parameters are FSDP1 shards, which do not say how they are sharded, so their "
            "norm would be this rank's alone. Pass the FullyShardedDataParallel module itself. "
            "To clip a subset, first mark it with the group that it is sharded over, as in "
            "mark_sharded(subset, model.process_group)."
        )
    if not _private.is_flat(param):
        reading.add(key, _marks.apply(REPLICA, marks), param, param.grad)
    elif _private.is_unreduced(param):
        raise RuntimeError(_UNREDUCED)
    else:
        modules = (member.module for member in _private.members_of(param))
        _read_flat(reading, param, REPLICA, marks, {m: marks_of(m) for m in modules if marks_of(m)})


def check_outside_units(modules: Iterable[nn.Module], seen: set[nn.Module]) -> None:
    """Refuse a module whose weights are views into the flat parameter of a unit not given.

    With use_orig_params=False such a module has no parameters, so it would count as nothing.
    """
    for module in modules:
        if module in seen or isinstance(module, (FullyShardedDataParallel, FSDPModule)):
            continue
        seen.add(module)
        attributes = vars(module).values()
        if Tensor in map(type, attributes) and any(
            _private.is_view_of_flat(value) for value in attributes if type(value) is Tensor
        ):
            raise ValueError(
                f"The weights of this {type(module).__name__} lie in the flat parameter of an "
                "FSDP1 unit that was not given. Pass the FullyShardedDataParallel module itself. "
                "To clip a subset, wrap it as a unit of its own, or set use_orig_params=True "
                "and call mark_sharded(subset, model.process_group)."
            )
        if children := vars(module)[_private.CHILDREN]:
            check_outside_units([child for child in children.values() if child is not None], seen)


def unmarked_layouts(unit: Any) -> Iterator[tuple[Tensor, Layout]]:
    flat = _private.flat_of(unit)
    if flat is None:
        return
    base, originals = _unit_layout(unit), _private.originals_of(flat)
    if originals is None:
        yield flat, base
    else:
        for spec, param in zip(_private.member_specs(flat), originals, strict=True):
            yield param, _member_layout(base, spec)


def _read_flat(
    reading: Reading,
    flat: Tensor,
    base: Layout,
    marks: Marks,
    module_marks: Mapping[nn.Module, Marks],
) -> None:
    """Padding is left out: it need not be zero."""
    grad, specs = flat.grad, _private.member_specs(flat)
    if not (reading.by_parameter or marks or module_marks or any(specs)):
        if grad is not None and (padding := _private.padding_of(flat)):
            grad = grad[:-padding]
        reading.add(id(flat), base, flat, grad)
        return
    members, spans = _private.members_of(flat), _private.member_spans(flat)
    for member, spec, span in zip(members, specs, spans, strict=True):
        own = _member_layout(base, spec, module_marks.get(member.module, ()), marks)
        start, length = span.offset_in_shard or 0, span.numel_in_shard or 0
        reading.add(member, own, flat, None if grad is None else grad.narrow(0, start, length))


@_memo.by_identity
def _unit_layout(unit: Any) -> Layout:
    groups = _private.groups_of(unit)
    split, copied = ((axis_of(g),) if g is not None and g.size() > 1 else () for g in groups)
    return layout(split=split, copied=copied)


def _member_layout(base: Layout, spec: Any, *marks: Marks) -> Layout:
    """Over tensor parallelism, FSDP1 flattens the local shard and keeps its spec."""
    if spec is not None:
        base = _around(base, layout_of(spec))
    return _marks.apply(base, _marks.union(*marks), True)


@_memo.by_value
def _around(unit: Layout, inner: Layout) -> Layout:
    return layout(inner, split=(*unit.split, *inner.split), copied=(*unit.copied, *inner.copied))
