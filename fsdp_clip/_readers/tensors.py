"""Parameters that no unit has claimed: DTensors, and plain tensors, which are replicas."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _marks
from .._layout import REPLICA, Layout
from .._marks import ATTRIBUTE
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
    inherited = reading.tree.parameter_marks()
    pieces, layouts = reading.pieces, reading.layouts
    for key, param in reading.unclaimed.items():
        marks = getattr(param, ATTRIBUTE, ())
        if inherited:
            marks = _marks.union(inherited.get(key, ()), marks)
        if isinstance(param, DTensor):
            spec = spec_of(param)
            layout = layout_of(spec)
        elif hasattr(param, FLATTENED):
            fsdp1.read_without_unit(reading, key, param, marks)
            continue
        else:
            spec, layout = None, REPLICA
        if marks:
            layout = _marks.apply(layout, marks)
        layouts[layout] = None

        grad = param.grad
        if grad is None or layout.elsewhere:
            _add_gradless(reading, key, layout, param)
            continue
        if isinstance(grad, DTensor):
            if spec_of(grad) is not spec:  # autograd may place it unlike its parameter
                layout = _marks.apply(own_layout(grad), marks)
                layouts[layout] = None
            grad = local_of(grad)
        pieces.append((key, layout, grad if type(grad) is Tensor else local_part(grad)))
    reading.parameters += reading.unclaimed.values()


def _add_gradless(reading: Reading, key: int, layout: Layout, param: Tensor) -> None:
    # A peer may hold a term of a Partial parameter's gradient, and then waits for ours.
    awaited = layout.partial and param.requires_grad
    reading.add(key, layout, param, torch.zeros_like(local_part(param)) if awaited else None)


def read_values(reading: Reading, tensors: Iterable[Tensor]) -> None:
    """Read `tensors` themselves, not their gradients. One given twice counts twice."""
    for tensor in tensors:
        layout = own_layout(tensor)
        reading.add(id(tensor), layout, tensor, None if layout.elsewhere else local_part(tensor))
