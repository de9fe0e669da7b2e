"""`GradClipper.step` with a closure, which runs a bad step once more."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._base import devices
from .._base.arguments import skip_flag
from .._base.entry import entry_point
from .._diagnose.context import Context
from .._diagnose.explain import Explanation
from .._diagnose.incidents import Incident
from .._diagnose.replay import report
from .._diagnose.replay.probes import probing
from .._diagnose.replay.randomness import RandomStates
from .._diagnose.replay.saved_buffers import SavedBuffers
from .._diagnose.replay.trail import Trail
from .._engine import reach
from .._engine.factors import Factors, MultiplyBy
from .._engine.plan import plan_for
from .._model.model import Model
from .._model.selection import parameters_in
from .._ranks import exchange
from .._ranks.axis import world_size
from .._ranks.collectives import Hop
from .._ranks.layout import Scope
from .._ranks.route import Route
from .._torch import autograd, compiler, modes
from .._torch.absent import needed_by
from . import optimizers as stepping
from . import scaling
from .optimizers import Optimizers
from .record import Attempt
from .reporter import is_lowest_rank
from .result import ClipResult

if TYPE_CHECKING:
    from .clipper import GradClipper

Closure = Callable[[], Any]

_WITHOUT_MODULES = (
    "The GradClipper was built from bare tensors, so it can name no module and restores no buffer."
)


class _Step(NamedTuple):
    """One call's arguments, and what its runs start from."""

    clipper: GradClipper
    optimizers: list[Optimizer]
    scaler: GradScaler | None
    skip: bool | Tensor
    context: Context
    multiply_by: MultiplyBy
    roots: list[nn.Module]
    random_states: RandomStates


class _Fault(NamedTuple):
    """What is kept of a bad first run."""

    incident: Incident
    hops: list[Hop]
    is_lowest_rank: bool
    had_gradients: bool  # on this rank


class Rerun:
    """What a clipper keeps for its closures. None of it is stored."""

    def __init__(self) -> None:
        self._buffers = SavedBuffers()
        self._has_all_names = False
        self._is_in_closure = False  # it stays so if that raises

    def step(
        self,
        clipper: GradClipper,
        closure: Closure,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
    ) -> ClipResult:
        """The closure runs here, in the caller's modes. All else runs in ours."""
        if not callable(closure):
            raise TypeError(
                "closure must be a function that runs the step's forwards and backwards, not "
                f"{type(closure).__name__}. Pass it without calling it."
            )
        step = self._before_closure(clipper, optimizers, scaler, skip, context, multiply_by)
        try:
            loss = self._run(closure)
            outcome = self._after_first_run(step)
            if isinstance(outcome, _Fault):
                del loss  # it may hold the first run's activations
                trail = Trail(with_norms=clipper._blame is not None)
                loss = self._run_again(step, closure, outcome, trail)
                outcome = self._after_second_run(step, outcome.incident, trail)
        finally:
            self._buffers.release()
        return dataclasses.replace(outcome, loss=loss)

    def _run(self, closure: Closure) -> Any:
        self._is_in_closure = True
        try:
            with torch.enable_grad():
                loss = closure()
        except Exception:
            self._buffers.restore()
            raise
        self._is_in_closure = False
        return loss

    def _run_again(self, step: _Step, closure: Closure, fault: _Fault, trail: Trail) -> Any:
        try:
            with probing([] if compiler.is_compiled(closure) else step.roots, trail):
                loss = self._run(closure)
            self._check_backward_ran(step, fault)
        except Exception:
            step.clipper._reporter.keep_before_an_error(fault.incident, fault.is_lowest_rank)
            raise
        return loss

    @entry_point
    def _check_backward_ran(self, step: _Step, fault: _Fault) -> None:
        model = Model(step.clipper._selection, list(parameters_in(step.optimizers)), checked=False)
        mine = [fault.had_gradients, _has_gradients(model)]
        had_gradients, has_gradients = exchange.largest(mine, fault.hops).tolist()
        if had_gradients and not has_gradients:
            self._buffers.restore()
            raise RuntimeError(
                "The closure made no backward when it was called again after a bad step, so that "
                "step was not taken. It probably reads a generator, which is now used up. Load the "
                "micro-batches into a list, outside the closure."
            )

    def _restore(self, step: _Step) -> None:
        """After a run that has been judged, whose statistics the clipper has taken a copy of."""
        self._buffers.restore()
        step.clipper._statistics.save()

    @entry_point
    def _before_closure(
        self,
        clipper: GradClipper,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
    ) -> _Step:
        """Whatever is wrong with the call raises here, while the gradients are as they were."""
        optimizers = stepping.steppable(optimizers)
        scaler = scaling.scaler_for(scaler, optimizers)
        selection, held = clipper._selection, list(parameters_in(optimizers))
        if self._is_in_closure:
            for wrapper in Model(selection, checked=False).wrappers:
                wrapper.abandon_pass()
            scaling.forget_unscaling(scaler, optimizers)  # which the closure may have done
        model = Model(selection, held, checked=False)
        if not self._has_all_names:
            _require_names(model)
            self._has_all_names = True
        factors = Factors.of(multiply_by, model)
        stepping.check_outsiders(model, held, multiplied=factors is not None)
        route = plan_for(model, {}, Scope.of(*clipper._process_groups)).route
        with modes.no_overrides():
            model_devices = {param.device for param in model.parameters}
        home = route.idle_device()
        skip_flag(skip, home)
        if any(map(devices.is_capturing, {home, *model_devices})):
            raise RuntimeError(
                "A closure needs a host sync, which a CUDA graph cannot capture. Capture the "
                "forward and the backward alone, and replay them in the closure."
            )
        clipper._check_reach(model, route, home)
        _check_all_would_rerun(model, route)

        _clear_gradients(model)
        self._buffers.save(_modules_of(model), model.parameters)
        clipper._reporter.keeps_norms = True
        skip = False if skip is None else skip
        roots, states = selection.roots, RandomStates(model_devices)
        return _Step(clipper, optimizers, scaler, skip, context, multiply_by, roots, states)

    @entry_point
    def _after_first_run(self, step: _Step) -> ClipResult | _Fault:
        """The step's result. Or else its fault, with everything as it was before the step."""
        clipper = step.clipper
        self._buffers.check_new_ones()
        state_before = [tensor.clone() for tensor in clipper._state.tensors()]
        attempt = _judge(step)
        if not attempt.streak:
            return clipper._apply_and_step(attempt, step.context)
        if not _is_worth_a_second_run(attempt):
            return clipper._apply_and_step(attempt, step.context, _incident(step, attempt))

        self._restore(step)
        model, hops = attempt.gradients.model, reach.hops_to_agree(attempt.gradients)
        fault = _Fault(_incident(step, attempt), hops, is_lowest_rank(hops), _has_gradients(model))
        for tensor, before in zip(clipper._state.tensors(), state_before, strict=True):
            tensor.copy_(before)
        scaling.forget_unscaling(step.scaler, step.optimizers)
        _clear_gradients(model)
        torch.clear_autocast_cache()  # the fault may lie in a weight's cast
        step.random_states.restore()
        return fault

    @entry_point
    def _after_second_run(self, step: _Step, fault: Incident, trail: Trail) -> ClipResult:
        clipper = step.clipper
        attempt = _judge(step)
        if attempt.streak:
            self._restore(step)
            explanation = _traced(clipper._reporter.explain(attempt), attempt, trail)
            incident = clipper._reporter.incident_of(attempt, explanation, step.context)
            incident.replay = "repeated"
        else:
            incident = dataclasses.replace(fault, skipped=False, replay="vanished")
            norm = attempt.outcome.result.total_norm.item()
            line = f"The second run had the norm {norm:.4g}. This is the first:"
            incident.explanation = report.led_by(line, fault.explanation)
        if not step.roots:
            incident.explanation = report.led_by(_WITHOUT_MODULES, incident.explanation)
        return clipper._apply_and_step(attempt, step.context, incident)


