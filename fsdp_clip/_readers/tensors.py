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
    return layout_of(spec_of(tensor)) if isinstance(tensor, DTensor) else REPLICA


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
    grads = _private.gradients_of(params)
    for key, param, grad, marks in zip(reading.unclaimed, params, grads, all_marks, strict=True):
        if isinstance(param, DTensor):
            spec = spec_of(param)
            found = known.get(id(spec))
            layout = found[0] if found else layout_of(spec)
        elif hasattr(param, FLATTENED):
            fsdp1.read_without_unit(reading, key, param, marks)
            continue
        else:
            spec, layout = None, REPLICA
        if marks:
            layout = _marks.apply(layout, marks)
        layouts[layout] = None

        if grad is None or layout.elsewhere:
            _add_gradless(reading, key, layout, param)
            continue
        if isinstance(grad, DTensor):
            if spec_of(grad) is not spec:  # autograd may place it unlike its parameter
                layout = _marks.apply(own_layout(grad), marks)
                layouts[layout] = None
            grad = local_of(grad)
        pieces.append((key, layout, grad if type(grad) is Tensor else local_part(grad)))


def _add_gradless(reading: Reading, key: int, layout: Layout, param: Tensor) -> None:
    # A peer may hold a term of a Partial parameter's gradient, and then waits for ours.
    awaited = layout.partial and param.requires_grad
    reading.add(key, layout, param, torch.zeros_like(local_part(param)) if awaited else None)


def read_values(reading: Reading, tensors: Iterable[Tensor]) -> None:
    """Read `tensors` themselves, not their gradients. One given twice counts twice."""
    for tensor in tensors:
        layout = own_layout(tensor)
        reading.add(id(tensor), layout, tensor, None if layout.elsewhere else local_part(tensor))
