"""Cut a model into pieces, each with its layout. This runs only when a plan is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._ranks.layout import REPLICA, Layout
from .._torch import fsdp1
from .._torch.modules import parameters_of
from . import marks
from .model import Model
from .pieces import Home, Piece
from .placements import Layouts
from .plain_shards import check_plain_shards
from .search import units_holding
from .selection import Selection


def describe(
    model: Model, moved: Mapping[int, Any] | None = None, any_subset: bool = False
) -> list[Piece]:
    """The pieces in the model's order, and those of outsiders last.

    Args:
        moved: By position, the specs of gradients that are placed unlike their parameters.
        any_subset: Accept shards whose group is not sure, as some of FSDP1's parameters are
            without their unit and without a mark.
    """
    pieces, layouts = unmarked_pieces(model, any_subset), Layouts()
    marked: dict[tuple[Layout, marks.Marks, bool], Layout] = {}

    def with_marks(base: Layout, piece: Piece) -> Layout:
        if not piece.marks:
            return base
        key = base, piece.marks, piece.fsdp1_unit is not None
        if key not in marked:
            marked[key] = marks.apply(*key)
        return marked[key]

    for piece in pieces:
        base = piece.layout
        piece.layout = piece.gradient_layout = with_marks(base, piece)
        if moved and piece.position in moved:
            spec = moved[piece.position]
            # Without a spec, it is the whole gradient, as `full_tensor()` gives it.
            placed = layouts.of(spec) if spec else base.gathered()
            piece.gradient_layout = with_marks(placed, piece)
    if not any_subset:
        check_plain_shards(model, pieces)
    return pieces


def module_layouts(model: Model) -> list[Layout]:
    """The layouts that wrappers and marked modules name, even if they hold no parameter.

    A rank whose marked module holds no expert must still join those whose modules do.
    """
    distinct = dict.fromkeys(home.marks for home in model.homes.values())
    wrapped = [layout for wrapper in model.wrappers for layout in wrapper.layouts()]
    return [*wrapped, *(marks.apply(REPLICA, own) for own in distinct if own)]


def unmarked_pieces(model: Model, any_subset: bool) -> list[Piece]:
    """Pieces whose marks are not yet part of their layouts.

    Wrappers are read first, and claim their parameters. The rest go by their own types.
    """
    homes, layouts = model.homes, Layouts()
    unclaimed = {id(param): position for position, param in enumerate(model.parameters)}
    pieces = []
    for wrapper in model.wrappers:
        pieces += wrapper.claim(unclaimed, homes, layouts)
    addresses = _addresses(model, homes)
    if not model.as_values:
        pieces += _claim_for_absent_units(model, unclaimed, addresses, any_subset)

    for position, param in enumerate(model.parameters):
        if id(param) in unclaimed:
            name, owner, inherited = addresses.get(id(param), ("", 0, ()))
            own = () if model.as_values else marks.marks_of(param)
            own = marks.union(inherited, own) if inherited else own
            pieces.append(Piece(position, name, owner, layouts.of(model.specs[position]), own))

    # bitsandbytes also leaves a weight's `quant_state` on its module, as sharding loses it.
    packing = {id(module) for module in homes if module.__dict__.get("quant_state") is not None}
    for piece in pieces:
        piece.is_packed = piece.owner in packing and piece.name.rpartition(".")[2] == "weight"

    order = {id(module): index for index, module in enumerate(homes)}
    pieces.sort(key=lambda p: (p.position >= model.own_count, order.get(p.owner, len(order))))
    return pieces


# By a parameter's id: its first name, the id of its first module, and all its modules' marks.
_Addresses = dict[int, tuple[str, int, marks.Marks]]


def _addresses(model: Model, homes: dict[nn.Module, Home]) -> _Addresses:
    found: _Addresses = {}

    def enter(shown: Tensor | None, name: str, owner: int, inherited: marks.Marks) -> None:
        key = id(model.replaced.get(id(shown), shown))
        name, owner, earlier = found.get(key, (name, owner, ()))
        found[key] = name, owner, marks.union(earlier, inherited) if inherited else earlier

    for module, home in homes.items():
        for name, shown in parameters_of(module).items():
            enter(shown, home.prefix + name, id(module), home.marks)
    for index, tensor in enumerate(model.selection.tensors):
        enter(tensor, f"parameters[{index}]", 0, ())
    for index, tensor in enumerate(model.parameters[model.own_count :]):
        enter(tensor, f"parameters[{index}] outside the clipper", 0, ())
    return found


def _claim_for_absent_units(
    model: Model, unclaimed: dict[int, int], addresses: _Addresses, any_subset: bool
) -> list[Piece]:
    """Read the parameters of FSDP1 that came without their unit, by finding that unit.

    All ranks must pass the same ones, or some would wait for the others. That is certain for
    the whole list of a root, and for an optimizer's. For a subset, a mark is the caller's word.
    """
    params = model.parameters
    wanted = {key: at for key, at in unclaimed.items() if hasattr(params[at], fsdp1.FLATTENED)}
    if not wanted:
        return []
    given = set(map(id, model.selection.tensors))
    doubtful = {
        key
        for key, position in wanted.items()
        if position < model.own_count and marks.COMPLETE not in marks.marks_of(params[position])
    }
    pieces = []
    for unit in units_holding(set(wanted), model.selection.source):
        held = list(unit.parameters())
        trainable = [param for param in held if param.requires_grad]
        needed = trainable if trainable and model.selection.may_omit_frozen else held
        if fsdp1.may_be_root(unit) and given >= set(map(id, needed)):
            doubtful -= given
        whole = Model(Selection(unit), checked=False)
        for piece in unmarked_pieces(whole, any_subset=True):
            key = id(whole.parameters[piece.position])
            if key in wanted:
                unclaimed.pop(key, None)
                piece.position, piece.came_without_unit = wanted[key], True
                if piece.span is None and key in addresses:  # an original, which the caller named
                    piece.name, _, _ = addresses[key]
                pieces.append(piece)
    if doubtful and not any_subset:
        raise ValueError(
            "These parameters are FSDP1 shards, but not all of their model's, so the ranks may "
            "not be passing the same ones. Pass the FullyShardedDataParallel module itself. To "
            "clip a subset, first mark it with the group that it is sharded over, as in "
            "mark_sharded(subset, model.process_group)."
        )
    return pieces
