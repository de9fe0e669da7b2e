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

from .._core.internals import HIDING_BACKENDS, FullyShardedDataParallel, run_when_traced
from . import listeners, replacements, via_store
from .audit import Audit
from .call import SCALER_LISTENERS, forget_scalers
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
    """One active patch or audit. `undo` ends it, and so does leaving it as a context manager."""

    def __init__(self, audit: bool, log: EventLog) -> None:
        self._audit, self._log = Audit(_note) if audit else None, log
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
    owners = [(torch.nn.utils, _CLIP), (torch.nn.utils.clip_grad, _CLIP)]
    _replace(owners, _clipper(replacements.torch_clip, listeners.torch_clip))
    _replace(
        [(FullyShardedDataParallel, _CLIP)], _clipper(replacements.fsdp1_clip, listeners.fsdp1_clip)
    )
    _undo_steps.append(AfterImport("accelerate.accelerator", _replace_in_accelerate).remove)
    _replace(MEASURE, _measure)
    _replace(SCALE, _scale)
    for owner, name, watch in SCALER_LISTENERS:
        _replace([(owner, name)], watch)
    _undo_steps.append(forget_scalers)
    if dist.is_available():
        modules = dist, dist.distributed_c10d, dist.device_mesh
        _replace([(module, "init_process_group") for module in modules], _start_group)


def _replace_in_accelerate(module: ModuleType) -> None:
    clipper = _clipper(replacements.accelerate_clip, listeners.accelerate_clip)

    def clip(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if accelerator.distributed_type.name in HIDING_BACKENDS:
            return original(accelerator, *args, **kwargs)
        return clipper(original, accelerator, *args, **kwargs)

    _replace([(module.Accelerator, _CLIP)], clip)


def _replace(owners: list[tuple[Any, str]], ours: Callable[..., Any]) -> None:
    """Replace a function under all its names. `ours` gets the original and the arguments."""

    @functools.cache  # one object under all its names, or pickle would refuse it
    def replacement_for(original: Any) -> Any:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if not _active:  # its name may outlive `undo`
                return original(*args, **kwargs)
            return ours(original, *args, **kwargs)

        return replacement

    for owner, name in owners:
        if original := getattr(owner, name, None):  # this torch may lack it
            _undo_steps.append(functools.partial(setattr, owner, name, original))
            setattr(owner, name, replacement_for(original))


def _clipper(replaced: Callable[..., Any], listener: Callable[..., Any]) -> Callable[..., Any]:
    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _active[-1]._audit:
            return _audited(listener, original, *args, **kwargs)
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


def _audited(listener: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    audit = _active[-1]._audit
    if torch.compiler.is_compiling():  # to look would break the graph
        _give_up_on_compiled()
    elif audit and not audit.is_inside_a_clip:
        return listener(audit, original, *args, **kwargs)
    return original(*args, **kwargs)


def _start_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _active[-1]._audit:
        replacements.announce()
    return result


def _note(event: Event) -> None:
    for each in _active:
        each._log.note(event)


@run_when_traced
def _note_replaced() -> None:
    _note(Event(REPLACED, calling_site()))


@run_when_traced
def _note_left_alone() -> None:
    log, event = _active[-1]._log, Event(LEFT_ALONE, calling_site())
    if not log.has(LEFT_ALONE) and via_store.is_first(LEFT_ALONE):
        say(
            f"fsdp_clip leaves the clip in two calls at {event.site} alone, as the script may add "
            "to the norm between them. To check it, pass --audit. To replace it, call "
            "fsdp_clip.clip_grad_norm_(model, max_norm) there."
        )
    _note(event)


@run_when_traced
def _give_up_on_compiled() -> None:
    if audit := _active[-1]._audit:
        audit.give_up_on_compiled(calling_site())


def _sum_up() -> None:
    """Print the summary at exit, for a `patch` that was never undone."""
    for each in _active:
        if each._audit:
            each._audit.settle()
    if launchers_rank() == 0:
        say(summary_line(_active[0]._log.events()))


MEASURE = [(utils, "get_total_norm"), (utils.clip_grad, "_get_total_norm")]
SCALE = [(utils, "clip_grads_with_norm_"), (utils.clip_grad, "_clip_grads_with_norm_")]

_VARIABLE = "FSDP_CLIP_COMMAND"


def patch_children(audit: bool, log_path: str) -> None:
    """Reach the Python processes that the script starts, through the environment that they inherit.

    Python runs the first `sitecustomize` on its path. Ours, in `startup/`, calls
    `patch_this_child`.
    """
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ[_VARIABLE] = json.dumps([audit, log_path])


def patch_this_child() -> None:
    if _VARIABLE in os.environ:
        audit, log_path = json.loads(os.environ[_VARIABLE])
        Patch(audit, EventLog(log_path))
