"""Run the readers over a survey."""

from __future__ import annotations

from .._ranks.layout import REPLICA, Layout
from . import marks
from .description import Description
from .hidden import check_hidden_weights
from .readers import tensors
from .strays import describe_strays
from .survey import Survey


def describe(
    survey: Survey, by_parameter: bool = False, any_subset: bool = False, complete: bool = False
) -> Description:
    """Wrappers are read first, and claim their parameters. The rest go by their own types.

    With `complete`, it raises if the modules have weights that the description would lack.
    """
    description = Description(survey, by_parameter, any_subset)
    if complete:
        check_hidden_weights(description)
    for reader, units in survey.units:
        for unit in units:
            reader.describe(unit, description)
    if not survey.as_values:
        describe_strays(description, describe)
    tensors.describe(description)
    description.sort()
    return description


def marked_layouts(description: Description) -> list[Layout]:
    """A rank whose marked module holds no expert must still join those whose modules do."""
    distinct = dict.fromkeys(description.module_marks.values())
    return [marks.apply(REPLICA, each) for each in distinct]
