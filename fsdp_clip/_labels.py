"""`track`: give each piece a label, and each label a slot that all ranks agree on."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from . import _collectives
from ._devices import CPU, move
from ._plan import Plan
from ._readers.reading import Reading
from ._selection import Tree

Rule = Callable[[str], str | None]
Track = Literal["parameters", "layers"] | Rule

_MAX_INDICES = 256  # patterns of missing gradients, which differ from step to step with experts


def rule_for(track: Track) -> Rule:
    if callable(track):
        return track
    if track not in ("parameters", "layers"):
        raise ValueError(
            'track must be "parameters", "layers" or a function from a parameter\'s name to a '
            f"label, not {track!r}."
        )
    return str if track == "parameters" else _layer_of


def _layer_of(name: str) -> str:
    parts = name.split(".")
    numeric = next((index for index, part in enumerate(parts) if part.isdecimal()), None)
    return ".".join(parts[:-1] if numeric is None else parts[: numeric + 1]) or name


class Labels:
    """The labels of all ranks. Making this communicates; using it does not."""

    def __init__(self, rule: Rule, reading: Reading, plan: Plan) -> None:
        self._rule = rule
        mine = {label for label in self._labels(reading) if label is not None}
        legs = plan.named_legs()
        known: tuple[set[str], set[int]] = mine, {dist.get_rank()} if legs else set()
        labels, self._ranks = _collectives.spread(known, legs, _merge)
        self.slots = {label: slot for slot, label in enumerate(sorted(labels, key=_natural), 1)}
        self._followed: tuple[Tree, list[int]] | None = None
        self._indices: dict[tuple[object, ...], Tensor] = {}

    def slots_of(self, reading: Reading) -> list[int]:
        """Each piece's slot, or 0 for one without a label."""
        if self._followed is None or self._followed[0] is not reading.tree:
            labels = self._labels(reading)
            self._check_agreed(labels, reading)
            self._followed = reading.tree, [0 if x is None else self.slots[x] for x in labels]
        return self._followed[1]

    def index(self, slots: list[int], device: torch.device) -> Tensor:
        """`slots` on `device`, kept so that a warm call copies nothing from the host."""
        key = (device, *slots)
        if key in self._indices:
            return self._indices[key]
        index = move(torch.tensor(slots, device=CPU), device)
        if len(self._indices) < _MAX_INDICES:  # never evicted: a CUDA graph may have the address
            self._indices[key] = index
        return index

    def _labels(self, reading: Reading) -> list[str | None]:
        names = reading.tree.names(key for key, _, _ in reading.pieces)
        labels = [self._rule(name) for name in names]
        for name, label in zip(names, labels, strict=True):
            if not (label is None or isinstance(label, str)):
                raise TypeError(f"track must return a str or None, but gave {label!r} for {name}.")
        return labels

    def _check_agreed(self, labels: list[str | None], reading: Reading) -> None:
        new = [repr(label) for label in labels if label is not None and label not in self.slots]
        marked = (axis for layout in reading.layouts for axis in layout.marked)
        new += [f"a mark over {axis}" for axis in marked if not axis.ranks <= self._ranks]
        if new:
            raise RuntimeError(
                f"The model has gained {new[0]} since this GradClipper agreed on its labels with "
                "the other ranks. Build a new one on every rank, and carry the state over with "
                "state_dict() and load_state_dict()."
            )


def _merge(many: list[tuple[set[str], set[int]]]) -> tuple[set[str], set[int]]:
    labels, ranks = zip(*many, strict=True)
    return set().union(*labels), set().union(*ranks)


def _natural(label: str) -> tuple[list[str | int], str]:
    """Sorts layers.2 before layers.10."""
    parts = re.split(r"(\d+)", label)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], label
