"""The operators that stand for our functions in a compiled graph.

Each runs a plan that was made while the graph was traced, through the same engine and kernels as
an eager call. `tracing.py` puts them into the graph.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base import devices
from .._base.arguments import non_negative, norm_limit, norm_order, scalar
from .._base.entry import entry_point
from .._engine import scale, two_calls
from .._engine.factors import Factors
from .._engine.gradients import Gradients
from .._engine.measure import total_norm
from .._engine.plan import Plan
from .._model.model import Model
from .._model.owners import NO_OWNERS, WeakOwners
from .._model.selection import Selection
from .._ranks.axis import this_rank


class Recipe(NamedTuple):
    plan: Plan
    arguments: list[int | None]  # for each piece, its gradient's place among an operator's tensors
    foreach: bool | None
    device: torch.device
    is_double: bool
    is_pipelined: bool
    roots: list[weakref.ref[nn.Module]]  # those that have wrappers
    owners: WeakOwners | None  # of the bare parameters
    has_modules: bool  # `multiply_by` is a mapping
    measures: bool
    as_values: bool


# The operator that communicates claims to write to this. The compiler then keeps such calls in
# their order, and keeps one whose result is unused, for which the other ranks would wait.
TURN = torch.zeros((), device=devices.CPU)

_recipes: dict[str, Recipe] = {}  # one for each call that has been traced
_library: list[torch.library.Library] = []


def register(recipe: Recipe) -> str:
    """The name by which a graph refers to `recipe`."""
    if not _library:
        _library.append(_define())
    # The compiler caches graphs across processes, so the name tells all that shapes the result.
    # Its own key lacks the sizes of a DTensor's shard, which differ by rank if they are uneven.
    handle = f"{len(_recipes)} {this_rank()} {recipe.device} {recipe.is_double}"
    _recipes[handle] = recipe
    return handle


def _gradients(tensors: list[Tensor], factors: list[Tensor], handle: str) -> Gradients:
    recipe = _recipes[handle]
    roots = [root for ref in recipe.roots if (root := ref()) is not None]
    owners = (recipe.owners and recipe.owners.get()) or NO_OWNERS
    # These raise if a wrapper has not reduced its gradients.
    model = Model(Selection(roots), finds_owners=False)
    for wrapper in owners.wrappers:
        wrapper.check_reduced()
        model.wrappers.append(wrapper)
    grads = [None if place is None else tensors[place] for place in recipe.arguments]
    gradients = Gradients(model, recipe.plan, grads, idle=[], foreach=recipe.foreach)
    gradients.device, gradients.is_double = recipe.device, recipe.is_double
    if factors:
        gradients.factors = Factors(of_modules=factors) if recipe.has_modules else Factors(factors)
    return gradients


@entry_point
def _total_norm(
    tensors: list[Tensor],
    factors: list[Tensor],
    handle: str,
    max_norm: Tensor,
    order: float,
    error_if_nonfinite: bool,
    turn: Tensor,
) -> tuple[Tensor, Tensor]:
    norm_limit(max_norm)  # so that a bad one raises before the all-reduce
    gradients, recipe = _gradients(tensors, factors, handle), _recipes[handle]
    gradients.model.confirm_reduced(recipe.is_pipelined)
    norm, result = total_norm(gradients, norm_order(order), error_if_nonfinite)
    wide, narrow = _results(tensors, factors, handle)
    narrow.copy_(result)
    if recipe.as_values:
        narrow = two_calls.remembered(narrow, gradients, order)
    return wide.fill_(norm), narrow


def _results(
    tensors: list[Tensor], factors: list[Tensor], handle: str, *_: object
) -> tuple[Tensor, Tensor]:
    recipe = _recipes[handle]
    dtypes = devices.widest(recipe.device), torch.float64 if recipe.is_double else torch.float32
    wide, narrow = (torch.empty((), dtype=dtype, device=recipe.device) for dtype in dtypes)
    return wide, narrow


@entry_point
def _scale_(
    tensors: list[Tensor], factors: list[Tensor], handle: str, max_norm: Tensor, norm: Tensor
) -> None:
    limit, norm = norm_limit(max_norm), scalar(norm, "total_norm")
    gradients = _gradients(tensors, factors, handle)
    if not _recipes[handle].measures:
        gradients.model.confirm_reduced(pipelined=False)
        two_calls.check_norm(gradients, norm)
    scale.clip_(gradients, limit, norm)


@entry_point
def _clamp_(tensors: list[Tensor], handle: str, bound: Tensor) -> None:
    limit, gradients = non_negative(bound, "clip_value"), _gradients(tensors, [], handle)
    gradients.model.confirm_reduced(pipelined=False)
    scale.clamp_(gradients, limit)


def _define() -> torch.library.Library:
    library = torch.library.Library("fsdp_clip", "FRAGMENT")
    for schema, real, fake in (
        (
            "total_norm(Tensor[] tensors, Tensor[] factors, str handle, Tensor max_norm, "
            "float order, bool error, Tensor(a!) turn) -> (Tensor, Tensor)",
            _total_norm,
            _results,
        ),
        (
            "scale_(Tensor(a!)[] tensors, Tensor[] factors, str handle, Tensor max_norm, "
            "Tensor norm) -> ()",
            _scale_,
            None,
        ),
        ("clamp_(Tensor(a!)[] tensors, str handle, Tensor bound) -> ()", _clamp_, None),
    ):
        name = schema.partition("(")[0]
        library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fsdp_clip::{name}", fake or (lambda *_: None), lib=library)
    return library
