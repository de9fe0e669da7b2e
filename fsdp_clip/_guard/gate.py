"""Make a skip hold where the caller, or a framework, steps the optimizer.

Dropping the gradients is not enough. Some optimizers take a missing one for zero, and others count
the step. So `step` is wrapped in a gate, which is shut from a skip until there are new gradients.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._core.arguments import has_gradients, parameters_in
from .optimizers import (
    MOVES_WEIGHTS,
    is_of_torchft,
    layers_of,
    members_of,
    refuse_sam,
    tell_scheduler,
)

_IS_GATE = "_fsdp_clip_gate"


@dataclass
class _Decisions:
    """The decisions so far on the gradients of one optimizer that has a gate."""

    count: int = 0
    last_was_skip: bool = False


class _SkippedError(Exception):
    """Leaves an optimizer's step right after its closure, whose result it carries."""


_decisions: weakref.WeakKeyDictionary[Any, _Decisions] = weakref.WeakKeyDictionary()


def note_decision(optimizers: Iterable[Any], skipped: bool) -> None:
    """Record a decision for these optimizers. The first skip installs their gates."""
    for optimizer in optimizers:
        tell_scheduler(optimizer, skipped)
        if skipped:
            install(optimizer)
        for member in _updating(optimizer) if _decisions else ():
            if decisions := _decisions.get(member):
                decisions.count += 1
                decisions.last_was_skip = skipped


def is_shut(optimizer: Any) -> bool:
    decisions = _decisions.get(optimizer)
    was_skip = decisions is not None and decisions.last_was_skip
    return was_skip and not has_gradients(parameters_in([optimizer]))


def install(optimizer: Any) -> None:
    """Wrap the optimizer's `step`. An adapter that may decide inside a closure does this early."""
    refuse_sam(optimizer)
    for member in _updating(optimizer):
        _decisions.setdefault(member, _Decisions())
        if not getattr(member.step, _IS_GATE, False):
            member.step = types.MethodType(_gated(member), member)


def _updating(optimizer: Any) -> list[Any]:
    """The innermost optimizers. The wrappers around them must still run, for their bookkeeping."""
    if is_of_torchft(optimizer):
        return []
    return members_of(layers_of(optimizer)[-1])


def _gated(optimizer: Any) -> Callable[..., Any]:
    replaced = vars(optimizer).get("step")  # as by a scheduler

    @functools.wraps(replaced or type(optimizer).step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        update = replaced or types.MethodType(type(self).step, self)
        if args and callable(args[0]):
            return _with_closure(self, args[0], lambda run: update(run, *args[1:], **kwargs))
        if callable(closure := kwargs.get("closure")):
            return _with_closure(
                self, closure, lambda run: update(*args, **kwargs | {"closure": run})
            )
        return None if is_shut(self) else update(*args, **kwargs)

    setattr(step, _IS_GATE, True)
    return step


def _with_closure(optimizer: Any, closure: Callable[[], Any], update: Callable[..., Any]) -> Any:
    """Run `update`, but leave it by an exception if the closure's step is skipped."""
    decisions = _decisions.setdefault(optimizer, _Decisions())
    refusal = MOVES_WEIGHTS.format(type(optimizer).__name__)
    deciding_runs = 0

    def run() -> Any:
        nonlocal deciding_runs
        before, loss = decisions.count, closure()
        deciding_runs += decisions.count > before
        if is_shut(optimizer):
            raise _SkippedError(loss) if deciding_runs < 2 else TypeError(refusal)
        return loss

    try:
        result = update(run)
    except _SkippedError as skipped:
        return skipped.args[0]
    if deciding_runs > 1:  # only now, when its weights are back in place
        raise TypeError(refusal)
    return result
