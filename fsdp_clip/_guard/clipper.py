"""`GradClipper`: clip, and take one decision for all ranks and optimizers."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._base import devices
from .._base.arguments import norm_order, only_measures, skip_flag, whole_number
from .._base.entry import entry_point
from .._diagnose import peers, watch
from .._diagnose.blame import Blame
from .._diagnose.context import Context
from .._diagnose.explain import Explanation, LastClip, explain
from .._diagnose.incidents import Incident, prepared_log
from .._engine import reach
from .._engine.buffer import Columns
from .._engine.factors import Factors, MultiplyBy
from .._engine.gradients import Gradients, gradients_of, named_gradients
from .._engine.labelers import ByName, Labeling, labeler_for
from .._engine.labels import Labels
from .._engine.measure import Norms, check_order, measure
from .._engine.missed import check_gradients, check_list_is_current
from .._engine.scale import scale_groups_
from .._model.model import Model
from .._model.selection import Parameters, Selection, parameters_in
from .._ranks import exchange
from .._ranks.axis import Group, this_rank, world_size
from .._ranks.layout import Scope
from .._rules.rule import Rule
from .._torch.absent import needed_by
from .._torch.modes import never_compiled
from .._torch.scaler import switched_off
from . import gate, limits, on_host, pickling, scaling
from . import optimizers as stepping
from .decide import decide
from .limits import MaxNorm, SkipAbove
from .optimizers import Optimizers
from .record import Attempt, Outcome, record, stamp_of
from .reporter import Reporter
from .rerun import Closure, Rerun
from .result import ClipResult
from .spikes import SpikeRate
from .state import State
from .statistics import RunningStatistics
from .streak import Streak

_FIXED_OPTIONS = frozenset(
    "parameters norm_type pp_mesh process_group track clip_by on_skip incident_log blame "  # noqa: SIM905
    "track_weights watch_ranks".split()
)


class _LastStep(NamedTuple):
    outcome: Outcome
    stamp: object  # of the gradients that it left
    own_norms: Tensor  # this replica's, by column


class GradClipper:
    """Clips gradients, skips bad steps on all ranks at once, and says where a spike came from.

    Every rank passes the same options. With `track` or `clip_by`, the constructor communicates.

    Args:
        parameters: As for `clip_grad_norm_`. Modules and optimizers are followed as they change.
        max_norm: A number, a 0-dim tensor, a `Rule`, or a mapping from the labels of `clip_by`
            to numbers or tensors. `None` does not clip.
        norm_type, pp_mesh, process_group: As for `clip_grad_norm_`.
        track: Which norms to report beside the total: "parameters", "layers", a function from a
            parameter's name to a label or None, or a mapping from labels to modules, parameters
            or an optimizer.
        clip_by: Like `track`. Each label is a group that is clipped by its own norm. What is in
            no group is not clipped, but counts in the total norm.
        skip_above: Skip steps whose total norm is above this number, or above the threshold of
            this rule, such as `Sigmas()`. Non-finite ones are always skipped.
        max_consecutive_skips: Raise on every rank after more skips in a row than this. `None` never
            does. A step that has no host sync gets one in that many steps.
        on_skip: Called on every rank with the `Incident` of each skipped step.
        incident_log: A file to which one rank appends a line of JSON for each incident.
            This and `on_skip` cost one host sync a step between them.
        blame: Measure each rank's gradient before it is averaged, so that `explain` and
            incidents can name the rank behind a bad step.
        track_weights: Report the norms of the weights too.
        watch_ranks: Report a rank whose own gradient is off step after step, and replicas whose
            weights drift apart. It implies `blame`, and costs one host sync in 20 steps.
    """

    _blame: Blame | None

    @needed_by("this GradClipper", "call clip_grad_norm_ on the module")
    def __init__(
        self,
        parameters: Parameters,
        max_norm: MaxNorm,
        norm_type: float = 2.0,
        *,
        pp_mesh: Group | None = None,
        process_group: Group | None = None,
        track: Labeling | None = None,
        clip_by: Labeling | None = None,
        skip_above: SkipAbove = None,
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Incident], object] | None = None,
        incident_log: str | os.PathLike[str] | None = None,
        blame: bool = False,
        track_weights: bool = False,
        watch_ranks: bool = False,
    ) -> None:
        limits.checked_max_norm(max_norm, None)
        limits.checked_skip_above(skip_above)
        if not (on_skip is None or callable(on_skip)):
            raise TypeError(f"on_skip must be a function of an Incident, not {on_skip!r}.")
        if clip_by is None and isinstance(max_norm, Rule):
            clip_by = max_norm._clip_by  # type: ignore[assignment]
        order = norm_order(norm_type)
        log = None if incident_log is None else prepared_log(incident_log)
        reporter = Reporter(order, on_skip, log, watch_ranks)
        self._configure(
            Selection(parameters), order, (pp_mesh, process_group), reporter, track_weights
        )
        self.max_consecutive_skips = max_consecutive_skips
        scope = Scope.of(pp_mesh, process_group)
        labels = Labels(labeler_for(track, "track"), labeler_for(clip_by, "clip_by"))
        if (blame or watch_ranks) and not self._selection.roots and self._selection.tensors:
            raise ValueError(
                f"{'blame' if blame else 'watch_ranks'} needs the wrappers, which bare tensors "
                "lack. Pass their module."
            )
        if self._selection.roots and not (self._selection.tensors or scope.whole):
            reach.require_replicas(Model(self._selection, checked=False, finds_owners=False))
        if labels.track or labels.clip_by:
            self._agree_on(labels, scope)
            self._use_labels(labels)
        self.max_norm, self.skip_above = max_norm, skip_above
        self._statistics.start(self._selection)
        if blame or watch_ranks:
            self._blame, model = Blame(self._selection), Model(self._selection, checked=False)
            self._blame.start(model)
            self._blame.follow_from_next_forward(model)

    def _configure(
        self,
        selection: Selection,
        order: float,
        process_groups: tuple[Group | None, Group | None],
        reporter: Reporter,
        track_weights: bool,
    ) -> None:
        """What a new clipper and an unpickled one have in common. It has no labels yet."""
        self._selection, self._order, self._process_groups = selection, order, process_groups
        self._reporter = reporter
        self._track_weights = bool(track_weights)
        self._blame = None
        self._last: _LastStep | None = None
        self._tried: tuple[object, ...] = ()
        self._spikes = SpikeRate()
        self._streak = Streak()
        self._statistics = RunningStatistics()
        self._check_reach = reach.ReachCheck()
        self._in_use = stepping.InUse()
        self._rerun = Rerun()
        self._use_labels(None)

    def _agree_on(self, labels: Labels, scope: Scope) -> None:
        for labeler in (labels.track, labels.clip_by):
            if isinstance(labeler, ByName) and self._selection.tensors:
                raise ValueError(
                    f"{labeler.option} needs names, which bare tensors lack. Pass their module."
                )
        model = Model(self._selection, checked=False)
        idle = named_gradients(model, scope, grads=[None] * len(model.parameters))
        route = idle.plan.route
        check_order(route, self._order)
        hops = route.hops(idle.device, route.everyone)
        labels.agree(model, idle.plan.pieces, scope, hops)
        labels.ranks = exchange.union([this_rank()], hops)
        if labels.clip_by and not labels.groups:
            raise ValueError(
                "clip_by puts no parameter in any group, so nothing would be clipped. Check the "
                "names that it expects against model.named_parameters()."
            )

    def _use_labels(self, labels: Labels | None) -> None:
        self._labels = labels
        tracked, groups = (labels.tracked, labels.groups) if labels else ([], [])
        self._tracked = {label: index for index, label in enumerate(tracked, 1)}
        self._groups = {label: index for index, label in enumerate(groups)}
        self._state = State(groups)

    @property
    def max_norm(self) -> MaxNorm:
        """The threshold. A rule that is assigned over another of its kind inherits its state."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: MaxNorm) -> None:
        self._state.use("max_norm", limits.checked_max_norm(value, list(self._groups)))
        self._max_norm = value

    @property
    def skip_above(self) -> SkipAbove:
        """The limit above which a step is skipped. It can be assigned like `max_norm`."""
        return self._skip_above

    @skip_above.setter
    def skip_above(self, value: SkipAbove) -> None:
        self._skip_limit = limits.checked_skip_above(value)
        self._state.use("skip_above", self._skip_limit)
        self._skip_above = value

    @property
    def max_consecutive_skips(self) -> int | None:
        """More skips in a row than this raise, unless it is None. It can be assigned."""
        return self._streak.limit

    @max_consecutive_skips.setter
    def max_consecutive_skips(self, value: int | None) -> None:
        self._streak.set_limit(value)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_OPTIONS and type(self) is GradClipper:
            raise AttributeError(
                f"{name} cannot be changed on a GradClipper. Build a new one, and carry the state "
                "over with state_dict() and load_state_dict()."
            )
        super().__setattr__(name, value)

    @entry_point
    def clip_(
        self,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        multiply_by: MultiplyBy = None,
    ) -> ClipResult:
        """Clip the gradients. If the result says `skipped`, skipping the step is up to the caller.

        A non-finite norm leaves the gradients unclipped.

        Args:
            skip: True on any rank skips on all. Every rank passes it, or none does.
            context: This rank's facts about the step, such as its sample ids. They are read only
                if there is an incident, and go into that.
            multiply_by: As for `clip_grad_norm_`. The norms and the rules see the product.
        """
        return self._apply(self._judge(None, None, skip, multiply_by), context)

    @never_compiled
    def step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None = None,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        closure: Closure | None = None,
        multiply_by: MultiplyBy = None,
    ) -> ClipResult:
        """Unscale, clip, step every optimizer or none, and update the scaler.

        The scheduler stays with the caller, and without a closure so does `zero_grad`.

        Args:
            closure: It runs all of this step's forwards and backwards. If the step is bad, it is
                called once more, and must use the same data. That costs one host sync a step.
        """
        if closure is not None:
            return self._rerun.step(self, closure, optimizers, scaler, skip, context, multiply_by)
        return self._step(optimizers, scaler, skip, context, multiply_by)

    @entry_point
    def _step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
    ) -> ClipResult:
        optimizers = stepping.steppable(optimizers)
        scaler = scaling.scaler_for(scaler, optimizers)
        return self._apply_and_step(self._judge(optimizers, scaler, skip, multiply_by), context)

    @entry_point
    def before_step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None = None,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        multiply_by: MultiplyBy = None,
    ) -> ClipResult:
        """Unscale and clip, for a loop or framework that steps and updates the scaler itself.

        To skip, it sets the gradients to None, and the optimizers' `step` does nothing until they
        have new ones. That costs a host sync.
        """
        optimizers = stepping.as_list(optimizers)
        scaler = scaling.scaler_for(scaler, optimizers)
        scaling.check_caller_can_step(optimizers)
        attempt = self._judge(optimizers, scaler, skip, multiply_by, sync=True)
        result = self._apply(attempt, context)
        if attempt.streak:
            for param in attempt.gradients.parameters:
                param.grad = None
        gate.note_decision(optimizers, skipped=bool(attempt.streak))
        if attempt.scaled:
            attempt.scaled.leave_to_caller()
        return result

    @entry_point
    def explain(self, top: int = 10) -> Explanation:
        """Name the non-finite gradients, and the `top` largest. Every rank must call this.

        Call it before `zero_grad`. After a clip, it gives the norms from before that clip.
        """
        whole_number(top, "top", 0)
        scope = Scope.of(*self._process_groups)
        model = Model(self._selection, pipelined=scope.pipelined)
        gradients = self._gradients_of(model, scope, steps=False, has_skip=False)
        check_gradients(gradients, scope.pipelined)
        last = None
        if self._last and self._last.stamp == stamp_of(gradients):
            result, own_norm = self._last.outcome.result, self._last.own_norms[0].item()
            scales = [scale.item() for scale in result.scales.values() or [result.scale]]
            last = LastClip(result.total_norm.item(), own_norm, scales, bool(self._groups))
        clip_by = self._labels if self._groups else None
        own = self._blame.measurement(gradients) if self._blame else None
        return explain(gradients, self._order, own, top, last, clip_by)

    def state_dict(self) -> dict[str, Tensor]:
        """The counts and the rules' states, as CPU tensors that are equal on all ranks."""
        return self._state.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`. If it does not fit, this raises and changes nothing."""
        self._state.load(state)
        self._streak.at_most = int(float(state["consecutive_skips"]))
        self._statistics.save()  # torch.distributed.checkpoint has loaded the model's in place

    def _gradients_of(
        self,
        model: Model,
        scope: Scope,
        steps: bool,
        has_skip: bool,
        factors: Factors | None = None,
    ) -> Gradients:
        columns = Columns.of(
            pipelined=scope.pipelined,
            tracked=len(self._tracked),
            groups=len(self._groups),
            weights=self._track_weights,
            # Another rank's optimizers may have outsiders, and all must reduce the same columns.
            outsiders=steps or scope.pipelined,
            skip=has_skip,
            ranks=peers.WIDTH * world_size() if self._reporter.watch else 0,
        )
        return gradients_of(
            model,
            scope,
            columns=columns,
            labels=self._labels,
            by_parameter=self._order <= 0,
            factors=factors,
        )

    def _gradients(
        self,
        optimizers: Sequence[Optimizer] | None,
        skip: object,
        multiply_by: MultiplyBy,
    ) -> Gradients:
        """This step's gradients. Whatever is wrong with the call raises here."""
        stepping.check_not_accumulating(optimizers or ())
        held, scope = list(parameters_in(optimizers or ())), Scope.of(*self._process_groups)
        model = Model(self._selection, held, pipelined=scope.pipelined)
        factors, steps = Factors.of(multiply_by, model), optimizers is not None
        gradients = self._gradients_of(model, scope, steps, skip is not None, factors)
        stepping.check_outsiders(model, held, multiplied=factors is not None)
        check_order(gradients.plan.route, self._order)
        if model.tensors and gradients.idle:
            check_list_is_current(gradients)
        if self._reporter.watch:
            watch.check_ranks_are_known(gradients)
        self._check_reach(model, gradients.plan.route, gradients.device)
        if skip is not None:
            reach.check_skip_can_reach(gradients)
        check_gradients(gradients, scope.pipelined)
        return gradients

    def _judge(
        self,
        optimizers: Sequence[Optimizer] | None,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        multiply_by: MultiplyBy,
        sync: bool = False,
    ) -> Attempt:
        """Unscale, measure and decide. It syncs with the host if told to, or if it has to."""
        gradients = self._gradients(optimizers, skip, multiply_by)
        scaled = scaling.ScaledStep(scaler, optimizers or (), gradients) if scaler else None
        limit = limits.checked_max_norm(self._max_norm, list(self._groups))
        device, reporter = gradients.device, self._reporter
        flag = skip_flag(skip, device)
        sync = sync or reporter.reports_skips
        if optimizers is not None:
            sync = sync or not stepping.can_skip_on_device(optimizers, gradients)
        if (sync or reporter.watch) and devices.is_capturing(device):
            raise RuntimeError(
                "This step needs a host sync, which a CUDA graph cannot capture. Call clip_, or "
                "step with fused optimizers that have stepped before, and leave out on_skip, "
                "incident_log and watch_ranks."
            )
        self._state.move_to(device)
        if scaled:
            self._try_rules(limit, device)
            scaled.unscale_()
        replicas = reach.replicas_of(gradients, self._order)
        own = self._blame.close_step(gradients) if self._blame else None
        loss_scale = scaled.loss_scale if scaled else None
        entry = watch.own_entry(gradients, own, loss_scale) if reporter.watch and own else ()
        norms = measure(gradients, self._order, flag, replicas, entry)

        outcome = self._settle(norms, limit, device)
        self._statistics.after_step(gradients.model, outcome.result.skipped)
        if scaled:
            scaled.report(~outcome.finite)
        streak = is_spike = None
        if sync:
            streak, is_spike = self._read_streak(outcome)
        elif self._skip_above is not None and devices.is_host(device):
            _, is_spike = self._read_streak(outcome)  # as it is free
        return Attempt(gradients, optimizers, scaled, limit, own, norms, outcome, streak, is_spike)

    def _apply(
        self, attempt: Attempt, context: Context, known: Incident | None = None
    ) -> ClipResult:
        """Report, and scale the gradients. `known` is the step's incident, if it has been made."""
        gradients, scaled, outcome = attempt.gradients, attempt.scaled, attempt.outcome
        if attempt.is_spike is not None:
            self._spikes.add(attempt.is_spike)
        self._last = None  # `on_skip` may call `explain`, or raise
        self._streak.add_step(attempt.streak)
        with scaled.updating_on_error() if scaled else contextlib.nullcontext():
            try:
                result = self._reporter.after_step(attempt, context, known)
                if self._streak.is_too_long(self._state, is_known=attempt.streak is not None):
                    reason, explanation = attempt.reason(), self._reporter.explain(attempt)
                    raise self._streak.error(reason, outcome, explanation, gradients.model)
            finally:
                if attempt.optimizers is not None:
                    in_use = self._in_use.with_call(attempt.optimizers)
                    stepping.drop_unowned(gradients, in_use, attempt.skipped())
        if gradients.factors or not only_measures(attempt.limit):
            scale_groups_(gradients, outcome.scales)
        self._last = _LastStep(outcome, stamp_of(gradients), attempt.norms.own)
        return result

    def _apply_and_step(
        self, attempt: Attempt, context: Context, known: Incident | None = None
    ) -> ClipResult:
        result, scaled = self._apply(attempt, context, known), attempt.scaled
        if scaled:
            scaled.update()
        # A framework's wrapper would unscale and update once more.
        with switched_off(scaled.scaler) if scaled else contextlib.nullcontext():
            stepping.step_unless(attempt.optimizers or (), attempt.skipped())
        if scaled:
            scaled.note_gradients()
        if self._last:  # fused optimizers write to the gradients
            self._last = self._last._replace(stamp=stamp_of(attempt.gradients))
        return result

    def _read_streak(self, outcome: Outcome) -> tuple[int, bool | None]:
        """`streak` and `is_spike` of an `Attempt`. This is the step's one host sync."""
        streak = self._state.consecutive_skips()
        if self._skip_above is None:
            return int(streak), None
        is_spike = outcome.finite & (outcome.result.total_norm > outcome.skip_limit)
        count, was_spike = divmod(int(2 * streak + is_spike), 2)
        return count, bool(count and was_spike)

    def _settle(self, norms: Norms, limit: limits.Limit, device: torch.device) -> Outcome:
        """Decide, and enter the decision in the state."""
        skip_limit, state = self._skip_limit, self._state
        is_simple = devices.is_host(device) and not self._groups
        if is_simple and isinstance(limit, float) and isinstance(skip_limit, float):
            return on_host.settle(norms, limit, skip_limit, state, self._tracked)
        decision = decide(norms, limit, skip_limit, state)
        return record(norms, decision, state, self._tracked, self._groups)

    def _try_rules(self, limit: limits.Limit, device: torch.device) -> None:
        """Unscaling comes before the rules run, so a user's faulty rule has to show up sooner."""
        state, rules = self._state, (limit, self._skip_limit)
        for rule, own, count in zip(
            rules, (state.clip_rule, state.skip_rule), (len(self._groups) or 1, 1), strict=True
        ):
            if isinstance(rule, Rule) and not any(rule is tried for tried in self._tried):
                norms = torch.ones(count, dtype=devices.widest(device), device=device)
                limits.run(rule, norms, own)
        self._tried = rules

    def _check_replayed_steps(self) -> None:
        """For an adapter to call on every rank, as a replayed CUDA graph runs none of our code."""
        if self._last and self._streak.is_too_long(self._state):
            outcome, model = self._last.outcome, Model(self._selection, checked=False)
            raise self._streak.error(outcome.reason(), outcome, self.explain(), model)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.taken_apart(self, _own_attributes())

    def __deepcopy__(self, copies: dict[int, Any]) -> GradClipper:
        """The copy talks over the same groups, which cannot be copied."""
        copies.update((id(group), group) for group in self._process_groups if group is not None)
        twin = copies[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), copies))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.put_together(self, state)


@functools.cache
def _own_attributes() -> frozenset[str]:
    """All but those that a subclass, or a user, has added."""
    return frozenset(vars(GradClipper([], 1.0)))
