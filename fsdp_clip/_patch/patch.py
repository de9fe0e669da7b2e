"""`patch`: put our clip in the place of torch's, FSDP1's and Accelerate's."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._model.selection import Selection
from .._torch import accelerator as accelerate
from .._torch import modes
from .._torch.classes import FullyShardedDataParallel
from . import calls
from .audit import Audit
from .calls import Call
from .import_hook import AfterImport

_NAME = "clip_grad_norm_"
_active: list[Patch] = []  # the last one decides
_undo_steps: list[Callable[[], None]] = []


def patch(*, audit: bool = False) -> Patch:
    """Take over `torch.nn.utils.clip_grad_norm_`, and the methods of FSDP1 and Accelerate.

    It takes effect at once, but not on names that were imported before. To catch those too, start
    the script with `python -m fsdp_clip`.

    Args:
        audit: Leave the clipping to the original, and print whether its first norms were right.

    Returns:
        An object with an `undo` method, which is also a context manager.
    """
    return Patch(audit)


class Patch:
    def __init__(self, audit: bool) -> None:
        self._audit, self._has_seen_a_clip = Audit() if audit else None, False
        if not _active:
            _install()
        _active.append(self)

    def undo(self) -> None:
        """Put the originals back. A second call does nothing."""
        if self in _active:
            _active.remove(self)
        while _undo_steps and not _active:
            _undo_steps.pop()()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _install() -> None:
    _replace([torch.nn.utils, torch.nn.utils.clip_grad], calls.torch_clip, _audit_torch)
    _replace([FullyShardedDataParallel], calls.fsdp1_clip, _audit_fsdp1)
    hook = AfterImport("accelerate.accelerator", _replace_in_accelerate)
    atexit.register(_say_if_unused)
    _undo_steps.extend([hook.remove, functools.partial(atexit.unregister, _say_if_unused)])


def _replace_in_accelerate(module: ModuleType) -> None:
    _replace(
        [module.Accelerator], calls.accelerate_clip, _audit_accelerate, accelerate.hides_gradients
    )


def _replace(
    homes: list[Any],
    ours: Callable[..., Tensor],
    audited: Callable[..., Tensor],
    is_beyond_us: Callable[[Any], bool] | None = None,
) -> None:
    original = getattr(homes[0], _NAME, None)
    if original is None:  # a torch without distributed support
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not _active or (is_beyond_us and is_beyond_us(args[0])):  # its name may outlive `undo`
            return original(*args, **kwargs)
        for each in _active:
            each._has_seen_a_clip = True
        audit = _active[-1]._audit
        if audit is None:
            return ours(*args, **kwargs)
        if audit.is_due:
            return audited(audit, original, *args, **kwargs)
        return original(*args, **kwargs)

    for home in homes:
        _undo_steps.append(functools.partial(setattr, home, _NAME, getattr(home, _NAME)))
        setattr(home, _NAME, replacement)


@modes.never_compiled
def _audit_torch(
    audit: Audit,
    original: Any,
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    selection, again = _read_twice(parameters)
    call = Call("torch.nn.utils.clip_grad_norm_", selection, norm_type, [])
    return audit.run(call, lambda: original(again, max_norm, norm_type, *args, **kwargs))


@modes.never_compiled
def _audit_fsdp1(
    audit: Audit, original: Any, model: Any, max_norm: Any, norm_type: Any = 2.0
) -> Tensor:
    call = Call("FSDP1's clip_grad_norm_", Selection(model), norm_type, [])
    return audit.run(call, lambda: original(model, max_norm, norm_type))


@modes.never_compiled
def _audit_accelerate(
    audit: Audit,
    original: Any,
    accelerator: Any,
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2,
) -> Tensor:
    selection, again = _read_twice(parameters)
    around, scale = calls.fsdp1_models(accelerator), accelerate.loss_scale(accelerator)
    call = Call("accelerator.clip_grad_norm_", selection, norm_type, around, scale)
    return audit.run(call, lambda: original(accelerator, again, max_norm, norm_type))


def _read_twice(parameters: Any) -> tuple[Selection, Any]:
    """A selection, and an argument that means to the original what `parameters` did."""
    selection = Selection(parameters)
    if isinstance(parameters, Tensor) or selection.roots:
        return selection, parameters
    if selection.is_generator:
        return selection, (param for param in selection.tensors)
    return selection, selection.tensors


def _say_if_unused() -> None:
    if _active and not _active[0]._has_seen_a_clip and os.environ.get("RANK", "0") == "0":
        print(
            "fsdp_clip saw no clip: nothing called clip_grad_norm_ of torch, FSDP1 or Accelerate. "
            "The script does not clip, clips in a way of its own, or imported the function before "
            "the patch.",
            file=sys.stderr,
        )
