"""The functions inside `torch.compile`, without a graph break.

The compiler traces everything here but `_prepare`, which it runs on the real model to make the
plan. It guards what the trace reads, and traces again when any of that changes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from .._engine.factors import Factors, MultiplyBy
from .._engine.gradients import gradients_of
from .._engine.missed import check_filter, check_missing
from .._kernels.memory import is_ordinary
from .._model import marks
from .._model.model import Model
from .._model.selection import Selection
from .._ranks.layout import Scope
from .._torch import compiler, dtensor
from .._torch.classes import DTensor, FullyShardedDataParallel, ProcessGroup
from .operators import TURN, Recipe, register


def is_tracing(*numbers: Any) -> bool:
    """Whether the call can go into a graph. Arguments of other types are left to the eager call."""
    if not (torch.compiler.is_dynamo_compiling() and compiler.CAN_TRACE):
        return False
    return all(isinstance(number, (int, float, Tensor)) for number in numbers)


def listed(given: Any) -> Any:
    """`given`, such that an eager call can still read it after `trace` has."""
    if isinstance(given, (Iterator, GeneratorType, list, tuple)):
        return [listed(item) for item in given]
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
    """None for a call that has to be made eagerly, which is then a graph break.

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
    guards = marks.version(), identities, *compiler.groups_in_trace()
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
    def __init__(self, handle: str, tensors: list[Tensor], factors: list[Any]) -> None:
        self.handle, self.tensors = handle, tensors
        self.factors = [_as_tensor(factor).reshape(()) for factor in factors]

    def total_norm(self, order: Any, error_if_nonfinite: bool, max_norm: Any = 1.0) -> Any:
        arguments = self.handle, _as_tensor(max_norm), float(order), bool(error_if_nonfinite)
        with torch.no_grad():
            return torch.ops.fsdp_clip.total_norm(self.tensors, self.factors, *arguments, TURN)

    def clip_(self, max_norm: Any, norm: Any) -> None:
        if self.tensors:
            arguments = self.handle, _as_tensor(max_norm), _as_tensor(norm)
            torch.ops.fsdp_clip.scale_(self.tensors, self.factors, *arguments)

    def clamp_(self, bound: Any) -> None:
        if self.tensors:
            torch.ops.fsdp_clip.clamp_(self.tensors, self.handle, _as_tensor(bound))


def _as_tensor(value: Any) -> Tensor:
    """A number that changes from step to step then needs no graph of its own."""
    if not isinstance(value, Tensor):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach()


@compiler.run_when_traced
def _prepare(options: tuple[Any, ...], *arguments: Any) -> str:
    """The handle of the call's recipe, or "" for a call that has to be made eagerly."""
    try:
        recipe = _recipe(*options, *map(compiler.real_object, arguments[4:]))
    except (TypeError, ValueError, RuntimeError):  # the eager call raises it again, unwrapped
        return ""
    return "" if recipe is None else register(recipe)


def _recipe(*arguments: Any) -> Recipe | None:
    foreach, measures, as_values, root_count, length, bare_count, key_count, *rest = arguments
    pp_mesh, group, *rest = rest
    multiplied, rest = rest[:key_count], rest[key_count:]
    roots, described = rest[:root_count], rest[root_count : root_count + length]
    values = []
    for start in range(0, length, 4):
        dtype, device, mesh, placements = described[start : start + 4]
        values.append(dtensor.stand_in(dtype, device, mesh, placements) if dtype else None)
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
        if not all(is_ordinary(dtensor.local_of(grad)) for grad in grads):
            return None
        check_filter(model)
        check_missing(gradients, pipelined)
    return Recipe(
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