def _check_all_would_rerun(model: Model, route: Route) -> None:
    """A rank that ran the closure once would hang those that run it twice."""
    if reach.is_under_join(model):
        raise ValueError(
            "Under DDP's Join, the ranks cannot agree to run a closure again. Leave it out, or "
            f"give every rank the same number of batches. {reach.AFTER_JOIN}"
        )
    if not route.scope.whole and route.reached < world_size():
        raise ValueError(
            f"A closure may have to run again on every rank, but that decision would reach only "
            f"{route.reached} of {world_size()}, and the others would hang. Pass process_group "
            "to the GradClipper, with all the ranks that hold this model."
        )


@needed_by("a closure")
def _require_names(model: Model) -> None:
    """Or a lost one would end the run at its first bad step."""
    for wrapper in model.wrappers:
        wrapper.require_for_closure()
    autograd.require_names()
    compiler.require_names()


def _judge(step: _Step) -> Attempt:
    return step.clipper._judge(step.optimizers, step.scaler, step.skip, step.multiply_by, sync=True)


def _clear_gradients(model: Model) -> None:
    with modes.no_overrides():
        for param in model.parameters:
            param.grad = None
    for wrapper in model.wrappers:
        wrapper.drop_unreduced()


def _has_gradients(model: Model) -> bool:
    return any(param.grad is not None for param in model.parameters)


def _modules_of(model: Model) -> list[nn.Module]:
    """With repeats, if roots share some."""
    trees = zip(model.trees, model.selection.roots, strict=True)
    return [module for tree, root in trees for module in tree.modules(root)]


def _is_worth_a_second_run(attempt: Attempt) -> bool:
    """None could save a step whose skip was asked for, whatever else is wrong with it."""
    was_requested = bool(attempt.norms.values[attempt.norms.columns.skip.start])
    objects = was_requested or attempt.reason() not in ("nonfinite", "spike")
    # An empty stage may have no loss scaler, and so know nothing of an overflow.
    return not exchange.largest([objects], reach.hops_to_agree(attempt.gradients))


def _incident(step: _Step, attempt: Attempt) -> Incident:
    reporter = step.clipper._reporter
    return reporter.incident_of(attempt, reporter.explain(attempt), step.context)


def _traced(explanation: Explanation, attempt: Attempt, trail: Trail) -> Explanation:
    if attempt.outcome.finite:
        return report.with_largest_micro_batch(explanation, trail, attempt.gradients)
    return report.with_first_module(explanation, trail, attempt.gradients)
