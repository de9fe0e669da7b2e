"""The course of a guarded step: check, unscale, measure, decide, report, scale, and step.

`GradClipper` is the public face of a `Guard`. Diagnostics are imported when an option or an error
first needs them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._core import devices
from .._core.arguments import (
    Factors,
    MultiplyBy,
    Selection,
    only_measures,
    parameters_in,
    skip_flag,
)
from .._core.gradients import Gradients, gradients_of
from .._core.internals import fake_mode
from .._core.labels import Labels
from .._core.layout import Scope, world_size
from .._core.model import Model
from .._core.norms import Norms, check_order, measure
from .._core.peers import PeersCheck, check_can_reach, replicas_of
from .._core.slots import LOSS_ENTRY, RANK_ENTRY, Columns
from .._reports import Context, Explanation, Incident
from .decide import Decision, decide
from .loss import Loss, Losses, loss_entry
from .optimizers import (
    RecentOptimizers,
    can_skip_on_device,
    check_not_accumulating,
    check_unclipped,
    drop_unowned,
    step_unless,
)
from .options import (
    ASSIGNABLE,
    Limit,
    Options,
    checked_max_norm,
    checked_max_skips,
    checked_skip_above,
    checked_skip_loss_above,
    checked_step_number,
)
from .rules import Rule, run_rule
from .scaling import LossScaling
from .skips import SkipStreak, SpikeRate
from .state import State
from .statistics import RunningStatistics
from .step import ClipResult, Step, memory_of, record, versions_of

if TYPE_CHECKING:
    from .._diagnostics.blame import Blame
    from .reporter import Reporter


class Guard:
    """All that a `GradClipper` keeps between steps. Making one does not look at the model.

    Args:
        labels: Those of `track` and `clip_by`, on which the ranks have agreed.
    """

    def __init__(self, selection: Selection, options: Options, labels: Labels | None) -> None:
        self.selection, self.options, self.labels = selection, options, labels
        tracked, groups = (labels.tracked, labels.groups) if labels else ([], [])
        self._tracked = {label: index for index, label in enumerate(tracked, 1)}
        self._groups = {label: index for index, label in enumerate(groups)}
        self.state = State(groups)
        self.statistics = RunningStatistics()
        self.check_peers = PeersCheck()
        self.streak = SkipStreak()
        self.replays = 0  # of a closure
        self._spikes = SpikeRate()
        self._has_seen_a_loss = False
        self._recent_optimizers = RecentOptimizers()
        self._tried_rules: tuple[object, ...] = ()
        self._last: Decision | None = None
        self._last_memory: object = None  # of the gradients as that step left them
        self._last_versions: object = None
        for name in ASSIGNABLE:
            self.assign(name, getattr(options, name))

        self.blame: Blame | None = None
        self.reporter: Reporter | None = None
        if options.blame or options.watch_ranks:
            from .._diagnostics import blame

            self.blame = blame.Blame(selection)
        if options.reports_skips or options.watch_ranks or options.watch_loss:
            self.start_reporting()

    def start_reporting(self) -> Reporter:
        if self.reporter is None:
            from .reporter import Reporter

            self.reporter = Reporter(self.options)
        return self.reporter

    def assign(self, name: str, value: Any) -> None:
        """Check and set one of the options that may change between steps."""
        if name == "max_norm":
            self.state.use(name, checked_max_norm(value, list(self._groups)))
        elif name == "skip_above":
            self._skip_limit = checked_skip_above(value)
            self.state.use(name, self._skip_limit)
        elif name == "skip_loss_above":
            self._loss_limit = checked_skip_loss_above(value)
            self.state.use(name, self._loss_limit)
        else:
            self.streak.limit = checked_max_skips(value)
        options = self.options
        setattr(options, name, value)
        self.needs_loss = options.watch_loss or options.skip_loss_above is not None
        self._skips_spikes = options.skip_above is not None or options.skip_loss_above is not None

    def load(self, state: Mapping[str, Any]) -> None:
        self.state.load(state)
        self.streak.start(int(float(state["consecutive_skips"])))
        self.statistics.save()  # torch.distributed.checkpoint has loaded the model's in place
        if self.reporter:
            self.reporter.start_attempt()

    def judge(
        self,
        optimizers: Sequence[Optimizer] | None,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        multiply_by: MultiplyBy,
        loss: Loss,
        step_number: int | None,
        sync: bool = False,
    ) -> Step:
        """The first half of a step: unscale, measure and decide.

        It syncs with the host if `sync` says so, or if an option or an optimizer needs that.
        """
        options = self.options
        gradients = self._checked_gradients(optimizers, skip, multiply_by)
        scaling = LossScaling(scaler, optimizers or (), gradients) if scaler else None
        limit = checked_max_norm(options.max_norm, list(self._groups))
        device, order = gradients.device, options.norm_type
        flag, number = skip_flag(skip, device), checked_step_number(step_number)
        entry = loss_entry(loss, device) if self.needs_loss else []
        sync = sync or options.reports_skips
        if optimizers is not None:
            sync = sync or not can_skip_on_device(optimizers, gradients)
        if (sync or options.watch_ranks or options.watch_loss) and devices.is_capturing(device):
            raise RuntimeError(
                "This step needs a host sync, which a CUDA graph cannot capture. Call clip_, or "
                "step with fused optimizers that have stepped before, and leave out on_skip, "
                "incident_log, watch_loss, stop_on_divergence and watch_ranks."
            )
        self.state.move_to(device)
        if scaling:
            self._try_rules(limit, device)  # on all ranks alike, though only some may defer
            if not scaling.defer_unscaling(order):
                scaling.unscale_()

        replicas = replicas_of(gradients, order)
        local_norms = self.blame.close_step(gradients) if self.blame else None
        own_norm: float | Tensor = 0.0
        if local_norms and (options.watch_ranks or options.watch_loss):
            own_norm = local_norms.unscaled(device, scaling.loss_scale if scaling else None)
        if local_norms and options.watch_ranks:
            entry = [*local_norms.rank_entry(own_norm, gradients), *entry]
        norms = measure(gradients, order, flag, replicas, entry)
        losses = self._losses_in(norms, loss is not None) if self.needs_loss else None
        decision = decide(norms, limit, self._skip_limit, self.state, losses)
        result = record(decision, self.state, self._tracked, self._groups, order, self.replays)

        self.statistics.after_step(gradients.model, result.skipped)
        if scaling:
            scaling.set_verdict(decision.finite)
        needs_scaling = bool(gradients.factors) or not only_measures(limit)
        step = Step(
            gradients,
            optimizers,
            scaling,
            local_norms,
            needs_scaling,
            decision,
            result,
            number,
            own_norm,
        )
        if sync:
            step.skips_in_a_row, step.is_spike = self._read_skips(decision)
        elif self._skips_spikes and devices.is_host(device):
            _, step.is_spike = self._read_skips(decision)  # which is free here
        if scaling and step.skips_in_a_row:
            scaling.catch_up_()
        return step

    def apply(self, step: Step, context: Context, incident: Incident | None = None) -> ClipResult:
        """The second half: report the step, and scale its gradients.

        Args:
            incident: The step's own, if a closure's second run has made it already.
        """
        result, scaling = step.result, step.scaling
        if step.is_spike is not None:
            self._spikes.add(step.is_spike)
        self._last = None  # `on_skip` may call `explain`, or raise
        self.streak.add_step(step.skips_in_a_row, step.given_number)
        with scaling.updating_on_error() if scaling else contextlib.nullcontext():
            try:
                if self.reporter:
                    ends = step.skips_in_a_row and self.streak.is_too_long(self.state, True)
                    last_good = self._last_good_step(step.number()) if ends else None
                    result = self.reporter.after_step(step, context, incident, last_good)
                # This is asked anew, as `on_skip` may have raised the limit.
                if self.streak.is_too_long(self.state, is_known=step.skips_in_a_row is not None):
                    reason, model = step.reason(), step.gradients.model
                    last_good = self._last_good_step(step.number())
                    explanation = self._explain(step.gradients, step.local_norms)
                    raise self.streak.error(reason, step.decision, last_good, explanation, model)
            finally:
                if step.optimizers is not None:
                    in_use = self._recent_optimizers.with_call(step.optimizers)
                    drop_unowned(step.gradients, in_use, step.skipped)
        step.scale_gradients_()
        self._last, self._last_memory = step.decision, memory_of(step.gradients)
        self._last_versions = versions_of(step.gradients)
        return result

    def apply_and_step(
        self, step: Step, context: Context, incident: Incident | None = None
    ) -> ClipResult:
        """`apply`, and then update the loss scale, and step every optimizer or none."""
        result = self.apply(step, context, incident)
        with step.scaling.stepping() if step.scaling else contextlib.nullcontext():
            step_unless(step.optimizers or (), step.skipped)
        self._last_versions = versions_of(step.gradients)  # fused optimizers write to the gradients
        return result

    def explain(self, top: int = 10) -> Explanation:
        """See `GradClipper.explain`."""
        scope = self.options.scope
        model = Model(self.selection, pipelined=scope.pipelined)
        gradients = self._gradients_of(model, scope, steps=False, has_skip=False)
        gradients.check_complete(scope.pipelined)
        now = memory_of(gradients), versions_of(gradients)
        last = self._last if now == (self._last_memory, self._last_versions) else None
        local_norms = self.blame.local_norms(gradients) if self.blame else None
        return self._explain(gradients, local_norms, top, last)

    def _explain(
        self, gradients: Gradients, local_norms: Any, top: int = 10, last: Decision | None = None
    ) -> Explanation:
        from .._diagnostics.explain import LastClip, explain

        clip = None
        if last:
            scales = torch.as_tensor(last.scales, dtype=last.norms.dtype, device=devices.CPU)
            groups = self.labels if self._groups else None
            clip = LastClip(last.norms, scales.reshape(-1).tolist(), groups)
        return explain(gradients, self.options.norm_type, local_norms, top, clip)

    def check_replayed_steps(self, step_number: int) -> None:
        """Raise if a replayed CUDA graph, which runs none of our code, has only been skipping."""
        if (last := self._last) and self.streak.is_too_long(self.state):
            model = Model(self.selection, checked=False)
            last_good = self._last_good_step(step_number)
            raise self.streak.error(last.reason(), last, last_good, self.explain(), model)

    def _last_good_step(self, now: int) -> int:
        """For a run that only skips. It may have diverged before its first skip."""
        before_skips = self.streak.last_good_step(now)
        before_rise = self.reporter.last_good_step() if self.reporter else None
        return before_skips if before_rise is None else min(before_skips, before_rise)

    def _losses_in(self, norms: Norms, has_own: bool) -> Losses:
        """Raise on all ranks if none has a loss at first, or the options would guard nothing."""
        assert norms.entries is not None
        losses = Losses.of(norms.entries)
        if not (self._has_seen_a_loss or fake_mode() or devices.is_capturing(losses.mean.device)):
            if not (has_own or losses.ranks):
                raise ValueError(
                    "skip_loss_above, watch_loss and stop_on_divergence need the loss, but no rank "
                    "has one. Pass loss= to this call, or return it from the closure. Under "
                    "Accelerate, call accelerator.backward."
                )
            self._has_seen_a_loss = True
        if self._loss_limit is None:
            return losses
        return losses.judged(self._loss_limit, self.state.loss_rule)

    def _checked_gradients(
        self, optimizers: Sequence[Optimizer] | None, skip: object, multiply_by: MultiplyBy
    ) -> Gradients:
        """This step's gradients. Whatever is wrong with the call raises here."""
        check_not_accumulating(optimizers or ())
        held, scope = list(parameters_in(optimizers or ())), self.options.scope
        model = Model(self.selection, held, pipelined=scope.pipelined)
        factors, steps = Factors.of(multiply_by, self.selection), optimizers is not None
        gradients = self._gradients_of(model, scope, steps, skip is not None, factors)
        route = gradients.plan.route
        check_unclipped(model, held, multiplied=factors is not None)
        check_order(route, self.options.norm_type)
        if model.tensors and gradients.gradless:
            gradients.plan.missing.check_kept_list(model, gradients.gradless, route)
        if self.options.watch_ranks and any(axis.foreign for axis in route.everyone):
            raise ValueError(
                "watch_ranks needs the global rank of each member, which a group made outside "
                "torch.distributed does not tell. Pass blame=True in its place."
            )
        if self.needs_loss and any(axis.foreign for axis in route.everyone):
            raise ValueError(
                "The loss cannot travel over a group made outside torch.distributed. Leave out "
                "skip_loss_above, watch_loss and stop_on_divergence, and pass skip=loss > limit."
            )
        self.check_peers(model, route, gradients.device)
        if skip is not None:
            check_can_reach(gradients, "skip")
        if self.needs_loss:
            option = "watch_loss" if self.options.watch_loss else "skip_loss_above"
            check_can_reach(gradients, option)
        gradients.check_complete(scope.pipelined)
        return gradients

    def _gradients_of(
        self,
        model: Model,
        scope: Scope,
        steps: bool,
        has_skip: bool,
        factors: Factors | None = None,
    ) -> Gradients:
        entry = RANK_ENTRY * self.options.watch_ranks + LOSS_ENTRY * self.needs_loss
        columns = Columns.of(
            pipelined=scope.pipelined,
            tracked=len(self._tracked),
            groups=len(self._groups),
            weights=bool(self.options.track_weights),
            # Another rank's optimizers may have some, and all ranks must reduce the same columns.
            unclipped=steps or scope.pipelined,
            skip=has_skip,
            entries=entry * world_size() if entry else 0,
        )
        by_parameter = self.options.norm_type <= 0
        return gradients_of(
            model,
            scope,
            columns=columns,
            labels=self.labels,
            by_parameter=by_parameter,
            factors=factors,
        )

    def _read_skips(self, decision: Decision) -> tuple[int, bool | None]:
        """The skips in a row, and whether this one is a spike. This is the step's one host sync."""
        streak = self.state.consecutive_skips()
        if not self._skips_spikes:
            return int(streak), None
        count, is_spike = devices.read(
            [streak, torch.as_tensor(decision.is_spike, device=streak.device)]
        )
        return int(count), bool(count and is_spike)

    def _try_rules(self, limit: Limit, device: torch.device) -> None:
        """Run each new rule once on dummy norms, so that a faulty one raises before unscaling."""
        rules = limit, self._skip_limit, self._loss_limit
        states = self.state.clip_rule, self.state.skip_rule, self.state.loss_rule
        for rule, state, count in zip(rules, states, (len(self._groups) or 1, 1, 1), strict=True):
            if isinstance(rule, Rule) and not any(rule is tried for tried in self._tried_rules):
                norms = torch.ones(count, dtype=devices.widest(device), device=device)
                run_rule(rule, norms, state)
        self._tried_rules = rules
