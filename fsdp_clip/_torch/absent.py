"""What happens when a later torch has dropped one of its private names.

Note [A lost name]
  It costs the feature that needs it, and never a clip whose answer is sure.
  - If it only saves time, or a public name does the same, it is read with a default.
  - If a check needs it that torch's own clip lacks too, the check is left out, with a warning.
  - If the norm is in doubt without it, the call raises.
  - If an optional feature needs it, that raises when it is turned on, and not in the one step of
    a long run that first has a use for it.
  The names on a warm call's way are read as they are, inside a `try`, which costs nothing.
"""

from __future__ import annotations

import contextlib
import pkgutil
import traceback
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

_LEAVE_OUT = "leave that out"


def name_or(default: Any, path: str) -> Any:
    """What `path`, as in "module:name", stands for, or `default` if this torch lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def require(owner: object, *names: str) -> None:
    """Raise the AttributeError now that a later use of these dotted names would."""
    attrgetter(*names)(owner)


def refusal(lost: str | None, user: str, cure: str = _LEAVE_OUT) -> RuntimeError:
    """`lost` is the name that is missing, and `user` is what needs it."""
    return RuntimeError(
        f"torch {torch.__version__} lacks a private name that {user} needs ({lost}). Upgrade "
        f"fsdp_clip, or use an older torch. Until then, {cure}."
    )


def is_lost_name(error: AttributeError) -> bool:
    """Whether `error` came from reading a name in this package, and not from the user's code."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    ours = [module for module in modules if module.startswith("fsdp_clip.")]
    return ours[-1].startswith("fsdp_clip._torch.")


@contextlib.contextmanager
def needed_by(user: str, cure: str = _LEAVE_OUT) -> Iterator[None]:
    """Inside, a lost name raises a `refusal`. It serves as a decorator too."""
    try:
        yield
    except AttributeError as error:
        if is_lost_name(error):
            raise refusal(error.name, user, cure) from error
        raise
