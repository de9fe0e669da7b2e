"""The course of an audit: which calls make one clip, which clips are judged, and who prints."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .._core.internals import fake_mode, never_compiled, parameters_of
from .._core.layout import this_rank
from . import via_store
from .call import ClipCall, MeasuredTensors
from .events import UNJUDGED, Event, say
from .inspection import Inspection, first_line, local_value
from .missing import ProcessParameters
from .summary import RankSummary
from .verdict import Verdict, judge, report
from .via_store import StoreGather


@dataclass
class _PendingClip:
    """A clip whose verdict is ready, and stands unless a further call shares its norm."""

    clip: Inspection
    budget: _Budget
    gathering: StoreGather[RankSummary, Verdict]
    rank: int  # the process group may be gone when the verdict is given
    verdict: Verdict | None = None
    at_exit: Finalize | None = None


class _Inside(threading.local):
    a_clip = False


class Audit:
    """Passes on every call as it came, and raises only what the original raises."""

    def __init__(self, note: Callable[[Event], None]) -> None:
        self._note, self._budgets, self._measured = note, _Budgets(), MeasuredTensors()
        self._inside = _Inside()
        self._open: _PendingClip | None = None
        self._last_norm: Any = None  # of a clip in two calls
        self._given_up: set[str] = set()
        self._may_be_an_empty_stage = True

    @property
    def is_inside_a_clip(self) -> bool:
        """Whether an audited clip is running. One clipper may call another."""
        return self._inside.a_clip

    def note_measured(self, tensors: list[Any], order: float) -> None:
        self._measured.add(tensors, order)
        self._last_norm = None
        with contextlib.suppress(Exception):
            if not tensors:
                self._excuse_an_empty_stage()
            elif not tensors[0].requires_grad:
                self._may_be_an_empty_stage = False
                via_store.set_excused(False)

    def run(self, call: ClipCall, original: Callable[[], Any]) -> Any:
        """Run `original`, and inspect the call if its site is still due a verdict."""
        self._inside.a_clip = True
        try:
            budget = self._budgets.of(call)
            if self._open or (budget.is_due and not self._shares_the_last_norm(call)):
                return self._run_and_look(call, budget, original)
            self._pass_over(call, budget)
            return original()
        finally:
            self._inside.a_clip, self._last_norm = False, call.norm
            self._measured.mark_used()

    def settle(self) -> None:
        """Give the verdict that was waiting for more calls. This communicates nothing."""
        waiting, self._open = self._open, None
        if waiting and waiting.at_exit:
            waiting.at_exit()  # it runs once, and not in a fork of this process

    def give_up_on_compiled(self, site: str) -> None:
        self._give_up(
            site,
            f"A clip that is reached from {site} cannot be checked here.",
            "Cause: it runs under torch.compile, where a look would break the graph.",
            "Cure: Audit a run with TORCHDYNAMO_DISABLE=1.",
        )

    def _shares_the_last_norm(self, call: ClipCall) -> bool:
        return call.norm is not None and call.norm is self._last_norm

    def _pass_over(self, call: ClipCall, budget: _Budget) -> None:
        if budget is _SPENT and not self._shares_the_last_norm(call):
            self._give_up(
                call.site,
                f"{call.name} at {call.site} is not checked any further.",
                f"Cause: it has been given more than {_MOST_MODELS} different lists of parameters.",
            )
        elif not call.items:  # the other stages may have more models to judge at this line
            with contextlib.suppress(Exception):
                self._excuse_an_empty_stage()

    def _excuse_an_empty_stage(self) -> None:
        """An empty stage makes no call to scale anything, so the others must not wait for one."""
        if self._may_be_an_empty_stage:
            self._may_be_an_empty_stage = False
            via_store.set_excused(
                via_store.has_peers() and not ProcessParameters().with_gradients()
            )

    @never_compiled
    def _run_and_look(self, call: ClipCall, budget: _Budget, original: Callable[[], Any]) -> Any:
        current = self._clip_of(call, budget)
        if current is None:
            return original()
        current.clip.look_at(call, self._measured)
        try:
            result = original()
        except Exception as error:
            current.clip.end_call(None, error)
            self._gather(current, call)
            self.settle()
            raise
        current.clip.end_call(result if call.norm is None else call.norm, None)
        self._gather(current, call)
        if call.norm is None:
            self.settle()
        return result

    def _clip_of(self, call: ClipCall, budget: _Budget) -> _PendingClip | None:
        """The clip that `call` goes on with or starts, if that is to be judged."""
        if _values_are_out_of_reach():
            if budget.is_due:
                cause = "Cause: it runs on fake tensors, or while a CUDA graph is captured."
                self._give_up(
                    call.site, f"{call.name} at {call.site} cannot be checked here.", cause
                )
            return None
        if waiting := self._open:
            if self._goes_on_with(waiting, call):
                self._budgets.assign(call, waiting.budget)
                return waiting
            with contextlib.suppress(Exception):
                waiting.verdict = waiting.verdict and waiting.gathering.last_answer(waiting.verdict)
            self.settle()
        if not budget.is_due:
            return None
        if call.items:
            self._may_be_an_empty_stage = False
        self._budgets.assign(call, budget)
        gathering = StoreGather(os.path.basename(call.site), _decide)
        self._open = started = _PendingClip(Inspection(call), budget, gathering, this_rank())
        # Unlike atexit, this also runs at the end of a process that multiprocessing has forked.
        started.at_exit = Finalize(None, self._give, [started], exitpriority=0)
        return started

    def _goes_on_with(self, waiting: _PendingClip, call: ClipCall) -> bool:
        if call.norm is None or self._last_norm is None or waiting.clip.has_scaled_any_of(call):
            return False
        if call.norm is self._last_norm:
            return True
        with contextlib.suppress(Exception):  # it may be a copy, or a twin model's equal norm
            is_complete = waiting.verdict is not None and waiting.verdict.word == "ok"
            return not is_complete and local_value(call.norm) == local_value(self._last_norm)
        return False

    def _gather(self, current: _PendingClip, call: ClipCall) -> None:
        """Get the verdict. A rank that has made all its calls stays while others have more."""
        gathering = current.gathering
        try:
            while True:
                own = current.clip.summary(gathering.round + 1)
                current.verdict = gathering.gather(own)
                if own.expects_more or not (current.verdict.expects_more and gathering.all_came):
                    return
        except Exception as error:
            head = f"{call.name} at {call.site} cannot be checked here."
            cause = f"Cause: the ranks could not compare their norms: {first_line(error)}"
            current.verdict = report("unsure", call.site, head, cause)._replace(
                printer=current.rank
            )

    def _give(self, done: _PendingClip) -> None:
        """Count and print a verdict."""
        verdict, budget = done.verdict, done.budget
        if verdict is None:
            return
        budget.looks += 1
        if verdict.word is None and budget.looks == _MOST_LOOKS and not budget.verdicts:
            head = f"The clip at {verdict.site} is not checked any further."
            cause = (
                f"Cause: none of its first {_MOST_LOOKS} calls was worth a verdict: {verdict.text}."
            )
            given_up = report("unsure", verdict.site, head, cause)
            verdict = given_up._replace(printer=verdict.printer, token=verdict.token)
        if verdict.word is None:
            self._note(Event(UNJUDGED, verdict.site, verdict.text))
            return
        budget.verdicts += 1
        self._note(Event(verdict.word, verdict.site, verdict.token))
        if verdict.printer == done.rank:
            say(verdict.text)

    def _give_up(self, site: str, *lines: str) -> None:
        """Give the verdict `unsure` without asking the other ranks, once for each site."""
        if site not in self._given_up:
            self._given_up.add(site)
            self._note(Event("unsure", site))
            with contextlib.suppress(Exception):
                if via_store.is_first(site):
                    say(report("unsure", site, *lines).text)


def _decide(summaries: list[RankSummary], absent: int) -> Verdict:
    verdict = judge(summaries, absent)
    if verdict.word and any(each.error for each in summaries):
        say(verdict.text)  # at once, as the first rank to raise may get the others killed
        return verdict._replace(printer=None)
    return verdict


def _values_are_out_of_reach() -> bool:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or fake_mode() is not None


_MOST_VERDICTS = 3
_MOST_LOOKS = 32  # at clips that are worth no verdict. A loss scaler may overflow for half as many.
_MOST_MODELS = 16  # at one site
_MOST_KEYS = 4096


@dataclass(eq=False)
class _Budget:
    """How many verdicts one model has had at one call site. Only its first few clips are judged.

    A model is known by the ids and shapes of its parameters, as they must not be kept alive.
    """

    members: set[Hashable] = field(default_factory=set)
    layer: weakref.ref[nn.Module] | None = None  # once it is gone, another model may get those ids
    verdicts: int = 0
    looks: int = 0

    @property
    def is_due(self) -> bool:
        return self.verdicts < _MOST_VERDICTS and self.looks < _MOST_LOOKS

    @property
    def is_gone(self) -> bool:
        return self.layer is not None and self.layer() is None


_SPENT = _Budget(verdicts=_MOST_VERDICTS)  # for the models that a site has beyond the first ones


class _Budgets:
    def __init__(self) -> None:
        self._by_site: dict[str, list[_Budget]] = {}
        self._by_key: dict[Hashable, _Budget] = {}  # spares most calls a look at every parameter

    def of(self, call: ClipCall) -> _Budget:
        """The call's budget. Only `assign` keeps a new one, as the call may continue a clip."""
        budget = self._by_key.get(_key(call))
        if budget is None or budget.is_gone:
            budget = self._find(call)
            if not budget.is_due:
                self.assign(call, budget)
        return budget

    def assign(self, call: ClipCall, budget: _Budget) -> None:
        if len(self._by_key) > _MOST_KEYS:
            self._by_key.clear()
        self._by_key[_key(call)] = budget
        known = self._by_site.setdefault(call.site, [])
        if budget is not _SPENT:
            budget.members.update(map(_identity, call.items))
            if budget not in known:
                known.append(budget)

    def _find(self, call: ClipCall) -> _Budget:
        """Find a budget by most of its parameters, as a list that is filtered by `.grad` varies."""
        members, known = set(map(_identity, call.items)), self._by_site.get(call.site, [])
        for budget in known:
            is_mostly_known = 2 * len(members & budget.members) > len(members)
            if (is_mostly_known or members == budget.members) and not budget.is_gone:
                return budget
        return _Budget(layer=_a_layer_of(call)) if len(known) < _MOST_MODELS else _SPENT


def _a_layer_of(call: ClipCall) -> weakref.ref[nn.Module] | None:
    """A layer whose end shows that the model is gone. The root may be made anew for each call."""
    root = call.source if call.source is not None else next(iter(call.items), None)
    layers = filter(parameters_of, root.modules()) if isinstance(root, nn.Module) else ()
    return next(map(weakref.ref, layers), None)


def _key(call: ClipCall) -> Hashable:
    if call.is_lone or not call.items:  # neither is a model
        return call.site, call.is_lone
    return call.site, _identity(call.items[0]), id(call.items[-1]), len(call.items)


def _identity(item: Any) -> Hashable:
    return id(item), None if is_lazy(item) else getattr(item, "shape", None)
