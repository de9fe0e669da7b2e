"""`patch`: put our clip, or the audit, in the place of torch's, FSDP1's and Accelerate's."""

from __future__ import annotations

import atexit
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import utils

from .._core.internals import FullyShardedDataParallel, run_when_traced
from . import listeners, rendezvous, replacements
from .audit import Audit
from .call import SCALER_LISTENERS, forget_scalers, hides_gradients
from .events import (
    LEFT_ALONE,
    REPLACED,
    Event,
    EventLog,
    calling_site,
    launchers_rank,
    say,
    summary_line,
)
from .startup.fsdp_clip_import_hook import AfterImport

_CLIP = "clip_grad_norm_"
_active: list[Patch] = []  # the last one decides
_undo_steps: list[Callable[[], None]] = []


def patch(*, audit: bool = False) -> Patch:
    """Take over `torch.nn.utils.clip_grad_norm_`, and the methods of FSDP1 and Accelerate.

    It takes effect at once, but not on names that were imported before, and not in the processes
    that this one spawns. To reach those too, start the script with `python -m fsdp_clip`.

    Args:
        audit: Leave the clipping to the original, and print whether its first norms were right.

    Returns:
        An object with an `undo` method, which is also a context manager.
    """
    applied = Patch(audit, EventLog())
    if len(_active) == 1:
        atexit.register(_sum_up)
        _undo_steps.append(functools.partial(atexit.unregister, _sum_up))
    return applied


class Patch:
    def __init__(self, audit: bool, tally: EventLog) -> None:
        self._audit, self._tally = Audit(_note) if audit else None, tally
        if not audit:
            replacements.announce()  # which may refuse, so nothing is replaced before it
        if not _active:
            _install()
        _active.append(self)

    def undo(self) -> None:
        """Put the originals back. A second call does nothing."""
        if self._audit:
            self._audit.settle()
        if self in _active:
            _active.remove(self)
        while _undo_steps and not _active:
            _undo_steps.pop()()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _install() -> None:
    homes = [(torch.nn.utils, _CLIP), (torch.nn.utils.clip_grad, _CLIP)]
    _replace(homes, _clipper(replacements.torch_clip, listeners.torch_clip))
    _replace(
        [(FullyShardedDataParallel, _CLIP)], _clipper(replacements.fsdp1_clip, listeners.fsdp1_clip)
    )
    _undo_steps.append(AfterImport("accelerate.accelerator", _replace_in_accelerate).remove)
    _replace(MEASURE, _measure)
    _replace(SCALE, _scale)
    for home, name, watch in SCALER_LISTENERS:
        _replace([(home, name)], watch)
    _undo_steps.append(forget_scalers)
    if dist.is_available():
        modules = dist, dist.distributed_c10d, dist.device_mesh
        _replace([(module, "init_process_group") for module in modules], _start_group)


def _replace_in_accelerate(module: ModuleType) -> None:
    clipper = _clipper(replacements.accelerate_clip, listeners.accelerate_clip)

    def clip(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if hides_gradients(accelerator):
            return original(accelerator, *args, **kwargs)
        return clipper(original, accelerator, *args, **kwargs)

    _replace([(module.Accelerator, _CLIP)], clip)


def _replace(homes: list[tuple[Any, str]], ours: Callable[..., Any]) -> None:
    """`homes` are the names of one function. `ours` gets that, and then the call's arguments."""

    @functools.cache  # one object under all its names, or pickle would refuse it
    def replacement_for(original: Any) -> Any:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if not _active:  # its name may outlive `undo`
                return original(*args, **kwargs)
            return ours(original, *args, **kwargs)

        return replacement

    for home, name in homes:
        if original := getattr(home, name, None):  # this torch may lack it
            _undo_steps.append(functools.partial(setattr, home, name, original))
            setattr(home, name, replacement_for(original))


def _clipper(replaced: Callable[..., Any], tap: Callable[..., Any]) -> Callable[..., Any]:
    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _active[-1]._audit:
            return _audited(tap, original, *args, **kwargs)
        _note_replaced()
        return replaced(*args, **kwargs)

    return clip


def _measure(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _active[-1]._audit and not torch.compiler.is_compiling():
        return _audited(listeners.get_total_norm, original, *args, **kwargs)
    return original(*args, **kwargs)


def _scale(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _active[-1]._audit:
        return _audited(listeners.clip_grads_with_norm_, original, *args, **kwargs)
    _note_left_alone()
    return original(*args, **kwargs)


def _audited(tap: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    audit = _active[-1]._audit
    if torch.compiler.is_compiling():  # to look would break the graph
        _give_up_on_compiled()
    elif audit and not audit.is_inside_a_clip:
        return tap(audit, original, *args, **kwargs)
    return original(*args, **kwargs)


def _start_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _active[-1]._audit:
        replacements.announce()
    return result


def _note(fact: Event) -> None:
    for each in _active:
        each._tally.note(fact)


@run_when_traced
def _note_replaced() -> None:
    _note(Event(REPLACED, calling_site()))


@run_when_traced
def _note_left_alone() -> None:
    tally, fact = _active[-1]._tally, Event(LEFT_ALONE, calling_site())
    if not tally.has(LEFT_ALONE) and rendezvous.is_first(LEFT_ALONE):
        say(
            f"fsdp_clip leaves the clip in two calls at {fact.site} alone, as the script may add "
            "to the norm between them. To check it, pass --audit. To replace it, call "
            "fsdp_clip.clip_grad_norm_(model, max_norm) there."
        )
    _note(fact)


@run_when_traced
def _give_up_on_compiled() -> None:
    if audit := _active[-1]._audit:
        audit.give_up_on_compiled(calling_site())


def _sum_up() -> None:
    """At exit, for a `patch` that was never undone."""
    for each in _active:
        if each._audit:
            each._audit.settle()
    if launchers_rank() == 0:
        say(summary_line(_active[0]._tally.facts()))


MEASURE = [(utils, "get_total_norm"), (utils.clip_grad, "_get_total_norm")]
SCALE = [(utils, "clip_grads_with_norm_"), (utils.clip_grad, "_clip_grads_with_norm_")]

_VARIABLE = "FSDP_CLIP_COMMAND"


def patch_children(audit: bool, tally_path: str) -> None:
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ[_VARIABLE] = json.dumps([audit, tally_path])


def patch_this_child() -> None:
    if _VARIABLE in os.environ:
        audit, tally_path = json.loads(os.environ[_VARIABLE])
        Patch(audit, EventLog(tally_path))
