"""Refuse a call that would miss some gradients, and warn of one that has none to clip."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._base.warn import warn_once
from .._model import search
from .._model.model import Model
from .._model.wrappers import FullyShard
from .._torch import modes
from .._torch.classes import DTensor
from .._torch.dtensor import local_of, locals_of
from . import elsewhere
from .gradients import Gradients

_CURE = "Clip between backward and zero_grad."
NO_GRADIENT = f"No gradient to clip: every `.grad` is None. {_CURE}"
_STALE = (
    "Some of these parameters are stale: fully_shard, to_empty and assigning loads replace a "
    "model's parameters, and the new ones have the gradients. Pass the module, or take the list "
    "and build the optimizer anew."
)


def check_gradients(gradients: Gradients, pipelined: bool) -> None:
    """The last checks of a call. They may communicate, so it must make them exactly once."""
    check_missing(gradients, pipelined)
    gradients.model.confirm_reduced(pipelined)


def check_missing(gradients: Gradients, pipelined: bool) -> None:
    model = gradients.model
    if len(gradients.idle) < len(model.parameters):
        gradients.plan.has_seen_gradients = True
    if not gradients.plan.own_count:
        _warn_of_empty(model, pipelined)
    if gradients.idle:
        with modes.no_overrides():
            _refuse_wrong_tensors(gradients)
            if cause := out_of_sight(gradients):
                raise RuntimeError(cause)
            has_none = found_nothing(gradients, pipelined)
            if model.tensors and _are_stale(gradients, has_none):
                raise RuntimeError(_STALE)
        if has_none:
            warn_once(NO_GRADIENT)


def _warn_of_empty(model: Model, pipelined: bool) -> None:
    selection = model.selection
    may_be_empty = pipelined or model.owners.models  # a stage, or what a filter leaves a rank
    if selection.was_used_up or (selection.is_generator and not may_be_empty):
        warn_once("`parameters` is an empty generator, no gradient clipping will occur.")
    elif not may_be_empty:
        warn_once(f"No gradient to clip: `parameters` is empty. {_CURE}")


def out_of_sight(gradients: Gradients) -> str | None:
    """Why this rank's norm would leave out gradients that an optimizer uses, if it would."""
    model = gradients.model
    idle = [model.parameters[position] for position in gradients.idle]
    are_all = len(_idle_parameters(gradients)) == model.own_count
    # A hook that has once left the gradients in place is innocent.
    has_never_had_any = are_all and not gradients.plan.has_seen_gradients
    return elsewhere.kept_aside(idle, are_all) or elsewhere.used_up(idle, has_never_had_any)


def _refuse_wrong_tensors(gradients: Gradients) -> None:
    idle = _idle_parameters(gradients)
    # Only `replicate` and DDP make the shard inside a DTensor parameter require a gradient.
    requiring = [p for p, shard in zip(idle, locals_of(idle), strict=True) if shard.requires_grad]
    if any(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in requiring):
        raise ValueError(
            "replicate() has replaced these tensor-parallel parameters with shards that no module "
            "lists, and their gradients went there. Use DDP or fully_shard in its place."
        )
    are_weights = (param.requires_grad or isinstance(param, nn.Parameter) for param in idle)
    if idle and len(idle) == gradients.model.own_count and not any(are_weights):
        raise TypeError(
            "These tensors look like gradients themselves, and have no `.grad` to clip. Pass the "
            "module, or its parameters."
        )


def _idle_parameters(gradients: Gradients) -> list[Tensor]:
    """Not those of the outsiders."""
    model = gradients.model
    return [model.parameters[at] for at in gradients.idle if at < model.own_count]


def found_nothing(gradients: Gradients, pipelined: bool) -> bool:
    """No gradient at all, and not because of empty shards, idle experts or a frozen stage."""
    plan, idle = gradients.plan, _idle_parameters(gradients)
    if len(idle) < gradients.model.own_count:
        return False
    # With LoRA under FSDP1, a rank may well hold nothing but frozen shards.
    frozen_count = not (pipelined or any(param.requires_grad for param in idle))
    own = zip(plan.pieces[: plan.own_count], gradients.parameters, strict=False)
    return any(
        (param.requires_grad or frozen_count)
        and not piece.layout.marked
        and local_of(param).numel()
        for piece, param in own
    )


def _are_stale(gradients: Gradients, has_none: bool) -> bool:
    """Whether parameters that no module holds all have heirs, of their shapes, that are in use.

    A single one may well be of the user's own, and match another by chance.
    """
    model, plan = gradients.model, gradients.plan
    if plan.has_loose_parameters or not (has_none or model.owners.has_unowned):
        return False
    idle = [p for p in _idle_parameters(gradients) if isinstance(p, nn.Parameter)]
    orphans = [param for param in idle if param.requires_grad and not is_lazy(param)]
    modules = search.modules_in(model.owners.models)
    if has_none and len(orphans) > 1:  # nothing in the list may lead to its model any more
        held = {id(place.param) for place in search.places_of(orphans)}
        orphans = [param for param in orphans if id(param) not in held]
        modules = search.all_modules() if orphans and not search.are_frozen(orphans) else []
    current = {id(param): param for module in modules for param in search.held_by(module)}
    shapes = Counter(param.shape for param in orphans if id(param) not in current)
    given = set(map(id, model.parameters))
    others = (param for key, param in current.items() if key not in given and not is_lazy(param))
    heirs = [param for param in others if param.shape in shapes]
    have_heirs = shapes.total() > 1 and shapes <= Counter(param.shape for param in heirs)
    plan.has_loose_parameters = bool(shapes) and not have_heirs
    return have_heirs and bool(_with_gradients(heirs))


def check_filter(model: Model) -> None:
    """Refuse a list that a filter by `.grad` would give while FSDP shows gradless copies.

    It has all the gradients that its models show, and lacks those that they hide.
    """
    models, wrappers = model.owners.models, model.owners.other_wrappers
    may_hide = wrappers or model.replaced or not model.parameters
    if not (may_hide and model.selection.may_be_filtered):
        return
    if not model.parameters:
        models, wrappers = [], [*wrappers, FullyShard.of(search.sharded_units())]
    hidden = [param for each in wrappers for param in each.replaced_parameters().values()]
    hidden += model.replaced.values()
    if not _with_gradients(hidden):
        return
    given = set(map(id, model.parameters))
    shown = (param for each in models for param in each.parameters())
    if given.isdisjoint(map(id, hidden)) and _with_gradients(shown) <= given:
        raise RuntimeError(
            "This list has all the gradients that the model shows, but since its last forward "
            "FSDP hides others, which a filter by `.grad` leaves out. Pass the modules that you "
            "mean, or their optimizer."
        )


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.is_leaf and param.grad is not None}


def check_list_is_current(gradients: Gradients) -> None:
    """Refuse a kept list whose parameters the model has replaced, where that can be told.

    A rank that reduces with others may lack gradients for good reason, and they wait for it.
    """
    # A stage may keep a frozen placeholder for another stage's weight.
    pipelined = gradients.plan.route.scope.pipelined
    placeholders = [param for param in _idle_parameters(gradients) if local_of(param).is_meta]
    if any(param.requires_grad or not pipelined for param in placeholders) or (
        gradients.plan.route.is_local and found_nothing(gradients, pipelined=False)
    ):
        raise RuntimeError(
            "This GradClipper's list of parameters has no gradients, or is stale: fully_shard, "
            "to_empty and assigning loads replace a model's parameters. Build it from the module, "
            "which it can follow, and clip between backward and zero_grad."
        )
