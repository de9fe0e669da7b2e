"""For `validate`: gather one gradient whole, and boil it down to a few comparable numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._base import devices
from .._ranks import collectives
from .._ranks.layout import Layout
from .._ranks.route import Route

RELATIVE = 1e-5  # replicas this close cannot move the norm beyond its promised accuracy
_BLOCK, _PROJECTIONS = 2**16, 4
_REDUCE = {"sum": "sum", "avg": "mean", "max": "amax", "min": "amin"}

Sighting = tuple[float, int]  # a projection, and the rank that saw it


class Witness(NamedTuple):
    """What some ranks saw of one gradient.

    Its projections on random directions move by about the distance between two gradients, so
    they catch a changed sign or order, which a norm would miss.
    """

    rank: int  # the lowest of those ranks; `name`, `norm` and `size` are as it saw them
    name: str
    norm: float | None  # None if it is empty, or counted on another stage
    size: float  # its 2-norm
    lowest: tuple[Sighting, ...]
    highest: tuple[Sighting, ...]
    nonfinite_rank: int | None

    def merged(self, other: Witness) -> Witness:
        ranks = [w.nonfinite_rank for w in (self, other) if w.nonfinite_rank is not None]
        return (self if self.rank <= other.rank else other)._replace(
            lowest=tuple(map(min, self.lowest, other.lowest)),
            highest=tuple(map(max, self.highest, other.highest)),
            nonfinite_rank=min(ranks, default=None),
        )

    def disagreeing_ranks(self) -> list[int]:
        for (low, one), (high, another) in zip(self.lowest, self.highest, strict=True):
            if high - low > RELATIVE * self.size + 1e-12:
                return sorted([one, another])
        return []

    def matches(self, other: Witness) -> bool:
        return not self.merged(other).disagreeing_ranks()


def gather_whole(grad: Tensor | None, layout: Layout, route: Route, home: torch.device) -> Tensor:
    """The gradient's elements from all its shards, flat, complex ones as their moduli."""
    whole = torch.zeros(0, device=home) if grad is None else grad
    if whole.is_sparse:
        whole = whole.to(torch.promote_types(whole.dtype, devices.widest(whole.device)))
    whole = devices.move(whole.to_dense(), home).flatten()
    whole = whole.to(torch.promote_types(whole.dtype, devices.widest(home)))
    for axis, operation in layout.partial:
        device = route.device_for(axis, home)
        terms = collectives.gather(whole.to(device), axis)
        whole = getattr(terms, _REDUCE[operation])(0)
    whole = whole.abs() if whole.is_complex() else whole.to(devices.widest(whole.device))
    for axis in layout.split:
        if axis not in layout.marked:
            device = route.device_for(axis, home)
            whole = torch.cat(collectives.gather_uneven(whole.to(device), axis))
    return whole


def witness(whole: Tensor, name: str, rank: int, order: float, counts: bool) -> Witness:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(whole)

    directions = draw(min(_BLOCK, len(whole)), _PROJECTIONS)
    projections = whole.new_zeros(_PROJECTIONS)
    for block in whole.split(_BLOCK):
        projections += (block @ directions[: len(block)]) * draw(_PROJECTIONS).sign()
    finite = bool(whole.isfinite().all())
    seen = tuple((value if finite else 0.0, rank) for value in projections.tolist())
    norm = vector_norm(whole, order).item() if counts and whole.numel() else None
    size = vector_norm(whole).item()
    return Witness(rank, name, norm, size, seen, seen, None if finite else rank)


def norm_of_norms(norms: Sequence[float], order: float) -> float:
    if not norms:
        return 0.0
    return vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order).item()
