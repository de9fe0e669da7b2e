"""What one rank tells the others about a clip. Its size does not grow with the model or the job."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.layout import Axis, Layout

MOST_PARTS = 32  # in a section. A larger model's gradients are added up by their shapes.


class CompactAxis(NamedTuple):
    """An axis, without the list of its ranks."""

    first: int
    stride: int
    size: int


@functools.lru_cache(maxsize=64)
def compact(axis: Axis) -> CompactAxis:
    first, *others = sorted(axis.ranks)
    return CompactAxis(first, others[0] - first if others else 1, axis.size)


class Fingerprint(NamedTuple):
    """A short form that moves by about as much as its tensor does. See Note [Fingerprints]."""

    projections: tuple[float, ...]
    squares: float

    @classmethod
    def of_all(cls, prints: Iterable[Fingerprint]) -> Fingerprint:
        prints = list(prints)
        columns = zip(*(each.projections for each in prints), strict=True)
        return cls(tuple(map(sum, columns)), sum(each.squares for each in prints))


class Part(NamedTuple):
    """This rank's shard of one parameter, or of several."""

    norm: float  # of the gradient
    gradient: Fingerprint
    weights: Fingerprint
    is_distinctive: bool  # no other parameter would have these weights by chance, as it has zeros


class MeshPosition(NamedTuple):
    """Where a rank lies within a layout."""

    split: tuple[tuple[CompactAxis, int], ...]  # with its position along each
    copied: tuple[CompactAxis, ...]

    @classmethod
    def within(cls, layout: Layout) -> MeshPosition:
        split = tuple((compact(axis), axis.position) for axis in layout.split)
        others = (axis for axis in layout.axes if axis not in layout.split and not axis.foreign)
        return cls(split, tuple(map(compact, others)))

    @property
    def axes(self) -> list[CompactAxis]:
        return [*(axis for axis, _ in self.split), *self.copied]

    @property
    def shard(self) -> tuple[tuple[int, int, int], ...]:
        """Equal on the ranks that would hold the same shard, if they held the same parameter."""
        return tuple((axis.stride, axis.size, position) for axis, position in self.split)


class PartGroup(NamedTuple):
    """All the parts that have one `MeshPosition`."""

    place: MeshPosition
    parts: list[Part]
    listing: int | None  # equal on the ranks that have passed the same DTensors


class Problem(NamedTuple):
    """Something that is wrong with a call, beside its norm."""

    cause: str
    cure: str | None = None  # None if it is to call fsdp_clip, and empty if there is none to name
    is_certain: bool = False
    needs_a_norm: bool = False  # it means nothing if no rank has passed a gradient


@dataclass
class RankSummary:
    """What one rank has seen of one clip."""

    rank: int
    name: str
    site: str
    takes_two_calls: bool
    order: float = 2.0
    sections: list[PartGroup] = field(default_factory=list)
    round: int = 1
    expects_more: bool = False  # calls that share this norm

    norm: float = math.nan  # that the script has clipped by
    # A DTensor's norm may be a term: of a norm of this order, along each of these lines.
    terms: tuple[tuple[CompactAxis, float], ...] = ()
    error: str | None = None  # that the clipper has raised
    failure_to_look: str | None = None  # why the audit could not look
    problems: list[Problem] = field(default_factory=list)
    left_out: int = 0  # parameters of the same model that have gradients

    # Should the norm be off:
    cause: str | None = None  # the likeliest one in the layout
    caveat: str | None = None  # why the script may be right all the same
    is_16_bit: bool = False
    loss_scale: float = 1.0  # that the gradients still carry, and `sections` do not
    is_patchable: bool = False
    advice: str = ""  # on calling fsdp_clip in its place

    @property
    def parts(self) -> list[Part]:
        return [part for section in self.sections for part in section.parts]


def norm_of(norms: Iterable[float], order: float, shares: Iterable[float] | None = None) -> float:
    """The norm of a vector, from those of its parts. Each of them counts by its share, or once."""
    norms = list(norms)
    if not all(map(math.isfinite, norms)):
        return math.nan if any(map(math.isnan, norms)) else math.inf
    if order == 0:  # as in torch, the number of tensors that are not zero
        return sum(norms)
    peak = max(norms, default=0.0) if order > 0 else min(norms, default=0.0)
    if math.isinf(order) or peak == 0:
        return peak
    pairs = zip(norms, [1.0] * len(norms) if shares is None else shares, strict=True)
    return peak * sum(share * (norm / peak) ** order for norm, share in pairs) ** (1 / order)


def bounded(parts: list[tuple[tuple[int, ...], Part]], order: float) -> list[Part]:
    """At most `MOST_PARTS` parts, merged by shape, which keeps experts apart from the rest."""
    if len(parts) <= MOST_PARTS:
        return [part for _, part in parts]
    alike: dict[int, list[Part]] = {}
    for shape, part in parts:
        alike.setdefault(hash(shape) % MOST_PARTS, []).append(part)
    return [
        Part(
            norm_of([part.norm for part in group], order),
            Fingerprint.of_all(part.gradient for part in group),
            Fingerprint.of_all(part.weights for part in group),
            any(part.is_distinctive for part in group),
        )
        for group in alike.values()
    ]
