"""Parameters that no unit has claimed: DTensors, and plain tensors, which are replicas."""

from __future__ import annotations

from ..._ranks.layout import REPLICA
from ..description import Description, Piece
from ..marks import marks_of, union
from .dtensor import layout_of


def describe(description: Description) -> None:
    survey, last, base = description.survey, None, REPLICA
    for position, param in description.unclaimed.items():
        name, owner, inherited = description.places.get(id(param), ("", 0, ()))
        marks = () if survey.as_values else marks_of(param)
        spec = survey.specs[position]
        # Neighbours are mostly placed alike, and comparing is faster than looking up.
        if (placed := spec and (id(spec.mesh), spec.placements)) != last:
            last, base = placed, layout_of(spec) if spec else REPLICA
        marks = union(inherited, marks) if inherited else marks
        description.pieces.append(Piece(position, name, owner, base, marks))
