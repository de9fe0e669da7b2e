"""The line that called one of the functions that we have taken over."""

from __future__ import annotations

import functools
import os

from .._base.warn import callers_frame


def calling_site() -> str:
    frame, _ = callers_frame()
    return _named(frame.f_code.co_filename, frame.f_lineno) if frame else "an unknown line"


@functools.cache
def _named(file: str, line: int) -> str:
    """Without the working directory, or the folder that the package is installed in."""
    file = file.rpartition(f"site-packages{os.sep}")[2]
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
