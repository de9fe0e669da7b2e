"""Cut a model into pieces, each with its layout. This runs only when a plan is made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from . import marks
from .arguments import Selection
from .internals import FLATTENED, parameters_of
from .layout import REPLICA, Layout, LayoutReader, axis_of, world_axis
from .model import Model
from .pieces import Piece
from .search import modules_in


def describe(
    model: Model, moved: Mapping[int, Any] | None = None, checked: bool = True
) -> list[Piece]:
    """The model's pieces, in its own order, with those of unclipped parameters last.

    Args:
        moved: By position, the specs of gradients that are placed unlike their parameters.
        checked: Raise for shards whose group is not known.
    """
    pieces, layouts = unmarked_pieces(model), LayoutReader()
    marked: dict[tuple[Layout, marks.Marks, bool], Layout] = {}

    def with_marks(base: Layout, piece: Piece) -> Layout:
        if not piece.marks:
            return base
        key = base, piece.marks, piece.is_flattened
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
    if checked and not model.as_values:
        _check_units_were_found(model, pieces)
        _check_plain_shards(model, pieces)
    return pieces


def module_layouts(model: Model) -> list[Layout]:
    """The layouts that wrappers and marked modules name, even if they hold no parameter.

    A rank whose marked module holds no expert must still join those whose modules do.
    """
    distinct = dict.fromkeys(marks.in_force(info.marks) for info in model.infos.values())
    wrapped = [layout for wrapper in model.wrappers for layout in wrapper.layouts()]
    return [*wrapped, *(marks.apply(REPLICA, own) for own in distinct if own)]


def layouts_around(model: Model, measures: bool) -> list[Layout]:
    """For a list, all the layouts of the models around it that have marks or FSDP1.

    Only some ranks hold an idle expert, or a part of an FSDP1 parameter. So a filter by `.grad`
    leaves the ranks with different lists, and yet they must make the same all-reduces.
    """
    if model.selection.roots and not model.tensors:
        return []
    by_owner = []
    for owner in dict.fromkeys([*model.owners.marked, *model.owners.flattened]):
        whole = Model(Selection(owner), checked=False, finds_owners=False)
        pieces = describe(whole, checked=False)
        by_owner.append(dict.fromkeys([*module_layouts(whole), *(p.layout for p in pieces)]))
    if measures and not model.parameters and len(set(map(frozenset, by_owner))) > 1:
        raise ValueError(
            "This rank's list of parameters is empty, and other ranks may be passing theirs for "
            "any of several models. Pass the module, or do not filter the list by `.grad`."
        )
    return [layout for layouts in by_owner for layout in layouts]


def unmarked_pieces(model: Model) -> list[Piece]:
    """Pieces whose marks are not yet part of their layouts.

    Wrappers are read first, and claim their parameters. The rest go by their own types.
    """
    infos, layouts = model.all_infos, LayoutReader()
    unclaimed = {id(param): position for position, param in enumerate(model.parameters)}
    pieces = []
    for wrapper in model.wrappers:
        pieces += wrapper.claim(unclaimed, infos, layouts)
    addresses = _addresses(model)
    for piece in pieces:
        if piece.span is None and (key := id(model.parameters[piece.position])) in addresses:
            piece.name = addresses[key][0] or piece.name

    for position, param in enumerate(model.parameters):
        if id(param) in unclaimed:
            name, owner, inherited = addresses.get(id(param), ("", 0, ()))
            own = () if model.as_values else marks.marks_of(param)
            own = marks.union(inherited, own) if inherited else own
            pieces.append(Piece(position, name, owner, layouts.of(model.specs[position]), own))

    # bitsandbytes also leaves a weight's `quant_state` on its module, as sharding loses it.
    packing = {id(module) for module in infos if module.__dict__.get("quant_state") is not None}
    for piece in pieces:
        piece.is_packed = piece.owner in packing and piece.name.rpartition(".")[2] == "weight"

    order = {id(module): index for index, module in enumerate(model.infos)}
    pieces.sort(key=lambda p: (p.position >= model.own_count, order.get(p.owner, len(order))))
    return pieces


# By a parameter's id: its first name, the id of its first module, and all its modules' marks.
_Addresses = dict[int, tuple[str, int, marks.Marks]]


def _addresses(model: Model) -> _Addresses:
    """Find each parameter's name, which follows how it was given: in a module, or in a list."""
    found: _Addresses = {}

    def enter(shown: Tensor | None, name: str, owner: int, inherited: marks.Marks) -> None:
        key = id(model.replaced.get(id(shown), shown))
        first_name, owner, earlier = found.get(key, (name, owner, ()))
        all_marks = marks.union(earlier, inherited) if inherited else earlier
        found[key] = first_name or name, owner, all_marks

    for module, info in model.all_infos.items():
        by_name, is_given = marks.marks_by_name(module), module in model.infos
        for name, shown in parameters_of(module).items():
            inherited = marks.union(info.marks, by_name[name]) if name in by_name else info.marks
            enter(shown, info.prefix + name if is_given else "", id(module), inherited)
    for index, tensor in enumerate(model.tensors):
        enter(tensor, f"parameters[{index}]", 0, ())
    for index, tensor in enumerate(model.parameters[model.own_count :]):
        enter(tensor, f"parameters[{index}] outside the clipper", 0, ())
    return found


