"""Parameters that no unit has claimed: DTensors, and plain tensors, which are replicas."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat

import torch
from torch import Tensor

from .. import _marks, _memo, _private
from .._layout import REPLICA, Layout
from .._marks import ATTRIBUTE, Marks
from .._private import FLATTENED, AsyncCollectiveTensor, DTensor, local_of, spec_of
from . import fsdp1
from .dtensor import layout_of
from .reading import Reading


def own_layout(tensor: Tensor) -> Layout:
    spec = spec_of(tensor)
    return REPLICA if spec is None else layout_of(spec)


def local_part(tensor: Tensor) -> Tensor:
    local = local_of(tensor) if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def read_parameters(reading: Reading) -> None:
    params = list(reading.unclaimed.values())
    reading.parameters += params
    all_marks: list[Marks] = list(map(getattr, params, repeat(ATTRIBUTE), repeat(())))
    if inherited := reading.tree.parameter_marks():
        from_modules = map(inherited.get, reading.unclaimed, repeat(()))
        all_marks = list(map(_marks.union, from_modules, all_marks))

    pieces, layouts, known = reading.pieces, reading.layouts, _memo.known(layout_of)
    columns = reading.unclaimed, params, all_marks, *_private.usual_gradients(params)
    for key, param, marks, spec_id, grad in zip(*columns, strict=True):
        # A short cut, with the same result as _read_parameter.
        if not marks and (found := known.get(spec_id)):
            layouts[found[0]] = None
            pieces.append((key, found[0], grad))
        elif hasattr(param, FLATTENED):
            fsdp1.read_without_unit(reading, key, param, marks)
        else:
            _read_parameter(reading, key, param, marks)


def read_module_marks(reading: Reading) -> None:
    """A rank whose marked module holds no expert must still join those whose modules do."""
    for marks in dict.fromkeys(reading.tree.module_marks.values()):
        reading.layouts[_marks.apply(REPLICA, marks)] = None


def _read_parameter(reading: Reading, key: int, param: Tensor, marks: Marks) -> None:
    layout, grad = _marked_layout(param, marks), param.grad
    if grad is None:
        # A peer may hold a term of a Partial parameter's gradient, and then waits for ours.
        awaited = layout.partial and param.requires_grad
        reading.add(key, layout, param, torch.zeros_like(local_part(param)) if awaited else None)
        return
    if isinstance(grad, DTensor):  # autograd may place it unlike its parameter
        reading.layouts[layout] = None
        layout = _marked_layout(grad, marks)
    reading.add(key, layout, param, local_part(grad))


def _marked_layout(tensor: Tensor, marks: Marks) -> Layout:
    return _marks.apply(own_layout(tensor), marks) if marks else own_layout(tensor)


def read_values(reading: Reading, tensors: Iterable[Tensor]) -> None:
    """Read `tensors` themselves, not their gradients. One given twice counts twice."""
    for tensor in tensors:
        layout = own_layout(tensor)
        reading.add(id(tensor), layout, tensor, local_part(tensor))
