"""The functions inside `torch.compile`, without a graph break.

The compiler traces `trace`, which puts custom operators into the graph. Only `_prepare` runs on the
real model, to make the plan. The compiler guards what the trace reads, and traces again when any of
that changes. Each operator runs its plan through the same core as an eager call.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._core import devices, marks, two_calls
from ._core.arguments import (
    Factors,
    MultiplyBy,
    Selection,
    as_scalar,
    non_negative,
    norm_limit,
    norm_order,
)
from ._core.gradients import Gradients, gradients_of
from ._core.internals import (
    DTensor,
    FullyShardedDataParallel,
    ProcessGroup,
    empty_with_spec,
    entry_point,
    local_of,
    never_compiled,
    resolve_or,
    run_when_traced,
)
from ._core.layout import Scope, this_rank
from ._core.memory import is_ordinary
from ._core.missing import check_filter
from ._core.model import Model
from ._core.norms import total_norm
from ._core.owners import NO_OWNERS, WeakOwners
from ._core.plan import Plan
from ._core.scale import clamp_, clip_

_F = TypeVar("_F", bound=Callable[..., Any])
_HAS_GROUPS = dist.is_available()
_CAN_GUARD_GROUPS = all(
    resolve_or(False, f"torch.distributed.distributed_c10d:_world.{name}") is not False
    for name in ("default_pg", "pg_map")
)
# Older compilers cannot hand a module to a function that they run while tracing. A call that is
# not traced is a graph break, and as right as any other.
CAN_TRACE = torch.__version__ >= "2.13" and (_CAN_GUARD_GROUPS or not _HAS_GROUPS)


def traced_if_possible(function: _F) -> _F:
    """Keep an older compiler out of `function`, as it raises on some FSDP1 modules."""
    return function if CAN_TRACE else never_compiled(function)


def _real_object(argument: Any) -> Any:
    """Unwrap a group or a mesh, which the compiler hands to `_prepare` inside a wrapper."""
    return argument.real_obj if type(argument).__name__ == "FakeScriptObject" else argument


def _groups_in_trace() -> tuple[Any, int]:
    """Reading these in a trace makes the compiler trace again when a group is made or destroyed."""
    if not _HAS_GROUPS:
        return None, 0
    return dist.distributed_c10d._world.default_pg, len(dist.distributed_c10d._world.pg_map)


def as_lists(given: Any) -> Any:
    """`given` with its iterators read into lists, so that an eager call can follow `trace`."""
    if isinstance(given, (Iterator, GeneratorType, list, tuple)):
        return [as_lists(item) for item in given]
    return given


def _items_of(given: Any) -> list[Any]:
    """The modules and tensors in it, as `Selection` would find them, and whatever that refuses."""
    if isinstance(given, (Tensor, nn.Module, str, bytes)):
        return [given]
    if isinstance(given, torch.optim.Optimizer):
        return _items_of(given.param_groups)
    if isinstance(given, Mapping):
        return _items_of(given["params"]) if "params" in given else [given]
    if isinstance(given, Iterable):
        return [item for each in given for item in _items_of(each)]
    return [given]


def _factors_of(multiply_by: Any) -> tuple[list[Any], list[Any]] | None:
    """The modules and the values of `multiply_by`. None if the eager call has to refuse it."""
    keys, values = [], [] if multiply_by is None else [multiply_by]
    if isinstance(multiply_by, Mapping):
        keys, values = list(multiply_by.keys()), list(multiply_by.values())
    for value in values:
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                return None
        elif type(value) not in (int, float) or not 0 < value < math.inf:
            return None
    return (keys, values) if all(isinstance(key, nn.Module) for key in keys) else None


def trace(
    given: Any,
    foreach: bool | None,
    groups: tuple[Any, Any] | None,
    as_values: bool = False,
    multiply_by: MultiplyBy = None,
) -> TracedCall | None:
    """Prepare a call for the graph. None means that it must run eagerly, as a graph break.

    `groups` is the `pp_mesh` and the `process_group`, or None if nothing is to be measured.
    """
    if as_values and isinstance(given, (torch.optim.Optimizer, Mapping)):
        return None
    items, factors = _items_of(given), _factors_of(multiply_by)
    roots = [item for item in items if not isinstance(item, Tensor)]
    if factors is None or not all(isinstance(root, nn.Module) for root in roots):
        return None
    multiplied, values = factors
    if any(isinstance(m, FullyShardedDataParallel) for root in roots for m in root.modules()):
        return None
    params = [param for root in roots for param in root.parameters()]
    params += [item for item in items if isinstance(item, Tensor)]
    if not as_values:
        params = list({id(param): param for param in params}.values())
    tensors: list[Tensor] = []
    described: list[Any] = []  # four entries for each parameter
    with torch.no_grad():
        for value in params if as_values else [param.grad for param in params]:
            place: tuple[Any, Any] = None, None
            if isinstance(value, DTensor):
                place, value = (value.device_mesh, value.placements), value.to_local()
            described += [None] * 4 if value is None else [value.dtype, value.device, *place]
            if value is not None:
                tensors.append(value)
    # Tensors that the graph itself computes must not be handed over: that would compute them.
    real = [] if as_values else params
    counts = len(roots), len(described), len(items) - len(roots), len(multiplied)
    # The compiler guards a group only by its type, unless the trace has read its identity.
    identities = tuple(id(group) for group in groups or () if isinstance(group, ProcessGroup))
    guards = marks.version, identities, *_groups_in_trace()
    if not torch.compiler.is_dynamo_compiling():  # the compiler has given up on this function
        return None
    handle = _prepare(
        (foreach, groups is not None, as_values, *counts),
        *guards,
        *(groups or (None, None)),
        *multiplied,
        *roots,
        *described,
        *real,
    )
    return TracedCall(handle, tensors, values) if handle else None


class TracedCall:
    """A prepared call. Each method puts one operator into the graph."""

    def __init__(self, handle: str, tensors: list[Tensor], factors: list[Any]) -> None:
        self.handle, self.tensors = handle, tensors
        self.factors = [_as_tensor(factor).reshape(()) for factor in factors]

    def total_norm(self, order: Any, error_if_nonfinite: bool, max_norm: Any = 1.0) -> Any:
        arguments = self.handle, _as_tensor(max_norm), float(order), bool(error_if_nonfinite)
        with torch.no_grad():
            return torch.ops.fsdp_clip.total_norm(self.tensors, self.factors, *arguments, _TURN)

    def clip_(self, max_norm: Any, norm: Any) -> None:
        if self.tensors:
            arguments = self.handle, _as_tensor(max_norm), _as_tensor(norm)
            torch.ops.fsdp_clip.scale_(self.tensors, self.factors, *arguments)

    def clamp_(self, bound: Any) -> None:
        if self.tensors:
            torch.ops.fsdp_clip.clamp_(self.tensors, self.handle, _as_tensor(bound))


def _as_tensor(value: Any) -> Tensor:
    """A number as a tensor, so that a value which changes from step to step needs no new graph."""
    if not isinstance(value, Tensor):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach()


@run_when_traced
def _prepare(options: tuple[Any, ...], *arguments: Any) -> str:
    """The handle of the call's recipe, or "" for a call that has to be made eagerly."""
    try:
        recipe = _recipe(*options, *map(_real_object, arguments[4:]))
    except (TypeError, ValueError, RuntimeError):  # the eager call raises it again, unwrapped
        return ""
    return "" if recipe is None else _register(recipe)


