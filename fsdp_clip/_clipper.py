"""`GradClipper`: the engine with a memory, and one decision for all ranks and optimizers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import _devices, _optimizers, _readers, _zclip
from ._entry import entry_point, non_negative, norm_limit, norm_order, only_measures
from ._explain import Explanation, explain
from ._labels import Labels, Track, rule_for
from ._layout import Group
from ._measure import Norms, measure
from ._missed import check_list_is_current, warn_if_missed
from ._plan import Plan, Scope
from ._readers.reading import Reading
from ._result import ClipResult, LabelNorms
from ._scale import coefficient, scale_
from ._selection import Parameters, Selection
from ._state import State
from ._zclip import ZClip


class GradClipper:
    """Clips gradients, skips bad steps on all ranks at once, and says where a spike came from.

    Args:
        parameters: As for `clip_grad_norm_`. Modules are followed as they change; a list is not.
        max_norm: A number, a 0-dim tensor or a `ZClip`.
        norm_type, pp_mesh, process_group: As for `clip_grad_norm_`.
        track: "parameters", "layers", or a function from a parameter's name to a label or None.
            With it, every rank must construct the clipper, as they agree on the labels.
        skip_above: Skip steps whose norm is above this. Non-finite ones are always skipped.
        max_consecutive_skips: Raise on every rank after more skips in a row than this. Costs
            one host sync a step.
    """

    def __init__(
        self,
        parameters: Parameters,
        max_norm: float | Tensor | ZClip,
        norm_type: float = 2.0,
        *,
        pp_mesh: Group | None = None,
        process_group: Group | None = None,
        track: Track | None = None,
        skip_above: float | None = None,
        max_consecutive_skips: int | None = None,
    ) -> None:
        self._state = State()
        self._max_norm: float | Tensor | ZClip = math.inf
        self.max_norm = max_norm
        self._order = norm_order(norm_type)
        self._skip_above = (
            math.inf if skip_above is None else non_negative(skip_above, "skip_above")
        )
        self._patience = max_consecutive_skips
        if not (
            self._patience is None or (isinstance(self._patience, int) and self._patience >= 0)
        ):
            raise ValueError(
                f"max_consecutive_skips must be an int of 0 or more, not {self._patience!r}."
            )
        self._selection = Selection(parameters)
        self._groups = pp_mesh, process_group
        self._last: ClipResult | None = None
        self._labels: Labels | None = None
        tree, scope = self._selection.tree(), Scope.of(*self._groups)
        if track is not None:
            rule = rule_for(track)
            if self._selection.tensors:
                raise ValueError("track needs names, which bare tensors lack. Pass their module.")
            reading = _readers.read(tree, by_parameter=True)
            self._labels = Labels(rule, reading, Plan(reading, scope, self._order))

    @property
    def max_norm(self) -> float | Tensor | ZClip:
        """The threshold. One `ZClip` assigned in place of another inherits its statistics."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: float | Tensor | ZClip) -> None:
        if not isinstance(value, ZClip):
            norm_limit(value)
            if isinstance(self._max_norm, ZClip):
                self._state.statistics.zero_()
        self._max_norm = value

    @entry_point
    def clip_(self) -> ClipResult:
        """Clip the gradients. A non-finite norm leaves them as they are, and sets `skipped`."""
        return self._clip((), None, look=False)[0]

    @entry_point
    def step(
        self, optimizers: Optimizer | Iterable[Optimizer], scaler: GradScaler | None = None
    ) -> ClipResult:
        """Unscale, clip, step every optimizer or none, and update the scaler.

        `zero_grad` and the scheduler stay with the caller.
        """
        optimizers = _optimizers.as_list(optimizers)
        fused = all(map(_optimizers.can_skip_on_device, optimizers))
        result, skipped = self._clip(optimizers, scaler, look=not fused)
        if scaler is not None:
            scaler.update()
        if skipped is None:
            _optimizers.step_unless(optimizers, result.skipped)
        elif not skipped:
            for optimizer in optimizers:
                optimizer.step()
        return result

    @entry_point
    def explain(self, top: int = 10) -> Explanation:
        """Name the non-finite gradients, and the `top` largest. Every rank must call this.

        Call it before `zero_grad`. After a clip, it gives the norms from before that clip.
        """
        if not isinstance(top, int) or top < 0:
            raise ValueError(f"top must be an int of 0 or more, not {top!r}.")
        reading = _readers.read(self._selection.follow(), by_parameter=True)
        scope = Scope.of(*self._groups)
        warn_if_missed(self._selection, reading, scope.pipelined)
        return explain(reading, scope, self._order, top, self._last)

    def state_dict(self) -> dict[str, Tensor]:
        """The counts and `ZClip`'s statistics, as 0-dim CPU tensors that are equal on all ranks."""
        return self._state.save(isinstance(self._max_norm, ZClip))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`. If it does not fit, this raises and changes nothing."""
        self._state.load(state, isinstance(self._max_norm, ZClip))

    def _clip(
        self, optimizers: Sequence[Optimizer], scaler: GradScaler | None, look: bool
    ) -> tuple[ClipResult, bool | None]:
        """The result, and whether to skip if the host has looked, as it does under `look`."""
        limit = self._max_norm if isinstance(self._max_norm, ZClip) else norm_limit(self._max_norm)
        reading, plan = self._plan()
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        if optimizers:
            guarded = _optimizers.check_guarded(optimizers, reading, scaler is not None)
            # A flag that a fused optimizer copies to the CPU may arrive after it is read.
            look |= not guarded or len(plan.devices) > 1 or _devices.is_host(plan.device)
        if scaler:
            _optimizers.unscale(scaler, optimizers, reading, plan)

        labels = self._labels
        norms = measure(plan, len(labels.slots), labels.index) if labels else measure(plan)
        result, scale, finite = self._decide(norms, limit)
        self._last = result
        if scaler:
            _optimizers.report_overflow(scaler, optimizers, ~finite)
        streak = int(self._state.streak) if look or self._patience is not None else None
        if streak and self._patience is not None and streak > self._patience:
            if scaler:
                scaler.update()
            raise RuntimeError(
                f"{streak} steps in a row were skipped, more than max_consecutive_skips="
                f"{self._patience}. The last norm was {result.total_norm.item():.4g}; explain() "
                "names the parameters that it came from."
            )
        if not only_measures(limit):
            scale_(plan.runs, scale)
        return result, None if streak is None else streak > 0

    def _plan(self) -> tuple[Reading, Plan]:
        labels = self._labels
        by_parameter = labels is not None or self._order <= 0
        reading = _readers.read(self._selection.follow(), by_parameter=by_parameter)
        slots = labels.slots_of(reading) if labels else None
        plan = Plan(reading, Scope.of(*self._groups), self._order, slots=slots)
        if self._selection.tensors:
            check_list_is_current(reading, alone=not (plan.route.legs or plan.route.row_legs))
        warn_if_missed(self._selection, reading, plan.scope.pipelined)
        return reading, plan

    def _decide(
        self, norms: Norms, limit: float | Tensor | ZClip
    ) -> tuple[ClipResult, Tensor, Tensor]:
        """The result, the scale in full precision, and whether the norm is finite."""
        norm, state = norms.by_slot[0], self._state
        state.move_to(norm.device)
        finite = norm < math.inf
        accepted = finite if self._skip_above == math.inf else norm <= self._skip_above
        if isinstance(limit, ZClip):
            limit = _zclip.advance(limit, state.statistics, norm, accepted)
            scale = torch.where(finite & (limit < norm), coefficient(limit, norm), 1)
        else:
            scale = torch.where(finite, coefficient(limit, norm), 1)
        if isinstance(limit, Tensor):
            threshold = _devices.move(limit, norm.device).to(norms.dtype, copy=True)
        else:
            threshold = torch.full((), limit, dtype=norm.dtype, device=norm.device).to(norms.dtype)
        skipped, clipped = ~accepted, scale < 1
        by_slot = norms.by_slot.to(norms.dtype)
        result = ClipResult(
            by_slot[0],
            threshold,
            scale.to(norms.dtype),
            clipped,
            skipped,
            LabelNorms(self._labels.slots if self._labels else {}, by_slot),
            by_slot,
            state.count(accepted, skipped, clipped),
        )
        return result, scale, finite
