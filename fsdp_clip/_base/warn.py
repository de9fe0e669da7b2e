"""Warnings for a line that runs on every step."""

from __future__ import annotations

import inspect
import logging
import warnings
from types import FrameType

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


def callers_frame() -> tuple[FrameType | None, int]:
    """The first frame outside this library and torch, and its `stacklevel` for the one who asks."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("fsdp_clip.", "torch.")):
        frame, level = frame.f_back, level + 1
    return frame, level