def _recipe(*arguments: Any) -> _Recipe | None:
    foreach, measures, as_values, root_count, length, bare_count, key_count, *rest = arguments
    pp_mesh, group, *rest = rest
    multiplied, rest = rest[:key_count], rest[key_count:]
    roots, described = rest[:root_count], rest[root_count : root_count + length]
    values = []
    for start in range(0, length, 4):
        dtype, device, mesh, placements = described[start : start + 4]
        values.append(empty_with_spec(dtype, device, mesh, placements) if dtype else None)
    params: list[Any] = values if as_values else rest[root_count + length :]
    if as_values and roots:
        return None

    scope = Scope.of(pp_mesh, group) if measures else None
    selection = Selection([*roots, *params] if bare_count else roots)
    pipelined = scope is None or scope.pipelined
    # The operators check for unreduced gradients. An empty list has none, but must find its model.
    is_empty = not (roots or params)
    model = Model(selection, checked=is_empty, pipelined=pipelined, as_values=as_values)
    if model.replaced:
        return None
    by_id = dict(zip(map(id, params), values, strict=True))
    given = [by_id.get(id(param)) for param in model.parameters]
    factors = Factors(modules=multiplied)
    gradients = gradients_of(model, scope, foreach, grads=given, factors=factors)
    places = {id(value): place for place, value in enumerate(v for v in values if v is not None)}
    has_made_up_terms = any(g is not None and id(g) not in places for g in gradients.tensors)
    if has_made_up_terms or any(piece.is_flattened for piece in gradients.plan.pieces):
        return None
    if not (measures or places) and any(layout.marked for layout in gradients.plan.layouts):
        return None  # it would get no operator, and the other ranks' may wait for it
    if not as_values:
        grads = (param.grad for param in params if param.grad is not None)
        if not all(is_ordinary(local_of(grad)) for grad in grads):
            return None
        check_filter(model)
        gradients.check_none_missing(pipelined)
    return _Recipe(
        gradients.plan,
        [places.get(id(grad)) for grad in gradients.tensors],
        foreach,
        gradients.device,
        gradients.is_double,
        pipelined,
        [weakref.ref(root) for root in roots if model.wrappers],
        model.owners.weak,
        has_modules=bool(multiplied),
        measures=measures,
        as_values=as_values,
    )


class _Recipe(NamedTuple):
    """What an operator needs at run time, beside its tensors. It is made once, while tracing."""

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
_TURN = torch.zeros((), device=devices.CPU)

_recipes: dict[str, _Recipe] = {}  # one for each call that has been traced
_library: list[torch.library.Library] = []


def _register(recipe: _Recipe) -> str:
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
    gradients = Gradients(model, recipe.plan, grads, gradless=[], foreach=recipe.foreach)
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
    """Empty tensors like the results of `_total_norm`: the exact norm, and the caller's."""
    recipe = _recipes[handle]
    dtypes = devices.widest(recipe.device), torch.float64 if recipe.is_double else torch.float32
    wide, narrow = (torch.empty((), dtype=dtype, device=recipe.device) for dtype in dtypes)
    return wide, narrow


@entry_point
def _scale_(
    tensors: list[Tensor], factors: list[Tensor], handle: str, max_norm: Tensor, norm: Tensor
) -> None:
    limit, norm = norm_limit(max_norm), as_scalar(norm, "total_norm")
    gradients = _gradients(tensors, factors, handle)
    if not _recipes[handle].measures:
        gradients.model.confirm_reduced(pipelined=False)
        two_calls.check_norm(gradients, norm)
    clip_(gradients, limit, norm)


@entry_point
def _clamp_(tensors: list[Tensor], handle: str, bound: Tensor) -> None:
    limit, gradients = non_negative(bound, "clip_value"), _gradients(tensors, [], handle)
    gradients.model.confirm_reduced(pipelined=False)
    clamp_(gradients, limit)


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
