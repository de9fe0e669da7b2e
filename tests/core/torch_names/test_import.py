"""Simulated: torch lacks the private names that are looked up when we are imported."""

import contextlib
import importlib
import math
import pkgutil
import sys

import torch

from ...support.harness import run_ranks
from ...support.layouts import build
from ...support.oracle import assert_clipped, near, snapshot
from .hiding import hidden, optional_names


def _imported_without(device, paths):
    with contextlib.ExitStack() as undo:
        for path in paths:
            module, _, name = path.partition(":")
            undo.enter_context(hidden(pkgutil.resolve_name(f"{module}:"), name.partition(".")[0]))
        for name in [name for name in sys.modules if name.partition(".")[0] == "fsdp_clip"]:
            del sys.modules[name]
        fresh = importlib.import_module("fsdp_clip")
        assert all(fresh._core.internals.resolve_or(None, path) is None for path in paths)

        for layout in ("fsdp2", "fsdp1-full_shard", "ddp"):
            job = build(layout, device).backward()
            before = snapshot(job.model.parameters())
            with torch.autocast("cpu", torch.float16):
                assert fresh.clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
            assert_clipped(before, job.true_norm(), 0.1)
            result = fresh.GradClipper(job.backward().model, math.inf, track="layers").clip_()
            assert result.total_norm.item() == near(job.true_norm())


def test_the_clip_is_right_without_all():
    run_ranks(2, _imported_without, optional_names())