def _check_units_were_found(model: Model, pieces: list[Piece]) -> None:
    for piece in pieces:
        is_tagged = hasattr(model.parameters[piece.position], FLATTENED)
        if is_tagged and not (piece.is_flattened or marks.COMPLETE in piece.marks):
            raise ValueError(
                "These parameters are FSDP1 shards, but no FullyShardedDataParallel module of "
                "this process holds them. Pass the module, or its parameters as they are now."
            )


def _check_plain_shards(model: Model, pieces: list[Piece]) -> None:
    """Raise for tensor-parallel shards that transformers keeps as plain, unmarked parameters.

    Releases 5.1 to 5.15 do so for every layer, and earlier ones for some experts. They would count
    as replicas. Which of a layer's parameters are split depends on the release, so we do not guess.
    """
    modules = [*model.infos, *modules_in(model.owners.models)]
    layers = list(filter(_is_split_by_transformers, modules))
    if not layers:
        return
    group = _transformers_group(modules)
    parallel = world_axis() if group is None else axis_of(group)
    if parallel is None or parallel.size == 1:
        return

    by_id = defaultdict(list)  # of their modules, and of their parameters
    for piece in pieces:
        by_id[piece.owner].append(piece)
        by_id[id(model.parameters[piece.position])].append(piece)
    for layer in layers:
        keys = map(id, (layer, *parameters_of(layer).values()))
        layouts = [piece.layout for key in keys for piece in by_id[key]]
        axes = (axis for layout in layouts for axis in layout.axes)
        if layouts and not any(len(axis.ranks & parallel.ranks) > 1 for axis in axes):
            raise ValueError(
                f"transformers has split a {type(layer).__name__} over {parallel}, but keeps its "
                "shards as plain parameters, which would count as replicas. Upgrade "
                "transformers: 5.16 or later makes them DTensors. Or call fsdp_clip.mark_sharded "
                "on each parameter that is split, with the tensor-parallel group."
            )


# Words in the names of the styles that leave a module's own weights whole.
_UNSPLIT_STYLES = (
    "replicate",
    "router",
    "sequence_parallel",
    "all_reduce",
    "mla_kv_a_proj",
    "identity",
)


def _is_split_by_transformers(module: nn.Module) -> bool:
    """Whether transformers has given it a style of tensor parallelism that splits its weights."""
    style = vars(module).get("_hf_tp_plan")
    return isinstance(style, str) and not any(word in style for word in _UNSPLIT_STYLES)


def _transformers_group(modules: list[nn.Module]) -> Any:
    """The group of that tensor parallelism, or None if none of `modules` names its mesh."""
    names = "_hf_device_mesh", "_device_mesh"
    for mesh in (vars(module).get(name) for name in names for module in modules):
        if mesh is not None:
            return mesh.get_group("tp" if mesh.ndim > 1 else None)
    return None
