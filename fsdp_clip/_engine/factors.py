"""`multiply_by`: factors that go into the norm's sums and into the one write."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import devices
from .._base.arguments import scalar
from .._model.model import Model
from .._model.pieces import Piece

MultiplyBy = float | Tensor | Mapping[nn.Module, float | Tensor] | None
Holders = tuple[int, ...]  # the places, among some modules, of those that hold a piece


class Factors(NamedTuple):
    """The argument, checked. It holds modules, so it must not outlive the call."""

    of_all: Sequence[float | Tensor] = ()  # at most one
    of_modules: Sequence[float | Tensor] = ()
    modules: Sequence[nn.Module] = ()

    @classmethod
    def of(cls, given: MultiplyBy, model: Model) -> Factors | None:
        if given is None:
            return None
        if not isinstance(given, Mapping):
            return cls([_checked(given)])
        for key in given:
            if not isinstance(key, nn.Module):
                raise TypeError(
                    f"The keys of multiply_by must be modules, not {type(key).__name__}."
                )
        # The factor of the only root reaches all gradients, which then need not be told apart.
        roots = [] if model.tensors else model.selection.roots
        parts = [module for module in given if [module] != roots]
        of_all = [_checked(value) for module, value in given.items() if [module] == roots]
        return cls(of_all, [_checked(given[module]) for module in parts], parts)

    def by_slot(self, holders: Sequence[Holders], device: torch.device) -> Tensor:
        """The product for each slot, or a 0-dim one if that is the same for all."""
        (common,) = self.of_all or [1.0]
        if not self.of_modules:
            return _as_tensor(common, device)
        # Each row has the places of one slot's values, and is filled up with that of the 1.
        values, count = [*self.of_modules, common, 1.0], len(self.of_modules)
        width = max(map(len, holders))
        rows = tuple((*own, count, *[count + 1] * (width - len(own))) for own in holders)
        table = rows[0] if len(set(rows)) == 1 else rows
        index = devices.kept((Factors, table), device, lambda: devices.upload(table, device))
        return _as_vector(values, device).take(index).prod(-1)


def holders_of(modules: Sequence[nn.Module], model: Model, pieces: list[Piece]) -> list[Holders]:
    """A piece of a flat parameter goes by its module, and any other by its parameter."""
    contents = []
    for module in modules:
        params = (model.replaced.get(id(param), param) for param in module.parameters())
        contents.append({*map(id, module.modules()), *map(id, params)})
    keys = [piece.owner if piece.span else id(model.parameters[piece.position]) for piece in pieces]
    return [tuple(place for place, ids in enumerate(contents) if key in ids) for key in keys]


def _checked(value: Any) -> float | Tensor:
    """A tensor is not read, as that would sync, and might raise on one rank alone."""
    if isinstance(value, Tensor) and not value.is_complex():
        return scalar(value, "multiply_by")
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            "multiply_by must be a real number, a 0-dim tensor, or a mapping from modules to "
            f"those, but found {type(value).__name__}."
        )
    if not 0 < float(value) < math.inf:
        raise ValueError(
            f"multiply_by must be finite and above 0, not {value}. If a step may have no tokens, "
            "divide by a tensor: the norm is then not finite, and GradClipper skips the step."
        )
    return float(value)


def _as_tensor(value: float | Tensor, device: torch.device) -> Tensor:
    dtype = devices.widest(device)
    if isinstance(value, Tensor):
        return devices.move(value, device).to(dtype)
    return torch.full((), value, dtype=dtype, device=device)


def _as_vector(values: list[float | Tensor], device: torch.device) -> Tensor:
    """All the numbers take one upload."""
    plain = [1.0 if isinstance(value, Tensor) else value for value in values]
    vector = devices.upload(plain, device, devices.widest(device))
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            vector[place].copy_(devices.move(value, device))
    return vector
