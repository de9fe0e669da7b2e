"""Warnings for a line that runs on every step."""

from __future__ import annotations

import inspect
import logging
import warnings
from types import FrameType

import torch

_NOT_THE_CALLERS = "fsdp_clip.", "torch.", "contextlib"
_given: dict[str, object] = {}


def warn_once(message: str, never_raise: bool = False) -> None:
    """Warn at the caller's line, once under the warning filters now in force.

    Python's own rule forgets what it has shown whenever any library enters `catch_warnings`.
    """
    if _given.get(message) is warnings.filters:
        return
    _, level = callers_frame()
    try:
        warnings.warn(message, stacklevel=level)
    except Warning:  # the filters turn warnings into errors
        if not never_raise:
            raise
        logging.getLogger("fsdp_clip").warning(message)
    _given[message] = warnings.filters


def warn_left_out(check: str, lost: str | None) -> None:
    """Warn that `check` is left out, as torch lacks the name `lost`. See Note [A lost name]."""
    warn_once(
        f"torch {torch.__version__} lacks a private name ({lost}), so fsdp_clip leaves out "
        f"{check}, which torch's own clip lacks too. Upgrade fsdp_clip to get it back.",
        never_raise=True,
    )


def callers_frame() -> tuple[FrameType | None, int]:
    """The first frame outside this library and torch, and its `stacklevel` for our caller."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLERS):
        frame, level = frame.f_back, level + 1
    return frame, level
