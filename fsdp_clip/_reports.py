"""The reports that users get. They are plain values, apart from the code that makes them.

So the type hints and the pickles of the public classes work without loading the diagnostics.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._core.layout import ranks_text

_LONGEST_NAME = 100


@dataclass(frozen=True)
class Explanation:
    """Where the gradients' norm comes from. It prints as a table.

    `GradClipper.explain` returns one, and each `Incident` has one.
    """

    nonfinite: list[str]
    largest: list[tuple[str, float]]  # the finite ones, largest first
    _table: str = field(repr=False, compare=False)
    # The last of `nonfinite` in the model's order, where backward probably met it first.
    origin: str | None = None
    rank_norms: dict[int, float] = field(default_factory=dict, repr=False)  # these need `blame`
    suspect_ranks: list[int] = field(default_factory=list)
    suspect_hosts: list[str] = field(default_factory=list)
    nonfinite_buffers: list[str] = field(default_factory=list)  # such as BatchNorm's statistics
    drifted: list[str] = field(default_factory=list)  # weights whose copies differ
    # These need a closure, and a fault that repeats.
    first_module: str | None = None  # where finite values first became non-finite; "" is the root
    phase: str | None = None  # in its "forward" or its "backward"
    micro_batch: int | None = None  # which of the model's forwards, from 0

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        lists = "suspect_ranks", "suspect_hosts", "nonfinite_buffers", "drifted"
        vars(self).update({"rank_norms": {}, **{name: [] for name in lists}, **state})

    def __str__(self) -> str:
        return self._table


def some_of(names: list[str]) -> str:
    return ", ".join(map(printable, names[:3])) + (", ..." if len(names) > 3 else "")


def printable(name: str) -> str:
    """`name`, escaped and cut so that it cannot break a table, or pass for a line of a log."""
    name = name if name.isprintable() else ascii(name)
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"


_REASONS = {
    "nonfinite": "a gradient is not finite",
    "overflow": "a gradient overflowed under the loss scale",
    "spike": "its norm of {norm:.4g} is above the limit of {limit:.4g}",
    "loss": "its loss of {loss:.4g} is not within the limit of {loss_limit:.4g}",
    "requested": "a rank or a rule asked for that",
    "rank": "a rank's own gradient is off, step after step",
    "drift": "copies of a weight differ between ranks",
    "diverged": "the loss has been high for many steps, and is now {loss:.4g}",
}
_REPLAYS = {
    None: "",
    "vanished": " It vanished in a second run, so the step was taken. Suspect the hardware.",
    "repeated": " It repeated in a second run.",
}
_LONGEST_CONTEXT = 160  # in a printed report


@dataclass
class Incident:
    """The report of a bad step, a faulty rank or a divergence. It prints as a few lines."""

    step: int  # the call's `step_number`, or else counted from 1 with the skips
    # A bad step is "nonfinite", "overflow", "spike", "loss" or "requested". A watch reports "rank",
    # "drift" or "diverged".
    reason: str
    total_norm: float
    limit: float  # the threshold of `skip_above`, or inf
    explanation: Explanation
    skipped: bool = True  # False for a watch's report, and for a fault that has vanished
    recent_norms: list[float] = field(default_factory=list)  # of the steps before, oldest first
    context: dict[str, Any] = field(default_factory=dict)  # this rank's
    suspect_contexts: dict[int, dict[str, Any]] = field(default_factory=dict)  # by rank
    replay: str | None = None  # "vanished" or "repeated", if a closure has run the step again
    # These need an option that takes the loss, which is the mean over the ranks.
    loss: float | None = None
    loss_limit: float = math.inf  # the threshold of `skip_loss_above`
    recent_losses: list[float] = field(default_factory=list)  # like `recent_norms`
    last_good_step: int | None = None  # once the run has diverged

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        lists = "recent_norms", "recent_losses"
        added = {"skipped": True, "context": {}, "suspect_contexts": {}}
        vars(self).update({**added, **{name: [] for name in lists}, **state})

    def __str__(self) -> str:
        what = "was skipped" if self.skipped else "showed a fault"
        why = cause_of(self.reason, self.total_norm, self.limit, self.loss, self.loss_limit)
        title = f"Step {self.step} {what} ({self.reason}): {why}.{_REPLAYS[self.replay]}"
        if self.last_good_step is not None:
            title += f" The last good step is {self.last_good_step}."
        lines = list(filter(None, [title, str(self.explanation)]))
        for rank, context in self.suspect_contexts.items():
            text = json.dumps(context, default=str)  # whose escapes keep it on one line
            if len(text) > _LONGEST_CONTEXT:
                text = f"{text[:_LONGEST_CONTEXT]}..."
            lines.append(f"Context of rank {rank}: {text}")
        return "\n".join(lines)


def cause_of(reason: str, norm: float, limit: float, loss: float | None, loss_limit: float) -> str:
    return _REASONS[reason].format(norm=norm, limit=limit, loss=loss, loss_limit=loss_limit)


class Diverged(RuntimeError):
    """The run cannot go on. Every rank raises this in the same step, which is not taken.

    Attributes:
        last_good_step: Resume from a checkpoint that was saved after this step or an earlier one.
    """

    def __init__(self, message: str, last_good_step: int) -> None:
        super().__init__(message)
        self.last_good_step = last_good_step


class FromTrainer(NamedTuple):
    """What an adapter passes as the `context` of a step."""

    read: Callable[[], Mapping[str, Any]]  # this may sync, so it waits for an incident


Context = Mapping[str, Any] | FromTrainer | None


@dataclass(frozen=True)
class ValidationReport:
    """What `validate` found. It is the same on all of `ranks`."""

    ok: bool
    norm: float  # as clip_grad_norm_ computes it
    reference_norm: float  # of the unsharded gradients, in float64
    problems: list[str]
    ranks: list[int] = field(default_factory=list, repr=False)  # those that it covers
    world_size: int = 1

    def __setstate__(self, state: dict[str, Any]) -> None:  # earlier releases had fewer fields
        vars(self).update({"ranks": [], **state})

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "FAILED"
        head = f"{verdict}: norm {self.norm:.8g}, unsharded float64 norm {self.reference_norm:.8g}"
        if self.world_size > 1:
            head += f", on {ranks_text(self.ranks)} of {self.world_size}"
        return "\n  ".join([head, *self.problems])
