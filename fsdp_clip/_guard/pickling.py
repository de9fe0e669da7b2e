"""A `GradClipper` in plain values and public classes, so that pickles outlast our layout."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.arguments import is_flag
from .._diagnose.blame import Blame
from .._engine.labels import Labels
from .._model.selection import Selection
from .reporter import Reporter

if TYPE_CHECKING:
    from .clipper import GradClipper


def taken_apart(clipper: GradClipper, own_attributes: frozenset[str]) -> dict[str, Any]:
    selection, reporter = clipper._selection, clipper._reporter
    return {
        "parameters": [*selection.roots, *selection.bare_tensors],
        "optimizers": selection.optimizers,
        "norm_type": clipper._order,
        "groups": clipper._process_groups,
        "max_consecutive_skips": clipper.max_consecutive_skips,
        "on_skip": reporter.on_skip,
        "incident_log": reporter.log and str(reporter.log),
        "track_weights": clipper._track_weights,
        "labels": clipper._labels and clipper._labels.as_plain(),
        "limits": (clipper._max_norm, clipper._skip_above),
        "blame": clipper._blame is not None,
        "watch_ranks": reporter.watch is not None,
        "state": clipper.state_dict(),
        "statistics": list(clipper._statistics.earlier.items()),
        "attributes": {k: v for k, v in vars(clipper).items() if k not in own_attributes},
    }


def put_together(clipper: GradClipper, state: dict[str, Any]) -> None:
    """This must not look at the model, which may itself be half unpickled."""
    order, watch_ranks = state["norm_type"], state.get("watch_ranks", False)
    log = Path(state["incident_log"]).absolute() if state.get("incident_log") else None
    selection = Selection(state["parameters"])
    selection.optimizers = state.get("optimizers", [])
    clipper._configure(
        selection,
        order,
        state["groups"],
        Reporter(order, state.get("on_skip"), log, watch_ranks),
        state.get("track_weights", False),
    )
    if state.get("labels"):
        clipper._use_labels(Labels.from_plain(state["labels"]))
    if state.get("blame"):
        clipper._blame = Blame(clipper._selection)
        clipper._blame.follow_from_next_forward(None)
    limits = *state["limits"], state["max_consecutive_skips"]
    numbers = [int(each) if is_flag(each) else each for each in limits]  # once taken for 0 and 1
    clipper.max_norm, clipper.skip_above, clipper.max_consecutive_skips = numbers
    clipper.load_state_dict(state["state"])
    clipper._statistics.earlier.update(state.get("statistics", ()))
    vars(clipper).update(state.get("attributes", {}))
