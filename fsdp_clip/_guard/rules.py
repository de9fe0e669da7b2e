"""Rules, which set thresholds from the run's own norms."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._core import devices
from .._core.arguments import non_negative, real_number, whole_number

RuleState = dict[str, Tensor]


class Rule:
    """Sets a threshold for each group from the norms that the run has had so far.

    Subclass it, and give an instance to `GradClipper` as `max_norm` or `skip_above`. As
    `skip_loss_above`, it gets the loss in place of a norm. Use tensor operations only: looking at a
    value costs a host sync. Keep nothing on `self` that changes, because the clipper owns the
    state, saves it, and discards that of a skipped step.
    """

    _epsilon: ClassVar[float] = 0.0  # added to a norm before a threshold is divided by it
    _clip_by: ClassVar[str | None] = None  # the groups that it needs unless it is given others
    _only_clips: ClassVar[bool] = False  # its thresholds are too low to skip by

    def init(self, count: int) -> dict[str, Tensor]:
        """Return the first state, whose keys, shapes and dtypes must then never change.

        Args:
            count: The number of groups, or 1 without `clip_by`.
        """
        return {}

    def update(self, norms: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute this step's thresholds.

        Args:
            norms: One for each group, in a vector. They may be non-finite.
            state: What `init` or the last accepted `update` has returned.

        Returns:
            A threshold for each norm, and the new state. A norm n above its threshold t is scaled
            by t / n. A NaN or negative threshold skips the step.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no update(norms, state). Define it to return the "
            "thresholds and the new state."
        )


def _zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _unless_zero(norms: Tensor, new: RuleState, old: RuleState) -> RuleState:
    """The new state, but the old one for groups whose norm is 0, which tells nothing of its scale.

    Tied rewards, an idle expert and the first step of LoRA all give such a norm.
    """
    if devices.is_host(norms.device) and all(abs(norm) > 0 for norm in norms.tolist()):
        return new
    seen = norms.abs() > 0  # a loss may be negative
    return {
        key: torch.where(seen.view(-1, *[1] * (value.ndim - 1)), value, old[key])
        for key, value in new.items()
    }


_SIGMAS_WARMUP = 16  # values to record before there is a threshold
_LEAST_SIGMA = 0.05  # as a share of the mean, or a very steady run would skip on noise


@dataclass(frozen=True)
class Sigmas(Rule):
    """The mean of the recent norms plus `k` standard deviations. It is made for `skip_above`.

    A norm above the threshold is recorded as the threshold, so that one spike does not hide the
    next, and a lasting rise is still followed.

    Args:
        k: How many standard deviations above the mean make a spike.
        window: How many norms to remember. It is at least 16, and there is no threshold before.
        floor: The least threshold. As `skip_above`, it defaults to the clipper's `max_norm` if that
            is one finite number or tensor, and else to 0. So a run whose norms are mostly tiny, as
            in reinforcement learning, does not skip the few steps that carry a signal. As
            `skip_loss_above`, it has none by default.
    """

    k: float = 6.0
    window: int = 128
    _: KW_ONLY
    floor: float | None = None

    def __post_init__(self) -> None:
        if not 0 < real_number(self.k, "k") < math.inf:
            raise ValueError(f"k must be finite and above 0, not {self.k}.")
        whole_number(self.window, "window", _SIGMAS_WARMUP)
        if self.floor is not None and not 0 <= real_number(self.floor, "floor") < math.inf:
            raise ValueError(f"floor must be finite and 0 or more, not {self.floor}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"floor": 0.0, **state})  # the second release had none

    def _with_floor(self, floor: float | Tensor) -> Sigmas:
        """A copy with this floor, for one step. The constructor would sync to check a tensor."""
        rule = copy.copy(self)
        object.__setattr__(rule, "floor", floor)
        return rule

    def init(self, count: int) -> RuleState:
        return _empty_window(count, self.window)

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        values, recorded = state["values"], state["recorded"]
        floor = 0.0 if self.floor is None else self.floor
        size = recorded.clamp(1, self.window)
        mean = values.sum(1) / size
        deviations = (values - mean[:, None]) * _is_recorded(state)
        sigma = (deviations.square().sum(1) / size).sqrt().maximum(_LEAST_SIGMA * mean.abs())
        thresholds = (mean + self.k * sigma).clamp(min=floor)
        if devices.is_host(norms.device) and min(recorded.tolist()) >= _SIGMAS_WARMUP:
            new = _with_recorded(state, norms.minimum(thresholds))
            return thresholds, _unless_zero(norms, new, state)

        thresholds = thresholds.masked_fill(recorded < _SIGMAS_WARMUP, math.inf)
        new = _with_recorded(state, norms.minimum(thresholds))
        # No threshold has held back the first values, so they are capped once, in hindsight.
        sizes = new["values"][:, :_SIGMAS_WARMUP].abs()
        median = sizes.sort(1).values[:, (_SIGMAS_WARMUP - 1) // 2]
        cap = torch.where(
            new["recorded"] == _SIGMAS_WARMUP, (10 * median).clamp(min=floor), math.inf
        )
        new["values"] = new["values"].minimum(cap[:, None])
        return thresholds, _unless_zero(norms, new, state)


ZCLIP_STATISTICS = ("norm_count", "norm_mean", "norm_variance")


@dataclass(frozen=True)
class ZClip(Rule):
    """Pulls a spike back to the run's moving mean, the harder the larger (Kumar et al., 2025).

    Args:
        max_norm: The threshold during warm-up, and a cap after it. `None` lifts both.
        alpha: How much of the moving mean and variance each step keeps.
        z_threshold: How many standard deviations above the mean make a spike.
        warmup_steps: How many norms to collect before adapting.
        restart_after: Warm up again after this many spikes in a row. Without it, a lasting rise far
            beyond the deviation is clipped for good.
    """

    max_norm: float | None = 1.0
    alpha: float = 0.97
    z_threshold: float = 2.5
    warmup_steps: int = 25
    restart_after: int | None = None

    _epsilon = 1e-6
    _only_clips = True

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            non_negative(self.max_norm, "max_norm")
        if not 0 <= real_number(self.alpha, "alpha") <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}.")
        if not 0 < real_number(self.z_threshold, "z_threshold") < math.inf:
            raise ValueError(f"z_threshold must be finite and above 0, not {self.z_threshold}.")
        whole_number(self.warmup_steps, "warmup_steps", 1)
        if self.restart_after is not None:
            whole_number(self.restart_after, "restart_after", 1)

    def init(self, count: int) -> RuleState:
        keys = (*ZCLIP_STATISTICS, "spikes_in_a_row") if self.restart_after else ZCLIP_STATISTICS
        return {key: _zeros(count) for key in keys}

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        count, mean, variance = (state[key] for key in ZCLIP_STATISTICS)
        count = count * (mean > 0)  # a stored state may come from a warm-up of zeros
        cap = math.inf if self.max_norm is None else float(self.max_norm)
        warm = count >= self.warmup_steps
        sigma = variance.sqrt()
        z = (norms - mean) / (sigma + self._epsilon)
        spike = warm & (z > self.z_threshold)
        target = torch.where(spike, mean + self.z_threshold**2 * sigma / z, norms)
        thresholds = torch.where(warm & (norms < math.inf), target.clamp(max=cap), cap)

        # At a rate of 1/n this is Welford's update, so the warm-up's norms need not be stored.
        rate = torch.where(warm, 1 - self.alpha, (count + 1).reciprocal())
        new_mean = mean + rate * (target - mean)
        spread = (target - new_mean) * (target - torch.where(warm, new_mean, mean))
        statistics = count + 1, new_mean, (1 - rate) * variance + rate * spread
        new = dict(zip(ZCLIP_STATISTICS, statistics, strict=True))
        if self.restart_after:
            new["spikes_in_a_row"] = streak = (state["spikes_in_a_row"] + 1) * spike
            goes_on = streak < self.restart_after
            new = {key: value * goes_on for key, value in new.items()}
        return thresholds, _unless_zero(norms, new, state)


@dataclass(frozen=True)
class AdaGC(Rule):
    """Clips each group to `ratio` times its own average norm (Wang et al., 2025).

    `clip_by` defaults to "parameters".

    Args:
        ratio: How far above its average a norm may lie.
        beta: How much of the average each step keeps.
        warmup_steps: For this many steps, all groups are clipped together. A group's average then
            starts at the smallest clipped norm that it had.
        warmup_max_norm: The threshold during those steps.
        restart_after: After this many steps in a row at over twice its threshold, a group's
            average jumps to its norm. The paper lacks this, which `None` follows. Its averages
            grow by 0.04% a step at most, so that the A matrices of LoRA never train.
    """

    ratio: float = 1.04
    beta: float = 0.99
    warmup_steps: int = 100
    warmup_max_norm: float = 1.0
    restart_after: int | None = 25

    _clip_by = "parameters"
    _only_clips = True

    def __post_init__(self) -> None:
        if not 0 < real_number(self.ratio, "ratio") < math.inf:
            raise ValueError(f"ratio must be finite and above 0, not {self.ratio}.")
        if not 0 <= real_number(self.beta, "beta") <= 1:
            raise ValueError(f"beta must be between 0 and 1, not {self.beta}.")
        whole_number(self.warmup_steps, "warmup_steps", 0)
        if not real_number(self.warmup_max_norm, "warmup_max_norm") > 0:
            raise ValueError(f"warmup_max_norm must be above 0, not {self.warmup_max_norm}.")
        if self.restart_after is not None:
            whole_number(self.restart_after, "restart_after", 1)

    def init(self, count: int) -> RuleState:
        return {
            "average": _zeros(count),  # 0 until the group has had a norm
            "far_above": _zeros(count, dtype=torch.int64),
            "steps": _zeros(dtype=torch.int64),
        }

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        average, warming = state["average"], state["steps"] < self.warmup_steps
        unknown = average == 0
        together = norms * (self.warmup_max_norm / vector_norm(norms)).clamp(max=1)
        apart = (self.ratio * average).masked_fill(unknown, math.inf)
        thresholds = torch.where(warming, together, apart)

        clipped = norms.minimum(thresholds)
        moved = self.beta * average + (1 - self.beta) * clipped
        average = torch.where(
            unknown, clipped, torch.where(warming, average.minimum(clipped), moved)
        )
        streak = (state["far_above"] + 1) * ((norms > 2 * thresholds) & ~warming)
        if self.restart_after:
            restarts = streak >= self.restart_after
            average, streak = torch.where(restarts, norms, average), streak.masked_fill(restarts, 0)
        new = _unless_zero(norms, {"average": average, "far_above": streak}, state)
        return thresholds, {**new, "steps": state["steps"] + 1}


@dataclass(frozen=True)
class AutoClip(Rule):
    """Clips to a percentile of the recent norms, this step's included (Seetharaman et al., 2020).

    Args:
        percentile: From 0 to 100, interpolated linearly. At 10, about nine steps in ten clip.
        window: How many norms to remember. The paper keeps all of them.
    """

    percentile: float = 10.0
    window: int = 1000

    _only_clips = True

    def __post_init__(self) -> None:
        if not 0 <= real_number(self.percentile, "percentile") <= 100:
            raise ValueError(f"percentile must be between 0 and 100, not {self.percentile}.")
        whole_number(self.window, "window", 1)

    def init(self, count: int) -> RuleState:
        return _empty_window(count, self.window)

    def update(self, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        new = _unless_zero(norms, _with_recorded(state, norms), state)
        ordered = new["values"].masked_fill(~_is_recorded(new), math.inf).sort(1).values
        last = (new["recorded"].clamp(1, self.window) - 1).to(norms.dtype)
        place = (last * self.percentile / 100)[:, None]
        low, high = (ordered.gather(1, index.long()) for index in (place.floor(), place.ceil()))
        return low.where(low == high, low.lerp(high, place.frac()))[:, 0], new


def _empty_window(count: int, window: int) -> RuleState:
    """The state of a ring buffer with the last `window` values of each group."""
    return {"values": _zeros(count, window), "recorded": _zeros(count, dtype=torch.int64)}


def _window_positions(state: RuleState) -> Tensor:
    window, device = state["values"].size(1), state["values"].device
    return devices.kept((torch.arange, window), device, lambda: torch.arange(window, device=device))


def _is_recorded(state: RuleState) -> Tensor:
    """Which of the values have been recorded."""
    return _window_positions(state) < state["recorded"][:, None]


def _with_recorded(state: RuleState, values: Tensor) -> RuleState:
    """The state after each group has recorded its value, in place of its oldest if need be."""
    ring, recorded = state["values"], state["recorded"]
    is_next = _window_positions(state) == recorded[:, None] % ring.size(1)
    return {"values": torch.where(is_next, values[:, None], ring), "recorded": recorded + 1}


def first_state(rule: Rule, count: int) -> RuleState:
    state = rule.init(count)
    if not (
        isinstance(state, Mapping)
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items())
    ):
        raise TypeError(f"{type(rule).__name__}.init must return a dict from names to tensors.")
    return {key: value.detach().clone() for key, value in state.items()}


def run_rule(rule: Rule, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
    """Call `rule.update`, and check a user's result. Neither `norms` nor `state` changes."""
    if str(type(rule).update.__module__).startswith("fsdp_clip."):
        return rule.update(norms, state)
    result: Any = rule.update(norms.clone(), {key: value.clone() for key, value in state.items()})
    name = f"{type(rule).__name__}.update"
    if not (
        isinstance(result, (tuple, list))
        and len(result) == 2
        and isinstance(result[0], Tensor)
        and isinstance(result[1], Mapping)
    ):
        raise TypeError(f"{name} must return a pair: a tensor of thresholds, and the new state.")
    thresholds, new = result
    if thresholds.shape != norms.shape:
        raise ValueError(
            f"{name} must return one threshold for each norm, in the shape {tuple(norms.shape)}, "
            f"but its shape is {tuple(thresholds.shape)}."
        )
    if _forms(new) != _forms(state):
        raise ValueError(
            f"{name} must return a state with the keys, shapes and dtypes of init's, "
            f"{_forms(state)}, but it returned {_forms(new)}."
        )
    moved = {key: devices.move(value, norms.device) for key, value in new.items()}
    return devices.move(thresholds, norms.device).to(norms.dtype), moved


def run_skipping_rule(
    rule: Rule, value: Tensor, state: RuleState, default_floor: Callable[[], float | Tensor]
) -> tuple[Tensor, RuleState]:
    """The 0-dim limit for a norm or a loss, which `value` holds as a vector of one."""
    if isinstance(rule, Sigmas) and rule.floor is None:
        rule = rule._with_floor(default_floor())
    limits, new_state = run_rule(rule, value, state)
    return limits[0], new_state


def _forms(state: Mapping[str, Any]) -> dict[str, object]:
    return {
        key: (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else type(value)
        for key, value in state.items()
    }
