"""`watch_loss`: collect the losses on the device, and name the ranks whose own rose first."""

from __future__ import annotations

import math
from statistics import median, median_low
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import devices
from .._core.collectives import Peers
from .._core.layout import this_rank, world_size
from .._core.peers import peers_of
from .._diagnostics.blame import outliers
from .._diagnostics.divergence import Divergence, Level, LossHistory, Record
from .loss import Losses
from .step import Step

_STEPS_TO_A_CHECK = 10
_LEAP = 6  # times its own noise, by which a suspect's loss has risen
_SHARE = 0.75  # of all ranks' rise, which the suspects must account for


class _Pending(NamedTuple):
    """A step whose values are still on the device."""

    given_number: int | None
    values: Tensor  # as `_records` reads them
    counts: Tensor


class LossWatch:
    """Every rank must make each call."""

    def __init__(self) -> None:
        self.history = LossHistory()
        self._pending: list[_Pending] = []

    def after_step(self, step: Step, losses: Losses) -> Divergence | None:
        """Returns a divergence that is new. Every 10th call syncs with the host."""
        own_norm = step.own_norm
        if not isinstance(own_norm, Tensor):
            own_norm = torch.full_like(losses.mean, own_norm)
        own = losses.has_one[this_rank()], losses.by_rank[this_rank()], own_norm
        values = torch.stack([losses.ranks, losses.mean, *own])
        self._pending.append(_Pending(step.given_number, values, step.counts))
        if len(self._pending) < _STEPS_TO_A_CHECK:
            return None
        records, self._pending = _records(self._pending), []
        return self.history.add(records) if records else None

    def is_high_on_most_ranks(self, losses: Losses) -> bool:
        """Then the model itself is off, and one rank's norm stands out by chance."""
        own = [math.inf if math.isnan(loss) else loss for loss in losses.as_numbers().values()]
        return bool(own) and self.history.limit < median_low(own) < math.inf


def _records(pending: list[_Pending]) -> list[Record]:
    """Those of the steps in which any rank had a loss, in one transfer."""
    device = pending[-1].values.device
    parts = [devices.move(part, device) for each in pending for part in (each.values, each.counts)]
    numbers, records = devices.read(parts), []
    width = len(numbers) // len(pending)
    for index, each in enumerate(pending):
        ranks, loss, has_own, own_loss, own_norm, accepted, skipped, *_ = numbers[index * width :]
        number = int(accepted + skipped) if each.given_number is None else each.given_number
        if ranks:
            records.append(Record(number, loss, own_loss if has_own else None, own_norm))
    return records


def first_to_rise(divergence: Divergence, step: Step) -> dict[int, str]:
    """The ranks whose own loss or norm rose before the others', each with a sentence."""
    peers = peers_of(step.gradients)
    return _by_norm(divergence, peers) | _by_loss(divergence, peers)


def _by_norm(divergence: Divergence, peers: Peers) -> dict[int, str]:
    """In the step that did the damage. Ranks differ, so each is measured by its own usual norm."""
    if (damaging := divergence.damaging) is None:
        return {}
    usual = [record.own_norm for record in divergence.before if 0 < record.own_norm < math.inf]
    ratios = _of_all_ranks(damaging.own_norm / median(usual) if usual else None, peers)
    return {
        rank: f"Its own gradient had {ratios[rank]:.3g} times its usual norm in step "
        f"{damaging.number}, just before the loss rose."
        for rank in outliers(ratios)
    }


def _by_loss(divergence: Divergence, peers: Peers) -> dict[int, str]:
    """A minority whose losses leapt and stayed up, if it accounts for the start of the rise."""
    usual = Level.of(each.own_loss for each in divergence.before if each.own_loss is not None)
    own = [
        each.own_loss - usual.median if math.isfinite(each.own_loss) else math.inf
        for each in divergence.lasting
        if each.own_loss is not None and usual.median < math.inf
    ]
    rises = _of_all_ranks(own[0] if own else None, peers)
    leaps = _of_all_ranks(min(own) > _LEAP * usual.noise if own else None, peers)
    suspects = {rank for rank, has_leapt in leaps.items() if has_leapt}
    theirs, everyones = sum(rises[rank] for rank in suspects), sum(rises.values())
    if 2 * len(suspects) > len(rises) or theirs < _SHARE * everyones:
        return {}
    step = divergence.lasting[0].number
    return dict.fromkeys(suspects, f"Its own loss was the first to rise, in step {step}.")


def _of_all_ranks(own: float | None, peers: Peers) -> dict[int, float]:
    """By rank, the values of those that have one."""
    table = torch.full((world_size(),), -math.inf, dtype=torch.float64, device=devices.CPU)
    if own is not None:
        table[this_rank()] = own
    values = enumerate(peers.largest(table).tolist())
    return {rank: value for rank, value in values if value != -math.inf}
