"""The columns of the all-reduced buffer, and which pieces add to which of them.

A plain call has one column and one slot. `GradClipper`'s options add more.
"""

from __future__ import annotations

import functools
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

RANK_ENTRY = 3  # numbers that each rank adds under `watch_ranks`
LOSS_ENTRY = 3  # and after those, if an option needs the loss


class Columns(NamedTuple):
    """The range of the columns for each purpose, which is empty if they are not needed."""

    total: range
    tracked: range  # one for each label of `track`
    groups: range  # one for each label of `clip_by`
    ungrouped: range  # if there are groups, what is in none of them
    weights: range  # like `total` and `tracked`, for the weights
    unclipped: range  # gradients that an optimizer holds and the clipper does not
    skip: range  # above 0 if a rank asks to skip the step
    float64: range  # above 0 if a stage has float64 parameters
    ranks: range  # an entry for each rank of the world, which is no power and only it fills in
    length: int  # of the columns before the ranks' entries

    @classmethod
    @functools.lru_cache(maxsize=16)
    def of(
        cls,
        *,
        pipelined: bool,
        tracked: int = 0,
        groups: int = 0,
        weights: bool = False,
        unclipped: bool = False,
        skip: bool = False,
        entries: int = 0,
    ) -> Columns:
        """The columns for these options, which must be the same on every rank."""
        of_weights = 1 + tracked if weights else 0
        widths = 1, tracked, groups, bool(groups), of_weights, unclipped, skip, pipelined, entries
        ranges: list[Any] = [range(*ends) for ends in pairwise(accumulate((0, *widths)))]
        return cls._make([*ranges, ranges[-1].start])


class Slot(NamedTuple):
    """Pieces that add to the same columns share a slot. Kernels sum, and scale, by slot."""

    tracked: int | None = None  # which label of `track`
    group: int | None = None  # which label of `clip_by`
    # A tied weight counts once in the total. Under two labels, it counts in full under each.
    factor: float = 1
    is_unclipped: bool = False
    holders: tuple[int, ...] = ()  # which modules of `multiply_by`


UNLABELLED, UNCLIPPED = Slot(), Slot(is_unclipped=True)


class Term(NamedTuple):
    """`factor` times the sum of a slot adds to a column."""

    slot: int
    column: int
    factor: float = 1


class Slots:
    """Numbers the slots of a plan. Those of the weights, if measured, follow the gradients'.

    Attributes:
        groups: For each slot, the group whose scale it takes. One past the last stands for 1.
        holders: For each slot, the modules whose factors it takes.
    """

    def __init__(self, by_piece: list[Slot], columns: Columns) -> None:
        distinct = list(dict.fromkeys(by_piece)) or [UNLABELLED]
        numbers = {slot: number for number, slot in enumerate(distinct)}
        self.of_piece = [numbers[slot] for slot in by_piece]
        self.count = len(distinct)
        self.length = self.count * (2 if columns.weights else 1)
        self.groups = tuple(len(columns.groups) if s.group is None else s.group for s in distinct)
        self.holders = [slot.holders for slot in distinct]

        self.terms: list[Term] = []
        for slot, number in numbers.items():
            if slot.is_unclipped:
                self.terms.append(Term(number, columns.unclipped.start))
                continue
            self._add_norms(slot, number, columns.total.start)
            if columns.weights:
                self._add_norms(slot, self.of_weight(number), columns.weights.start)
            if slot.group is not None:
                self.terms.append(Term(number, columns.groups[slot.group]))
            elif columns.ungrouped:
                self.terms.append(Term(number, columns.ungrouped.start))
        self.only_total = self.terms == [Term(0, columns.total.start)]
        self.targets = tuple(term.column for term in self.terms)

    def of_weight(self, slot: int) -> int:
        return self.count + slot

    def _add_norms(self, slot: Slot, number: int, total: int) -> None:
        """Let slot `number` add to the column `total`, and to that of its label after it."""
        self.terms.append(Term(number, total))
        if slot.tracked is not None:
            self.terms.append(Term(number, total + 1 + slot.tracked, slot.factor))
