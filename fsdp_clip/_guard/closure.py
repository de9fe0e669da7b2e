"""`GradClipper.step` with a closure, which runs a bad step once more before it skips it.

A fault that vanishes in the second run points at the hardware, and the step is then taken. One
that repeats is traced to its module. Both runs start from the same buffers and random states.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._core import devices
from .._core.arguments import Factors, MultiplyBy, has_gradients, parameters_in, skip_flag
from .._core.collectives import Peers
from .._core.internals import entry_point, needed_by, no_overrides
from .._core.model import Model
from .._core.peers import check_all_would_rerun, peers_of
from .._core.plan import plan_for
from .._diagnostics.origin import led_by, with_first_module, with_largest_micro_batch
from .._diagnostics.probes import Trace, is_compiled, probing, require_probe_names
from .._diagnostics.snapshot import RandomStates, SavedBuffers
from .._reports import Context, Incident
from .guard import Guard
from .optimizers import Optimizers, check_unclipped, scaler_for, steppable
from .options import checked_step_number
from .scaling import forget_unscaling
from .step import ClipResult, Step

Closure = Callable[[], Any]
_WITHOUT_MODULES = (
    "The GradClipper was built from bare tensors, so it can name no module and restores no buffer."
)


class _Arguments(NamedTuple):
    """Those of one call, checked, with the random states that its runs start from."""

    optimizers: list[Optimizer]
    scaler: GradScaler | None
    skip: bool | Tensor
    context: Context
    multiply_by: MultiplyBy
    step_number: int | None
    random_states: RandomStates


class _Fault(NamedTuple):
    """What is kept of a bad first run."""

    incident: Incident
    peers: Peers
    is_lowest_rank: bool
    had_gradients: bool  # on this rank


class ClosureRunner:
    """Runs the closures of one clipper. None of what it keeps goes into a checkpoint."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._reporter = guard, guard.start_reporting()
        self._buffers = SavedBuffers()
        self._has_all_names = False
        self._is_in_closure = False  # it stays so if the closure raises

    def step(
        self,
        closure: Closure,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
        step_number: int | None,
    ) -> ClipResult:
        """The closure runs under the caller's autocast. Our own parts are entry points."""
        if not callable(closure):
            raise TypeError(
                "closure must be a function that runs the step's forwards and backwards, not "
                f"{type(closure).__name__}. Pass it without calling it."
            )
        call = self._before_closure(optimizers, scaler, skip, context, multiply_by, step_number)
        try:
            loss = self._run(closure)
            outcome = self._after_first_run(call, loss)
            if isinstance(outcome, _Fault):
                del loss  # it may hold the first run's activations
                trace = Trace(with_norms=self._guard.blame is not None)
                loss = self._run_again(call, closure, outcome, trace)
                outcome = self._after_second_run(call, loss, outcome.incident, trace)
        finally:
            self._buffers.release()
        return dataclasses.replace(outcome, loss=loss)

    @entry_point
    def _before_closure(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
        step_number: int | None,
    ) -> _Arguments:
        """Check the call, clear the gradients, and save what a second run would start from."""
        optimizers = steppable(optimizers)
        scaler = scaler_for(scaler, optimizers)
        selection, held = self._guard.selection, list(parameters_in(optimizers))
        if self._is_in_closure:
            for wrapper in Model(selection, checked=False).wrappers:
                wrapper.abandon_pass()
            forget_unscaling(scaler, optimizers)  # which the closure may have done
        model = Model(selection, held, checked=False)
        if not self._has_all_names:
            _require_names(model)
            self._has_all_names = True
        check_unclipped(model, held, multiplied=Factors.of(multiply_by, selection) is not None)
        route = plan_for(model, {}, self._guard.options.scope).route
        with no_overrides():
            model_devices = {param.device for param in model.parameters}
        home = route.default_device()
        skip_flag(skip, home)
        checked_step_number(step_number)
        if any(map(devices.is_capturing, {home, *model_devices})):
            raise RuntimeError(
                "A closure needs a host sync, which a CUDA graph cannot capture. Capture the "
                "forward and the backward alone, and replay them in the closure."
            )
        self._guard.check_peers(model, route, home)
        check_all_would_rerun(model, route)

        _clear_gradients(model)
        self._buffers.save(model.modules(), model.parameters)
        skip, states = False if skip is None else skip, RandomStates(model_devices)
        return _Arguments(optimizers, scaler, skip, context, multiply_by, step_number, states)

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

    @entry_point
    def _after_first_run(self, call: _Arguments, loss: Any) -> ClipResult | _Fault:
        """Finish the step. Or else undo it, and return its fault."""
        guard = self._guard
        self._buffers.check_new_ones()
        state_before = [tensor.clone() for tensor in guard.state.tensors()]
        step = self._judge(call, loss)
        if not step.skipped:
            return guard.apply_and_step(step, call.context)
        if not _is_worth_a_second_run(step):
            incident = self._reporter.skip_incident(step, call.context)
            return guard.apply_and_step(step, call.context, incident)

        self._restore_buffers()
        model, peers = step.gradients.model, peers_of(step.gradients)
        incident = self._reporter.skip_incident(step, call.context)
        fault = _Fault(incident, peers, peers.is_lowest_rank(), has_gradients(model.parameters))
        for tensor, before in zip(guard.state.tensors(), state_before, strict=True):
            tensor.copy_(before)
        forget_unscaling(call.scaler, call.optimizers)
        _clear_gradients(model)
        torch.clear_autocast_cache()  # the fault may lie in a weight's cast
        call.random_states.restore()
        return fault

    def _run_again(self, call: _Arguments, closure: Closure, fault: _Fault, trace: Trace) -> Any:
        try:
            with probing([] if is_compiled(closure) else self._guard.selection.roots, trace):
                loss = self._run(closure)
            self._check_backward_ran(call, fault)
        except Exception:
            self._reporter.log_before_an_error(fault.incident, fault.is_lowest_rank)
            raise
        return loss

    @entry_point
    def _check_backward_ran(self, call: _Arguments, fault: _Fault) -> None:
        model = Model(self._guard.selection, list(parameters_in(call.optimizers)), checked=False)
        own = [fault.had_gradients, has_gradients(model.parameters)]
        any_had, any_has = fault.peers.largest(own).tolist()
        if any_had and not any_has:
            self._buffers.restore()
            raise RuntimeError(
                "The closure made no backward when it was called again after a bad step, so that "
                "step was not taken. It probably reads a generator, which is now used up. Load the "
                "micro-batches into a list, outside the closure."
            )

    @entry_point
    def _after_second_run(
        self, call: _Arguments, loss: Any, first: Incident, trace: Trace
    ) -> ClipResult:
        self._guard.replays += 1
        step = self._judge(call, loss)
        if step.skipped:
            self._restore_buffers()
            add_origin = with_largest_micro_batch if step.decision.finite else with_first_module
            explanation = add_origin(self._reporter.explain(step), trace, step.gradients)
            incident = self._reporter.skip_incident(step, call.context, explanation)
            incident.replay = "repeated"
        else:
            incident = dataclasses.replace(first, skipped=False, replay="vanished")
            norm = step.result.total_norm.item()
            line = f"The second run had the norm {norm:.4g}. This is the first:"
            incident.explanation = led_by(line, first.explanation)
        if not self._guard.selection.roots:
            incident.explanation = led_by(_WITHOUT_MODULES, incident.explanation)
        return self._guard.apply_and_step(step, call.context, incident)

    def _judge(self, call: _Arguments, loss: Any) -> Step:
        return self._guard.judge(
            call.optimizers,
            call.scaler,
            call.skip,
            call.multiply_by,
            loss,
            call.step_number,
            sync=True,
        )

    def _restore_buffers(self) -> None:
        self._buffers.restore()
        self._guard.statistics.save()  # its copy is from the bad run


@needed_by("a closure")
def _require_names(model: Model) -> None:
    """Raise now if torch lacks a private name. Else the run would end at its first bad step."""
    for wrapper in model.wrappers:
        wrapper.require_for_closure()
    require_probe_names()


def _clear_gradients(model: Model) -> None:
    with no_overrides():
        for param in model.parameters:
            param.grad = None
    for wrapper in model.wrappers:
        wrapper.drop_unreduced()


def _is_worth_a_second_run(step: Step) -> bool:
    """Not if a rank has asked for the skip, or the loss scale has overflowed."""
    norms = step.decision.norms
    was_requested = bool(norms.values[norms.columns.skip.start])
    objects = was_requested or step.reason() not in ("nonfinite", "spike", "loss")
    # An empty stage may have no loss scaler, and so know nothing of an overflow.
    return not peers_of(step.gradients).largest([objects])
