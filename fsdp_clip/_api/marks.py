"""`mark_sharded` and `mark_tied`: what a tensor's type cannot tell."""

from __future__ import annotations

from .._model import marks
from .._model.describe import unmarked_pieces
from .._model.marks import COMPLETE, SHARDED, TIED, Marks
from .._model.model import Model
from .._model.pieces import homes_in
from .._model.selection import Parameters, Selection
from .._ranks.axis import Axis, Group, axis_from_argument
from .._ranks.layout import REPLICA, Layout
from .._torch.absent import needed_by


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


@needed_by("a mark")
def _mark(parameters: Parameters, kind: str, group: Group) -> None:
    axis = axis_from_argument(group, "group")
    selection = Selection(parameters)
    if any(tensor.is_meta for tensor in selection.tensors):
        raise ValueError(
            "A mark on a meta parameter would be lost when it is materialised. Mark its module, "
            "or mark the parameter after to_empty."
        )
    model, mark = Model(selection, checked=False), marks.make(kind, axis)
    updates: list[tuple[object, Marks]] = [
        (module, _extended(module, REPLICA, mark, axis)) for module in homes_in(selection.roots)
    ]
    for piece in unmarked_pieces(model, any_subset=True):
        param, base = model.parameters[piece.position], piece.layout
        # For parameters without their unit, a mark for the unit's own group is what we advise.
        if piece.came_without_unit and marks.repeats(axis, base):
            base = REPLICA
        own = _extended(param, base, mark, axis)
        if piece.fsdp1_unit:  # write down what the unit knows, for a copy that has none
            known = [marks.make(SHARDED, each) for each in base.split]
            own = marks.union(own, known, [COMPLETE])
        updates.append((param, own))
    marks.write(updates)


def _extended(owner: object, base: Layout, mark: str, axis: Axis) -> Marks:
    """The marks of `owner` with `mark` added, less those of dead groups that it replaces."""
    kept = tuple(old for old in marks.marks_of(owner) if not _is_replaced(old, axis))
    if str(mark) not in map(str, kept):
        marks.check_independent(axis, base)
        for old in kept:
            if old != COMPLETE:
                marks.check_independent(axis, Layout(split=(marks.resolve(old),)))
    return marks.union(kept, [mark])


def _is_replaced(old: str, axis: Axis) -> bool:
    if old == COMPLETE:
        return False
    previous = marks.resolve(old)
    independent = len(previous.ranks & axis.ranks) == 1 and marks.is_here(previous)
    return previous.ref is None and not independent
