"""`watch_ranks`: look for a rank that is off step after step, and for replicas that drift."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._base import devices
from .._base.warn import warn_once
from .._engine import reach
from .._engine.gradients import Gradients, named_gradients
from .._model.model import Model
from .._ranks.axis import Axis
from .blame import Measurement
from .drift import Weight, drifted
from .peers import RankNorms, entry_for
from .tally import BLOCK, Tally

_STEPS_TO_A_COMPARISON = 100


class Alarm(NamedTuple):
    """It is the same on every rank."""

    reason: str
    suspects: dict[int, str]  # each with a sentence
    drifted: list[str]


class Watch:
    """It lives for one run, and is no part of the stored state."""

    def __init__(self) -> None:
        self._steps = 0
        self._tally = Tally()
        self._drifted: set[Weight] = set()

    def after_step(self, gradients: Gradients, ranks: RankNorms, is_finite: Tensor) -> list[Alarm]:
        """Every rank must call this, before the optimizer's step."""
        if reach.is_under_join(gradients.model):  # the ranks' step counts would part for good
            warn_once(
                f"watch_ranks cannot compare ranks under DDP's Join. {reach.AFTER_JOIN}",
                never_raise=True,
            )
            return []
        self._steps += 1
        self._tally.add(ranks, is_finite)
        alarms = []
        if self._steps % BLOCK == 0 and (off := self._tally.close_block(ranks.peers)):
            alarms.append(Alarm("rank", off, drifted=[]))
        if self._steps % _STEPS_TO_A_COMPARISON == 0 and (alarm := self._compare(gradients)):
            alarms.append(alarm)
        return alarms

    def _compare(self, step: Gradients) -> Alarm | None:
        model = Model(step.model.selection, checked=False)
        idle = named_gradients(model, step.plan.route.scope, grads=[None] * len(model.parameters))
        drifts = drifted(idle, reach.hops_to_agree(step), self._drifted)
        if not drifts:
            return None
        self._drifted.update(drift.weight for drift in drifts)
        names = list(dict.fromkeys(drift.name for drift in drifts))
        # Those of one lot share their suspects, and there may be thousands of both.
        ranks = frozenset().union(*{drift.suspects for drift in drifts})
        suspects = dict.fromkeys(ranks, "No majority of the copies agrees with its own.")
        return Alarm("drift", suspects, names)


def check_ranks_are_known(gradients: Gradients) -> None:
    if any(axis.foreign for axis in gradients.plan.route.everyone):
        raise ValueError(
            "watch_ranks needs the global rank of each member, which a group made outside "
            "torch.distributed does not tell. Pass blame=True in its place."
        )


def own_entry(
    gradients: Gradients, own: Measurement, loss_scale: Tensor | None
) -> tuple[float | Tensor, ...]:
    """What this rank adds to the step's all-reduce."""
    norm: float | Tensor = 0.0
    if own.norms:
        norm = devices.move(own.total(), gradients.device)
        if loss_scale is not None:
            norm = norm / loss_scale.reshape(())
    return entry_for(norm, _axes_to_peers(gradients, own))


def _axes_to_peers(gradients: Gradients, own: Measurement) -> tuple[Axis, ...]:
    """All ranks report an alarm together, so none may be compared that only some can see."""
    route = gradients.plan.route
    if whole := route.scope.whole:
        return tuple(axis for axis in own.axes if axis is whole or axis.ranks <= whole.ranks)
    return own.axes
