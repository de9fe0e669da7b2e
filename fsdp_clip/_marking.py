"""`mark_sharded` and `mark_tied`: what a tensor's type cannot tell."""

from __future__ import annotations

from torch import Tensor

from . import _marks, _memo, _private
from ._layout import REPLICA, Axis, Group, Layout, axis_from_argument
from ._marks import COMPLETE, SHARDED, TIED, Marks
from ._readers import read_unmarked
from ._selection import Parameters, Selection


def mark_sharded(parameters: Parameters, group: Group) -> None:
    """Declare that the ranks of `group` hold different values, as for experts split by hand.

    Mark a module where you can: marks on bare parameters are lost when torch replaces them.
    This neither communicates nor changes a gradient.
    """
    _mark(parameters, SHARDED, group)


def mark_tied(parameters: Parameters, group: Group) -> None:
    """Declare that the pipeline stages in `group` hold the same values, as for tied embeddings.

    They then count once under `pp_mesh`. Summing their gradients stays with the caller.
    This neither communicates nor changes a gradient.
    """
    _mark(parameters, TIED, group)


def _mark(parameters: Parameters, kind: str, group: Group) -> None:
    _memo.refresh()
    axis = axis_from_argument(group, "group")
    selection = Selection(parameters)
    if any(tensor.is_meta for tensor in selection.tensors):
        raise ValueError(
            "A mark on a meta parameter would be lost when it is materialised. Mark its module, "
            "or mark the parameter after to_empty."
        )
    tree = selection.tree()
    mark = _marks.register(kind, axis)
    updates: list[tuple[object, Marks]] = []
    for module in tree.modules:
        updates.append((module, _extended(module, REPLICA, mark, axis)))
    for param, base, in_unit in read_unmarked(tree):
        marks = _extended(param, base, mark, axis)
        if in_unit:  # write down what the unit knows, so that the parameter can go without it
            marks = _marks.union(marks, (_marks.register(SHARDED, own) for own in base.split))
        if in_unit or (kind == SHARDED and _is_fsdp1(param)):
            marks = _marks.union(marks, [COMPLETE])
        updates.append((param, marks))
    for owner, marks in updates:
        vars(owner)[_marks.ATTRIBUTE] = marks


def _is_fsdp1(param: Tensor) -> bool:
    return hasattr(param, _private.FLATTENED)


def _extended(owner: object, base: Layout, mark: str, axis: Axis) -> Marks:
    """The marks of `owner` with `mark` added, less those of dead groups that it replaces."""
    kept = tuple(old for old in _marks.marks_of(owner) if not _is_replaced(old, axis))
    if mark not in kept:
        _marks.check_independent(axis, base)
        for old in kept:
            if old != COMPLETE:
                _marks.check_independent(axis, Layout(split=(_marks.resolve(old),)))
    return _marks.union(kept, [mark])


def _is_replaced(old: str, axis: Axis) -> bool:
    if old == COMPLETE:
        return False
    previous = _marks.resolve(old)
    independent = len(previous.ranks & axis.ranks) == 1 and _marks.is_here(previous)
    return previous.ref is None and not independent
