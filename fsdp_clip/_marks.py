"""`mark_sharded` and `mark_tied`, which declare what a tensor's type does not show."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from torch import Tensor, nn

from ._core import marks, search
from ._core.arguments import Parameters, Selection
from ._core.describe import unmarked_pieces
from ._core.internals import needed_by, parameters_of, spec_of
from ._core.layout import Axis, Group, Layout, LayoutReader, axis_from_argument
from ._core.marks import COMPLETE, EXCLUDED, SHARDED, TIED, Marks
from ._core.model import Model
from ._core.wrappers import fsdp1

# A module or a parameter, or a module and the name of a parameter in it; and the mark to add.
_Update = tuple[object, str | None, str]


def mark_sharded(parameters: Parameters, group: Group, *, exclude: Parameters = ()) -> None:
    """Declare that the ranks of `group` hold different values, as for experts split by hand.

    Without a mark, a plain tensor counts as a replica. This neither communicates nor changes a
    gradient.

    Args:
        parameters: Modules or parameters. A module's mark extends to what is added to it later.
        group: The 1-D mesh or the process group over which they are split.
        exclude: Modules or parameters among those that are replicas, such as a shared adapter.
    """
    _mark(parameters, SHARDED, group, exclude)


def mark_tied(parameters: Parameters, group: Group) -> None:
    """Declare that some pipeline stages hold the same values, as for tied embeddings.

    They then count once under `pp_mesh`. Summing their gradients stays with the caller. This
    neither communicates nor changes a gradient.

    Args:
        parameters: Modules or parameters.
        group: The 1-D mesh or the process group with one rank of each stage that holds them.
    """
    _mark(parameters, TIED, group, exclude=())


@needed_by("a mark")
def _mark(parameters: Parameters, kind: str, group: Group, exclude: Parameters) -> None:
    axis = axis_from_argument(group, "group")
    given, left_out = (Selection(each, as_modules=False) for each in (parameters, exclude))
    model = Model(Selection(given.roots), checked=False, finds_owners=False)
    marking = _Marking(model, kind, axis, left_out)
    marking.check_excluded_are_inside(given.tensors)
    updates = [update for root in given.roots for update in marking.of_module(root)]
    updates += marking.of_parameters(given.tensors)
    marking.check_layouts(given.tensors)
    marks.write(
        [(owner, name, _extended(owner, name, mark, axis)) for owner, name, mark in updates]
    )
    holders = [owner for owner, name, _ in updates if name is not None]
    search.remember([*given.roots, *(each for each in holders if isinstance(each, nn.Module))])


class _Marking:
    """Works out the updates for one call. `model` has the modules that the call was given."""

    def __init__(self, model: Model, kind: str, axis: Axis, left_out: Selection) -> None:
        self._model, self._axis = model, axis
        self._mark, self._exclusion = marks.make(kind, axis), marks.make(EXCLUDED, axis)
        self._excluded_modules = {inner for root in left_out.roots for inner in root.modules()}
        params = [*left_out.tensors, *(p for root in left_out.roots for p in root.parameters())]
        self._excluded = {id(self._shard_of(param)) for param in params}

    def _shard_of(self, shown: Tensor) -> Tensor:
        return self._model.replaced.get(id(shown), shown)

    def _has_exclusion(self, own: Marks) -> bool:
        return self._mark.startswith(SHARDED) and str(self._exclusion) in map(str, own)

    def check_excluded_are_inside(self, bare: list[Tensor]) -> None:
        inside = set(map(id, [*self._model.parameters, *bare]))
        if not self._excluded <= inside:
            raise ValueError(
                "`exclude` has parameters that are not among those to be marked. Pass modules or "
                "parameters from inside the marked module, as it is now."
            )

    def check_layouts(self, bare: list[Tensor]) -> None:
        """Raise if the mark overlaps an existing sharding. The clip checks bare FSDP1 shards."""
        pieces, params = unmarked_pieces(self._model), self._model.parameters
        excluded = self._excluded | set(map(id, self._excluded_modules))
        layouts = {
            piece.layout
            for piece in pieces
            if excluded.isdisjoint([piece.owner, id(params[piece.position])])
            and not self._has_exclusion(piece.marks)
        }
        specs = [spec_of(param) for param in bare if id(param) not in excluded]
        for layout in {*layouts, *map(LayoutReader().of, specs)}:
            marks.check_independent(self._axis, layout)

    def of_module(self, root: nn.Module) -> Iterator[_Update]:
        """The updates that mark `root`. Earlier exclusions stay, unless `root` itself is one."""
        infos = self._model.infos
        keeps = not self._has_exclusion(infos[root].marks)
        for module in root.modules():
            if module in self._excluded_modules:
                yield module, None, self._exclusion
            elif keeps and self._has_exclusion(infos[module].marks):
                continue
            else:
                yield module, None, self._mark
            by_name = marks.marks_by_name(module)
            for name, shown in parameters_of(module).items():
                if shown is None or fsdp1.is_flat(shown):  # its members go by their own modules
                    continue
                param = self._shard_of(shown)
                mark = self._mark_for(param)
                if mark is self._mark and keeps and self._has_exclusion(by_name.get(name, ())):
                    continue
                yield param, None, mark
                if mark is self._exclusion or name in by_name:
                    yield module, name, mark

    def of_parameters(self, params: list[Tensor]) -> Iterator[_Update]:
        """The updates that mark `params`, and their names in the modules that hold them."""
        if any(param.is_meta for param in params):
            raise ValueError(
                "A mark on a meta parameter would be lost when it is materialised. Mark its "
                "module, or mark the parameter after to_empty."
            )
        places = search.registrations_of(
            [param for param in params if isinstance(param, nn.Parameter)]
        )
        held = {id(place.param) for place in places}
        loose = [param for param in params if id(param) not in held]
        if search.are_frozen(loose):
            raise ValueError(
                "gc.freeze() hides the module of this parameter, so its mark would not last. Mark "
                "the module, with `exclude` for its replicas, or mark before gc.freeze()."
            )
        if loose:
            _awaiting_a_module().update(map(id, loose))
        for param in params:
            yield param, None, self._mark_for(param)
        for param, module, name in places:
            yield module, name, self._mark_for(param)

    def _mark_for(self, param: Tensor) -> str:
        return self._exclusion if id(param) in self._excluded else self._mark


@functools.cache
def _awaiting_a_module() -> set[int]:
    """The ids of marked parameters that no module holds yet. A hook passes their marks on."""
    waiting: set[int] = set()

    def on_registration(module: nn.Module, name: str, param: Tensor) -> None:
        if id(param) in waiting and marks.marks_of(param):
            waiting.remove(id(param))
            marks.write([(module, name, marks.marks_of(param))])
            search.remember([module])

    nn.modules.module.register_module_parameter_registration_hook(on_registration)
    return waiting


def _extended(owner: object, name: str | None, mark: str, axis: Axis) -> Marks:
    """The marks of `owner` with `mark` added, without the marks of dead groups that it replaces."""
    own = marks.marks_of(owner) if name is None else marks.marks_by_name(owner).get(name, ())
    kept = tuple(old for old in own if not _is_replaced(old, axis))
    if not mark.startswith(EXCLUDED) and str(mark) not in map(str, kept):
        for old in marks.in_force(kept):
            marks.check_independent(axis, Layout(split=(marks.resolve(old),)))
    return marks.union(kept, [mark])


def _is_replaced(old: str, axis: Axis) -> bool:
    if old == COMPLETE or old.startswith(EXCLUDED):
        return False
    previous = marks.resolve(old)
    independent = len(previous.ranks & axis.ranks) == 1 and marks.is_here(previous)
    return previous.ref is None and not independent
