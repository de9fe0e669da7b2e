"""What happens when a later torch has dropped one of its private names.

Where the absence is harmless, the name is read with a default, beside a comment that says why.
Every other name is read without one, and `explained` turns its absence into a clear error.
"""

from __future__ import annotations

import traceback

import torch


def explained(error: AttributeError) -> RuntimeError | None:
    """The error to raise in its place, if `error` came from reading a name in this package."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    ours = [module for module in modules if module.startswith("fsdp_clip.")]
    if not ours[-1].startswith("fsdp_clip._torch."):
        return None
    return RuntimeError(
        f"torch {torch.__version__} lacks a private name without which fsdp_clip cannot be sure of "
        f"the norm ({error}). Upgrade fsdp_clip, or go back to torch 2.14 or earlier."
    )
